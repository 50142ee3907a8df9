#pragma once

// The reference interpreter: the oracle of the tests, and what folds and packs constants.

#include <functional>
#include <vector>

#include "ops/expr/index_algebra.h"
#include "ops/graph/graph.h"

namespace smalti::internal::inline ops {

/// The symbols' values, read off the shapes of a graph's inputs. A wrong rank, a wrong or
/// inconsistent dimension or a failed requirement is an InvalidInput error that names the input.
SymbolValues bindSymbols(const Graph& graph, const std::vector<std::vector<int64_t>>& inputShapes);

/// Gives the tensor that the Loads with an id read.
using TensorSource = std::function<Tensor(int id)>;

/// Called when value `id` has been computed. `source` then has it and its operands.
using ValueObserver =
    std::function<void(ValueId id, const TensorSource& source, const SymbolValues&)>;

/// The outputs of `graph`, for inputs in the order of its ports.
std::vector<Tensor> interpret(const Graph& graph, const std::vector<Tensor>& inputs,
                              const ValueObserver& observer = {});

/// The tensor with one dimension per axis whose elements are `body`. A Load with a single index
/// reads at that row-major offset, whatever its tensor's rank. This packs weights, so it is fast.
Tensor tabulate(ElementType type, const Exprs& axes, const Expr& body, const TensorSource& source,
                const SymbolValues& symbols = {});

/// The same, into a tensor of that shape and of the type wanted.
void tabulateInto(const Tensor& result, const Exprs& axes, const Expr& body,
                  const TensorSource& source, const SymbolValues& symbols = {});

/// One value, from the values that it loads.
Tensor compute(const Value& value, const TensorSource& source, const SymbolValues& symbols = {});

}  // namespace smalti::internal::inline ops
