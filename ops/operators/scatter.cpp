// Scatters, turned inside out: each element of the result looks for the updates that name it.

#include "ops/operators/positions.h"

namespace smalti::ops {
namespace {

using enum ElementType;

/// `winner` numbers an update in [0, count), or is negative.
Expr updatedOrKept(const Expr& winner, const Expr& count, const GraphBuilder::MapBody& update,
                   const Expr& kept) {
  return where(winner >= 0, update({clamp(cast(winner, Index), 0, count - 1)}), kept);
}

/// Combines with each element the updates, numbered in [0, count), that `name` it. Whether one does
/// depends on the first `depth` indices only.
Array scatterBySearch(const Array& data, int depth, const Expr& count,
                      std::optional<Combiner> combiner, const GraphBuilder::ReduceBody& names,
                      const GraphBuilder::ReduceBody& update) {
  GraphBuilder& builder = *data.builder;
  if (count == 0) return data;
  const Shape searched = combiner ? data.shape : part(data.shape, 0, depth);
  limitSearch(builder, product(searched) * count);
  if (combiner) {
    const Array totals = builder.reduce(
        computeType(data.type), searched, *combiner, {count}, [&](const Exprs& i, const Exprs& k) {
          return where(names(i, k), update(i, k), identityOf(*combiner, data.type));
        });
    return elementwise({data, totals},
                       [&](const Exprs& x) { return combine(*combiner, x[0], x[1]); });
  }
  const Array winners = builder.reduce(
      Int32, searched, Combiner::Maximum, {count},
      [&](const Exprs& i, const Exprs& k) { return where(names(i, k), cast(k[0], Int32), -1); });
  return builder.map(data.type, data.shape, [&](const Exprs& i) {
    return updatedOrKept(
        winners(part(i, 0, depth)), count, [&](const Exprs& k) { return update(i, k); }, data(i));
  });
}

/// For each position in `sizes`, the last row of `indices` that names it, or -1.
Tensor invert(const Tensor& indices, const Integers& sizes) {
  Tensor winners(Int64, sizes);
  std::fill_n(winners.as<int64_t>().begin(), winners.elements(), -1);
  for (int64_t row = 0, next = 0; next < indices.elements(); ++row) {
    int64_t offset = 0;
    for (int64_t size : sizes) {
      const int64_t index = indices.integerAt(next++);
      if (index < -size || index >= size)
        invalidInput("index {} is out of range for a dimension of {}", index, size);
      offset = offset * size + (index < 0 ? index + size : index);
    }
    winners.as<int64_t>()[offset] = row;
  }
  return winners;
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
  const auto covered = [&](const Exprs& i) {
    Expr inside = boolean(true);
    for (int k = 0; k < data.rank(); ++k)
      inside = k == position ? inside : inside & (i[k] < indices.shape[k]);
    return inside;
  };
  const Positions positions(indices);
  return scatterBySearch(
      data, data.rank(), indices.shape[position], combiner,
      [&](const Exprs& i, const Exprs& k) {
        const Expr target = positions.at(replaced(i, position, k[0]), data.shape[position]);
        return covered(i) & guard(equal(target, i[position]), covered(i));
      },
      [&](const Exprs& i, const Exprs& k) {
        return guard(updates(replaced(i, position, k[0])), covered(i));
      });
}

Array scatterNd(const Array& data, const Array& indices, const Array& updates,
                std::optional<Combiner> combiner) {
  GraphBuilder& builder = *data.builder;
  checkRank(indices, "indices", 1);
  if (!indices.shape.back().integer())
    unsupported("the last dimension of indices {} must be constant", toString(indices.shape));
  const int64_t depth = *indices.shape.back().integer();
  if (depth > data.rank())
    invalidInput("indices {} do not fit data {}", toString(indices.shape), toString(data.shape));
  const Shape rows = without(indices.shape, indices.rank() - 1);
  requireShape(updates, "updates", join(rows, part(data.shape, depth)));
  const auto update = [&](const Exprs& i, const Exprs& k) {
    return updates(join(unflatten(k[0], rows), part(i, depth)));
  };

  // An assignment to a slice is exported with constant indices, which need no search.
  const auto sizes = staticSizes(part(data.shape, 0, depth));
  if (const auto known = builder.constantOf(indices);
      known && known->elements() > 0 && sizes && !combiner) {
    const Array winners = builder.constant(invert(*known, *sizes));
    return builder.map(data.type, data.shape, [&](const Exprs& i) {
      return updatedOrKept(
          winners(part(i, 0, depth)), product(rows), [&](const Exprs& k) { return update(i, k); },
          data(i));
    });
  }
  const Positions positions(indices);
  const auto names = [&](const Exprs& i, const Exprs& k) {
    Expr matches = boolean(true);
    for (int d = 0; d < depth; ++d)
      matches =
          matches & equal(positions.at(join(unflatten(k[0], rows), {d}), data.shape[d]), i[d]);
    return matches;
  };
  return scatterBySearch(data, static_cast<int>(depth), product(rows), combiner, names, update);
}

}  // namespace smalti::ops
