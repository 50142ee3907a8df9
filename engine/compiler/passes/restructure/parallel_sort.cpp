// Sort for a GPU. One block sorts a run of up to 2,048 items. Longer rows have their runs merged,
// or are radix sorted. A row gets as many kernels as the longest in its regime needs.

#include <algorithm>
#include <bit>
#include <cmath>

#include "engine/compiler/passes/restructure/expand_ordering.h"

namespace smalti::internal::engine::parallel {
namespace {

using enum ElementType;
using Count = RoutineBuilder::Count;

/// Comparing all the pairs of a row has less latency than a network up to the first length, and
/// takes fewer instructions up to the second.
constexpr int64_t longestCountedRow = 32, longestOfManyCountedRows = 8;
constexpr int64_t mostMerged = 8;
/// A radix pass takes five kernels, which is too many for fewer items.
constexpr int64_t fewestRadixItems = 1 << 18;
/// With a longer digit, a run would have more counts than items.
constexpr int longestDigit = 11;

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

/// A binary search: how many of the first `count` positions pass `test`, which holds for a prefix
/// of them. `count` is at most `most`.
Expr prefixLength(const Expr& count, int64_t most, const std::function<Expr(const Expr&)>& test) {
  // The loads are masked before a probe is put in, which holds those of all the earlier probes.
  const Expr position = axis(-1, 2 * most), inside = position < count;
  const Expr passes = inside & guard(test(position), inside);
  Expr found = 0;
  for (auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(most)); step > 0; step /= 2)
    found = where(substitute(passes, {position}, {found + step - 1}), found + step, found);
  return found;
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
};

/// An item's place is the number of those before it. A row needs no block of its own for that.
Reduce sortByCounting(Graph& graph, const Value& like, const Rows& it) {
  const Exprs i = axesOf({it.count, 1, it.length, it.length});
  const Expr &row = i[0], &own = i[2], &other = i[3], found = axesOf({1, 1, it.wanted})[2];
  // Each is read by all the others of its row, and may take several loads to find.
  const ValueId keys = append(graph, like, UInt32, {it.count, 1, it.length}, Map{it.key(row, own)});
  const auto item = [&](const Expr& k) { return itemOf(graph.at(keys, {row, 0, k}), k); };
  const ValueId places =
      append(graph, like, Int32, {it.count, 1, it.length},
             Reduce{Combiner::Sum, {other}, cast(item(other) < item(own), Int32)});
  return {Combiner::Sum,
          {other},
          where(equal(graph.at(places, {row, 0, other}), cast(found, Int32)), item(other), 0)};
}

/// One stage of a bitonic network, between those of a thread's items that are `distance` apart.
/// Those whose number has the bit `descending` are put in the opposite order.
void compareItems(Exprs& items, size_t distance, size_t descending = 0) {
  for (size_t low = 0; low < items.size(); ++low) {
    if ((low & distance) != 0) continue;
    const Expr first = items[low], second = items[low + distance];
    items[low] = minimum(first, second);
    items[low + distance] = maximum(first, second);
    if ((low & descending) != 0) std::swap(items[low], items[low + distance]);
  }
}

/// A bitonic network for each run, and for several rows in each task if they are short and many.
/// Its level L sorts each 2^L items, by a stage for each of their positions' L bits, from the
/// highest. A thread takes eight items through three stages at a time, so level 5 takes two rounds:
///
///   round   bits of its stages   thread 1 holds the items
///   0       4 3 2                1 5 9 ... 29
///   1       2 1 0                8 9 10 ... 15
///
/// Where they must descend, the thread holds them in reverse.
RoutineCall sortRuns(Regime& regime, const Rows& it, const Runs& runs) {
  constexpr int bits = 3, held = 1 << bits;
  const int64_t together =
      regime.reaches(runs.rows * runs.span, 256 * longestRun) ? longestRun / runs.span : 1;
  const Expr longest = minimum(runs.length, runs.span);
  Expr rowThreads = 1;
  for (int64_t power = held; power < runs.span; power *= 2)
    rowThreads = rowThreads + where(longest > power, power / held, 0);
  const Expr most = (rowThreads.integer() ? rowThreads : runs.span / held) * together;
  const Count threads{rowThreads * together, most};
  const Expr levels = digitsOf(maximum(longest - 1, held - 1)) - bits;
  // Here an item has its position in the run. In 32 bits, a comparison takes a third of the time.
  const int shift = std::countr_zero<uint64_t>(runs.span);
  const ElementType type = it.bits + shift <= 32 ? UInt32 : UInt64;

  RoutineBuilder r(UInt64, {ceilDivide(runs.rows, together), runs.count()});
  const Expr start = r.task(1) * runs.span;
  // A gap after each eight keeps neighbouring threads in different banks.
  const FlatArray padded = r.local(type, most * (held + 1));
  const auto spaced = [&](const Expr& k) { return k + k / held; };
  const auto placesOf = [&](const Expr& first, const Expr& step, const Expr& level) {
    const Expr descends =
        (cast(first, Int32) & powerOfTwo(level) & cast(rowThreads * held - 1, Int32)) > 0;
    Exprs places;
    for (int n = 0; n < held; ++n) {
      places.push_back(
          padded[spaced(first) + where(descends, spaced(step * (held - 1 - n)), spaced(step * n))]);
    }
    return places;
  };
  const auto finishLevel = [&](Exprs items, const Exprs& places) {
    for (size_t distance = held / 2; distance > 0; distance /= 2) compareItems(items, distance);
    for (int n = 0; n < held; ++n) r.write(places[n], items[n]);
  };

  const Exprs probe = axesOf({it.count, it.length});
  const bool alongRows =
      std::ranges::any_of(collect(it.key(probe[0], probe[1]), Op::Load), [&](const Expr& read) {
        const Exprs indices = indicesOf(read);
        return !indices.empty() && contains(indices.back(), probe[1]);
      });
  r.phase(threads, [&](const Expr& thread) {
    const Expr member = alongRows ? thread / rowThreads : thread % together,
               lane = alongRows ? thread % rowThreads : thread / together;
    const Expr row = r.task(0) * together + member;
    Exprs items;
    for (int n = 0; n < held; ++n) {
      const Expr k = n * rowThreads + lane;
      items.push_back(guardedWhere(
          (start + k < runs.length) & (row < runs.rows),
          apply(Op::ShiftLeft, {cast(it.key(row, start + k), type), shift}) | cast(k, type),
          identityOf(Combiner::Minimum, type)));
    }
    for (size_t size = 2; size < held; size *= 2) {
      for (size_t distance = size / 2; distance > 0; distance /= 2)
        compareItems(items, distance, size);
    }
    finishLevel(items, placesOf((member * rowThreads + lane) * held, 1, bits));
  });
  r.loop(levels, [&](const Expr& before) {
    const Expr level = before + bits + 1;
    // The last round may repeat a stage, which changes nothing.
    r.loop({ceilDivide(level, bits), levels + 2}, [&](const Expr& round) {
      r.phase(threads, [&](const Expr& thread) {
        const Expr number = cast(thread, Int32);
        const Expr stride = powerOfTwo(maximum(level - (round + 1) * bits, 0));
        const Expr first = number * held - (number & (stride - 1)) * (held - 1);
        // The mask changes nothing, but lets the compiler drop the check.
        const auto indexOf = [](const Expr& it) {
          return checkedIndex(it & (longestRun - 1), longestRun);
        };
        const Exprs places = placesOf(indexOf(first), indexOf(stride), level);
        finishLevel(places, places);
      });
    });
  });
  r.phase(threads, [&](const Expr& thread) {
    const Expr member = thread / rowThreads, row = r.task(0) * together + member;
    for (int n = 0; n < held; ++n) {
      const Expr k = n * rowThreads + thread % rowThreads;
      const Expr item = padded[spaced(member * rowThreads * held + k)];
      r.write(r.result()[flatten(Exprs{row, r.task(1), k}, runs.shape())],
              itemOf(apply(Op::ShiftRight, {item, shift}),
                     cast(item & (runs.span - 1), UInt32) + cast(start, UInt32)),
              (k < runs.sizeOf(r.task(1))) & (row < runs.rows));
    }
  });
  return r.finish();
}

/// An item's place in a merged run is the number of items below it in all the runs that are merged.
RoutineCall mergeRuns(const Graph& graph, Regime& regime, ValueId source, const Runs& from,
                      const Runs& to) {
  const int64_t ways = to.span / from.span, longest = mostOf(from.kept());
  const int64_t block = std::min<int64_t>(std::bit_ceil<uint64_t>(longest), 128);
  RoutineBuilder r(UInt64, {from.rows, from.count(), ceilDivide(from.kept(), block)});
  const Expr &row = r.task(0), &run = r.task(1), firstRun = run / ways * ways;
  // A fixed count lets a thread search all the other runs at once, which suits few items.
  const bool many = regime.reaches(from.rows * from.count() * from.kept(), fewestRadixItems);
  const Expr most = minimum(from.count(), ways).bounds().high - 1;
  const Count others = many ? Count(minimum(from.count() - firstRun - 1, most), most) : Count(most);
  const Expr first = r.task(2) * block, kept = cast(to.kept(), Int32);
  const auto exists = [&](const Expr& own) { return own < from.sizeOf(run); };
  const auto item = [&](const Expr& own) {
    return guard(graph.at(source, {row, run, own}), exists(own));
  };
  const auto rankOf = [&](const Expr& own) {
    return cast(own, Int32) + r.total(Combiner::Sum, others, [&](const Expr& way) {
      const Expr other = firstRun + way + where(firstRun + way < run, 0, 1);
      const auto isBelow = [&](const Expr& position) {
        return graph.at(source, {row, other, position}) < item(own);
      };
      return cast(prefixLength(from.sizeOf(other), longest, isBelow), Int32);
    });
  };
  const auto place = [&] {
    r.phase(block, [&](const Expr& k) {
      const Expr rank = rankOf(first + k), stays = exists(first + k) & (rank < kept);
      const Exprs at{row, run / ways, checkedIndex(rank, to.kept(), stays)};
      r.write(r.result()[flatten(at, to.shape())], item(first + k), stays);
    });
  };
  if (many && to.wanted != to.length) {
    // Most tasks find that even their first item is not kept.
    const Expr least = r.local(Int32, 1)[0];
    r.once([&] { r.write(least, rankOf(first)); });
    r.when(least < kept, place);
  } else {
    place();
  }
  return r.finish();
}

/// One pass of a radix sort, which orders the items by `digits.key` and keeps the order of equal
/// ones. Each run is sorted alone. Its items of one digit then go after all those of lower digits,
/// and after those of that digit in earlier runs: a scan of the counts, by digit and then by run.
RoutineCall sortByDigit(Graph& graph, Regime& regime, const Value& like, const Rows& digits,
                        const Rows::Element& item, int64_t longest) {
  constexpr int64_t block = 512;
  const Runs runs{digits.count, digits.length, digits.length, longestRun, longest};
  const ValueId sorted = append(graph, like, UInt64, runs.shape(), sortRuns(regime, digits, runs));
  const int64_t radix = int64_t{1} << digits.bits;
  const Expr count = runs.count();
  const ValueId below = countBelow(
      graph, like, runs.rows * count, radix, longestRun,
      [&](const Expr& at) { return runs.sizeOf(at % count); },
      [&](const Expr& at, const Expr& k) {
        return keyOf(graph.at(sorted, {at / count, at % count, k}));
      });
  const auto start = [&](const Expr& row, const Expr& run, const Expr& digit) {
    return graph.at(below, {row * count + run, digit});
  };
  const Exprs i = axesOf({runs.rows, count * radix});
  const Expr own =
      start(i[0], i[1] % count, i[1] / count + 1) - start(i[0], i[1] % count, i[1] / count);
  const ValueId ends = append(graph, like, Int32, extentsOf(i), Scan{Combiner::Sum, i[1], own});

  RoutineBuilder r(UInt64, {runs.rows, count, longestRun / block});
  const Expr &row = r.task(0), &run = r.task(1);
  r.phase(block, [&](const Expr& point) {
    const Expr k = r.task(2) * block + point, exists = k < runs.sizeOf(run);
    const Expr local = guard(graph.at(sorted, {row, run, k}), exists);
    const Expr digit = checkedIndex(keyOf(local), radix);
    const Expr rank =
        graph.at(ends, {row, digit * count + run}) - start(row, run, digit + 1) + cast(k, Int32);
    const Expr stays = exists & (rank < cast(digits.wanted, Int32));
    r.write(r.result()[row * digits.wanted + checkedIndex(rank, digits.wanted, stays)],
            item(row, checkedIndex(positionOf(local), digits.length)), stays);
  });
  return r.finish();
}

ValueId radixSort(Graph& graph, Regime& regime, const Value& like, const Rows& it,
                  int64_t longest) {
  const int passes = std::max((it.bits + longestDigit - 1) / longestDigit, 1);
  const int bits = (it.bits + passes - 1) / passes;
  Rows::Element item = [&](const Expr& row, const Expr& k) { return itemOf(it.key(row, k), k); };
  ValueId sorted = -1;
  for (int pass = 0; pass < passes; ++pass) {
    const Rows digits{it.count, it.length, pass + 1 < passes ? it.length : it.wanted, bits,
                      [&](const Expr& row, const Expr& k) {
                        return apply(Op::ShiftRight, {keyOf(item(row, k)), pass * bits}) &
                               ((1 << bits) - 1);
                      }};
    RoutineCall moved = sortByDigit(graph, regime, like, digits, item, longest);
    sorted = append(graph, like, UInt64, {it.count, 1, digits.wanted}, std::move(moved));
    item = [&graph, sorted](const Expr& row, const Expr& k) {
      return graph.at(sorted, {row, 0, k});
    };
  }
  return sorted;
}

}  // namespace

ValueId countBelow(Graph& graph, const Value& like, const Expr& rows, const Expr& keys,
                   int64_t longest, const std::function<Expr(const Expr& row)>& lengthOf,
                   const Rows::Element& key) {
  constexpr int64_t block = 256;
  const Shape shape{rows, keys + 1};
  RoutineBuilder r(Int32, {ceilDivide(product(shape), block)});
  r.phase(blockOf(product(shape), block, r.task(0)), [&](const Expr& k) {
    const Exprs at = unflatten(r.task(0) * block + k, shape);
    r.write(r.result()[r.task(0) * block + k],
            prefixLength(lengthOf(at[0]), longest, [&](const Expr& position) {
              return key(at[0], position) < cast(at[1], UInt32);
            }));
  });
  return append(graph, like, Int32, shape, r.finish());
}

ValueId sortItems(Graph& graph, Regime& regime, const Value& like, const Rows& it) {
  const int64_t most = mostOf(regime.boundOf(it.length));
  if (most <= longestOfManyCountedRows ||
      (most <= longestCountedRow && !regime.reaches(it.count * it.length, fewestRadixItems))) {
    return append(graph, like, UInt64, {it.count, 1, it.wanted}, sortByCounting(graph, like, it));
  }
  const auto longest = static_cast<int64_t>(std::bit_ceil<uint64_t>(most));
  // Merges that keep little of each run soon have little to do.
  if (longest > mostMerged * longestRun && regime.reaches(it.wanted, longestRun) &&
      regime.reaches(it.count * it.length, fewestRadixItems)) {
    return radixSort(graph, regime, like, it, longest);
  }
  Runs runs{it.count, it.length, it.wanted, std::min(longest, longestRun), longest};
  ValueId sorted = append(graph, like, UInt64, runs.shape(), sortRuns(regime, it, runs));
  while (!runs.isWhole()) {
    const Runs shorter = runs;
    runs.span = std::min(runs.span * mostMerged, longest);
    sorted =
        append(graph, like, UInt64, runs.shape(), mergeRuns(graph, regime, sorted, shorter, runs));
  }
  return sorted;
}

Definition expand(Graph& graph, Regime& regime, const Value& value, const Sort& sort) {
  const Exprs axes = axesOf(value.shape), rows(axes.begin(), axes.end() - 1);
  const ValueId items =
      sortItems(graph, regime, value,
                {countOf(rows), sort.candidate.extent(), value.shape.back(), sort.bits,
                 [&](const Expr& row, const Expr& k) { return sortKey(value, sort, row, k); }});
  return Map{cast(graph.at(items, {flat(rows), 0, axes.back()}), Int32)};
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
                        integerConstant(UInt32, (int64_t{1} << sort.bits) - 1));
  };
  const auto sorted = [&](const Expr& count, const Expr& kept, int bits,
                          const std::function<Expr(const Expr&)>& key) {
    const Expr candidate = axis(rank + 1, count);
    const auto order = add(Int32, kept, Sort{candidate, key(candidate), bits});
    return [order, count](const Expr& at) { return checkedIndex(order(at), count); };
  };
  const Expr blocks = ceilDivide(length, block), taken = minimum(blocks, wanted),
             within = axis(rank + 1, block);
  const auto least =
      add(UInt32, blocks,
          Reduce{Combiner::Minimum, {within}, keyAt(axis(rank, blocks) * block + within)});
  const auto best = sorted(blocks, taken, sort.bits, least);
  // Equal keys must keep the order of their positions.
  const auto inOrder = sorted(taken, taken, bitsFor(most / block + 1),
                              [&](const Expr& at) { return cast(best(at), UInt32); });
  const auto placeOf = [&](const Expr& at) {
    return best(inOrder(at / block)) * block + at % block;
  };
  const auto winners =
      sorted(taken * block, wanted, sort.bits, [&](const Expr& at) { return keyAt(placeOf(at)); });
  return Map{cast(placeOf(winners(axis(rank, wanted))), Int32)};
}

}  // namespace smalti::internal::engine::parallel
