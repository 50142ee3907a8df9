// Scan, Sort and Scatter, one element after another.

#include <algorithm>
#include <numeric>

#include "ops/expr/expr_queries.h"
#include "ops/reference/primitives.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;

/// Calls `work` with the widest type of the value's kind and a number of that type, and converts
/// the tensor that it gives to the value's type.
template <class Work>
Tensor inWidestType(const Value& value, const SymbolValues& symbols, const Work& work) {
  Tensor wide = isFloat(value.type)    ? work(Float64, double{})
                : value.type == UInt64 ? work(UInt64, uint64_t{})
                                       : work(Int64, int64_t{});
  const Exprs axes = axesOf(value.shape);
  return tabulate(value.type, axes, load(0, wide.type(), axes), [&](int) { return wide; }, symbols);
}

}  // namespace

Tensor compute(const Value& value, const Scan& scan, const TensorSource& source,
               const SymbolValues& symbols) {
  const int64_t length = evaluate(scan.along.extent(), symbols);
  const int64_t stride =
      evaluate(product(std::span(value.shape).subspan(scan.along.id() + 1)), symbols);
  return inWidestType(value, symbols, [&]<class Number>(ElementType type, Number) {
    Tensor result = tabulate(type, axesOf(value.shape), scan.body, source, symbols);
    const std::span<Number> x = result.as<Number>();
    for (int64_t i = 0; i < result.elements(); ++i) {
      if (i / stride % length > 0) x[i] = combined(scan.combiner, x[i - stride], x[i]);
    }
    return result;
  });
}

Tensor compute(const Value& value, const Sort& sort, const TensorSource& source,
               const SymbolValues& symbols) {
  Exprs axes = axesOf(value.shape);
  axes.back() = sort.candidate;
  const Tensor keys = tabulate(UInt32, axes, sort.key, source, symbols);
  const Tensor result(value.type, evaluate(value.shape, symbols));
  const int64_t kept = result.shape().back();
  std::vector<int32_t> order(keys.shape().back());
  for (int64_t row = 0; row * kept < result.elements(); ++row) {
    const uint32_t* key = keys.as<uint32_t>().data() + row * order.size();
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return key[a] < key[b]; });
    std::copy_n(order.begin(), kept, &result.as<int32_t>()[row * kept]);
  }
  return result;
}

Tensor compute(const Value& value, const Scatter& it, const TensorSource& source,
               const SymbolValues& symbols) {
  const Exprs rows = joined({it.batch, {it.update}});
  const Tensor places = tabulate(Int64, rows, it.place, source, symbols);
  const int64_t count = places.shape().back();
  const int64_t width = evaluate(countOf(it.slice), symbols);
  const int64_t span = evaluate(product(std::span(value.shape).subspan(it.batch.size())), symbols);
  return inWidestType(value, symbols, [&]<class Number>(ElementType type, Number) {
    Tensor result = tabulate(type, axesOf(value.shape), it.initial, source, symbols);
    const Tensor updates = tabulate(type, joined({rows, it.slice}), it.element, source, symbols);
    for (int64_t i = 0; i < updates.elements(); ++i) {
      const int64_t row = i / width;
      const Number update = updates.as<Number>()[i];
      Number& x =
          result.as<Number>()[row / count * span + places.integerAt(row) * width + i % width];
      x = it.combiner ? combined(*it.combiner, x, update) : update;
    }
    return result;
  });
}

}  // namespace smalti::internal::inline ops
