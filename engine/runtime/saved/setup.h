#pragma once

// A saved engine is a model, its options, and all that compiling it for some targets produced.
// Loading takes the usual way through the engine, and finds each product instead of making it.

#include "engine/devices/common/device.h"
#include "engine/runtime/saved/saved_file.h"
#include "engine/support/settings.h"
#include "importers/script/specialisation.h"

namespace smalti::internal::engine {

/// All that a LoadedModel is made from, but for the model itself.
struct Setup {
  importers::Specialisation limits;
  Settings settings;
  /// Null if the caller only wants to read the model.
  std::shared_ptr<const Device> device;
  /// Whether a GPU is to round Float32 operands to tf32, as the caller or a saved engine asks.
  bool tensorFloat32 = false;
  /// Options::state
  saved::Texts state;
  /// Null unless the model is a saved engine's.
  std::shared_ptr<const saved::Reader> file;
  /// As its manifest has them.
  saved::Texts notes, generator, pins;
};

/// Among the targets of an engine, the device that it is built on.
constexpr std::string_view nativeTarget = "native";

/// As a manifest spells it.
std::string precisionOf(const Setup& setup);

bool isOfThisBuild(const saved::Manifest& manifest);
std::map<std::string, std::vector<ops::Bounds>> shapesOf(const saved::Manifest& manifest);

/// Adds an engine's shapes and states where the setup has none, and its precision if
/// `takesSavedPrecision`. If there is a device, it then calls adoptSavedCode.
void adoptEngine(Setup& setup, std::shared_ptr<const saved::Reader> file, bool takesSavedPrecision);

/// Sets Settings::archive if the engine has code for the device, in whose place it may put a CPU
/// that runs that code.
void adoptSavedCode(Setup& setup);

/// Why that found none.
std::string whyNoCodeFits(const Setup& setup);

}  // namespace smalti::internal::engine
