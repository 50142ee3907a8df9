#pragma once

#include "repository.h"

namespace smalti::server {

/// In Prometheus's text format. `responses` counts them by HTTP status.
std::string metricsText(const ServedModels& models, const std::map<int, int64_t>& responses,
                        int64_t heldBytes);

}  // namespace smalti::server
