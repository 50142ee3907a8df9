// Scan for a GPU.

#include <algorithm>
#include <bit>

#include "engine/compiler/passes/restructure/expand_ordering.h"

namespace smalti::internal::engine::parallel {
namespace {

/// Only a scan of very many rows is worth a regime for each range of lengths.
int64_t longestRowOf(Regime& regime, const Value& value, const Scan& scan) {
  Shape rows = value.shape;
  rows.erase(rows.begin() + scan.along.id());
  const Expr& length = scan.along.extent();
  const bool bounds = !length.integer() && regime.reaches(product(rows), 4096);
  return mostOf(bounds ? regime.boundOf(length) : length);
}

/// A task takes a piece of a row, tile by tile, starting from the totals of the pieces before it.
/// In a tile, each pass combines four results of the pass before.
Definition scanRows(Graph& graph, Regime& regime, const Value& value, const Scan& scan) {
  constexpr int64_t mostPieces = 1024, manyRows = 256;
  const Combiner combiner = scan.combiner;
  const Expr &length = scan.along.extent(), identity = identityOf(combiner, value.type);
  const Exprs axes = axesOf(value.shape);
  Shape others = value.shape;
  others.erase(others.begin() + scan.along.id());
  const auto indicesAt = [&](const Expr& row, const Expr& position) {
    Exprs indices = unflatten(row, others);
    indices.insert(indices.begin() + scan.along.id(), position);
    return indices;
  };
  const auto element = [&](const Expr& row, const Expr& position) {
    return guardedWhere(position < length, substitute(scan.body, axes, indicesAt(row, position)),
                        identity);
  };
  const int64_t tile =
      std::min<int64_t>(std::bit_ceil<uint64_t>(longestRowOf(regime, value, scan)), 1024);
  const Expr rows = product(others), tiles = ceilDivide(length, tile);
  const bool whole = !regime.reaches(tiles, 5) || regime.reaches(rows, manyRows);
  const Expr pieces = whole ? Expr(1) : minimum(tiles, mostPieces);
  const Expr share = whole ? tiles : ceilDivide(tiles, mostPieces);

  RoutineBuilder r(value.type, {rows, pieces});
  const Expr &row = r.task(0), &piece = r.task(1), carry = r.local(value.type, 1)[0];
  FlatArray from = r.local(value.type, tile), to = r.local(value.type, tile);
  if (whole) {
    r.once([&] { r.write(carry, identity); });
  } else {
    const Exprs i = axesOf({rows, pieces, share * tile});
    const ValueId totals =
        append(graph, value, computeType(value.type), {rows, pieces},
               Reduce{combiner, {i[2]}, element(i[0], i[1] * share * tile + i[2])});
    const auto before = [&](const Expr& k) { return graph.at(totals, {row, k}); };
    r.once([&] { r.write(carry, r.total(combiner, {piece, pieces}, before)); });
  }
  r.loop(share, [&](const Expr& step) {
    const Expr first = (piece * share + step) * tile;
    r.phase(tile, [&](const Expr& k) {
      r.write(from[k], combine(combiner, where(k < 1, carry, identity), element(row, first + k)));
    });
    for (int64_t distance = 1; distance < tile; distance *= 4, std::swap(from, to)) {
      r.phase(tile, [&](const Expr& k) {
        Expr total = from[k];
        for (int64_t back = distance; back < std::min(distance * 4, tile); back += distance)
          total = combine(combiner, where(k >= back, from[maximum(k - back, 0)], identity), total);
        if (distance * 4 < tile) return r.write(to[k], total);
        r.write(r.result()[flatten(indicesAt(row, first + k), value.shape)], total,
                first + k < length);
        r.write(carry, total, equal(k, tile - 1));
      });
    }
  });
  return r.finish();
}

/// A thread takes a short piece of a row, beside the same piece of the rows that lie between its
/// elements. It starts from a scan of the pieces' totals.
Definition scanColumns(Graph& graph, Regime& regime, const Value& value, const Scan& scan) {
  constexpr int64_t piece = 16, block = 256;
  const int along = scan.along.id();
  const Expr &length = scan.along.extent(), identity = identityOf(scan.combiner, value.type);
  Value pieces{computeType(value.type), value.shape, {}, value.origins};
  pieces.shape[along] = ceilDivide(length, piece);
  const Exprs i = axesOf(pieces.shape);
  const auto indicesAt = [&](Exprs at, const Expr& step) {
    at[along] = at[along] * piece + step;
    return at;
  };
  const auto element = [&](const Exprs& at) {
    return guardedWhere(at[along] < length, substitute(scan.body, axesOf(value.shape), at),
                        identity);
  };
  const Expr k = axis(std::ssize(i), piece);
  const ValueId totals = append(graph, value, pieces.type, pieces.shape,
                                Reduce{scan.combiner, {k}, element(indicesAt(i, k))});
  const Scan ofTotals{scan.combiner, i[along], graph.at(totals, i)};
  pieces.definition =
      length.integer() ? Definition(ofTotals) : scanRows(graph, regime, pieces, ofTotals);
  const ValueId running = graph.add(pieces);

  RoutineBuilder r(value.type, {ceilDivide(countOf(i), block)});
  r.promiseToStoreOnce();
  r.phase(blockOf(countOf(i), block, r.task(0)), [&](const Expr& point) {
    const Exprs own = unflatten(r.task(0) * block + point, pieces.shape);
    Exprs before = own;
    before[along] = own[along] - 1;
    Expr total = guardedWhere(own[along] > 0, graph.at(running, before), identity);
    for (int64_t step = 0; step < piece; ++step) {
      const Exprs at = indicesAt(own, step);
      total = combine(scan.combiner, total, element(at));
      r.write(r.result()[flatten(at, value.shape)], total, at[along] < length);
    }
  });
  return r.finish();
}

}  // namespace

Definition expand(Graph& graph, Regime& regime, const Value& value, const Scan& scan) {
  constexpr int64_t shortRow = 32, shortColumn = 4, fewestColumns = 4;
  const Expr& length = scan.along.extent();
  const bool strided =
      regime.reaches(product(std::span(value.shape).subspan(scan.along.id() + 1)), fewestColumns);
  if (strided ? isTrue(length <= shortColumn) : longestRowOf(regime, value, scan) <= shortRow) {
    const Expr k = axis(std::ssize(value.shape), length);
    return Reduce{scan.combiner,
                  {k},
                  where(k <= scan.along, substitute(scan.body, {scan.along}, {k}),
                        identityOf(scan.combiner, value.type))};
  }
  return strided ? scanColumns(graph, regime, value, scan) : scanRows(graph, regime, value, scan);
}

}  // namespace smalti::internal::engine::parallel
