#pragma once

#include "codegen/backends/gpu/vendor.h"
#include "codegen/tile/geometry.h"

namespace smalti::internal::codegen {

/// compile() and geometryOf(), for the targets that are GPUs.
std::string compileForGpu(const Program& program, const Target& machine, CodeForm form,
                          CreateVendor* createVendor);
Geometry gpuGeometry(const Program& program, const Target& machine);

/// Why a block of `program` does not fit on the GPU, which those two would report as an error.
/// Empty if it fits.
std::string shortfallOf(const Program& program, const Target& machine);

}  // namespace smalti::internal::codegen
