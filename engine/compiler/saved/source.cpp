#include "engine/compiler/saved/source.h"

#include <charconv>

#include "engine/runtime/loading/encoding.h"
#include "engine/support/digest.h"
#include "engine/support/text.h"
#include "importers/onnx/operators/custom_operators.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using importers::ModelFiles;
using importers::OnnxModel;

}  // namespace

std::string digestOf(const ModelFiles& files) {
  const auto texts = mapped(files, [](const auto& file) { return file.second.text(); });
  return digestOf({join(digestsOf(texts))});
}

codegen::Target targetNamed(std::string_view name) {
  const size_t colon = name.find(':');
  codegen::Target target = codegen::namedTarget(name.substr(0, colon));
  if (colon == std::string_view::npos) return target;
  const char* end = name.data() + name.size();
  const auto [last, error] = std::from_chars(name.data() + colon + 1, end, target.processors);
  if (error != std::errc() || last != end || target.processors < 1 || target.processors > 1024) {
    invalidInput("target \"{}\": the number of processors must be from 1 to 1024", name);
  }
  return target;
}

Source openSource(const std::filesystem::path& path, Setup setup, bool takesSavedPrecision) {
  if (saved::isEngine(path))
    return openSource(std::make_shared<saved::Reader>(path), std::move(setup), takesSavedPrecision);
  OnnxModel model = OnnxModel::fromFile(path);
  if (setup.device && !model.hasCustomOperators()) model.digest = digestOf(model.toFiles());
  return {std::move(model), std::move(setup)};
}

Source openSource(std::shared_ptr<const saved::Reader> file, Setup setup,
                  bool takesSavedPrecision) {
  Source source({}, std::move(setup));
  const saved::Manifest& manifest = file->manifest();
  // A plugin may take the place of one of the model's functions, which only a look can tell.
  if (source.device && isOfThisBuild(manifest) && !manifest.hasCustomOperators &&
      !importers::hasRegisteredOperators()) {
    const auto files = std::make_shared<Lazy<ModelFiles>>([file] { return file->readModel(); });
    source.model = OnnxModel::fromLaterFiles([files] { return files->get(); }, file->name());
    source.model.digest = manifest.modelDigest;
    source.unread = files;
  } else {
    const ModelFiles files = file->readModel();
    source.model = OnnxModel::fromFiles(files, file->name());
    if (source.device && !manifest.hasCustomOperators && !source.model.hasCustomOperators())
      source.model.digest = digestOf(files);
  }
  if (!source.device) file->checkTheRest();
  adoptEngine(source, std::move(file), takesSavedPrecision);
  return source;
}

Source glanceAtSource(const std::filesystem::path& path, importers::Specialisation limits) {
  if (saved::isEngine(path)) return openSource(path, {std::move(limits)});
  return {OnnxModel::fromFile(path, importers::ExternalData::Mapped), {std::move(limits)}};
}

importers::Metadata metadataOf(const Source& source) {
  if (source.unread.expired()) return source.model.metadata();
  return decode<importers::Metadata>(source.file->manifest().metadata);
}

void finishReading(const Source& source) {
  if (const auto files = source.unread.lock()) files->get();
  if (source.file && source.file->hasFailed()) source.file->checkTheRest();
}

void warnOfMissingCode(const Source& source) {
  if (!source.file || source.settings.archive || !source.settings.warn) return;
  source.settings.warn("compiling afresh: " + whyNoCodeFits(source));
}

}  // namespace smalti::internal::engine
