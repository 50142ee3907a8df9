// Operators whose indices come from data.

#include "ops/library/common/positions.h"

namespace smalti::internal::inline ops {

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
  const int position = checkedAxis(axis, data.rank());
  checkRank(indices, "indices", data.rank(), data.rank());
  for (int k = 0; k < data.rank(); ++k) {
    if (k == position) continue;
    data.builder->require(indices.shape[k] <= data.shape[k], "indices {} are larger than data {}",
                          toString(indices.shape), toString(data.shape));
  }
  return data.builder->map(data.type, indices.shape, [&](const Exprs& i) {
    return data(replaced(i, position, Positions(indices).at(i, data.shape[position])));
  });
}

Array gatherNd(const Array& data, const Array& indices, int64_t batchRank) {
  checkRank(indices, "indices", 1);
  const auto complaint = [&] {
    return fmt::format("indices {} with {} batch dimensions do not fit data {}",
                       toString(indices.shape), batchRank, toString(data.shape));
  };
  if (!indices.shape.back().integer())
    unsupported("the last dimension of indices {} must be constant", toString(indices.shape));
  const int64_t depth = *indices.shape.back().integer();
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
