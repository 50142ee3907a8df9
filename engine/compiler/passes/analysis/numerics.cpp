#include "engine/compiler/passes/analysis/numerics.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <limits>
#include <mutex>

#include "codegen/kernel/kernel.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "ops/reference/interpreter.h"
#include "ops/support/parallel.h"
#include "ops/types/native_type.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// A larger expression is bounded from its parts, to spare a copy of a layer's weights.
constexpr double largestTabulated = 1 << 16;

}  // namespace

Expr asStored(const Value& value, const Expr& element) {
  return codegen::asStored(value.type, !value.numerics.narrowed, element);
}

Expr asRead(const Value& value, const Expr& element, bool shared) {
  return shared || value.numerics.exact ? asStored(value, element) : element;
}

Expr withoutFusing(const Expr& element) {
  if (!has(element, Op::Multiply)) return element;
  return rewrite(element,
                 [](const Expr& node) { return node.op() == Op::Multiply ? exact(node) : node; });
}

std::optional<Tensor> finiteWeightsOf(const Graph& graph, const Conv& conv, const Exprs& axes) {
  Tensor weights = tabulate(Float32, axes, conv.weight, constantsOf(graph));
  if (!std::ranges::all_of(weights.as<float>(), [](float it) { return std::isfinite(it); }))
    return std::nullopt;
  return weights;
}

double largestFiniteIn(const Tensor& tensor) {
  // Most weights. As integers, their magnitudes vectorise.
  const auto byBits = [&]<class Bits>(Bits infinity) {
    const std::span<const Bits> all = tensor.as<Bits>();
    const Tensor largest(tensor.type(), {});
    Bits& found = largest.as<Bits>()[0] = 0;
    std::mutex mutex;
    inParallel(std::ssize(all), 0.1 * std::ssize(all), [&](int64_t first, int64_t end) {
      Bits own = 0;
      for (const Bits bits : all.subspan(first, end - first)) {
        const auto size = static_cast<Bits>(bits & std::numeric_limits<Bits>::max());
        own = std::max(own, size < infinity ? size : Bits{0});
      }
      const std::scoped_lock lock(mutex);
      found = std::max(found, own);
    });
    return largest.realAt(0);
  };
  if (tensor.type() == Float32) return byBits(std::bit_cast<int32_t>(INFINITY));
  if (tensor.type() == Float16) return byBits(int16_t{0x7c00});
  if (tensor.type() == BFloat16) return byBits(int16_t{0x7f80});
  double largest = 0;
  withNativeType(tensor.type(), [&]<class T>(T) {
    for (const T element : tensor.as<T>()) {
      const double size = std::abs(convert<double>(element));
      if (size > largest && std::isfinite(size)) largest = size;
    }
  });
  return largest;
}

double largestMagnitudeOf(const Graph& graph, const Expr& constant) {
  if (isInteger(constant.type()) && bytesOf(constant.type()) == 1) return UINT8_MAX;
  if (constant.op() == Op::Load) return largestFiniteIn(constantsOf(graph)(constant.id()));
  const Exprs axes = collect(constant, Op::Axis);
  const auto of = [&](int operand) { return largestMagnitudeOf(graph, constant.operand(operand)); };
  if (typicalCount(axes) > largestTabulated) {
    switch (constant.op()) {
      case Op::Add:
      case Op::Subtract: return of(0) + of(1);
      case Op::Multiply: return of(0) * of(1);
      case Op::Select: return std::max(of(1), of(2));
      case Op::Cast:
      case Op::Narrow:
        if (constant.operand(0).type() != Index) return of(0);
        break;
      default: break;
    }
  }
  const ElementType type = isFloat(constant.type()) ? constant.type() : Float64;
  return largestFiniteIn(tabulate(type, axes, cast(constant, type), constantsOf(graph)));
}

double largestOf(ElementType type) {
  switch (type) {
    case Float16: return 0x1.ffcp15;
    case BFloat16: return 0x1.fep127;
    case Float32: return FLT_MAX;
    default: return DBL_MAX;
  }
}

}  // namespace smalti::internal::engine
