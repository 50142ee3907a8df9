// A quantised model spells a product in one of two ways, of which this makes the first into the
// second, and lets both read the bytes where they lie:
//
//   sum(float(x - zero) * scale * float(w - zeros[j]) * scales[j]) + bias[j]
//   float(sum((x - zero) * (w - zeros[j]))) * (scale * scales[j]) + bias[j]

#include <optional>
#include <utility>

#include "engine/passes/passes.h"
#include "engine/passes/product_parts.h"
#include "engine/passes/queries.h"

namespace smalti::engine {
namespace {

using enum ElementType;

/// A sum of this many products of differences of bytes still fits in an Int32.
constexpr int64_t deepestSum = INT32_MAX / (255 * 255);

Expr bytesOfFloat(const Expr& value) {
  return value.op() == Op::Cast && isCentredByte(value.operand(0)) ? value.operand(0) : Expr();
}

}  // namespace

bool isCentredByte(const Expr& value) {
  const auto isByte = [](const Expr& it) {
    return it.op() == Op::Cast && it.type() == Int32 &&
           (it.operand(0).type() == Int8 || it.operand(0).type() == UInt8);
  };
  if (value.op() != Op::Subtract) return isByte(value);
  const Expr& zero = value.operand(1);
  if (!isByte(value.operand(0))) return false;
  const ElementType type = value.operand(0).operand(0).type();
  if (zero.integer()) return cast(cast(zero, type), Int32) == zero;
  return isByte(zero) && zero.operand(0).type() == type;
}

void multiplyInIntegers(Graph& graph, const Arithmetic& arithmetic) {
  if (!arithmetic.multipliesBytes) return;
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    Value value = graph[id];
    const std::optional<ProductParts> parts = partsOf(value.definition);
    if (!parts || !overConstants(graph, *parts->right) || !isPlainLoad(*parts->left) ||
        !is<Map>(graph[parts->left->id()])) {
      continue;
    }
    const Expr left = inlineLoad(graph, *parts->left);
    if (isCentredByte(left)) {
      *parts->left = left;
      graph[id] = std::move(value);
      continue;
    }
    if (computeType(value.type) != Float32 ||
        !isTrue(product(extentsOf(parts->depth)) <= deepestSum))
      continue;
    const auto inputs = asScaled(left, parts->rows, bytesOfFloat);
    const auto weights = asScaled(*parts->right, parts->columns, bytesOfFloat);
    if (!inputs || !weights) continue;

    *parts->left = inputs->steps;
    *parts->right = weights->steps;
    const Expr bias = std::exchange(*parts->bias, zeroOf(Int32));
    value.type = Int32;
    const Expr sums = graph.at(graph.add(value), asIndices(axesOf(value.shape)));
    graph[id].definition = Map{cast(sums, Float32) * (inputs->scale * weights->scale) + bias};
  }
}

}  // namespace smalti::engine
