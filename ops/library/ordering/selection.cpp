// Operators that keep some of their input, how much depending on the data.

#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/support.h"
#include "ops/library/operators.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;

/// Slices are sorted by each of their elements in turn.
constexpr int64_t widestSlice = 64;

Array flattened(const Array& input) { return reshape(input, {product(input.shape)}); }

Array vectorOf(GraphBuilder& builder, ElementType type, const Expr& length,
               const std::function<Expr(const Expr&)>& body) {
  return builder.map(type, {length}, [&](const Exprs& i) { return body(i[0]); });
}

/// Whether a slice, a row of `rows`, differs from the one before it in `order`.
Array startsOfRuns(const Array& rows, const Array& order) {
  const Array sorted = gather(rows, order, 0);
  const Array differs = rows.builder->reduce(
      Int32, order.shape, Combiner::Maximum, {rows.shape[1]}, [&](const Exprs& i, const Exprs& k) {
        const Expr own = cast(sorted({i[0], k[0]}), rows.type);
        const Expr before = cast(sorted({maximum(i[0] - 1, 0), k[0]}), rows.type);
        const Expr same = equal(own, before);
        return !(isFloat(rows.type) ? same | (isNaN(own) & isNaN(before)) : same);
      });
  return vectorOf(*rows.builder, Bool, order.shape[0],
                  [&](const Expr& i) { return equal(i, 0) | (differs({i}) > 0); });
}

}  // namespace

Padded truePositions(const Array& flags) {
  GraphBuilder& builder = *flags.builder;
  const Expr& length = flags.shape[0];
  requireCountable(builder, length);
  const Array seen = cumulative(convert(flags, Int32), Combiner::Sum, 0, false, false);
  // Of the positions with k true flags before them, the last is that of the next true flag.
  const Expr update = axis(1, length);
  const Expr before = guardedWhere(update > 0, seen({update - 1}), integerConstant(Int32, 0));
  const Scatter scatter{.update = update,
                        .initial = integerConstant(Int32, 0),
                        .place = checkedIndex(before, length),
                        .element = cast(update, Int32),
                        .ordered = true};
  return {{builder.add(Int32, {length}, scatter)}, builder.map(Int64, {}, [&](const Exprs&) {
            return guardedWhere(length > 0, seen({length - 1}), integerConstant(Int32, 0));
          })};
}

Padded nonZero(const Array& input) {
  const Padded kept = truePositions(convert(flattened(input), Bool));
  const Expr bound = product(input.shape);
  const auto coordinate = [&](const Exprs& i) {
    const Exprs indices = unflatten(checkedIndex(kept.results[0]({i[1]}), bound), input.shape);
    Expr picked = indices[0];
    for (int k = 1; k < input.rank(); ++k) picked = where(i[0] < k, picked, indices[k]);
    return picked;
  };
  return {{input.builder->map(Int64, {input.rank(), bound}, coordinate)}, kept.count};
}

Padded compress(const Array& input, const Array& condition, std::optional<int64_t> axis) {
  GraphBuilder& builder = *input.builder;
  checkRank(condition, "condition", 1, 1);
  const Array source = axis ? input : flattened(input);
  const int position = checkedAxis(axis.value_or(0), source.rank());
  const Padded kept =
      truePositions(vectorOf(builder, Bool, minimum(condition.shape[0], source.shape[position]),
                             [&](const Expr& i) { return condition({i}); }));
  return {{gather(source, kept.results[0], position)}, kept.count};
}

Padded unique(const Array& input, std::optional<int64_t> axis, bool sorted) {
  GraphBuilder& builder = *input.builder;
  const Array source = axis ? input : flattened(input);
  const int position = checkedAxis(axis.value_or(0), source.rank());
  const Expr& length = source.shape[position];
  const Shape slice = without(source.shape, position);
  const int64_t width = product(slice).integer().value_or(INT64_MAX);
  if (width > widestSlice) {
    unsupported("slices have the shape {}, and the limit is a constant {} elements",
                toString(slice), widestSlice);
  }
  const Array rows = builder.map(source.type, {length, width}, [&](const Exprs& i) {
    return source(inserted(unflatten(i[1], slice), position, i[0]));
  });
  Array order = vectorOf(builder, Int32, length, [](const Expr& i) { return i; });
  for (int64_t column = width - 1; column >= 0; --column) {
    const Array keys = vectorOf(builder, rows.type, length, [&](const Expr& i) {
      return rows({checkedIndex(order({i}), length), column});
    });
    order = gather(order, sortedPositions(keys, length, false), 0);
  }

  const Array isFirst = startsOfRuns(rows, order);
  const Padded runs = truePositions(isFirst);
  const Array& starts = runs.results[0];
  const auto exists = [&](const Expr& run) { return cast(run, Int64) < runs.count({}); };
  Array firsts = gather(order, starts, 0);
  Array counts = vectorOf(builder, Int64, length, [&](const Expr& i) {
    return where(exists(i + 1), starts({minimum(i + 1, length - 1)}), cast(length, Int32)) -
           starts({i});
  });
  const Array seen = cumulative(convert(isFirst, Int32), Combiner::Sum, 0, false, false);
  Array inverse = scatterElements(
      order, order, elementwise({seen}, [](const Exprs& x) { return x[0] - 1; }), 0, {});
  if (!sorted) {
    const Array keys = vectorOf(builder, Int32, length, [&](const Expr& i) {
      return where(exists(i), firsts({i}), cast(length, Int32));
    });
    const Array byAppearance = sortedPositions(keys, length, false);
    firsts = gather(firsts, byAppearance, 0);
    counts = gather(counts, byAppearance, 0);
    inverse = gather(sortedPositions(byAppearance, length, false), inverse, 0);
  }
  return {
      {gather(source, firsts, position), convert(firsts, Int64), convert(inverse, Int64), counts},
      runs.count};
}

}  // namespace smalti::internal::inline ops
