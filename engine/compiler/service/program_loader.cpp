#include "engine/compiler/service/program_loader.h"

#include <mutex>

#include "codegen/backends/compile.h"
#include "codegen/tile/builder.h"
#include "engine/compiler/cache/archive.h"
#include "engine/compiler/service/kernel_cost.h"
#include "engine/devices/common/found_gpu.h"
#include "importers/files/context.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {

std::string obstacleToCompiling(const codegen::Target& target) {
  // Its linker is another program, which may be missing or too old for our code objects.
  if (target.architecture != codegen::Architecture::Amd) return {};
  return obstacleTo([&] { codegen::compile(codegen::Builder({}, "empty").finish({}), target); });
}

std::string ProgramLoader::codeFor(const CompiledKernel& kernel, const std::string& key,
                                   std::string& warning) const {
  const std::string format = device_.codeFormat();
  if (std::optional<std::string> cached = diskCache_.read(format + key)) return std::move(*cached);
  CompiledCode compiled = device_.compile(
      kernel.program, [&] { return codegen::compile(kernel.program, device_.target()); });
  if (!format.empty()) diskCache_.write(format + key, compiled.bytes);
  warning += compiled.warning;
  return std::move(compiled.bytes);
}

std::shared_ptr<const Function> ProgramLoader::loadOne(const CompiledKernel& kernel,
                                                       std::string& warning) const {
  const std::string key = fmt::format("code {} {}", keyOf(device_.target()), kernel.digest);
  Archive* archive = settings_.archive.get();
  std::shared_ptr<const Function> function;
  if (const auto saved = archive != nullptr ? archive->find(key) : std::nullopt) {
    try {
      function = device_.load(saved->text(), kernel.program, kernel.geometry.localBytes);
    } catch (const Error& error) {  // A cubin from a toolkit that is newer than the driver, say
      warning =
          fmt::format("compiling afresh, since the saved code does not load: {}", error.what());
    }
  }
  if (!function) {
    const std::string code = codeFor(kernel, key, warning);
    if (archive != nullptr) archive->keep(Archive::Kind::Code, key, code);
    function = device_.load(code, kernel.program, kernel.geometry.localBytes);
  }
  warning += function->warning();
  return function;
}

void ProgramLoader::load(const FusedModel& model, std::span<CompiledKernel* const> kernels,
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
    importers::inContext(originsOf(model.kernels[kernel.kernel]), [&] {
      try {
        kernel.function = loadOne(kernel, warning);
      } catch (const Error& error) {
        failure = fmt::format("compiling {}: {}", kernel.program.name, error.what());
        if (!onFailure) throw Error(error.kind(), failure);
      }
    });
    const std::scoped_lock lock(callbackMutex);
    if (!failure.empty()) onFailure(failure);
    if (!warning.empty() && settings_.warn) settings_.warn(kernel.program.name + ": " + warning);
    if (settings_.progress)
      settings_.progress("Compiling", ++done, static_cast<int>(missing.size()));
  });

  for (const CompiledKernel* kernel : missing) loaded_[kernel->digest] = kernel->function;
  for (CompiledKernel* kernel : kernels) {
    kernel->function = firstWithDigest.at(kernel->digest)->function;
  }
}

}  // namespace smalti::internal::engine
