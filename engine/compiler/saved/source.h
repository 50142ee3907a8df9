#pragma once

// A model and how to load it. A saved engine's model is parsed only if a product is missing; so
// another device, or another release, only takes longer.

#include "engine/runtime/saved/setup.h"
#include "importers/onnx/onnx_import.h"
#include "ops/support/lazy.h"

namespace smalti::internal::engine {

struct Source : Setup {
  Source(importers::OnnxModel model, Setup setup)
      : Setup(std::move(setup)), model(std::move(model)) {}
  Source(importers::OnnxModel model, importers::Specialisation limits, Settings settings,
         std::shared_ptr<const Device> device)
      : Source(std::move(model), {std::move(limits), std::move(settings), std::move(device)}) {}

  importers::OnnxModel model;
  /// Whether samples say what an engine of it is to hold.
  bool hasSamples = false;
  /// A saved model's files, while something may still want them and they have not been parsed.
  std::weak_ptr<const Lazy<importers::ModelFiles>> unread;
};

/// What OnnxModel::digest may be, given the model's `toFiles`, unless it has custom operators.
std::string digestOf(const importers::ModelFiles& files);

/// A name for codegen::namedTarget, perhaps with ":N" for its processors.
codegen::Target targetNamed(std::string_view name);

/// Reads an ONNX file or a saved engine. For the latter, see adoptEngine.
Source openSource(const std::filesystem::path& path, Setup setup, bool takesSavedPrecision = true);
Source openSource(std::shared_ptr<const saved::Reader> file, Setup setup, bool takesSavedPrecision);

/// The same for a look at its ports and nodes, without reading its external data. It may not run.
Source glanceAtSource(const std::filesystem::path& path, importers::Specialisation limits);

/// Without parsing the model of a saved engine of this build.
importers::Metadata metadataOf(const Source& source);

/// Once a saved engine is loaded: copies its model if a run may yet need that, so that the file may
/// change, and throws if loading met any damage.
void finishReading(const Source& source);

/// Warns if the source is a saved engine with no code for its device.
void warnOfMissingCode(const Source& source);

}  // namespace smalti::internal::engine
