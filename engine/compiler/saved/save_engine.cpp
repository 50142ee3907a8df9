#include "engine/compiler/saved/save_engine.h"

#include <set>

#include "codegen/backends/compile.h"
#include "engine/compiler/cache/disk_cache.h"
#include "engine/devices/cpu/host_device.h"
#include "engine/runtime/loading/encoding.h"
#include "engine/runtime/loading/loader.h"
#include "engine/runtime/saved/saved_file.h"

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
  void run(std::span<const Launch>) const override {
    ops::internalError("there is no {} here to run on", target_.processor);
  }

 private:
  codegen::Target target_;
};

void addPairs(const std::map<std::string, std::string>& texts,
              google::protobuf::RepeatedPtrField<saved::Pair>& pairs) {
  for (const auto& [key, value] : texts) {
    saved::Pair& pair = *pairs.Add();
    pair.set_key(key);
    pair.set_value(value);
  }
}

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

  void keep(Kind kind, const std::string& key, std::string_view bytes) override {
    const std::optional blob =
        kind != Kind::Record ? std::optional(file_.add(bytes)) : std::nullopt;
    const std::scoped_lock lock(mutex_);
    kinds_.insert(kind);
    if (blob) {
      blobs_[key] = *blob;
    } else {
      records_[key] = bytes;
    }
  }

  bool hasKept(Kind kind) const { return kinds_.contains(kind); }

  void finish() {
    for (const auto& [key, bytes] : records_) blobs_[key] = file_.add(bytes);
    for (const auto& [key, blob] : blobs_) {
      saved::Entry& entry = *manifest_.add_products();
      entry.set_key(digestOf({key}));
      entry.set_blob(blob);
    }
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
  std::set<Kind> kinds_;
};

Manifest manifestOf(const Source& source, saved::Writer& file) {
  Manifest manifest;
  const importers::ModelFiles files = source.model.toFiles();
  manifest.set_model_digest(digestOf(source.model, files));
  for (const auto& [name, bytes] : files) {
    saved::Entry& entry = *manifest.add_model();
    entry.set_key(name);
    entry.set_blob(file.add(bytes.text()));
  }
  manifest.set_precision(precisionOf(source));
  addPairs(source.state, *manifest.mutable_states());
  addPairs(source.notes, *manifest.mutable_notes());
  addPairs(source.generator, *manifest.mutable_generator());
  for (const std::string& node : source.settings.wide.results) manifest.add_wide_results(node);
  for (const std::string& node : source.settings.wide.whole) manifest.add_wide_nodes(node);
  for (const auto& [input, limits] : source.limits.shapes) {
    saved::InputShape& shape = *manifest.add_shapes();
    shape.set_input(input);
    for (const Bounds& bounds : limits) {
      shape.add_low(bounds.low);
      shape.add_high(bounds.high);
    }
  }
  manifest.set_metadata(encode(source.model.metadata()));
  manifest.set_build(buildDigest());
  return manifest;
}

}  // namespace

std::shared_ptr<const Device> absentDevice(const codegen::Target& target) {
  return std::make_shared<AbsentDevice>(target);
}

void checkEngineName(const std::filesystem::path& path) {
  if (!isSavedEngine(path))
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
  for (size_t i = 0; i < targets.size(); ++i) {
    saved::Target& entry = *manifest.add_targets();
    entry.set_name(targets[i]);
    entry.set_key(keyOf(machines[i]));
    entry.set_processors(machines[i].processors);

    const auto recorder =
        std::make_shared<Recorder>(file, manifest, packWeights, source.settings.tune);
    Source own = source;
    own.model.digest = manifest.model_digest();
    own.device = absentDevice(machines[i]);
    Settings& settings = own.settings;
    settings.archive = recorder;
    settings.archiveDigest.clear();
    settings.processors = 0;
    settings.tune = false;
    if (!machines[i].isGpu()) settings.precision = ElementType::Float32;
    compile(own);
    recorder->finish();

    if (!settings.warn) continue;
    if (!recorder->hasKept(Store::Kind::Code)) {
      settings.warn(
          fmt::format("no code is saved for {}, since what to compile depends on the inputs; limit "
                      "every dimension of their shapes, or give samples",
                      targets[i]));
    } else if (source.settings.tune && !recorder->hasKept(Store::Kind::Choice)) {
      settings.warn(
          fmt::format("{} is saved untuned: the cache has no measurements of it", targets[i]));
    }
  }
  file.finish(std::move(manifest));
}

}  // namespace smalti::internal::engine
