#include "engine/compiler/saved/saved_engine.h"

#include <algorithm>
#include <charconv>

#include "codegen/llvm/cpu_features.h"
#include "engine/compiler/cache/disk_cache.h"
#include "engine/devices/common/gpus.h"
#include "engine/devices/cpu/cpu_device.h"
#include "engine/runtime/loading/encoding.h"
#include "engine/runtime/loading/loader.h"
#include "engine/runtime/saved/saved_file.h"
#include "engine/support/text.h"
#include "importers/onnx/operators/custom_operators.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using importers::FileBytes;
using saved::Manifest;

constexpr std::string_view tensorFloatName = "tf32";

using Texts = std::map<std::string, std::string>;
using Pairs = google::protobuf::RepeatedPtrField<saved::Pair>;

Texts textsOf(const Pairs& pairs) {
  Texts texts;
  for (const saved::Pair& pair : pairs) texts[pair.key()] = pair.value();
  return texts;
}

/// What the file has lost since it was opened is not found, and so is made afresh.
class SavedProducts final : public Store {
 public:
  explicit SavedProducts(std::shared_ptr<const saved::Reader> file) : file_(std::move(file)) {
    for (const saved::Entry& entry : file_->manifest().products())
      blobs_[entry.key()] = entry.blob();
  }

  std::optional<FileBytes> find(Kind, const std::string& key) override {
    const auto found = blobs_.find(digestOf({key}));
    return found != blobs_.end() ? file_->tryToRead(found->second) : std::nullopt;
  }
  bool holds(Kind, const std::string& key) const override {
    return blobs_.contains(digestOf({key}));
  }
  std::optional<Unread> open(const std::string& key) override {
    return file_->open(blobs_.at(digestOf({key})));
  }

 private:
  std::shared_ptr<const saved::Reader> file_;
  std::unordered_map<std::string, uint32_t> blobs_;
};

struct CodeFor {
  std::shared_ptr<const Device> device;
  int processors = 0;  ///< As Settings has it
};

/// `device` if there is code for it, or for a GPU that differs only in its number of SMs; else the
/// same CPU with its own code for another number of threads, or with the widest saved target that
/// it can run; or the same OpenCL device with the saved SPIR-V.
CodeFor deviceForCode(const Manifest& manifest, const std::shared_ptr<const Device>& device) {
  const codegen::Target& actual = device->target();
  const bool portable = actual.architecture == codegen::Architecture::Spirv;
  const auto distanceOf = [&](const codegen::Target& it) {
    return std::abs(it.processors - actual.processors);
  };
  std::optional<codegen::Target> nearest, widest;
  for (const saved::Target& entry : manifest.targets()) {
    codegen::Target resized = actual;
    resized.processors = entry.processors();
    if (entry.key() == keyOf(resized) && (!nearest || distanceOf(resized) < distanceOf(*nearest)))
      nearest = resized;
    if (entry.name() == nativeTarget || (actual.isGpu() && !portable)) continue;
    const codegen::Target target = targetNamed(entry.name());
    if (hasInstructionsOf(actual, target) && (!widest || target.vectorBytes > widest->vectorBytes))
      widest = target;
  }
  if (nearest && (actual.isGpu() || distanceOf(*nearest) == 0))
    return {device, nearest->processors};
  if (!nearest && !widest) return {};
  const std::string name = device->name();
  return {portable ? openOpenCl(std::stoi(name.substr(name.find(':') + 1)), widest)
                   : openCpu(nearest ? *nearest : *widest, actual.processors)};
}

void adoptOptions(const Manifest& manifest, Source& source) {
  for (const saved::InputShape& shape : manifest.shapes()) {
    std::vector<Bounds> limits;
    for (int i = 0; i < std::min(shape.low_size(), shape.high_size()); ++i) {
      const Bounds& bounds = limits.emplace_back(Bounds{shape.low(i), shape.high(i)});
      if (bounds.low < 0 || bounds.low > bounds.high || bounds.high > Bounds::unbounded)
        invalidInput("the saved engine has impossible shapes");
    }
    source.limits.shapes.emplace(shape.input(), limits);
  }
  WideNodes& wide = source.settings.wide;
  wide.results.insert(manifest.wide_results().begin(), manifest.wide_results().end());
  wide.whole.insert(manifest.wide_nodes().begin(), manifest.wide_nodes().end());
  source.state = textsOf(manifest.states());
  source.notes = textsOf(manifest.notes());
  source.generator = textsOf(manifest.generator());
}

void adoptPrecision(const Manifest& manifest, Source& source) {
  const bool onCpu = source.device && !source.device->target().isGpu();
  if (onCpu || source.settings.precision != ElementType::Float32) return;
  source.tensorFloat32 |= manifest.precision() == tensorFloatName;
  if (source.tensorFloat32) return;
  for (const ElementType type :
       {ElementType::Float32, ElementType::Float16, ElementType::BFloat16}) {
    if (manifest.precision() != nameOf(type)) continue;
    source.settings.precision = type;
    return;
  }
  unsupported("this release does not have the precision \"{}\"", manifest.precision());
}

bool isOfThisBuild(const Manifest& manifest) {
  return manifest.build() == buildDigest() && !buildDigest().empty();
}

/// The precision of the code that is saved for a device. A CPU's is in the model's own types.
std::string savedPrecision(const Manifest& manifest, const Device& device) {
  return device.target().isGpu() ? manifest.precision() : std::string(nameOf(ElementType::Float32));
}

std::string whyNoCodeFits(const Manifest& manifest, const Source& source) {
  if (!isOfThisBuild(manifest)) return "the engine was saved by another build of Smalti";
  if (const std::string saved = savedPrecision(manifest, *source.device);
      saved != precisionOf(source)) {
    return fmt::format("the engine's code is in {}, and {} is asked for", saved,
                       precisionOf(source));
  }
  const codegen::Target& actual = source.device->target();
  return fmt::format("the engine was built for {}, and this is {}:{}",
                     listed(manifest.targets(), ", ", &saved::Target::name), actual.processor,
                     actual.processors);
}

}  // namespace

bool isSavedEngine(const std::filesystem::path& path) {
  return hasEnding(path.native(), ".smalti");
}

std::string precisionOf(const Source& source) {
  return std::string(source.tensorFloat32 ? tensorFloatName : nameOf(source.settings.precision));
}

std::string digestOf(const importers::OnnxModel& model, const importers::ModelFiles& files) {
  if (model.hasCustomOperators()) return {};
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

Source openSource(const std::filesystem::path& path, importers::Specialisation limits,
                  Settings settings, std::shared_ptr<const Device> device, bool tensorFloat32,
                  bool takesSavedPrecision) {
  Source source{{}, std::move(limits), std::move(settings), std::move(device)};
  source.tensorFloat32 = tensorFloat32;
  if (!isSavedEngine(path)) {
    source.model = importers::OnnxModel::fromFile(path);
    if (source.device) source.model.digest = digestOf(source.model, source.model.toFiles());
    return source;
  }
  source.file = std::make_shared<saved::Reader>(path);
  const saved::Reader& file = *source.file;
  // A plugin may take the place of one of the model's functions, which only a look can tell.
  if (source.device && isOfThisBuild(file.manifest()) && !importers::hasRegisteredOperators()) {
    const auto files = std::make_shared<Lazy<importers::ModelFiles>>(
        [reader = source.file] { return reader->readModel(); });
    source.model = importers::OnnxModel::fromLaterFiles([files] { return files->get(); }, path);
    source.model.digest = file.manifest().model_digest();
    source.unread = files;
  } else {
    const importers::ModelFiles files = file.readModel();
    source.model = importers::OnnxModel::fromFiles(files, path);
    if (source.device) source.model.digest = digestOf(source.model, files);
  }
  adoptOptions(file.manifest(), source);
  if (takesSavedPrecision) adoptPrecision(file.manifest(), source);
  if (source.device) {
    adoptSavedCode(source);
  } else {
    file.checkTheRest();
  }
  return source;
}

Source glanceAtSource(const std::filesystem::path& path, importers::Specialisation limits) {
  if (isSavedEngine(path)) return openSource(path, std::move(limits));
  return {importers::OnnxModel::fromFile(path, importers::ExternalData::Mapped), std::move(limits)};
}

Texts notesOf(const std::filesystem::path& path) {
  return isSavedEngine(path) ? textsOf(saved::Reader(path).manifest().notes()) : Texts();
}

importers::Metadata metadataOf(const Source& source) {
  if (source.unread.expired()) return source.model.metadata();
  return decode<importers::Metadata>(source.file->manifest().metadata());
}

void finishReading(const Source& source) {
  if (const auto files = source.unread.lock()) files->get();
  if (source.file && source.file->hasFailed()) source.file->checkTheRest();
}

void adoptSavedCode(Source& source) {
  if (!source.file) return;
  const Manifest& manifest = source.file->manifest();
  const bool suits =
      isOfThisBuild(manifest) && savedPrecision(manifest, *source.device) == precisionOf(source);
  const auto [device, processors] = suits ? deviceForCode(manifest, source.device) : CodeFor();
  if (device) source.device = device;
  Settings& settings = source.settings;
  settings.archive = device ? std::make_shared<SavedProducts>(source.file) : nullptr;
  settings.archiveDigest = device ? source.file->digest() : "";
  settings.processors = processors;
}

void warnOfMissingCode(const Source& source) {
  if (!source.file || source.settings.archive || !source.settings.warn) return;
  source.settings.warn("compiling afresh: " + whyNoCodeFits(source.file->manifest(), source));
}

}  // namespace smalti::internal::engine
