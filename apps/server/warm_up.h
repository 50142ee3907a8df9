#pragma once

// Running a model before it is ready, so that requests find their code. Both functions return once
// the background has compiled what the runs asked for.

#include "settings.h"

namespace smalti::server {

/// Throws an error that names the sample that fails.
void warmUpOnSamples(const Model& model, const std::filesystem::path& folder, const Limits& limits);

/// Returns the first failure's message, or none: inputs that were made up may well be invalid.
std::string warmUpOnMadeUpInputs(const Model& model, const Limits& limits);

}  // namespace smalti::server
