#pragma once

// Running a model before it is ready, so that requests find their code.

#include "settings.h"

namespace smalti::server {

/// Also waits for the background to compile the samples' own code. Throws an error that names the
/// sample that fails.
void warmUpOnSamples(const Model& model, const std::filesystem::path& folder, const Limits& limits);

/// Leaves code that can stand in for other sizes, and does not wait for better. Returns the first
/// failure's message, or none: inputs that were made up may well be invalid.
std::string warmUpOnMadeUpInputs(const Model& model, const Limits& limits);

}  // namespace smalti::server
