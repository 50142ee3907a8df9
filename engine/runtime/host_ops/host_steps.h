#pragma once

// The instructions that need no kernel: those on sequences, optionals, strings and image files.

#include "engine/runtime/host_ops/workspace.h"

namespace smalti::internal::engine {

/// From the inputs, which it may take apart, to the outputs. It is given at least three, of which
/// those that the instruction lacks are nothing.
using HostStep = std::function<Contents(Contents& inputs, Workspace& workspace)>;

/// Checks an instruction's attributes and does what can be done once, such as compiling a pattern.
/// The instruction outlives the step. The first is for opcodes before Opcode::StringConcat.
HostStep sequenceStep(const Instruction& instruction);
HostStep stringStep(const Instruction& instruction);
HostStep imageStep(const Instruction& instruction);

/// `position`, which may count from the end, among `count` places in a sequence of `size`.
int64_t placeOf(int64_t position, int64_t size, int64_t count);

/// The sizes of the parts into which SplitToSequence cuts `extent`.
Integers partsOf(int64_t extent, const std::optional<Tensor>& split);

}  // namespace smalti::internal::engine
