#include "engine/compiler/saved/save_engine.h"

#include "codegen/backends/compile.h"
#include "codegen/target/cpu_features.h"
#include "engine/compiler/cache/disk_cache.h"
#include "engine/devices/cpu/host_device.h"
#include "engine/runtime/loading/encoding.h"
#include "engine/support/build_digest.h"
#include "engine/support/text.h"

namespace smalti::internal::engine {
namespace {

using importers::FileBytes;
using saved::Manifest;

class AbsentDevice : public HostDevice {
 public:
  explicit AbsentDevice(codegen::Target target) : target_(std::move(target)) {}

  std::string name() const override { return target_.processor; }
  const codegen::Target& target() const override { return target_; }
  /// What a vendor's assembler makes depends on a version that we do not know.
  std::string codeFormat() const override { return target_.isGpu() ? "" : "cpu"; }

  CompiledCode compile(const codegen::Program&, const Lowering& lower) const override {
    auto [code, log] = codegen::assembleAhead(lower(), target_);
    return {std::move(code), std::move(log)};
  }
  std::shared_ptr<const Function> load(std::string_view, const Linkage&) const override {
    return std::make_shared<Function>();
  }
  void run(std::span<const Launch>, Scratch&) const override {
    ops::internalError("there is no {} here to run on", target_.processor);
  }

 private:
  codegen::Target target_;
};

/// Takes what is compiled for one target.
class Recorder final : public Store {
 public:
  Recorder(saved::Writer& file, Manifest& manifest, bool packWeights, bool withChoices)
      : file_(file), manifest_(manifest), packWeights_(packWeights), withChoices_(withChoices) {}

  std::optional<FileBytes> find(Kind kind, const std::string& key) override {
    auto choice = kind == Kind::Choice && withChoices_ ? cache_.read(key) : std::nullopt;
    if (choice) keep(kind, key, choice->text());
    return choice;
  }
  bool holds(Kind, const std::string&) const override { return false; }
  bool makeRoom(int64_t) override { return packWeights_; }
  bool wantsRecipe(const std::string& weight) const override {
    return !packWeights_ && !manifest_.products.contains(digestOf({weight}));
  }

  void keep(Kind kind, const std::string& key, std::string_view bytes) override {
    const std::optional blob =
        kind != Kind::Record ? std::optional(file_.add(bytes)) : std::nullopt;
    const std::scoped_lock lock(mutex_);
    hasChoices_ |= kind == Kind::Choice;
    if (blob) {
      blobs_[key] = *blob;
    } else {
      records_[key] = bytes;
    }
  }

  bool hasChoices() const { return hasChoices_; }

  void finish() {
    for (const auto& [key, bytes] : records_) blobs_[key] = file_.add(bytes);
    for (const auto& [key, blob] : blobs_) manifest_.products[digestOf({key})] = blob;
  }

 private:
  saved::Writer& file_;
  Manifest& manifest_;
  bool packWeights_;
  bool withChoices_;
  DiskCache cache_ = DiskCache::ofKernels();
  std::mutex mutex_;
  std::map<std::string, uint32_t> blobs_;
  std::map<std::string, std::string> records_;  ///< They wait, since a list of segments grows
  bool hasChoices_ = false;
};

Manifest manifestOf(const Source& source, saved::Writer& file) {
  const importers::ModelFiles files = source.model.toFiles();
  const auto& [wideResults, wideNodes] = source.settings.wide;
  Manifest manifest{.precision = precisionOf(source),
                    .wideResults = {wideResults.begin(), wideResults.end()},
                    .wideNodes = {wideNodes.begin(), wideNodes.end()},
                    .states = source.state,
                    .notes = source.notes,
                    .generator = source.generator,
                    .release = releaseName(),
                    .pins = source.pins,
                    .hadSamples = source.hasSamples,
                    .build = buildDigest(),
                    .modelDigest = digestOf(files),
                    .hasCustomOperators = source.model.hasCustomOperators(),
                    .metadata = encode(source.model.metadata())};
  for (const auto& [name, bytes] : files) manifest.model[name] = file.add(bytes.text());
  for (const auto& [input, limits] : source.limits.shapes)
    manifest.shapes.push_back({input, mapped(limits, &Bounds::low), mapped(limits, &Bounds::high)});
  return manifest;
}

}  // namespace

std::shared_ptr<const Device> absentDevice(const codegen::Target& target) {
  return std::make_shared<AbsentDevice>(target);
}

void checkEngineName(const std::filesystem::path& path) {
  if (!hasEnding(path.native(), ".smalti"))
    invalidInput("{}: a saved engine's name must end in .smalti", path.string());
}

void saveEngine(const Source& source, const std::vector<std::string>& targets, bool packWeights,
                const std::filesystem::path& path, const std::function<void(Source)>& compile) {
  checkEngineName(path);
  std::vector<codegen::Target> machines;
  for (const std::string& name : targets) {
    machines.push_back(name == nativeTarget ? source.device->target() : targetNamed(name));
    machines.back().tensorFloat32 = source.tensorFloat32 && machines.back().isGpu();
  }
  saved::Writer file(path);
  Manifest manifest = manifestOf(source, file);
  manifest.isCompact = !packWeights;
  bool hasCpu = false;
  for (size_t i = 0; i < targets.size(); ++i) {
    manifest.targets.push_back({targets[i], summaryOf(machines[i]), encode(machines[i])});
    // A CPU packs weights quickly enough that one packed copy for all of them is the better trade.
    const bool isFurtherCpu = !machines[i].isGpu() && std::exchange(hasCpu, true);
    const auto recorder = std::make_shared<Recorder>(file, manifest, packWeights && !isFurtherCpu,
                                                     source.settings.tune);
    Source own = source;
    own.model.digest = manifest.modelDigest;
    own.device = absentDevice(machines[i]);
    Settings& settings = own.settings;
    settings.archive = recorder;
    settings.archiveDigest.clear();
    settings.processors = 0;
    settings.tune = false;
    if (!machines[i].isGpu()) settings.precision = ElementType::Float32;
    compile(own);
    recorder->finish();

    if (settings.warn && source.settings.tune && !recorder->hasChoices()) {
      settings.warn(
          fmt::format("{} is saved untuned: the cache has no measurements of it", targets[i]));
    }
  }
  file.finish(std::move(manifest));
}

}  // namespace smalti::internal::engine
