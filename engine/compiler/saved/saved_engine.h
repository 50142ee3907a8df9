#pragma once

// A saved engine is a model, its options, and all that compiling it for some targets produced.
// Loading takes the usual way through the engine, and finds each product instead of making it. The
// model is parsed only if one is missing; so another device, or another release, only takes longer.

#include <filesystem>

#include "engine/devices/common/device.h"
#include "engine/support/settings.h"
#include "importers/onnx/onnx_import.h"
#include "ops/support/lazy.h"

namespace smalti::internal::engine {

namespace saved {
class Reader;
}

/// All that a CompiledModel is made from.
struct Source {
  importers::OnnxModel model;
  importers::Specialisation limits;
  Settings settings;
  /// Null if the caller only wants to read the model.
  std::shared_ptr<const Device> device;
  /// Null unless the model is a saved engine's.
  std::shared_ptr<const saved::Reader> file;
  /// Whether a GPU is to round Float32 operands to tf32, as the caller or a saved engine asks.
  bool tensorFloat32 = false;
  /// A saved engine's Options::state and BuildOptions::notes.
  std::map<std::string, std::string> state;
  std::map<std::string, std::string> notes;
  /// And its BuildOptions::generator, by the names of the members.
  std::map<std::string, std::string> generator;
  /// Its model's files, while something may still want them and they have not been parsed.
  std::weak_ptr<const Lazy<importers::ModelFiles>> unread;
};

/// Among the targets of an engine, the device that it is built on.
constexpr std::string_view nativeTarget = "native";

bool isSavedEngine(const std::filesystem::path& path);

/// As a manifest spells it.
std::string precisionOf(const Source& source);

/// What OnnxModel::digest may be, given the model's `toFiles`.
std::string digestOf(const importers::OnnxModel& model, const importers::ModelFiles& files);

/// A name for codegen::namedTarget, perhaps with ":N" for its processors.
codegen::Target targetNamed(std::string_view name);

/// Reads an ONNX file or, if the name ends in ".smalti", a saved engine. The latter adds its shapes
/// where the caller gave none, and its precision if `takesSavedPrecision`. It may put a CPU that
/// runs its code in place of `device`.
Source openSource(const std::filesystem::path& path, importers::Specialisation limits,
                  Settings settings = {}, std::shared_ptr<const Device> device = nullptr,
                  bool tensorFloat32 = false, bool takesSavedPrecision = true);

/// The same for a look at its ports and nodes, without reading its external data. It may not run.
Source glanceAtSource(const std::filesystem::path& path, importers::Specialisation limits);

/// Source::notes alone, which is quick. An ONNX file has none.
std::map<std::string, std::string> notesOf(const std::filesystem::path& path);

/// Without parsing the model of a saved engine of this build.
importers::Metadata metadataOf(const Source& source);

/// Once a saved engine is loaded: copies its model if a run may yet need that, so that the file may
/// change, and throws if loading met any damage.
void finishReading(const Source& source);

/// Looks for saved code as openSource does, for a source whose device has changed since.
void adoptSavedCode(Source& source);

/// Warns if the source is a saved engine with no code for its device.
void warnOfMissingCode(const Source& source);

}  // namespace smalti::internal::engine
