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
  /// Host tensors, by the names of inputs that have those values in every run. Such an input
  /// becomes a constant, so neither the engine nor Options::samples have it.
  std::map<std::string, Tensor> pins;
};

/// Writes `engine`, whose name ends in ".smalti": the model, the precision, shapes, state and wide
/// nodes of `options`, and code for each target. The precision is for GPUs alone, and is refused if
/// no target is one. So are `streams`, `stepByStep` and `mostRunBytes`, which belong to loading.
/// The code is for all sizes within Options::shapes, and for whatever Options::samples need. Where
/// those do not say what to compile, it throws an error that names the input.
/// With Options::tune, the schedules are those that earlier tuned runs left in the disk cache.
/// The file appears whole or not at all.
SMALTI_API void buildEngine(const std::filesystem::path& model, const std::filesystem::path& engine,
                            const Options& options = {}, const BuildOptions& build = {});

struct SavedTarget {
  std::string name;         ///< As BuildOptions::targets had it
  std::string description;  ///< For people: what that stood for
};

/// What an engine says about itself. Texts that its release did not keep are empty.
struct EngineInfo {
  int format = 0;
  std::string version;  ///< Of the Smalti that built it
  /// If not, libsmalti compiles it afresh, and libsmalti-runtime refuses it.
  bool isOfThisBuild = false;
  std::vector<SavedTarget> targets;
  std::string precision;  ///< On GPUs: "float32", "tf32", "float16" or "bfloat16"
  std::map<std::string, std::vector<Range>> shapes;
  std::map<std::string, std::string> state;
  std::map<std::string, std::string> pins;  ///< Their values, for people
  std::map<std::string, std::string> notes;
  std::map<std::string, std::string> generator;  ///< Its sizes, by the names of the members
  bool isCompact = false;                        ///< Whether it lacks the packed weights
};

/// Reads only the manifest. Nothing, for a file that is not an engine.
SMALTI_API std::optional<EngineInfo> readEngineInfo(const std::filesystem::path& path);

/// An engine's BuildOptions::notes, without loading it. An ONNX file has none.
SMALTI_API std::map<std::string, std::string> readEngineNotes(const std::filesystem::path& path);

}  // namespace smalti
