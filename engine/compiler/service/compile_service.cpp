#include "engine/compiler/service/compile_service.h"

#include <mutex>

#include "codegen/backends/compile.h"
#include "codegen/tile/builder.h"
#include "engine/compiler/cache/archive.h"
#include "engine/compiler/service/kernel_cost.h"
#include "engine/devices/common/gpus.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {

std::string obstacleToCompiling(const codegen::Target& target) {
  // Its linker is another program, which may be missing or too old for our code objects.
  if (target.architecture != codegen::Architecture::Amd) return {};
  return obstacleTo([&] { codegen::compile(codegen::Builder({}, "empty").finish({}), target); });
}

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

CompileService::CompileService(std::shared_ptr<const Device> device, Settings settings)
    : device(std::move(device)),
      settings(std::move(settings)),
      weights(*this->device, this->settings.archive.get()) {
  checkSettings(this->settings, this->device->target());
}

std::string CompileService::codeFor(const CompiledKernel& kernel, const std::string& key,
                                    std::string& warning) const {
  const std::string format = device->codeFormat();
  if (std::optional<std::string> cached = diskCache.read(format + key)) return std::move(*cached);
  CompiledCode compiled = device->compile(
      kernel.program, [&] { return codegen::compile(kernel.program, device->target()); });
  if (!format.empty()) diskCache.write(format + key, compiled.bytes);
  warning += compiled.warning;
  return std::move(compiled.bytes);
}

std::shared_ptr<const Function> CompileService::loadOne(const CompiledKernel& kernel,
                                                        std::string& warning) const {
  const std::string key = fmt::format("code {} {}", keyOf(device->target()), kernel.digest);
  Archive* archive = settings.archive.get();
  std::shared_ptr<const Function> function;
  if (const auto saved = archive != nullptr ? archive->find(key) : std::nullopt) {
    try {
      function = device->load(saved->text(), kernel.program, kernel.geometry.localBytes);
    } catch (const Error& error) {  // A cubin from a toolkit that is newer than the driver, say
      warning =
          fmt::format("compiling afresh, since the saved code does not load: {}", error.what());
    }
  }
  if (!function) {
    const std::string code = codeFor(kernel, key, warning);
    if (archive != nullptr) archive->keep(Archive::Kind::Code, key, code);
    function = device->load(code, kernel.program, kernel.geometry.localBytes);
  }
  warning += function->warning();
  return function;
}

void CompileService::load(std::span<CompiledKernel* const> kernels,
                          const std::function<void(const std::string&)>& onFailure) {
  const std::scoped_lock turn(mutex_);
  std::erase_if(loaded_, [](const auto& entry) { return entry.second.expired(); });
  std::map<std::string, CompiledKernel*> firstWithDigest;
  std::vector<CompiledKernel*> missing;
  for (CompiledKernel* kernel : kernels) {
    if (!firstWithDigest.emplace(kernel->digest, kernel).second) continue;
    kernel->function = loaded_[kernel->digest].lock();
    if (!kernel->function) missing.push_back(kernel);
  }

  std::mutex callbackMutex;
  int done = 0;
  parallelFor(missing.size(), [&](size_t position) {
    CompiledKernel& kernel = *missing[position];
    std::string warning, failure;
    inContext(originsOf(kernel.model->kernels[kernel.kernel]), [&] {
      try {
        kernel.function = loadOne(kernel, warning);
      } catch (const Error& error) {
        failure = fmt::format("compiling {}: {}", kernel.program.name, error.what());
        if (!onFailure) throw Error(error.kind(), failure);
      }
    });
    const std::scoped_lock lock(callbackMutex);
    if (!failure.empty()) onFailure(failure);
    if (!warning.empty() && settings.warn) settings.warn(kernel.program.name + ": " + warning);
    if (settings.progress) settings.progress("Compiling", ++done, static_cast<int>(missing.size()));
  });

  for (const CompiledKernel* kernel : missing) loaded_[kernel->digest] = kernel->function;
  for (CompiledKernel* kernel : kernels) {
    kernel->function = firstWithDigest.at(kernel->digest)->function;
  }
}

}  // namespace smalti::internal::engine
