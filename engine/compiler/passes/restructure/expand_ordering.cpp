// The pass, and the algorithms for a CPU.

#include "engine/compiler/passes/restructure/expand_ordering.h"

#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {

using enum ElementType;

Expr sortItem(const Value& value, const Sort& sort, const Expr& row, const Expr& position) {
  const Exprs rows = axesOf({value.shape.begin(), value.shape.end() - 1});
  const Expr key = substitute(sort.key, joined({rows, {sort.candidate}}),
                              joined({unflatten(row, extentsOf(rows)), {position}}));
  return apply(Op::ShiftLeft, {cast(key, UInt64), 32}) | cast(position, UInt64);
}

RoutineBuilder::Count blockOf(const Expr& total, int64_t size, const Expr& block) {
  if (knownMultiple(total) % size == 0) return size;
  return {minimum(size, total - block * size), minimum(size, total)};
}

namespace sequential {
namespace {

/// Keeps the best so far in order. Most candidates cost one comparison.
Definition sortByInsertion(const Value& value, const Sort& sort, const Expr& rows) {
  const Expr& kept = value.shape.back();
  RoutineBuilder r(Int32, {rows});
  // best[0] is below every item.
  const FlatArray best = r.local(UInt64, kept + 1), next = r.local(UInt64, kept);
  r.phase(kept + 1, [&](const Expr& k) {
    r.write(best[k], where(k > 0, identityOf(Combiner::Minimum, UInt64), 0));
  });
  r.loop(sort.candidate.extent(), [&](const Expr& position) {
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

/// Four counting sorts, by the key's bytes from the lowest up. Candidates with the largest key,
/// which is how those that do not matter are marked, are set aside first.
Definition sortByDigits(const Value& value, const Sort& sort, const Expr& rows) {
  constexpr int digits = 256;
  const Expr &length = sort.candidate.extent(), &kept = value.shape.back();
  RoutineBuilder r(Int32, {rows});
  const FlatArray items = r.local(UInt64, length * 2), places = r.local(Int32, digits);
  const Expr placed = r.local(Int32, 1)[0];
  const FlatArray aside = r.local(Int32, length);
  const Expr taken = r.local(Int32, 1)[0];
  r.once([&] { r.write(taken, 0); });
  r.loop(length, [&](const Expr& k) {
    r.once([&] {
      const Expr item = sortItem(value, sort, r.task(0), k), next = checkedIndex(taken, length);
      r.write(items[next], item);
      r.write(aside[k - next], k);
      r.write(taken, taken + cast(apply(Op::ShiftRight, {item, 32}) < UINT32_MAX, Int32));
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
  r.phase({maximum(kept - count, 0), kept},
          [&](const Expr& k) { r.write(result(count + k), aside[k]); });
  return r.finish();
}

}  // namespace

Definition expand(const Value& value, const Scan& scan) {
  constexpr int64_t block = 256;
  const Exprs axes = axesOf(value.shape);
  const Shape outer(value.shape.begin(), value.shape.begin() + scan.along.id());
  const Shape inner(value.shape.begin() + scan.along.id() + 1, value.shape.end());
  RoutineBuilder r(value.type, {product(outer), ceilDivide(product(inner), block)});
  const auto columns = blockOf(product(inner), block, r.task(1));
  const FlatArray totals = r.local(value.type, columns.most);
  r.phase(columns,
          [&](const Expr& k) { r.write(totals[k], identityOf(scan.combiner, value.type)); });
  r.loop(scan.along.extent(), [&](const Expr& position) {
    r.phase(columns, [&](const Expr& k) {
      const Exprs at = joined(
          {unflatten(r.task(0), outer), {position}, unflatten(r.task(1) * block + k, inner)});
      const Expr total = combine(scan.combiner, totals[k], substitute(scan.body, axes, at));
      r.write(totals[k], total);
      r.write(r.result()[flatten(at, value.shape)], total);
    });
  });
  return r.finish();
}

Definition expand(const Value& value, const Sort& sort) {
  const Expr rows = product(std::span(value.shape).first(value.shape.size() - 1));
  const Expr& kept = value.shape.back();
  // An insertion costs in proportion to `kept`, and of random rows only the start has many.
  const bool few =
      isTrue(kept <= 64) || (isTrue(kept <= 512) && !isTrue(sort.candidate.extent() < kept * 32));
  return few ? sortByInsertion(value, sort, rows) : sortByDigits(value, sort, rows);
}

Definition expand(const Value& value, const Scatter& scatter) {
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

void expandOrdering(Graph& graph, const Arithmetic& arithmetic) {
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    if (!is<Scan>(graph[id]) && !is<Sort>(graph[id]) && !is<Scatter>(graph[id])) continue;
    const Value value = graph[id];
    const auto expand = [&](const auto* primitive) {
      if (!primitive) return;
      Definition expanded = arithmetic.mmaUnits ? parallel::expand(graph, value, *primitive)
                                                : sequential::expand(value, *primitive);
      graph[id].definition = std::move(expanded);
    };
    expand(std::get_if<Scan>(&value.definition));
    expand(std::get_if<Sort>(&value.definition));
    expand(std::get_if<Scatter>(&value.definition));
  }
}

}  // namespace smalti::internal::engine
