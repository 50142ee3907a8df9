#pragma once

// Scan, Sort and Scatter say what is computed. These say how, with Routines, Maps and Reduces:
// each gives a new definition for `value`, and may append to the graph the values that it reads.

#include <bit>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/graph/routine_builder.h"

namespace smalti::internal::engine {

/// For a few fast threads: each row is taken in order.
namespace sequential {
Definition expand(const Value& value, const Scan& scan, const Arithmetic& arithmetic);
Definition expand(const Value& value, const Sort& sort, const Arithmetic& arithmetic);
Definition expand(const Value& value, const Scatter& scatter, const Arithmetic& arithmetic);
/// A Sort that keeps few of many, by way of Reduces, whose vectors run whichever way the keys lie;
/// nothing for one that is better taken a row at a time.
std::optional<Definition> narrowCandidates(Graph& graph, Regime& regime, const Value& value,
                                           const Sort& sort);
}  // namespace sequential

/// For a GPU: rows are split over tasks, and tasks over threads.
namespace parallel {
Definition expand(Graph& graph, Regime& regime, const Value& value, const Scan& scan);
Definition expand(Graph& graph, Regime& regime, const Value& value, const Sort& sort);
Definition expand(Graph& graph, Regime& regime, const Value& value, const Scatter& scatter);
/// A Sort that keeps few of many, by Sorts of far fewer; nothing for any other.
std::optional<Map> narrowCandidates(Graph& graph, Regime& regime, const Value& value,
                                    const Sort& sort);

/// The candidates that one block sorts.
constexpr int64_t longestRun = 2048;

/// `count` rows of `length` keys, which are UInt32s of at most `bits` bits.
struct Rows {
  using Element = std::function<Expr(const Expr& row, const Expr& position)>;
  Expr count, length, wanted;
  int bits;
  Element key;
};

/// The first `wanted` items of each row in order, with the shape [count, 1, wanted].
ValueId sortItems(Graph& graph, Regime& regime, const Value& like, const Rows& rows);

/// For each of some rows of sorted keys, and each number up to and including `keys`, how many of
/// the row's keys are below it. No row is longer than `longest`.
ValueId countBelow(Graph& graph, const Value& like, const Expr& rows, const Expr& keys,
                   int64_t longest, const std::function<Expr(const Expr& row)>& lengthOf,
                   const Rows::Element& key);

/// Sorts and scatters count with an Int32.
inline int64_t mostOf(const Expr& size) { return std::min<int64_t>(size.bounds().high, INT32_MAX); }

/// The bits of a key that is below `count`.
inline int bitsFor(int64_t count) {
  return static_cast<int>(std::bit_width<uint64_t>(std::max<int64_t>(count - 1, 1)));
}
}  // namespace parallel

/// Appends a value that stands for the same nodes as `like`.
inline ValueId append(Graph& graph, const Value& like, ElementType type, const Shape& shape,
                      Definition definition) {
  return graph.add({type, shape, std::move(definition), like.origins});
}

/// A Sort's key, where `row` counts the value's rows.
Expr sortKey(const Value& value, const Sort& sort, const Expr& row, const Expr& position);

/// An item is a UInt64 that holds a key above its position, so no two of a row are equal.
Expr itemOf(const Expr& key, const Expr& position);
Expr keyOf(const Expr& item);
Expr positionOf(const Expr& item);

/// The part of `total` positions that the block numbered `block` holds.
RoutineBuilder::Count blockOf(const Expr& total, int64_t size, const Expr& block);

}  // namespace smalti::internal::engine
