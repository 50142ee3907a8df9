#pragma once

// What `inspect` says of a file.

#include <smalti/saved.h>
#include <smalti/tools.h>

namespace smalti::cli {

/// Its inputs and outputs, and its unsupported nodes.
std::string portsText(const ModelInfo& model);

/// The model's metadata, and what an engine was built with.
std::string detailsText(const ModelInfo& model, const std::optional<EngineInfo>& engine);

}  // namespace smalti::cli
