// Gathers and scatters: operators whose indices come from data.

#include "ops/library/common/sliding_window.h"

namespace smalti::internal::inline ops {
namespace {

/// Turns the elements of an integer array into positions, of which negative ones count from the
/// end. One that is out of range fails the run, and is checked only if that cannot be ruled out.
class Positions {
 public:
  explicit Positions(const Array& indices) : indices_(indices) {
    const auto* constant = std::get_if<Constant>(&indices.builder->graph()[indices.id].definition);
    if (!constant || constant->tensor.elements() == 0) return;
    Bounds found{Bounds::unbounded, -Bounds::unbounded};
    for (int64_t i = 0; i < constant->tensor.elements(); ++i) {
      const int64_t index = constant->tensor.integerAt(i);
      found = {std::min(found.low, index), std::max(found.high, index)};
    }
    range_ = found;
  }

  /// The element at `place`, as a position on an axis of `size`.
  Expr at(const Exprs& place, const Expr& size) const {
    GraphBuilder& builder = *indices_.builder;
    builder.require((size > 0) | (product(indices_.shape) < 1), "cannot index an empty axis");
    const Expr integer = indices_(place);
    if (const auto index = builder.asIndex(integer)) {
      if (has(*index, Op::Axis))
        return checkedIndex(where(*index < 0, *index + size, *index), size);
      builder.require((*index >= -size) & (*index < size),
                      "index {} is out of range for a dimension of {}", toString(*index),
                      toString(size));
      return where(*index < 0, *index + size, *index);
    }
    const Expr wide = cast(integer, ElementType::Int64);
    const Expr wrapped =
        range_.low >= 0 ? wide : where(wide < 0, wide + cast(size, ElementType::Int64), wide);
    if (!isTrue((range_.low >= -size) & (range_.high < size))) return checkedIndex(wrapped, size);
    // The clamp changes no value, and tells the index algebra the bounds.
    return clamp(cast(wrapped, ElementType::Index), 0, size - 1);
  }

 private:
  const Array& indices_;
  Bounds range_;
};

/// The position of `axis`, for `indices` that each name one element along it.
int checkedElementAxis(const Array& data, const Array& indices, int64_t axis) {
  const int position = checkedAxis(axis, data.rank());
  checkRank(indices, "indices", data.rank(), data.rank());
  for (int k = 0; k < data.rank(); ++k) {
    if (k == position) continue;
    data.builder->require(indices.shape[k] <= data.shape[k], "indices {} are larger than data {}",
                          toString(indices.shape), toString(data.shape));
  }
  return position;
}

/// How many coordinates each row of `indices` holds.
int64_t coordinatesIn(const Array& indices) {
  checkRank(indices, "indices", 1);
  if (!indices.shape.back().integer())
    unsupported("the last dimension of indices {} must be constant", toString(indices.shape));
  return *indices.shape.back().integer();
}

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

Array gather(const Array& data, const Array& indices, int64_t axis) {
  const int position = checkedAxis(axis, data.rank()), end = position + indices.rank();
  const Shape shape =
      join(join(part(data.shape, 0, position), indices.shape), part(data.shape, position + 1));
  return data.builder->map(data.type, shape, [&](const Exprs& i) {
    const Expr index = Positions(indices).at(part(i, position, end), data.shape[position]);
    return data(join(join(part(i, 0, position), {index}), part(i, end)));
  });
}

Array gatherElements(const Array& data, const Array& indices, int64_t axis) {
  const int position = checkedElementAxis(data, indices, axis);
  return data.builder->map(data.type, indices.shape, [&](const Exprs& i) {
    return data(replaced(i, position, Positions(indices).at(i, data.shape[position])));
  });
}

Array gatherNd(const Array& data, const Array& indices, int64_t batchRank) {
  const int64_t depth = coordinatesIn(indices);
  const auto complaint = [&] {
    return fmt::format("indices {} with {} batch dimensions do not fit data {}",
                       toString(indices.shape), batchRank, toString(data.shape));
  };
  const int outer = indices.rank() - 1;
  if (batchRank < 0 || batchRank > outer || batchRank + depth > data.rank())
    invalidInput("{}", complaint());
  for (int k = 0; k < batchRank; ++k)
    sameSize(*data.builder, data.shape[k], indices.shape[k], complaint);
  const Shape shape = join(part(indices.shape, 0, outer), part(data.shape, batchRank + depth));
  return data.builder->map(data.type, shape, [&](const Exprs& i) {
    const Positions positions(indices);
    Exprs place = part(i, 0, batchRank);
    for (int k = 0; k < depth; ++k)
      place.push_back(positions.at(join(part(i, 0, outer), {k}), data.shape[batchRank + k]));
    return data(join(place, part(i, outer)));
  });
}

Array scatterElements(const Array& data, const Array& indices, const Array& updates, int64_t axis,
                      std::optional<Combiner> combiner) {
  const int position = checkedElementAxis(data, indices, axis);
  requireShape(updates, "updates", indices.shape);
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
  if (coordinatesIn(indices) > data.rank())
    invalidInput("indices {} do not fit data {}", toString(indices.shape), toString(data.shape));
  const int depth = static_cast<int>(coordinatesIn(indices));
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

Array reverseSequence(const Array& input, const Array& lengths, int64_t batchAxis,
                      int64_t timeAxis) {
  const std::vector<int> axes = checkedAxes({batchAxis, timeAxis}, input.rank());
  const int batch = axes[0], time = axes[1];
  requireShape(lengths, "sequence_lens", {input.shape[batch]});
  return input.builder->map(input.type, input.shape, [&](const Exprs& i) {
    const Expr length = checkedIndex(lengths({i[batch]}), input.shape[time] + 1);
    return input(replaced(i, time, where(i[time] < length, length - 1 - i[time], i[time])));
  });
}

Array updateCache(const Array& cache, const Array& update, const Array& starts, int64_t axis,
                  bool circular) {
  const int position = checkedAxis(axis, cache.rank());
  if (position == 0) invalidInput("the sequence axis cannot be the batch axis");
  checkRank(update, "update", cache.rank(), cache.rank());
  const Expr &capacity = cache.shape[position], &length = update.shape[position];
  requireShape(update, "update", replaced(cache.shape, position, length));
  if (starts) requireShape(starts, "write_indices", {cache.shape[0]});
  cache.builder->require(length <= capacity, "update {} is longer than cache {}",
                         toString(update.shape), toString(cache.shape));
  return cache.builder->map(cache.type, cache.shape, [&](const Exprs& i) {
    Expr step = i[position];
    if (starts && circular)
      step = (step - cast(starts({i[0]}), ElementType::Index) % capacity) % capacity;
    if (starts && !circular) step = step - checkedIndex(starts({i[0]}), capacity - length + 1);
    return guardedWhere(within(step, length), update(replaced(i, position, step)), cache(i));
  });
}

}  // namespace smalti::internal::inline ops
