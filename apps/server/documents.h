#pragma once

// What describes the server and its models: JSON in the forms that Triton's clients read, and
// metrics.

#include "repository.h"

namespace smalti::server {

bool isUtf8(std::string_view text);
/// As a JSON string. What is not UTF-8 is replaced.
std::string jsonString(std::string_view text);

std::string serverMetadata();
std::string modelMetadata(const ServedModel& model, const ServedModels& versions);
std::string modelConfiguration(const ServedModel& model, const Settings& settings);
std::string modelStatistics(const ServedModels& models);
std::string repositoryIndex(const ServedModels& models);

/// In Prometheus's text format. `responses` counts them by HTTP status.
std::string metricsText(const ServedModels& models, const std::map<int, int64_t>& responses,
                        int64_t heldBytes);

}  // namespace smalti::server
