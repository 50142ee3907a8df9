#include "engine/runtime/saved/setup.h"

#include <algorithm>

#include "codegen/target/cpu_features.h"
#include "engine/devices/common/gpus.h"
#include "engine/devices/cpu/cpu_device.h"
#include "engine/runtime/loading/encoding.h"
#include "engine/runtime/loading/packing.h"
#include "engine/support/build_digest.h"
#include "engine/support/digest.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using importers::FileBytes;
using saved::Manifest;

constexpr std::string_view tensorFloatName = "tf32";

/// What the file has lost since it was opened is not found, and so is made afresh.
class SavedProducts final : public Store {
 public:
  explicit SavedProducts(std::shared_ptr<const saved::Reader> file) : file_(std::move(file)) {}

  std::optional<FileBytes> find(Kind kind, const std::string& key) override {
    if (const auto blob = blobOf(key)) return file_->tryToRead(*blob);
    return kind == Kind::Weights ? followRecipe(*this, key) : std::nullopt;
  }
  bool holds(Kind, const std::string& key) const override {
    return blobOf(key) || blobOf(recipeKeyOf(key));
  }
  std::optional<Unread> open(const std::string& key) override {
    const auto blob = blobOf(key);
    return blob ? std::optional(file_->open(*blob)) : std::nullopt;
  }

 private:
  std::optional<uint32_t> blobOf(const std::string& key) const {
    const saved::Entries& blobs = file_->manifest().products;
    const auto found = blobs.find(digestOf({key}));
    return found != blobs.end() ? std::optional<uint32_t>(found->second) : std::nullopt;
  }

  const std::shared_ptr<const saved::Reader> file_;
};

struct CodeFor {
  std::shared_ptr<const Device> device;
  int processors = 0;  ///< As Settings has it
};

/// `device` if there is code for it, or for a GPU that differs only in its number of SMs; else the
/// same CPU with its own code for another number of threads, or with the widest saved target that
/// it can run; or the same OpenCL device with the saved SPIR-V.
CodeFor deviceForCode(const Manifest& manifest, const std::shared_ptr<const Device>& device) {
  using codegen::Target;
  const Target& actual = device->target();
  const bool portable = actual.architecture == codegen::Architecture::Spirv;
  const auto distanceOf = [&](const Target& it) {
    return std::abs(it.processors - actual.processors);
  };
  const auto widthOf = [&](const Target& it) {
    return std::tuple(it.vectorBytes, it.features.size(), -distanceOf(it));
  };
  std::optional<Target> nearest, widest;
  for (const saved::Target& entry : manifest.targets) {
    const auto target = decode<Target>(entry.machine);
    Target resized = actual;
    resized.processors = target.processors;
    if (encode(resized) == entry.machine && (!nearest || distanceOf(target) < distanceOf(*nearest)))
      nearest = target;
    const bool travels = !actual.isGpu() || (portable && entry.name != nativeTarget);
    if (travels && hasInstructionsOf(actual, target) &&
        (!widest || widthOf(target) > widthOf(*widest)))
      widest = target;
  }
  if (nearest && (actual.isGpu() || distanceOf(*nearest) == 0))
    return {device, nearest->processors};
  if (!nearest && !widest) return {};
  const std::string name = device->name();
  return {portable ? openOpenCl(std::stoi(name.substr(name.find(':') + 1)), widest)
                   : openCpu(nearest ? *nearest : *widest, actual.processors)};
}

void adoptPrecision(const Manifest& manifest, Setup& setup) {
  const bool onCpu = setup.device && !setup.device->target().isGpu();
  if (onCpu || setup.settings.precision != ElementType::Float32) return;
  setup.tensorFloat32 |= manifest.precision == tensorFloatName;
  if (setup.tensorFloat32) return;
  for (const ElementType type :
       {ElementType::Float32, ElementType::Float16, ElementType::BFloat16}) {
    if (manifest.precision != nameOf(type)) continue;
    setup.settings.precision = type;
    return;
  }
  unsupported("this release does not have the precision \"{}\"", manifest.precision);
}

/// The precision of the code that is saved for a device. A CPU's is in the model's own types.
std::string savedPrecision(const Manifest& manifest, const Device& device) {
  return device.target().isGpu() ? manifest.precision : std::string(nameOf(ElementType::Float32));
}

}  // namespace

std::string precisionOf(const Setup& setup) {
  return std::string(setup.tensorFloat32 ? tensorFloatName : nameOf(setup.settings.precision));
}

bool isOfThisBuild(const Manifest& manifest) { return manifest.build == buildDigest(); }

std::map<std::string, std::vector<Bounds>> shapesOf(const Manifest& manifest) {
  std::map<std::string, std::vector<Bounds>> shapes;
  for (const auto& [input, low, high] : manifest.shapes) {
    std::vector<Bounds>& limits = shapes[input];
    for (size_t i = 0; i < std::min(low.size(), high.size()); ++i) {
      if (low[i] < 0 || low[i] > high[i] || high[i] > Bounds::unbounded)
        invalidInput("the saved engine has impossible shapes");
      limits.push_back({low[i], high[i]});
    }
  }
  return shapes;
}

void adoptEngine(Setup& setup, std::shared_ptr<const saved::Reader> file,
                 bool takesSavedPrecision) {
  setup.file = std::move(file);
  const Manifest& manifest = setup.file->manifest();
  setup.limits.shapes.merge(shapesOf(manifest));
  WideNodes& wide = setup.settings.wide;
  wide.results.insert(manifest.wideResults.begin(), manifest.wideResults.end());
  wide.whole.insert(manifest.wideNodes.begin(), manifest.wideNodes.end());
  if (setup.state.empty()) setup.state = manifest.states;
  setup.notes = manifest.notes;
  setup.generator = manifest.generator;
  setup.pins = manifest.pins;
  if (takesSavedPrecision) adoptPrecision(manifest, setup);
  if (setup.device) adoptSavedCode(setup);
}

void adoptSavedCode(Setup& setup) {
  if (!setup.file) return;
  const Manifest& manifest = setup.file->manifest();
  const bool suits =
      isOfThisBuild(manifest) && savedPrecision(manifest, *setup.device) == precisionOf(setup);
  const auto [device, processors] = suits ? deviceForCode(manifest, setup.device) : CodeFor();
  if (device) setup.device = device;
  Settings& settings = setup.settings;
  settings.archive = device ? std::make_shared<SavedProducts>(setup.file) : nullptr;
  settings.archiveDigest = device ? setup.file->digest() : "";
  settings.processors = processors;
}

std::string whyNoCodeFits(const Setup& setup) {
  const Manifest& manifest = setup.file->manifest();
  if (!isOfThisBuild(manifest)) return "the engine was saved by another build of Smalti";
  if (const std::string saved = savedPrecision(manifest, *setup.device);
      saved != precisionOf(setup)) {
    return fmt::format("the engine's code is in {}, and {} is asked for", saved,
                       precisionOf(setup));
  }
  return fmt::format("the engine was built for {}, and this is {}",
                     listed(manifest.targets, " and ", &saved::Target::summary),
                     summaryOf(setup.device->target()));
}

}  // namespace smalti::internal::engine
