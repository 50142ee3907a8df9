// Every case on every machine, against the reference interpreter.

#include <gtest/gtest.h>

#include <algorithm>

#include "engine/devices/cpu_device.h"
#include "engine/devices/cuda/cuda_device.h"
#include "ops/error.h"
#include "ops/interpreter.h"
#include "tests/emulator/emulated_device.h"
#include "tests/kernels/cases.h"
#include "tests/kernels/sampling.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::tests {
namespace {

using namespace ops;
using DevicePointer = std::shared_ptr<const engine::Device>;

struct Machine {
  std::string name;
  DevicePointer (*open)();
  ElementType precision;
  size_t candidates;  ///< How many of each kernel's to try
};

DevicePointer cpu() { return engine::openCpu(3); }

/// Few multiprocessors make persistent blocks take several tasks; many make kernels split theirs.
template <int Capability, int Multiprocessors>
DevicePointer emulated() {
  return emulator::openEmulatedGpu(codegen::nvidiaTarget(Capability, Multiprocessors));
}

DevicePointer cuda() {
  static const DevicePointer device = engine::openCuda(0);
  return device;
}

std::vector<Machine> machines() {
  std::vector<Machine> all = {
      {"cpu", cpu, ElementType::Float32, 2},
      {"sm90a_fp32", emulated<90, 3>, ElementType::Float32, 2},
      {"sm90a_fp16", emulated<90, 3>, ElementType::Float16, 3},
      {"sm90a_bf16", emulated<90, 132>, ElementType::BFloat16, 2},
      {"sm80_fp16", emulated<80, 4>, ElementType::Float16, 1},
  };
  if (!engine::listCudaDevices().empty()) {
    all.push_back({"cuda_fp32", cuda, ElementType::Float32, everyCandidate});
    all.push_back({"cuda_fp16", cuda, ElementType::Float16, everyCandidate});
    all.push_back({"cuda_fp16_persistent", [] { return withProcessors(cuda(), 4); },
                   ElementType::Float16, everyCandidate});
    all.push_back({"cuda_bf16", cuda, ElementType::BFloat16, everyCandidate});
  }
  return all;
}

class KernelTest : public testing::Test {
 public:
  KernelTest(Machine machine, const Case& tested) : machine_(std::move(machine)), case_(tested) {}

  void TestBody() override {
    device_ = machine_.open();
    graph_ = case_.graph();
    for (const SymbolValues& sizes : case_.sizes) {
      inputs_ = inputsFor(graph_, sizes);
      expected_ = interpret(graph_, inputs_);
      const size_t count = runCandidate(0);
      for (const size_t candidate :
           furtherCandidates(machine_.name + case_.name, count, machine_.candidates)) {
        runCandidate(candidate);
      }
    }
  }

 private:
  /// A kernel with fewer candidates starts again from its first. Gives the most that any has.
  size_t runCandidate(size_t candidate) {
    size_t most = 1;
    const auto choose = [&](const codegen::Kernel&, size_t count) {
      most = std::max(most, count);
      return candidate % count;
    };
    const CheckedRun run = runAndCompare(graph_, device_, inputs_, expected_,
                                         {.precision = machine_.precision, .choose = choose});
    const std::string title = fmt::format("candidate_{}", candidate);
    RecordProperty(title, run.programs);
    if (!run.failure.empty())
      ADD_FAILURE() << title << " (" << run.programs << "): " << run.failure;
    return most;
  }

  Machine machine_;
  const Case& case_;
  DevicePointer device_;
  Graph graph_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> expected_;
};

/// Tests are named MACHINE.CASE.
const bool registered = [] {
  for (const Machine& machine : machines()) {
    for (const Case& tested : smallCases()) {
      testing::RegisterTest(machine.name.c_str(), tested.name.c_str(), nullptr, nullptr, __FILE__,
                            __LINE__,
                            [machine, &tested] { return new KernelTest(machine, tested); });
    }
  }
  return true;
}();

}  // namespace
}  // namespace smalti::tests
