// The pass, and the algorithms for a CPU.

#include "engine/compiler/passes/restructure/expand_ordering.h"

#include <algorithm>
#include <cmath>

#include "engine/compiler/passes/analysis/memory_order.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {

using enum ElementType;

Expr sortKey(const Value& value, const Sort& sort, const Expr& row, const Expr& position) {
  const Exprs rows = axesOf({value.shape.begin(), value.shape.end() - 1});
  return substitute(sort.key, joined({rows, {sort.candidate}}),
                    joined({unflatten(row, extentsOf(rows)), {position}}));
}

Expr itemOf(const Expr& key, const Expr& position) {
  return apply(Op::ShiftLeft, {cast(key, UInt64), 32}) | cast(position, UInt64);
}

Expr keyOf(const Expr& item) { return cast(apply(Op::ShiftRight, {item, 32}), UInt32); }

Expr positionOf(const Expr& item) { return cast(item, UInt32); }

RoutineBuilder::Count blockOf(const Expr& total, int64_t size, const Expr& block) {
  if (knownMultiple(total) % size == 0) return size;
  return {minimum(size, total - block * size), minimum(size, total)};
}

namespace {

/// A Reduce for each of the kept, which finds the least item above the one before.
Map selectInTurn(Graph& graph, const Value& value, const Sort& sort) {
  const Shape rows(value.shape.begin(), value.shape.end() - 1);
  const Expr item = itemOf(sort.key, sort.candidate), rank = axesOf(value.shape).back();
  Expr found, result;
  for (int64_t number = 0; number < *rank.extent().integer(); ++number) {
    const Expr term =
        number == 0 ? item : where(found < item, item, identityOf(Combiner::Minimum, UInt64));
    const Reduce least{Combiner::Minimum, {sort.candidate}, term};
    found = graph.at(append(graph, value, UInt64, rows, least), axesOf(rows));
    result = number == 0 ? found : where(rank < number, result, found);
  }
  return {cast(result, Int32)};
}

}  // namespace

namespace sequential {
namespace {

Expr sortItem(const Value& value, const Sort& sort, const Expr& row, const Expr& position) {
  return itemOf(sortKey(value, sort, row, position), position);
}

constexpr int64_t candidateBlock = 32;
/// An insertion costs in proportion to those kept, and a sort by digits a few microseconds at
/// least.
constexpr int64_t mostInserted = 16;

/// What earlier kernels have found out about a row of a Sort, if anything.
struct Survey {
  std::function<Expr(const Expr& row, const Expr& block)> least;  ///< Of each whole block's keys
  std::function<Expr(const Expr& row)> bound;  ///< A key that none of the kept exceeds
};

/// Calls `body` on the position of each candidate. A block whose keys all exceed `bound`, which a
/// few vector instructions show, is left out, or given whole to `otherwise` by its first position.
void forEachCandidate(RoutineBuilder& r, const Value& value, const Sort& sort, const Survey& survey,
                      const Expr& bound, const RoutineBuilder::Body& body,
                      const RoutineBuilder::Body& otherwise = {}) {
  const Expr& length = sort.candidate.extent();
  if (isTrue(length <= 4 * candidateBlock)) return r.loop(length, body);
  const Expr least = r.local(UInt32, 1)[0], blocks = length / candidateBlock;
  r.loop(blocks, [&](const Expr& block) {
    const Expr first = block * candidateBlock;
    const auto key = [&](const Expr& k) { return sortKey(value, sort, r.task(0), first + k); };
    r.once([&] {
      r.write(least, survey.least ? survey.least(r.task(0), block)
                                  : r.total(Combiner::Minimum, candidateBlock, key));
    });
    if (otherwise) r.when(least > bound, [&] { otherwise(first); });
    r.when(least <= bound,
           [&] { r.loop(candidateBlock, [&](const Expr& k) { body(first + k); }); });
  });
  r.loop({length % candidateBlock, candidateBlock - 1},
         [&](const Expr& k) { body(blocks * candidateBlock + k); });
}

/// A key that none of the kept exceeds: the largest among the least keys of `kept` groups. Of
/// random keys, about kept * ln(kept) lie below it.
Expr boundOfKept(RoutineBuilder& r, const Value& value, const Sort& sort) {
  const Expr &length = sort.candidate.extent(), &kept = value.shape.back();
  Expr largest = identityOf(Combiner::Minimum, UInt32);
  if (isTrue(length < kept * 8) || kept == length) return largest;
  const FlatArray least = r.local(UInt32, kept);
  const Expr bound = r.local(UInt32, 1)[0];
  r.phase(kept, [&](const Expr& k) { r.write(least[k], largest); });
  r.loop({length / maximum(kept, 1), length}, [&](const Expr& step) {
    r.phase(kept, [&](const Expr& k) {
      r.write(least[k], minimum(least[k], sortKey(value, sort, r.task(0), step * kept + k)));
    });
  });
  r.once([&] {
    r.write(bound, r.total(Combiner::Maximum, kept, [&](const Expr& k) { return least[k]; }));
  });
  return bound;
}

/// Keeps the best so far in order. Most candidates cost one comparison.
Definition sortByInsertion(const Value& value, const Sort& sort, const Survey& survey,
                           const Expr& rows) {
  const Expr& kept = value.shape.back();
  RoutineBuilder r(Int32, {rows});
  // best[0] is below every item.
  const FlatArray best = r.local(UInt64, kept + 1), next = r.local(UInt64, kept);
  r.phase(kept + 1, [&](const Expr& k) {
    r.write(best[k], where(k > 0, identityOf(Combiner::Minimum, UInt64), 0));
  });
  const Expr bound =
      survey.bound ? minimum(keyOf(best[kept]), survey.bound(r.task(0))) : keyOf(best[kept]);
  forEachCandidate(r, value, sort, survey, bound, [&](const Expr& position) {
    const Expr item = sortItem(value, sort, r.task(0), position);
    r.when(item < best[kept], [&] {
      r.phase(kept, [&](const Expr& k) {
        r.write(next[k], minimum(best[k + 1], maximum(best[k], item)));
      });
      r.phase(kept, [&](const Expr& k) { r.write(best[k + 1], next[k]); });
    });
  });
  r.phase(kept, [&](const Expr& k) { r.write(r.result()[r.task(0) * kept + k], best[k + 1]); });
  return r.finish();
}

/// Four counting sorts, by the key's bytes from the lowest up, of the candidates that may be kept.
/// Those with the largest key, which is how those that do not matter are marked, follow unsorted.
Definition sortByDigits(const Value& value, const Sort& sort, const Survey& survey,
                        const Expr& rows) {
  constexpr int digits = 256;
  const Expr &length = sort.candidate.extent(), &kept = value.shape.back();
  RoutineBuilder r(Int32, {rows});
  const FlatArray items = r.local(UInt64, length * 2), places = r.local(Int32, digits);
  const Expr placed = r.local(Int32, 1)[0];
  const Expr taken = r.local(Int32, 1)[0];
  const Expr bound =
      minimum(survey.bound ? survey.bound(r.task(0)) : boundOfKept(r, value, sort), UINT32_MAX - 1);
  r.once([&] { r.write(taken, 0); });
  forEachCandidate(r, value, sort, survey, bound, [&](const Expr& k) {
    r.once([&] {
      const Expr item = sortItem(value, sort, r.task(0), k);
      r.write(items[checkedIndex(taken, length)], item);
      r.write(taken, taken + cast(keyOf(item) <= bound, Int32));
    });
  });
  const Expr count = checkedIndex(taken, length + 1);
  r.loop(4, [&](const Expr& pass) {
    const auto forEachItem = [&](const std::function<void(const Expr&, const Expr&)>& body) {
      r.loop({count, length}, [&](const Expr& k) {
        r.once([&] {
          const Expr item = items[pass % 2 * length + k];
          const Expr shifted = apply(Op::ShiftRight, {item, cast(pass * 8 + 32, UInt64)});
          const Expr place = places[checkedIndex(cast(shifted, UInt8), digits)];
          r.write(place, place + 1);
          body(item, place);
        });
      });
    };
    r.phase(digits, [&](const Expr& digit) { r.write(places[digit], 0); });
    forEachItem([](const Expr&, const Expr&) {});
    r.once([&] { r.write(placed, 0); });
    r.loop(digits, [&](const Expr& digit) {
      r.once([&] {
        r.write(places[digit], placed);
        r.write(placed, placed + places[digit]);
      });
    });
    forEachItem([&](const Expr& item, const Expr& place) {
      r.write(items[(1 - pass % 2) * length + checkedIndex(place, length)], item);
    });
  });
  const auto result = [&](const Expr& k) { return r.result()[r.task(0) * kept + k]; };
  r.phase({minimum(count, kept), kept}, [&](const Expr& k) { r.write(result(k), items[k]); });
  const Expr next = checkedIndex(placed, length + 1);
  const auto appendIfLast = [&](const Expr& k) {
    r.once([&] {
      const Expr isLast = equal(sortKey(value, sort, r.task(0), k), UINT32_MAX);
      r.write(result(next), k, isLast & (next < kept));
      r.write(placed, placed + cast(isLast, Int32));
    });
  };
  const auto appendBlock = [&](const Expr& first) {
    r.phase(candidateBlock,
            [&](const Expr& k) { r.write(result(next + k), first + k, next + k < kept); });
    r.once([&] { r.write(placed, placed + candidateBlock); });
  };
  r.when(count < kept, [&] {
    r.once([&] { r.write(placed, taken); });
    forEachCandidate(r, value, sort, survey, integerConstant(UInt32, UINT32_MAX - 1), appendIfLast,
                     appendBlock);
  });
  return r.finish();
}

Definition sortRows(const Value& value, const Sort& sort, const Survey& survey) {
  const Expr rows = product(std::span(value.shape).first(value.shape.size() - 1));
  const Expr& kept = value.shape.back();
  const bool few = isTrue(kept <= mostInserted) ||
                   (isTrue(kept <= 4 * mostInserted) && isTrue(sort.candidate.extent() < 1024));
  return few ? sortByInsertion(value, sort, survey, rows) : sortByDigits(value, sort, survey, rows);
}

/// Of the least keys of the blocks, the one of the last rank that is kept is a bound.
Survey surveyBlocks(Graph& graph, const Value& value, const Sort& sort) {
  const Shape rows(value.shape.begin(), value.shape.end() - 1);
  const Expr blocks = sort.candidate.extent() / candidateBlock, &kept = value.shape.back();
  const auto add = [&](ElementType type, const Expr& size, Definition definition) {
    const ValueId id = append(graph, value, type, joined({rows, {size}}), std::move(definition));
    return [&graph, rows, id](const Expr& row, const Expr& at) {
      return graph.at(id, joined({unflatten(row, rows), {at}}));
    };
  };
  const int rank = std::ssize(rows);
  const Expr row = flat(axesOf(rows)), within = axis(rank + 1, candidateBlock);
  const Expr key =
      substitute(sort.key, {sort.candidate}, {axis(rank, blocks) * candidateBlock + within});
  const auto least = add(UInt32, blocks, Reduce{Combiner::Minimum, {within}, key});
  const Expr block = axis(rank + 1, blocks);
  const auto order = add(Int32, minimum(blocks, kept), Sort{block, least(row, block)});
  const auto bound =
      add(UInt32, 1,
          Map{guardedWhere(kept <= blocks, least(row, checkedIndex(order(row, kept - 1), blocks)),
                           identityOf(Combiner::Minimum, UInt32))});
  return {least, [bound](const Expr& at) { return bound(at, 0); }};
}

}  // namespace

std::optional<Definition> narrowCandidates(Graph& graph, Regime& regime, const Value& value,
                                           const Sort& sort) {
  // A pass over keys that lie across the rows takes about a sixth of the time of one along them.
  constexpr int64_t mostPasses = 6;
  // With fewer blocks for each key that is kept, most of them would be read again.
  constexpr int64_t fewestBlocksPerKept = 3;
  const int64_t kept = value.shape.back().integer().value_or(0);
  const Expr read = largestLoad(graph, sort.key);
  if (kept == 0 || !read.defined()) return std::nullopt;
  const Exprs rows = varying(axesOf({value.shape.begin(), value.shape.end() - 1}));
  const bool liesAcross =
      inMemoryOrder(joined({rows, {sort.candidate}}), graph[read.id()], indicesOf(read)).back() !=
      sort.candidate;
  if (liesAcross && kept <= mostPasses) return selectInTurn(graph, value, sort);
  // Insertion reads a row only once as it is.
  if ((!liesAcross && kept <= mostInserted) ||
      !regime.reaches(sort.candidate.extent(), fewestBlocksPerKept * kept * candidateBlock)) {
    return std::nullopt;
  }
  return sortRows(value, sort, surveyBlocks(graph, value, sort));
}

Definition expand(const Value& value, const Scan& scan, const Arithmetic& arithmetic) {
  const int threads = arithmetic.processors;
  constexpr double vector = 16, narrowest = 256, widest = 4096;
  const Exprs axes = axesOf(value.shape);
  const Shape outer(value.shape.begin(), value.shape.begin() + scan.along.id());
  const Shape inner(value.shape.begin() + scan.along.id() + 1, value.shape.end());
  // The hardware prefetches long runs best, so columns are only split to give each thread some.
  const double width = typicalSize(product(inner)),
               parts = std::ceil(threads / std::max<double>(product(outer).bounds().low, 1));
  const int64_t block = std::clamp(std::ceil(width / parts / vector) * vector, narrowest, widest);
  RoutineBuilder r(value.type, {product(outer), ceilDivide(product(inner), block)});
  const auto columns = blockOf(product(inner), block, r.task(1));
  const auto placeOf = [&](const Expr& position, const Expr& k) {
    return joined(
        {unflatten(r.task(0), outer), {position}, unflatten(r.task(1) * block + k, inner)});
  };
  const auto resultAt = [&](const Exprs& at) { return r.result()[flatten(at, value.shape)]; };
  const auto plusTerm = [&](const Expr& total, const Exprs& at) {
    return combine(scan.combiner, total, substitute(scan.body, axes, at));
  };
  const Expr identity = identityOf(scan.combiner, value.type);
  // Wide rows add to the row before, which saves a store, unless that has been rounded to 16 bits.
  // Narrow totals stay in a register.
  if (width > vector && computeType(value.type) == value.type) {
    r.loop(scan.along.extent(), [&](const Expr& position) {
      for (const bool isFirst : {true, false}) {
        r.when(isFirst ? position < 1 : position > 0, [&] {
          r.phase(columns, [&](const Expr& k) {
            const Exprs at = placeOf(position, k);
            r.write(resultAt(at),
                    plusTerm(isFirst ? identity : resultAt(placeOf(position - 1, k)), at));
          });
        });
      }
    });
    return r.finish();
  }
  const FlatArray totals = r.local(value.type, columns.most);
  r.phase(columns, [&](const Expr& k) { r.write(totals[k], identity); });
  r.loop(scan.along.extent(), [&](const Expr& position) {
    r.phase(columns, [&](const Expr& k) {
      const Expr total = plusTerm(totals[k], placeOf(position, k));
      r.write(totals[k], total);
      r.write(resultAt(placeOf(position, k)), total);
    });
  });
  return r.finish();
}

Definition expand(const Value& value, const Sort& sort, const Arithmetic&) {
  return sortRows(value, sort, {});
}

Definition expand(const Value& value, const Scatter& scatter, const Arithmetic&) {
  const Exprs axes = axesOf(value.shape);
  const Shape rest(value.shape.begin() + std::ssize(scatter.batch), value.shape.end());
  const Shape slice = extentsOf(scatter.slice);
  RoutineBuilder r(value.type, extentsOf(scatter.batch));
  const Expr first = flatten(r.tasks(), extentsOf(scatter.batch)) * product(rest);
  r.phase(product(rest), [&](const Expr& k) {
    r.write(r.result()[first + k],
            substitute(scatter.initial, axes, joined({r.tasks(), unflatten(k, rest)})));
  });
  r.loop(scatter.update.extent(), [&](const Expr& update) {
    r.phase(product(slice), [&](const Expr& k) {
      const auto placed = [&](const Expr& body) {
        return substitute(body, joined({scatter.batch, {scatter.update}, scatter.slice}),
                          joined({r.tasks(), {update}, unflatten(k, slice)}));
      };
      const Expr target = r.result()[first + placed(scatter.place) * product(slice) + k];
      const Expr element = placed(scatter.element);
      r.write(target, scatter.combiner ? combine(*scatter.combiner, target, element) : element);
    });
  });
  return r.finish();
}

}  // namespace sequential

void expandOrdering(Graph& graph, const Arithmetic& arithmetic, Regime& regime) {
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    if (!is<Sort>(graph[id]) || graph[id].shape.back() == 1) continue;
    const Value value = graph[id];
    const Sort& sort = std::get<Sort>(value.definition);
    std::optional<Definition> narrowed =
        arithmetic.mmaUnits ? parallel::narrowCandidates(graph, regime, value, sort)
                            : sequential::narrowCandidates(graph, regime, value, sort);
    if (narrowed) graph[id].definition = std::move(*narrowed);
  }
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    if (!is<Scan>(graph[id]) && !is<Sort>(graph[id]) && !is<Scatter>(graph[id])) continue;
    const Value value = graph[id];
    if (const auto* sort = std::get_if<Sort>(&value.definition); sort && value.shape.back() == 1) {
      Map least = selectInTurn(graph, value, *sort);
      graph[id].definition = std::move(least);
      continue;
    }
    const auto expand = [&](const auto* primitive) {
      if (!primitive) return;
      Definition expanded = arithmetic.mmaUnits ? parallel::expand(graph, regime, value, *primitive)
                                                : sequential::expand(value, *primitive, arithmetic);
      graph[id].definition = std::move(expanded);
    };
    expand(std::get_if<Scan>(&value.definition));
    expand(std::get_if<Sort>(&value.definition));
    expand(std::get_if<Scatter>(&value.definition));
  }
}

}  // namespace smalti::internal::engine
