#pragma once

// The instructions that need no kernel: those on sequences, optionals, strings and image files.

#include "engine/runtime/host_ops/workspace.h"

namespace smalti::internal::engine {

/// From the inputs, which it may take apart, to the outputs. It is given at least three, of which
/// those that the instruction lacks are nothing.
using HostStep = std::function<Contents(Contents& inputs, Workspace& workspace)>;

/// Checks an instruction's attributes and does what can be done once, such as compiling a pattern.
/// The instruction outlives the step.
HostStep stringStep(const Instruction& instruction);
/// The same for ImageDecoder and RegexFullMatch.
HostStep libraryStep(const Instruction& instruction);

using StepMaker = HostStep (*)(const Instruction&);

/// For each instruction its step; or none, for those that a runner does by itself. `library` is
/// libraryStep, where that is linked.
std::vector<HostStep> hostStepsOf(const Script& script, StepMaker library);

}  // namespace smalti::internal::engine
