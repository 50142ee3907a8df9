#pragma once

#include "importers/script/script.h"

namespace smalti::internal::importers {

/// For each slot, whether building `code` into a graph needs its elements.
std::vector<bool> slotsNeededByValue(const Script& script, std::span<const Instruction> code);

/// Finishes a script that has just been written for a model with these inputs. `isBeyondGraphs` if
/// the writer has met something that no graph can hold.
void analyseScript(Script& script, const Declarations& inputs, bool isBeyondGraphs);

}  // namespace smalti::internal::importers
