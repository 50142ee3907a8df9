#pragma once

// The steps of quantizeModel, which a budget for the error takes too.

#include "engine/api/full/compiling.h"
#include "importers/onnx_writer/quantiser.h"

#include "smalti/quantize.h"

namespace smalti::detail {

/// The options for a run in a model's own types.
Options exactly(Options options);

/// Throws unless the quantised `model` may be written to `output`.
void checkQuantizedName(const std::filesystem::path& model, const std::filesystem::path& output);

/// One that has yet to observe any sample.
importers::Quantiser quantiserOf(const importers::OnnxModel& model, QuantizedType type,
                                 importers::ActivationScales scales,
                                 const std::set<std::string>& spared);

/// Has them observe Options::samples. They are of one model, and those that watch the same
/// activations share its runs.
void calibrate(std::vector<importers::Quantiser*> quantisers, const Options& options);

void writeQuantized(const importers::Quantiser& quantiser, const std::filesystem::path& output,
                    const Options& options);

}  // namespace smalti::detail
