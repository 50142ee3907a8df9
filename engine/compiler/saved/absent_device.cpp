#include "engine/compiler/saved/absent_device.h"

#include "codegen/llvm/run_tool.h"
#include "engine/devices/cpu/host_device.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

/// `ptxas` is missing or fails for reasons of its own version, so either leaves the PTX to the
/// driver.
CompiledCode assemble(std::string ptx, const std::string& processor) {
  const auto result = codegen::runTool({"ptxas", "-arch", processor}, ptx, ".ptx");
  if (!result || !result->succeeded) return {std::move(ptx)};
  return {result->output, result->log};
}

class AbsentDevice : public HostDevice {
 public:
  explicit AbsentDevice(codegen::Target target) : target_(std::move(target)) {}

  std::string name() const override { return target_.processor; }
  const codegen::Target& target() const override { return target_; }
  /// What ptxas makes depends on a version that we do not know.
  std::string codeFormat() const override { return target_.isGpu() ? "" : "cpu"; }

  CompiledCode compile(const codegen::Program&, const Lowering& lower) const override {
    std::string code = lower();
    if (target_.architecture == codegen::Architecture::Nvidia)
      return assemble(std::move(code), target_.processor);
    return {std::move(code)};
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

}  // namespace

std::shared_ptr<const Device> absentDevice(const codegen::Target& target) {
  return std::make_shared<AbsentDevice>(target);
}

}  // namespace smalti::internal::engine
