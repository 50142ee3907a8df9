#include "engine/compiler/saved/saved_engine.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "codegen/backends/compile.h"
#include "codegen/llvm/cpu_features.h"
#include "engine/compiler/cache/archive.h"
#include "engine/compiler/service/compiled_model.h"
#include "engine/devices/common/gpus.h"
#include "engine/devices/cpu/cpu_device.h"
#include "engine/devices/cpu/host_device.h"
#include "engine/runtime/saved/saved_file.h"
#include "engine/support/text.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using importers::FileBytes;
using saved::Manifest;

constexpr std::string_view native = "native";
constexpr std::string_view tensorFloatName = "tf32";

using Texts = std::map<std::string, std::string>;
using Pairs = google::protobuf::RepeatedPtrField<saved::Pair>;

bool isSavedEngine(const std::filesystem::path& path) {
  return hasEnding(path.native(), ".smalti");
}

/// As the manifest spells it.
std::string precisionOf(const Source& source) {
  return std::string(source.tensorFloat32 ? tensorFloatName : nameOf(source.settings.precision));
}

// Reading

Texts textsOf(const Pairs& pairs) {
  Texts texts;
  for (const saved::Pair& pair : pairs) texts[pair.key()] = pair.value();
  return texts;
}

/// What the file has lost since it was opened is not found, and so is made afresh.
class SavedProducts : public Archive {
 public:
  explicit SavedProducts(std::shared_ptr<const saved::Reader> file) : file_(std::move(file)) {
    for (const saved::Entry& entry : file_->manifest().products())
      blobs_[entry.key()] = entry.blob();
  }

  std::optional<FileBytes> find(const std::string& key) const override {
    const auto found = blobs_.find(digestOf({key}));
    return found != blobs_.end() ? file_->tryToRead(found->second) : std::nullopt;
  }
  void keep(Kind, const std::string&, std::string_view) override {}
  std::optional<std::string> findChoice(const std::string& key) override {
    const std::optional<FileBytes> choice = find(key);
    return choice ? std::optional(std::string(choice->text())) : std::nullopt;
  }

 private:
  std::shared_ptr<const saved::Reader> file_;
  std::map<std::string, uint32_t> blobs_;
};

/// `device` if there is code for it; else the same CPU with its own code for another number of
/// threads, or with the widest saved target that it can run; or the same OpenCL device with the
/// saved SPIR-V.
std::shared_ptr<const Device> deviceForCode(const Manifest& manifest,
                                            const std::shared_ptr<const Device>& device) {
  const codegen::Target& actual = device->target();
  const bool portable = actual.architecture == codegen::Architecture::Spirv;
  std::optional<codegen::Target> best;
  for (const saved::Target& entry : manifest.targets()) {
    if (entry.key() == keyOf(actual)) return device;
    codegen::Target resized = actual;
    resized.processors = entry.processors();
    if (!actual.isGpu() && entry.key() == keyOf(resized))
      return openCpu(resized, actual.processors);
    if (entry.name() == native || (actual.isGpu() && !portable)) continue;
    const codegen::Target target = targetNamed(entry.name());
    if (hasInstructionsOf(actual, target) && (!best || target.vectorBytes > best->vectorBytes)) {
      best = target;
    }
  }
  if (!best) return nullptr;
  const std::string name = device->name();
  return portable ? openOpenCl(std::stoi(name.substr(name.find(':') + 1)), best)
                  : openCpu(*best, actual.processors);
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

// Writing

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
  std::shared_ptr<const Function> load(std::string_view, const codegen::Program&,
                                       int64_t) const override {
    return std::make_shared<Function>();
  }
  void run(std::span<const Launch>) const override {
    ops::internalError("there is no {} here to run on", target_.processor);
  }

 private:
  codegen::Target target_;
};

void addPairs(const Texts& texts, Pairs& pairs) {
  for (const auto& [key, value] : texts) {
    saved::Pair& pair = *pairs.Add();
    pair.set_key(key);
    pair.set_value(value);
  }
}

class Recorder : public Archive {
 public:
  Recorder(saved::Writer& file, Manifest& manifest, bool packWeights, bool withChoices)
      : file_(file), manifest_(manifest), packWeights_(packWeights), withChoices_(withChoices) {}

  std::optional<FileBytes> find(const std::string&) const override { return std::nullopt; }

  void keep(Kind kind, const std::string& key, std::string_view bytes) override {
    if (kind == Kind::Weights && !packWeights_) return;
    const uint32_t blob = file_.add(bytes);
    const std::scoped_lock lock(mutex_);
    kinds_.insert(kind);
    if (!kept_.insert(key).second) return;
    saved::Entry& entry = *manifest_.add_products();
    entry.set_key(digestOf({key}));
    entry.set_blob(blob);
  }

  std::optional<std::string> findChoice(const std::string& key) override {
    std::optional<std::string> choice = withChoices_ ? cache_.read(key) : std::nullopt;
    if (choice) keep(Kind::Choice, key, *choice);
    return choice;
  }

  bool holds(Kind kind) const { return kinds_.contains(kind); }

 private:
  saved::Writer& file_;
  Manifest& manifest_;
  bool packWeights_;
  bool withChoices_;
  DiskCache cache_ = DiskCache::standard();
  std::mutex mutex_;
  std::set<std::string> kept_;
  std::set<Kind> kinds_;
};

Manifest manifestOf(const Source& source, saved::Writer& file) {
  Manifest manifest;
  for (const auto& [name, bytes] : source.model.toFiles()) {
    saved::Entry& entry = *manifest.add_model();
    entry.set_key(name);
    entry.set_blob(file.add(bytes.text()));
  }
  manifest.set_precision(precisionOf(source));
  addPairs(source.state, *manifest.mutable_states());
  addPairs(source.notes, *manifest.mutable_notes());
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
  manifest.set_build(buildDigest());
  return manifest;
}

}  // namespace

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
    return source;
  }
  source.file = std::make_shared<saved::Reader>(path);
  const saved::Reader& file = *source.file;
  source.model = importers::OnnxModel::fromFiles(file.readModel(), path);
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

void checkRestOfFile(const Source& source) {
  if (source.file) source.file->checkTheRest();
}

void adoptSavedCode(Source& source) {
  if (!source.file) return;
  const Manifest& manifest = source.file->manifest();
  if (!isOfThisBuild(manifest) || savedPrecision(manifest, *source.device) != precisionOf(source))
    return;
  if (const auto device = deviceForCode(manifest, source.device)) {
    source.device = device;
    source.settings.archive = std::make_shared<SavedProducts>(source.file);
  }
}

void warnOfMissingCode(const Source& source) {
  if (!source.file || source.settings.archive || !source.settings.warn) return;
  source.settings.warn("compiling afresh: " + whyNoCodeFits(source.file->manifest(), source));
}

std::shared_ptr<const Device> absentDevice(const codegen::Target& target) {
  return std::make_shared<AbsentDevice>(target);
}

void checkEngineName(const std::filesystem::path& path) {
  if (!isSavedEngine(path))
    invalidInput("{}: a saved engine's name must end in .smalti", path.string());
}

void saveEngine(const Source& source, const std::vector<std::string>& targets, bool packWeights,
                const std::filesystem::path& path) {
  checkEngineName(path);
  std::vector<codegen::Target> machines;
  for (const std::string& name : targets) {
    machines.push_back(name == native ? source.device->target() : targetNamed(name));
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
    Settings settings = source.settings;
    settings.archive = recorder;
    settings.tune = false;
    if (!machines[i].isGpu()) settings.precision = ElementType::Float32;
    const CompiledModel compiled(source.model, source.limits, absentDevice(machines[i]), settings,
                                 source.state);

    if (!settings.warn) continue;
    const auto grows = [](const StateBinding& state) { return state.grows.has_value(); };
    if (!compiled.outline().script->isOneGraph) {
      settings.warn(fmt::format(
          "no code is saved for {}, since what to compile depends on the data", targets[i]));
    } else if (std::ranges::any_of(compiled.outline().states, grows)) {
      settings.warn(
          fmt::format("no code is saved for {}, since the model has a KV cache", targets[i]));
    } else if (!recorder->holds(Archive::Kind::Code)) {
      settings.warn(
          fmt::format("no code is saved for {}, since what to compile depends on the inputs; limit "
                      "every dimension of their shapes",
                      targets[i]));
    } else if (source.settings.tune && !recorder->holds(Archive::Kind::Choice)) {
      settings.warn(
          fmt::format("{} is saved untuned: the cache has no measurements of it", targets[i]));
    }
  }
  file.finish(std::move(manifest));
}

}  // namespace smalti::internal::engine
