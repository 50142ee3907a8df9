#pragma once

#include "engine/compiler/service/compile_service.h"
#include "engine/runtime/executor/launches.h"

namespace smalti::internal::engine {

/// The fastest program for each kernel of the bucket that the bench runs, without its constants.
/// Each distinct kernel's candidates are timed once, on the values that it meets in this run, and
/// the choice is kept in the disk cache. A candidate that fails to compile or launch, or whose
/// outputs differ from the first one's, is reported and never chosen.
std::vector<CompiledKernel> fastestKernels(const Workbench& bench, const Bucket& bucket,
                                           CompileService& service);

}  // namespace smalti::internal::engine
