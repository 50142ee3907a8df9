#include "engine/runtime/loading/loader.h"

#include <set>

#include "engine/runtime/loading/encoding.h"
#include "engine/runtime/loading/place_weights.h"
#include "engine/support/digest.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

using Kind = Store::Kind;

codegen::Target withProcessors(codegen::Target target, int processors) {
  if (processors > 0) target.processors = processors;
  return target;
}

}  // namespace

std::string keyOf(const codegen::Target& target) { return digestOf({encode(target)}); }

void checkSettings(const Settings& settings, const codegen::Target& target) {
  const bool hasIt =
      settings.precision == ElementType::Float32 || target.isGpu() ||
      (settings.precision == ElementType::BFloat16 && target.bfloatDots != codegen::DotUnit::None);
  if (!hasIt) {
    unsupported("precision {} needs a GPU{}; this CPU computes in the model's own types",
                nameOf(settings.precision),
                settings.precision == ElementType::BFloat16
                    ? ", or a CPU with AMX or other bfloat16 instructions"
                    : "");
  }
  constexpr int mostStreams = 16;
  if (settings.streams < 1 || settings.streams > mostStreams) {
    invalidInput("{} streams: the number must be from 1 to {}", settings.streams, mostStreams);
  }
}

bool hasRecords(const Settings& settings, const std::string& modelDigest) {
  return !modelDigest.empty() && !settings.tune && !settings.choose;
}

int64_t weightBytesOf(const Bucket& bucket) {
  std::set<std::pair<std::string, int64_t>> seen;
  int64_t bytes = 0;
  for (const KernelCode& kernel : bucket.kernels) {
    for (const KernelCode::Argument& it : kernel.arguments) {
      if (!it.weight.name.empty() && seen.emplace(it.weight.name, it.offset).second)
        bytes += evaluate(it.bytes, {});
    }
  }
  return bytes;
}

Loader::Loader(std::shared_ptr<const Device> device, Settings settings,
               std::shared_ptr<Store> cache)
    : device(std::move(device)),
      settings(std::move(settings)),
      target(withProcessors(this->device->target(), this->settings.processors)),
      cache_(std::move(cache)) {
  checkSettings(this->settings, target);
  for (Store* store : {this->settings.archive.get(), cache_.get()}) {
    if (store != nullptr) stores_.push_back(store);
  }
}

void Loader::warn(const std::string& message) {
  const std::scoped_lock lock(callbackMutex_);
  if (settings.warn) settings.warn(message);
}

std::string Loader::modelKeyOf(const std::string& modelDigest, std::string_view use) const {
  if (!hasRecords(settings, modelDigest)) return {};
  return digestOf({modelDigest, targetKey_, encode(settings.precision, settings.wide), use});
}

std::optional<importers::FileBytes> Loader::findRecord(const std::string& key) const {
  if (key.empty()) return std::nullopt;
  for (Store* store : stores_) {
    if (auto bytes = store->find(Kind::Record, key)) return bytes;
  }
  return std::nullopt;
}

void Loader::keepRecord(const std::string& key, std::string_view bytes) const {
  if (key.empty()) return;
  for (Store* store : stores_) store->keep(Kind::Record, key, bytes);
}

std::shared_ptr<const Function> Loader::loadFunction(const KernelCode& kernel,
                                                     const Compilation& compilation,
                                                     std::string& warning) {
  const std::string key = fmt::format("code {} {}", targetKey_, kernel.digest);
  Store* archive = settings.archive.get();
  if (const auto saved = archive != nullptr ? archive->find(Kind::Code, key) : std::nullopt) {
    try {
      return device->load(saved->text(), kernel.linkage);
    } catch (const Error& error) {  // A cubin from a toolkit that is newer than the driver, say
      warning = fmt::format("{}: compiling afresh, since the saved code does not load: {}",
                            kernel.linkage.name, error.what());
    }
  } else if (settings.readsArchive() && compilation.compile && !compilation.isQuiet &&
             !settings.tune && !hasMissedArchive_.exchange(true)) {
    warn("compiling afresh: the engine has no code for these inputs");
  }
  std::string code;
  if (const auto cached = cache_ ? cache_->find(Kind::Code, key) : std::nullopt) {
    code = cached->text();
  } else if (compilation.compile) {
    CompiledCode compiled = compilation.compile(kernel);
    if (!compiled.warning.empty() && !compilation.mayBeSlow)
      warning = kernel.linkage.name + ": " + compiled.warning;
    code = std::move(compiled.bytes);
    if (cache_) cache_->keep(Kind::Code, key, code);
  } else {
    return nullptr;
  }
  if (archive != nullptr) archive->keep(Kind::Code, key, code);
  return device->load(code, kernel.linkage);
}

bool Loader::loadFunctions(std::span<KernelCode* const> kernels, const Compilation& compilation) {
  std::unordered_map<std::string_view, KernelCode*> firstWithDigest;
  std::vector<KernelCode*> missing;
  {
    const std::scoped_lock lock(functionsMutex_);
    std::erase_if(functions_, [](const auto& entry) { return entry.second.expired(); });
    for (KernelCode* kernel : kernels) {
      if (!firstWithDigest.emplace(kernel->digest, kernel).second) continue;
      kernel->function = functions_[kernel->digest].lock();
      if (!kernel->function) missing.push_back(kernel);
    }
  }

  int done = 0;
  parallelFor(missing.size(), [&](size_t position) {
    KernelCode& kernel = *missing[position];
    std::string warning, failure;
    try {
      kernel.function = loadFunction(kernel, compilation, warning);
    } catch (const Error& error) {
      failure = fmt::format("compiling {}: {}", kernel.linkage.name, error.what());
      if (!compilation.onFailure)
        inContext(kernel.origins, [&] { throw Error(error.kind(), failure); });
    }
    if (compilation.isQuiet || !(kernel.function || compilation.compile)) return;
    if (!warning.empty()) warn(warning);
    if (kernel.function && !compilation.mayBeSlow && !kernel.function->warning().empty())
      warn(kernel.linkage.name + ": " + kernel.function->warning());
    const std::scoped_lock lock(callbackMutex_);
    if (!failure.empty()) compilation.onFailure(failure);
    if (settings.progress && compilation.compile)
      settings.progress("Compiling", ++done, static_cast<int>(missing.size()));
  });

  const std::scoped_lock lock(functionsMutex_);
  for (const KernelCode* kernel : missing) functions_[kernel->digest] = kernel->function;
  for (KernelCode* kernel : kernels) {
    kernel->function = firstWithDigest.at(kernel->digest)->function;
    kernel->geometry.fitTo(device->target().processors);
  }
  return std::ranges::all_of(missing, [](const KernelCode* it) { return it->function != nullptr; });
}

bool Loader::placeWeights(std::span<KernelCode* const> kernels, WeightMaker* maker, bool keeps) {
  const std::scoped_lock lock(weightsMutex_);
  std::erase_if(weights_, [](const auto& entry) { return entry.second.expired(); });
  std::unordered_map<std::string_view, Memory> places;
  std::vector<Weight> missing;
  const auto forEachWeight = [&](const auto& visit) {
    for (KernelCode* kernel : kernels) {
      for (KernelCode::Argument& argument : kernel->arguments) {
        if (!argument.weight.name.empty()) visit(argument, argument.weight.name);
      }
    }
  };
  forEachWeight([&](const KernelCode::Argument& argument, const std::string& name) {
    const auto [place, isNew] = places.emplace(name, weights_[name].lock());
    if (isNew && !place->second) missing.push_back(argument.weight);
    if (isNew && place->second && maker != nullptr) maker->finish(argument.weight);
  });

  const auto placed = placeOnDevice(missing, *device, stores_, maker, keeps);
  if (!placed) return false;
  for (size_t i = 0; i < missing.size(); ++i)
    weights_[missing[i].name] = places.at(missing[i].name) = (*placed)[i];
  forEachWeight([&](KernelCode::Argument& argument, const std::string& name) {
    const Memory& whole = places.at(name);
    argument.constant = Memory(whole, whole.get() + argument.offset);
  });
  return true;
}

void Loader::forgetWeights() {
  const std::scoped_lock lock(weightsMutex_);
  weights_.clear();
}

}  // namespace smalti::internal::engine
