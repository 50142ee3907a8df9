#include "engine/compiler/saved/absent_device.h"

#include "codegen/backends/compile.h"
#include "engine/devices/cpu/host_device.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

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

}  // namespace

std::shared_ptr<const Device> absentDevice(const codegen::Target& target) {
  return std::make_shared<AbsentDevice>(target);
}

}  // namespace smalti::internal::engine
