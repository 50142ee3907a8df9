#pragma once

// What a model's inputs may be, by their declarations within the caller's limits.

#include "engine/runtime/code/segment.h"
#include "importers/script/declaration.h"

namespace smalti::internal::engine {

/// An input that declares no rank looks like a scalar.
inline bool mayLackRank(const importers::Declaration& input) { return input.shape.empty(); }

/// A dimension that nobody limited may also be empty.
bool admits(const Expr& declared, int64_t size);

bool hasFreeDimensions(const importers::Declarations& inputs);

/// Whether a model that is one graph may take these inputs once their sizes are pinned.
bool mayPin(const importers::Declarations& inputs, const Operands& operands);

}  // namespace smalti::internal::engine
