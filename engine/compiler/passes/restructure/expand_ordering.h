#pragma once

// Scan, Sort and Scatter say what is computed. These say how, with Routines, Maps and Reduces:
// each gives a new definition for `value`, and may append to the graph the values that it reads.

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
}  // namespace parallel

/// The UInt64 that holds a Sort's key above its position: no two of a row are equal. `row` counts
/// the value's rows.
Expr sortItem(const Value& value, const Sort& sort, const Expr& row, const Expr& position);

/// The part of `total` positions that the block numbered `block` holds.
RoutineBuilder::Count blockOf(const Expr& total, int64_t size, const Expr& block);

}  // namespace smalti::internal::engine
