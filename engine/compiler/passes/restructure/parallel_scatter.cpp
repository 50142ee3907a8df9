// Scatter for a GPU, without atomics, so that every run gives the same bits.

#include <algorithm>

#include "engine/compiler/passes/restructure/expand_ordering.h"

namespace smalti::internal::engine::parallel {
namespace {

using enum ElementType;
using Count = RoutineBuilder::Count;

/// The copies of a scatter take at most 128 MB in Float32.
constexpr int64_t mostCopiedElements = 1 << 25;

/// At each point of `axes`, `initial` and the first `count` of the terms along `step`.
struct Updates {
  Exprs axes;
  Expr count, step, term, initial;
};

/// The more updates an element has, its `load`, the fewer elements a task takes: its threads share
/// them.
RoutineCall combineUpdates(ElementType type, Combiner combiner, const Updates& it, double load,
                           bool wideSlices) {
  const int64_t block = load <= 16 ? 256 : load <= 256 || wideSlices ? 32 : 1;
  const Expr elements = countOf(it.axes), &most = it.step.extent();
  RoutineBuilder r(type, {ceilDivide(elements, block)});
  const Count points = blockOf(elements, block, r.task(0));
  const auto at = [&](const Expr& body, const Expr& k, const Expr& step = 0) {
    return substitute(body, joined({it.axes, {it.step}}),
                      joined({unflatten(r.task(0) * block + k, extentsOf(it.axes)), {step}}));
  };
  const Expr longest = r.local(Int32, 1)[0];
  r.once([&] {
    r.write(longest,
            r.total(Combiner::Maximum, points, [&](const Expr& k) { return at(it.count, k); }));
  });
  r.phase(points, [&](const Expr& k) {
    const Expr total = r.total(combiner, {checkedIndex(longest, most + 1), most},
                               [&](const Expr& step) { return at(it.term, k, step); });
    r.write(r.result()[r.task(0) * block + k], combine(combiner, at(it.initial, k), total));
  });
  return r.finish();
}

/// Many updates of few places: each run that one block can sort goes into a copy of its own, and
/// the copies are combined. No runs need merging, and no place is one task's work alone.
Map scatterIntoCopies(Graph& graph, const Value& value, const Scatter& scatter) {
  const ElementType type = computeType(value.type);
  const Expr &count = scatter.update.extent(), identity = identityOf(*scatter.combiner, type);
  const Shape shape = joined({{ceilDivide(count, longestRun)}, value.shape});
  const Exprs axes = axesOf(value.shape), own = axesOf(shape);
  const Expr update = axis(std::ssize(shape), longestRun), position = own[0] * longestRun + update;
  const auto inRun = [&](const Expr& body, const Expr& otherwise) {
    return guardedWhere(position < count,
                        substitute(body, joined({axes, {scatter.update}}),
                                   joined({{own.begin() + 1, own.end()}, {position}})),
                        otherwise);
  };
  const Expr places = maximum(
      countOf({axes.begin() + std::ssize(scatter.batch), axes.end() - std::ssize(scatter.slice)}),
      1);
  const ValueId copies = append(graph, value, type, shape,
                                Scatter{{own.begin(), own.begin() + 1 + std::ssize(scatter.batch)},
                                        {own.end() - std::ssize(scatter.slice), own.end()},
                                        update,
                                        identity,
                                        // The last run's spare updates must not crowd one place.
                                        inRun(scatter.place, update % places),
                                        inRun(scatter.element, identity),
                                        scatter.combiner});
  const Expr copy = axis(std::ssize(axes), shape[0]);
  const ValueId totals =
      append(graph, value, type, value.shape,
             Reduce{*scatter.combiner, {copy}, graph.at(copies, joined({{copy}, axes}))});
  return Map{combine(*scatter.combiner, scatter.initial, graph.at(totals, axes))};
}

}  // namespace

/// Sorts the updates by place, so that each element of the result can find its own and no two
/// threads write one.
Definition expand(Graph& graph, Regime& regime, const Value& value, const Scatter& scatter) {
  const Exprs axes = axesOf(value.shape);
  const Exprs placeAxes(axes.begin() + std::ssize(scatter.batch),
                        axes.end() - std::ssize(scatter.slice));
  const Shape batch = extentsOf(scatter.batch), slice = extentsOf(scatter.slice);
  const Expr size = countOf(placeAxes), count = scatter.update.extent();
  // On an H100, merging a run with the others takes as long as a copy of some 30,000 elements.
  if (scatter.combiner && !scatter.ordered && regime.reaches(count, 8 * longestRun + 1) &&
      !regime.reaches(size * minimum(product(slice), 64), 8 * longestRun + 1) &&
      !regime.reaches(countOf(axes) * (count / longestRun), mostCopiedElements)) {
    return scatterIntoCopies(graph, value, scatter);
  }
  const Shape table{product(batch), count};
  Rows::Element sortedPlace = [&](const Expr& row, const Expr& update) {
    return cast(substitute(scatter.place, joined({scatter.batch, {scatter.update}}),
                           joined({unflatten(row, batch), {update}})),
                UInt32);
  };
  Rows::Element updateAt = [](const Expr&, const Expr& rank) { return rank; };
  if (!scatter.ordered) {
    const int bits = bitsFor(mostOf(regime.boundOf(size)));
    const ValueId items =
        sortItems(graph, regime, value, {table[0], count, count, bits, sortedPlace});
    sortedPlace = [&, items](const Expr& row, const Expr& rank) {
      return keyOf(graph.at(items, {row, 0, rank}));
    };
    updateAt = [&, items](const Expr& row, const Expr& rank) {
      return checkedIndex(positionOf(graph.at(items, {row, 0, rank})), count);
    };
  }
  const ValueId below = countBelow(
      graph, value, table[0], size, mostOf(regime.boundOf(count)),
      [&](const Expr&) { return table[1]; }, sortedPlace);

  // These are over the value's axes.
  const Expr row = flatten(scatter.batch, batch), place = flatten(placeAxes, extentsOf(placeAxes));
  const Expr begin = graph.at(below, {row, place}), end = graph.at(below, {row, place + 1});
  const auto element = [&](const Expr& rank) {
    return substitute(scatter.element, {scatter.update},
                      {updateAt(row, checkedIndex(rank, count))});
  };
  if (!scatter.combiner) return Map{guardedWhere(begin < end, element(end - 1), scatter.initial)};

  const Expr identity = identityOf(*scatter.combiner, value.type),
             rank = begin + cast(scatter.update, Int32);
  const Updates runs{axes, end - begin, scatter.update,
                     guardedWhere(rank < end, element(rank), identity), scatter.initial};
  const double load = static_cast<double>(regime.magnitudeOf(count)) /
                      static_cast<double>(std::max<int64_t>(regime.magnitudeOf(size), 1));
  const bool wide = regime.reaches(product(slice), 32);
  if (load > 0.25) return combineUpdates(value.type, *scatter.combiner, runs, load, wide);

  // Most elements have none. So only the first update of each place combines, and the rest is a
  // copy.
  const Exprs own = axesOf(joined({table, slice}));
  const Expr ownPlace = checkedIndex(sortedPlace(own[0], own[1]), size);
  const Expr step = axis(std::max(std::ssize(own), std::ssize(axes)), count);
  const auto moved = [&](const Expr& body) {
    return substitute(body, joined({scatter.batch, placeAxes, scatter.slice, {scatter.update}}),
                      joined({unflatten(own[0], batch),
                              unflatten(ownPlace, extentsOf(placeAxes)),
                              {own.begin() + 2, own.end()},
                              {step}}));
  };
  const Expr leads = equal(moved(begin), cast(own[1], Int32));
  const Updates firsts{own, where(leads, moved(runs.count), 0), step,
                       guardedWhere(leads, moved(runs.term), identity), identity};
  const ElementType type = computeType(value.type);
  const ValueId totals = append(graph, value, type, extentsOf(own),
                                combineUpdates(type, *scatter.combiner, firsts, load, wide));
  const Expr total = graph.at(totals, joined({{row, checkedIndex(begin, count)}, scatter.slice}));
  return Map{where(begin < end,
                   combine(*scatter.combiner, scatter.initial, guard(total, begin < end)),
                   scatter.initial)};
}

}  // namespace smalti::internal::engine::parallel
