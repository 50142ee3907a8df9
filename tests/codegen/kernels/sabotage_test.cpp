// Takes one kind of synchronisation out of real kernels, to show that the emulator would notice.

#include <gtest/gtest.h>

#include <algorithm>

#include "ops/reference/interpreter.h"
#include "tests/codegen/emulator/emulated_device.h"
#include "tests/codegen/kernels/cases.h"
#include "tests/support/checked_run.h"
#include "tests/support/forwarding_device.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

struct Sabotage {
  std::string testCase;
  ElementType precision;
  std::string from;  ///< Replaced everywhere in the IR
  std::string to;
  std::string symptom;
  codegen::Target target = codegen::nvidiaTarget(90, 3);
};

class SabotagedGpu : public ForwardingDevice {
 public:
  explicit SabotagedGpu(const Sabotage& sabotage)
      : ForwardingDevice(emulator::openEmulatedGpu(sabotage.target)), sabotage_(sabotage) {}

  std::shared_ptr<const engine::Function> load(std::string_view code,
                                               const engine::Linkage& linkage) const override {
    std::string ir(code);
    for (size_t at = 0; (at = ir.find(sabotage_.from, at)) != ir.npos; at += sabotage_.to.size()) {
      ir.replace(at, sabotage_.from.size(), sabotage_.to);
    }
    return ForwardingDevice::load(ir, linkage);
  }

 private:
  const Sabotage& sabotage_;
};

TEST(Sabotage, IsNoticed) {
  using enum ElementType;
  constexpr const char* noEffect = "prefetch";
  const codegen::Target ampere = codegen::nvidiaTarget(80, 3);
  const Sabotage sabotages[] = {
      {"matmul_odd", Float32, "bar.sync", noEffect, "far off", codegen::nvidiaTarget(70, 1)},
      {"matmul_many_tiles", Float16, "bar.sync", noEffect, "far off", ampere},
      {"matmul_many_tiles", Float16, "cp.async.wait_group", noEffect, "has not landed", ampere},
      {"matmul_many_tiles", Float16, "call void @llvm.amdgcn.s.barrier()", "fence acquire ;",
       "far off", codegen::amdTarget("gfx942", 3)},
      {"reduce_long_softmax", Float32, "bar.sync", noEffect, "far off"},
      {"map_chain", Float32, "griddepcontrol.wait", noEffect, "griddepcontrol.wait must come"},
      {"matmul_many_tiles", Float16, "bar.sync", noEffect, "barrier"},
      {"matmul_long_depth", Float16, "wait_group.sync.aligned 1", "wait_group.sync.aligned 2",
       "a wgmma may still be reading"},
      {"matmul_long_depth", Float16, "mbarrier.arrive.shared", "prefetch.shared", "deadlock"},
      {"matmul_broadcast_batch", Float16, "fence.proxy.async", noEffect, "no fence.proxy.async"},
  };
  for (const Sabotage& sabotage : sabotages) {
    const auto found =
        std::find_if(smallCases().begin(), smallCases().end(),
                     [&](const Case& each) { return each.name == sabotage.testCase; });
    ASSERT_NE(found, smallCases().end());
    const Graph graph = modelOf(found->model);
    const std::vector<Tensor> inputs = inputsFor(graph);
    const CheckedRun run =
        runAndCompare(graph, std::make_shared<SabotagedGpu>(sabotage), inputs,
                      interpret(graph, inputs), {.precision = sabotage.precision});
    EXPECT_TRUE(run.failure.find(sabotage.symptom) != std::string::npos)
        << run.programs << " without " << sabotage.from << ": " << run.failure;
  }
}

}  // namespace
}  // namespace smalti::internal::tests
