#pragma once

#include "engine/compiler/tuning/workbench.h"

namespace smalti::internal::engine {

/// The fastest program for each kernel of the bench's bucket, without its constants. Each distinct
/// kernel's candidates are timed once, on the values that it meets in this run, and the choice is
/// kept in the disk cache. A candidate that fails to compile or launch, or whose outputs differ
/// from the first one's, is reported and never chosen.
std::vector<CompiledKernel> tune(const Workbench& bench, ProgramLoader& loader,
                                 WeightStore& weights);

}  // namespace smalti::internal::engine
