// Scan, Sort and Scatter for a GPU. A row gets as many kernels as the longest in its regime needs.

#include <algorithm>
#include <bit>
#include <cmath>

#include "engine/compiler/passes/restructure/expand_ordering.h"

namespace smalti::internal::engine::parallel {
namespace {

using enum ElementType;
using Count = RoutineBuilder::Count;

/// The candidates that one block sorts.
constexpr int64_t longestRun = 2048;
/// Comparing all the pairs of a row takes fewer instructions than a network up to this length.
constexpr int64_t longestCountedRow = 32;

/// Appends a value that stands for the same nodes as `like`.
ValueId append(Graph& graph, const Value& like, ElementType type, const Shape& shape,
               Definition definition) {
  return graph.add({type, shape, std::move(definition), like.origins});
}

/// Sorts and scatters count with an Int32.
int64_t mostOf(const Expr& size) { return std::min<int64_t>(size.bounds().high, INT32_MAX); }

/// The number of binary digits of `size`.
Expr digitsOf(const Expr& size) {
  Expr digits = 0;
  for (int64_t power = 1; power <= mostOf(size); power *= 2)
    digits = digits + where(size >= power, 1, 0);
  return digits;
}

Expr powerOfTwo(const Expr& exponent) {
  return apply(Op::ShiftLeft, {integerConstant(Int32, 1), cast(exponent, Int32)});
}

/// A binary search at each point: raises `found[point]`, by `digits` binary digits, to the greatest
/// number that passes `test`.
void search(RoutineBuilder& r, const FlatArray& found, const Count& points, const Expr& digits,
            const std::function<Expr(const Expr& point, const Expr& probe)>& test) {
  r.loop(digits, [&](const Expr& step) {
    r.phase(points, [&](const Expr& point) {
      const Expr probe = found[point] + powerOfTwo(digits - 1 - step);
      r.write(found[point], probe, test(point, probe));
    });
  });
}

/// Of each row, the first `kept` items in order of every `span` candidates.
struct Runs {
  Expr rows, length, wanted;
  int64_t span;
  int64_t longest;  ///< No row is longer

  bool isWhole() const { return span >= longest; }
  Expr count() const { return isWhole() ? Expr(1) : ceilDivide(length, span); }
  Expr kept() const { return isWhole() ? wanted : minimum(wanted, span); }
  /// Not positive past the last run.
  Expr sizeOf(const Expr& run) const { return minimum(kept(), length - run * span); }
  Shape shape() const { return {rows, count(), kept()}; }
  /// The last holds positions alone.
  ElementType type() const { return isWhole() ? Int32 : UInt64; }
};

/// A candidate's place is the number of those before it. A row needs no block of its own for that.
Reduce sortByCounting(Graph& graph, const Value& value, const Sort& sort) {
  Shape shape = value.shape;
  shape.back() = sort.candidate.extent();
  Exprs axes = axesOf(shape);
  const Expr own = axes.back(), other = axis(std::ssize(shape), shape.back());
  const auto key = [&](const Expr& position) {
    return substitute(sort.key, {sort.candidate}, {position});
  };
  const Expr precedes = (key(other) < key(own)) | (equal(key(other), key(own)) & (other < own));
  const ValueId places =
      append(graph, value, Int32, shape, Reduce{Combiner::Sum, {other}, cast(precedes, Int32)});
  axes.back() = other;
  const Expr found = equal(graph.at(places, axes), cast(axesOf(value.shape).back(), Int32));
  return {Combiner::Sum, {other}, where(found, cast(other, Int32), 0)};
}

/// One stage of a bitonic network, between those of a thread's items that are `distance` apart.
void compareItems(Exprs& items, size_t distance, const std::function<Expr(size_t)>& descends) {
  for (size_t low = 0; low < items.size(); ++low) {
    if ((low & distance) != 0) continue;
    const Expr first = items[low], second = items[low + distance];
    const Expr stays = equal(second < first, descends(low));
    items[low] = where(stays, first, second);
    items[low + distance] = where(stays, second, first);
  }
}

/// A bitonic network for each run, and for `together` rows in each task. Its level L sorts each 2^L
/// items, by a stage for each of their positions' L bits, from the highest. A thread takes eight
/// items through three stages at a time, so level 5 takes two rounds:
///
///   round   bits of its stages   thread 1 holds the items
///   0       4 3 2                1 5 9 ... 29
///   1       2 1 0                8 9 10 ... 15
RoutineCall sortRuns(const Value& value, const Sort& sort, const Runs& runs, int64_t together) {
  constexpr int bits = 3, held = 1 << bits;
  const Expr longest = minimum(runs.length, runs.span);
  Expr rowThreads = 1;
  for (int64_t power = held; power < runs.span; power *= 2)
    rowThreads = rowThreads + where(longest > power, power / held, 0);
  const Expr most = (rowThreads.integer() ? rowThreads : runs.span / held) * together;
  const Count threads{rowThreads * together, most};
  const Expr levels = digitsOf(maximum(longest - 1, held - 1)) - bits;

  RoutineBuilder r(runs.type(), {ceilDivide(runs.rows, together), runs.count()});
  // A gap after each eight keeps neighbouring threads in different banks.
  const FlatArray padded = r.local(UInt64, most * (held + 1));
  const auto item = [&](const Expr& k) { return padded[k + k / held]; };
  const auto finishLevel = [&](Exprs& items, const Expr& first, const Expr& level) {
    Expr descends = (first & powerOfTwo(level) & cast(rowThreads * held - 1, Int32)) > 0;
    for (size_t distance = held / 2; distance > 0; distance /= 2)
      compareItems(items, distance, [&](size_t) { return descends; });
  };

  const bool alongRows = std::ranges::any_of(collect(sort.key, Op::Load), [&](const Expr& read) {
    const Exprs indices = indicesOf(read);
    return !indices.empty() && contains(indices.back(), sort.candidate);
  });
  r.phase(threads, [&](const Expr& thread) {
    const Expr member = alongRows ? thread / rowThreads : thread % together,
               lane = alongRows ? thread % rowThreads : thread / together;
    const Expr row = r.task(0) * together + member, first = (member * rowThreads + lane) * held;
    Exprs items;
    for (int n = 0; n < held; ++n) {
      const Expr position = r.task(1) * runs.span + n * rowThreads + lane;
      items.push_back(guardedWhere((position < runs.length) & (row < runs.rows),
                                   sortItem(value, sort, row, position),
                                   identityOf(Combiner::Minimum, UInt64)));
    }
    for (size_t size = 2; size < held; size *= 2) {
      for (size_t distance = size / 2; distance > 0; distance /= 2)
        compareItems(items, distance, [&](size_t n) { return boolean((n & size) != 0); });
    }
    finishLevel(items, cast(first, Int32), bits);
    for (int n = 0; n < held; ++n) r.write(item(first + n), items[n]);
  });
  r.loop(levels, [&](const Expr& before) {
    const Expr level = before + bits + 1;
    // The last round may repeat a stage, which changes nothing.
    r.loop({ceilDivide(level, bits), levels + 2}, [&](const Expr& round) {
      r.phase(threads, [&](const Expr& thread) {
        const Expr number = cast(thread, Int32);
        const Expr stride = powerOfTwo(maximum(level - (round + 1) * bits, 0));
        const Expr first = number * held - (number & (stride - 1)) * (held - 1);
        Exprs places;
        const Expr start = checkedIndex(first, longestRun), step = checkedIndex(stride, longestRun);
        for (int n = 0; n < held; ++n) places.push_back(item(start + step * n));
        Exprs items = places;
        finishLevel(items, first, level);
        for (int n = 0; n < held; ++n) r.write(places[n], items[n]);
      });
    });
  });
  r.phase(threads, [&](const Expr& thread) {
    const Expr member = thread / rowThreads, row = r.task(0) * together + member;
    for (int n = 0; n < held; ++n) {
      const Expr k = n * rowThreads + thread % rowThreads;
      r.write(r.result()[flatten(Exprs{row, r.task(1), k}, runs.shape())],
              item(member * rowThreads * held + k),
              (k < runs.sizeOf(r.task(1))) & (row < runs.rows));
    }
  });
  return r.finish();
}

/// An item's place in a merged run is the number of items below it in all the runs that are merged.
RoutineCall mergeRuns(const Graph& graph, ValueId source, const Runs& from, const Runs& to) {
  const int64_t ways = to.span / from.span;
  const int64_t block = std::min<int64_t>(std::bit_ceil<uint64_t>(mostOf(from.kept())), 128);
  RoutineBuilder r(to.type(), {from.rows, from.count(), ceilDivide(from.kept(), block)});
  const Expr &row = r.task(0), &run = r.task(1);
  const auto rankOf = [&](const Expr& k) { return r.task(2) * block + k; };
  const auto exists = [&](const Expr& k) { return rankOf(k) < from.sizeOf(run); };
  const auto item = [&](const Expr& k) {
    return guard(graph.at(source, {row, run, rankOf(k)}), exists(k));
  };
  const auto otherOf = [&](const Expr& pair) { return run / ways * ways + pair / block; };

  const FlatArray below = r.local(Int32, ways * block), items = r.local(UInt64, block);
  r.phase(block, [&](const Expr& k) { r.write(items[k], item(k)); });
  r.phase(ways * block, [&](const Expr& pair) {
    r.write(below[pair], where(equal(otherOf(pair), run), rankOf(pair % block), 0));
  });
  const Expr digits = where(from.count() > 1, digitsOf(from.kept()), 0);
  search(r, below, ways * block, digits, [&](const Expr& pair, const Expr& probe) {
    const Expr other = otherOf(pair);
    const Expr inside =
        (!equal(other, run)) & (probe <= cast(maximum(from.sizeOf(other), 0), Int32));
    const Expr theirs = graph.at(source, {row, other, checkedIndex(probe - 1, from.kept())});
    return inside & (guard(theirs, inside) < items[pair % block]);
  });
  r.phase(block, [&](const Expr& k) {
    Expr rank = below[k];
    for (int64_t way = 1; way < ways; ++way) rank = rank + below[way * block + k];
    const Expr stays = exists(k) & (rank < cast(to.kept(), Int32));
    const Exprs place{row, run / ways, checkedIndex(rank, to.kept(), stays)};
    r.write(r.result()[flatten(place, to.shape())], items[k], stays);
  });
  return r.finish();
}

/// For each batch and each place up to one past the last, the number of `places` below it.
ValueId countBelow(Graph& graph, const Value& like, ValueId places, const Expr& size) {
  constexpr int64_t block = 256;
  const Expr batches = graph[places].shape[0], count = graph[places].shape[1];
  RoutineBuilder r(Int32, {batches, ceilDivide(size + 1, block)});
  const Count points = blockOf(size + 1, block, r.task(1));
  const FlatArray below = r.local(Int32, block);
  r.phase(points, [&](const Expr& k) { r.write(below[k], 0); });
  search(r, below, points, digitsOf(count), [&](const Expr& k, const Expr& probe) {
    const Expr inside = probe <= cast(count, Int32);
    const Expr theirs = graph.at(places, {r.task(0), checkedIndex(probe - 1, count)});
    return inside & (guard(theirs, inside) < cast(r.task(1) * block + k, Int32));
  });
  r.phase(points, [&](const Expr& k) {
    r.write(r.result()[r.task(0) * (size + 1) + r.task(1) * block + k], below[k]);
  });
  return append(graph, like, Int32, {batches, size + 1}, r.finish());
}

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

/// Sorts runs that fit in a block, then merges them up to eight at a time.
Definition expand(Graph& graph, Regime& regime, const Value& value, const Sort& sort) {
  const Expr& length = sort.candidate.extent();
  const int64_t most = mostOf(regime.boundOf(length));
  if (most <= longestCountedRow) return sortByCounting(graph, value, sort);
  const auto longest = static_cast<int64_t>(std::bit_ceil<uint64_t>(most));
  Runs runs{product(std::span(value.shape).first(value.shape.size() - 1)), length,
            value.shape.back(), std::min(longest, longestRun), longest};
  const bool manyRows = regime.reaches(runs.rows * runs.span, 256 * longestRun);
  RoutineCall sorted = sortRuns(value, sort, runs, manyRows ? longestRun / runs.span : 1);
  while (!runs.isWhole()) {
    const ValueId source = append(graph, value, runs.type(), runs.shape(), std::move(sorted));
    const Runs shorter = runs;
    runs.span = std::min(runs.span * 8, longest);
    sorted = mergeRuns(graph, source, shorter, runs);
  }
  return sorted;
}

/// The best k of a row lie in the k blocks whose own best are best. So the top 100 of a million
/// take one pass for 8,192 minima, and then sorts of those and of 12,800 candidates.
std::optional<Map> narrowCandidates(Graph& graph, Regime& regime, const Value& value,
                                    const Sort& sort) {
  const Expr& length = sort.candidate.extent();
  const Shape rows(value.shape.begin(), value.shape.end() - 1);
  const int64_t wanted = value.shape.back().integer().value_or(0),
                most = mostOf(regime.boundOf(length));
  if (wanted == 0 || (most <= longestRun && !regime.reaches(product(rows) * length, 1 << 20)))
    return std::nullopt;
  const int64_t block =
      std::clamp<int64_t>(std::bit_ceil<uint64_t>(std::sqrt(most / wanted)), 8, 256);
  if (wanted * block * 4 > most) return std::nullopt;

  const Exprs row = axesOf(rows);
  const int rank = std::ssize(rows);
  const auto add = [&](ElementType type, const Expr& size, Definition definition) {
    const ValueId id = append(graph, value, type, joined({rows, {size}}), std::move(definition));
    return [&graph, row, id](const Expr& at) { return graph.at(id, joined({row, {at}})); };
  };
  const auto keyAt = [&](const Expr& position) {
    return guardedWhere(position < length, substitute(sort.key, {sort.candidate}, {position}),
                        identityOf(Combiner::Minimum, UInt32));
  };
  const auto sorted = [&](const Expr& count, const Expr& kept,
                          const std::function<Expr(const Expr&)>& key) {
    const Expr candidate = axis(rank + 1, count);
    const auto order = add(Int32, kept, Sort{candidate, key(candidate)});
    return [order, count](const Expr& at) { return checkedIndex(order(at), count); };
  };
  const Expr blocks = ceilDivide(length, block), taken = minimum(blocks, wanted),
             within = axis(rank + 1, block);
  const auto least =
      add(UInt32, blocks,
          Reduce{Combiner::Minimum, {within}, keyAt(axis(rank, blocks) * block + within)});
  const auto best = sorted(blocks, taken, least);
  // Equal keys must keep the order of their positions.
  const auto inOrder = sorted(taken, taken, [&](const Expr& at) { return cast(best(at), UInt32); });
  const auto positionOf = [&](const Expr& at) {
    return best(inOrder(at / block)) * block + at % block;
  };
  const auto winners =
      sorted(taken * block, wanted, [&](const Expr& at) { return keyAt(positionOf(at)); });
  return Map{cast(positionOf(winners(axis(rank, wanted))), Int32)};
}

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
      !regime.reaches(size * minimum(product(slice), 64), 8 * longestRun + 1)) {
    return scatterIntoCopies(graph, value, scatter);
  }
  const Shape table{product(batch), count};
  const Exprs i = axesOf(table);
  const auto placeOf = [&](const Expr& update) {
    return substitute(scatter.place, joined({scatter.batch, {scatter.update}}),
                      joined({unflatten(i[0], batch), {update}}));
  };
  const Expr candidate = axis(2, count);
  const ValueId order = scatter.ordered ? -1
                                        : append(graph, value, Int32, table,
                                                 Sort{candidate, cast(placeOf(candidate), UInt32)});
  const auto updateAt = [&](const Expr& row, const Expr& rank) {
    return scatter.ordered ? rank : checkedIndex(graph.at(order, {row, rank}), count);
  };
  const ValueId places =
      append(graph, value, Int32, table, Map{cast(placeOf(updateAt(i[0], i[1])), Int32)});
  const ValueId below = countBelow(graph, value, places, size);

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
  const Expr ownPlace = checkedIndex(graph.at(places, {own[0], own[1]}), size);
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
