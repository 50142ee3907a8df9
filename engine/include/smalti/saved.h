#pragma once

// Saved engines, which Model::load opens without compiling.

#include "smalti/generation.h"
#include "smalti/model.h"

namespace smalti {

struct BuildOptions {
  /// "sm_90a", "sm_80", "x86-64-v3" and so on, which need no such device, or "native" for
  /// Options::device. ":N" after a name sets its SMs or threads; for a CPU,
  /// Options::threads does too.
  std::vector<std::string> targets = {"native"};
  /// Also saves the weights as each target's kernels want them: a larger file that loads sooner.
  bool packWeights = true;
  /// Any texts by name, for readEngineNotes. They add to those of a `model` that is an engine.
  std::map<std::string, std::string> notes;
  /// With this, the code is for Generator::load, and the engine keeps these sizes.
  std::optional<GeneratorOptions> generator;
};

/// Writes `engine`, whose name ends in ".smalti": the model, the precision, shapes, state and wide
/// nodes of `options`, and code for each target. The precision is for GPUs alone, and is refused if
/// no target is one. So are `streams`, `stepByStep` and `mostRunBytes`, which belong to loading.
/// The code is for all sizes within Options::shapes, and for whatever Options::samples need.
/// With Options::tune, the schedules are those that earlier tuned runs left in the disk cache.
/// The file appears whole or not at all.
SMALTI_API void buildEngine(const std::filesystem::path& model, const std::filesystem::path& engine,
                            const Options& options = {}, const BuildOptions& build = {});

/// An engine's BuildOptions::notes, without loading it. An ONNX file has none.
SMALTI_API std::map<std::string, std::string> readEngineNotes(const std::filesystem::path& path);

}  // namespace smalti
