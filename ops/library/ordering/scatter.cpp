// Operators that write at positions which come from data.

#include "ops/library/common/positions.h"
#include "ops/library/common/sliding_window.h"
#include "ops/library/ordering/ordering.h"

namespace smalti::internal::inline ops {
namespace {

/// Scatters over the dimensions of `data` from `begin` up to `end`, in whose place `updates` has
/// `rows`. `targetOf` is given the indices of `updates` as far as those.
Array scatterRows(const Array& data, int begin, int end, const Shape& rows, const Array& updates,
                  std::optional<Combiner> combiner,
                  const std::function<Exprs(const Exprs&)>& targetOf) {
  GraphBuilder& builder = *data.builder;
  if (product(updates.shape) == 0) return data;
  const Shape places = part(data.shape, begin, end);
  requireCountable(builder, product(rows));
  requireCountable(builder, product(places));
  const Exprs axes = axesOf(data.shape);
  Scatter scatter{part(axes, 0, begin), part(axes, end), axis(data.rank(), product(rows)),
                  data(axes)};
  const Exprs source = join(scatter.batch, unflatten(scatter.update, rows));
  scatter.place = flatten(targetOf(source), places);
  scatter.element = updates(join(source, scatter.slice));
  scatter.combiner = combiner;
  return builder.add(data.type, data.shape, std::move(scatter));
}

/// Whether `array` may vary along a dimension: an expanded one does not.
bool variesAlong(const Array& array, int dimension) {
  const auto* map = std::get_if<Map>(&array.builder->graph()[array.id].definition);
  return !map || contains(map->body, axesOf(array.shape)[dimension]);
}

}  // namespace

Array scatterElements(const Array& data, const Array& indices, const Array& updates, int64_t axis,
                      std::optional<Combiner> combiner) {
  const int position = checkedAxis(axis, data.rank());
  checkRank(indices, "indices", data.rank(), data.rank());
  requireShape(updates, "updates", indices.shape);
  for (int k = 0; k < data.rank(); ++k) {
    if (k == position) continue;
    data.builder->require(indices.shape[k] <= data.shape[k], "indices {} are larger than data {}",
                          toString(indices.shape), toString(data.shape));
  }
  int begin = 0, end = data.rank();
  while (begin < position && indices.shape[begin] == data.shape[begin]) ++begin;
  while (end - 1 > position && indices.shape[end - 1] == data.shape[end - 1] &&
         !variesAlong(indices, end - 1)) {
    --end;
  }
  const auto targetOf = [&](const Exprs& i) {
    const Expr target =
        Positions(indices).at(join(i, Exprs(data.rank() - end, 0)), data.shape[position]);
    return part(replaced(i, position, target), begin);
  };
  return scatterRows(data, begin, end, part(indices.shape, begin, end), updates, combiner,
                     targetOf);
}

Array scatterNd(const Array& data, const Array& indices, const Array& updates,
                std::optional<Combiner> combiner) {
  checkRank(indices, "indices", 1);
  if (!indices.shape.back().integer())
    unsupported("the last dimension of indices {} must be constant", toString(indices.shape));
  if (*indices.shape.back().integer() > data.rank())
    invalidInput("indices {} do not fit data {}", toString(indices.shape), toString(data.shape));
  const int depth = static_cast<int>(*indices.shape.back().integer());
  const Shape rows = without(indices.shape, indices.rank() - 1);
  requireShape(updates, "updates", join(rows, part(data.shape, depth)));
  const Positions positions(indices);
  const auto targetOf = [&](const Exprs& i) {
    Exprs target;
    for (int d = 0; d < depth; ++d) target.push_back(positions.at(join(i, {d}), data.shape[d]));
    return target;
  };
  GraphBuilder& builder = *data.builder;
  const Shape places = part(data.shape, 0, depth);
  if (combiner || product(rows) == 0 || !staticSizes(places) || !builder.constantOf(indices))
    return scatterRows(data, 0, depth, rows, updates, combiner, targetOf);

  // An assignment to a slice is exported with constant indices. Which update each place takes is
  // then a constant too, and what is left is a Map, which fuses.
  const Array none = builder.map(ElementType::Int32, places, [](const Exprs&) { return -1; });
  const Array numbers =
      builder.map(ElementType::Int32, rows, [&](const Exprs& i) { return flatten(i, rows); });
  const Array winners = scatterRows(none, 0, depth, rows, numbers, {}, targetOf);
  return builder.map(data.type, data.shape, [&](const Exprs& i) {
    const Expr winner = winners(part(i, 0, depth));
    const Expr row = clamp(cast(winner, ElementType::Index), 0, product(rows) - 1);
    return where(winner >= 0, updates(join(unflatten(row, rows), part(i, depth))), data(i));
  });
}

Array maxUnpool(const Array& input, const Array& offsets, const WindowOptions& options,
                const Shape& shape) {
  GraphBuilder& builder = *input.builder;
  checkRank(input, "input", 3);
  requireShape(offsets, "indices", input.shape);
  Shape implied = part(input.shape, 0, 2);
  for (const Slide& slide : parseSlides(part(input.shape, 2), options))
    implied.push_back((slide.input - 1) * slide.stride + slide.kernel - slide.before - slide.after);
  if (!shape.empty() && shape.size() != implied.size())
    invalidInput("output_shape {} has the wrong rank", toString(shape));
  // MaxPool's indices count in its input, whose shape `shape` is there to give.
  const Shape& unpooled = shape.empty() ? implied : shape;
  for (const Expr& size : unpooled)
    builder.require(size >= 0, "shape {} has a negative dimension", toString(unpooled));
  const Array zeros = builder.map(input.type, {product(unpooled)}, [](const Exprs&) { return 0; });
  return reshape(
      scatterRows(zeros, 0, 1, input.shape, input, {},
                  [&](const Exprs& i) { return Exprs{checkedIndex(offsets(i), zeros.shape[0])}; }),
      unpooled);
}

}  // namespace smalti::internal::inline ops
