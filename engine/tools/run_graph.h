#pragma once

#include <memory>
#include <vector>

#include "engine/devices/common/device.h"
#include "engine/support/settings.h"
#include "ops/graph/graph.h"

namespace smalti::internal::engine {

/// ops::interpret's counterpart: fuses and compiles `graph` for `device`, and runs it once. To run
/// it again without compiling, keep a Runner of a CompiledModel.
std::vector<ops::Tensor> runGraph(ops::Graph graph, std::shared_ptr<const Device> device,
                                  const std::vector<ops::Tensor>& inputs,
                                  const Settings& settings = {});

}  // namespace smalti::internal::engine
