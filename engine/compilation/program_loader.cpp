#include "engine/compilation/program_loader.h"

#include <mutex>

#include "engine/support/parallel.h"
#include "ops/error.h"

namespace smalti::engine {
namespace {

std::string keyOf(const Device& device) {
  const codegen::Target& target = device.target();
  return fmt::format("{} {} {} {} {} {} {} {} {} {} {} {} {} {}", device.codeFormat(),
                     target.processor, target.features, target.processors, target.vectorBytes,
                     target.vectorRegisters, target.level1Bytes, target.level2Bytes,
                     target.warpThreads, target.sharedBytes, target.largestCluster,
                     static_cast<int>(target.matrixUnit), static_cast<int>(target.copyEngine),
                     target.dependentLaunch);
}

}  // namespace

ProgramLoader::ProgramLoader(const Device& device, const Settings& settings)
    : device_(device), settings_(settings), deviceKey_(keyOf(device)) {}

std::shared_ptr<const Function> ProgramLoader::loadOne(const CompiledKernel& kernel,
                                                       std::string& warning) const {
  const std::string key = fmt::format("code {} {}", deviceKey_, kernel.digest);
  std::optional<std::string> code = diskCache_.read(key);
  if (!code) {
    CompiledCode compiled = device_.compile(kernel.program);
    diskCache_.write(key, compiled.bytes);
    code = std::move(compiled.bytes);
    warning = std::move(compiled.warning);
  }
  std::shared_ptr<const Function> function = device_.load(*code, kernel.program);
  warning += function->warning();
  return function;
}

void ProgramLoader::load(const FusedModel& model, std::span<CompiledKernel* const> kernels,
                         const std::function<void(const std::string&)>& onFailure) {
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
    inContextOf(model.kernels[kernel.kernel], [&] {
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

}  // namespace smalti::engine
