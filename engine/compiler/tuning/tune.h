#pragma once

#include "engine/compiler/service/weight_packer.h"
#include "engine/runtime/executor/launches.h"

namespace smalti::internal::engine {

/// The fastest program for each kernel of the bucket that the bench runs, without its constants.
/// Each distinct kernel's candidates are timed once, on the values that it meets in this run, and
/// the choice is kept in the disk cache. A candidate that fails to compile or launch, or whose
/// outputs differ from the first one's, is reported and never chosen.
std::vector<CompiledKernel> fastestKernels(const Workbench& bench, const WrittenBucket& bucket,
                                           const ConstantDigests& digests, Loader& loader);

}  // namespace smalti::internal::engine
