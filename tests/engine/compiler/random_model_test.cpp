// Random ONNX models, compiled and run, against the interpreter. SMALTI_RANDOM_SEEDS=5000-20000
// runs those seeds in place of the usual few.

#include "tests/engine/compiler/random_model.h"

#include <gtest/gtest.h>

#include "engine/devices/common/gpus.h"
#include "engine/devices/cpu/cpu_device.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/codegen/emulator/emulated_device.h"
#include "tests/support/checked_run.h"

namespace smalti::internal::tests {
namespace {

void checkModels(const std::shared_ptr<const engine::Device>& device, ops::ElementType precision,
                 const RandomLimits& limits, unsigned usualCount) {
  const auto [first, end] = randomSeeds(usualCount);
  for (unsigned seed = first; seed < end; ++seed) {
    std::string text;
    try {
      const RandomModel model = randomModel(seed, limits);
      text = model.text;
      const CheckedRun run =
          runAndCompare(model.graph, device, model.inputs, interpret(model.graph, model.inputs),
                        {.precision = precision});
      EXPECT_TRUE(run.failure.empty())
          << "seed " << seed << ": " << run.failure << run.programs << "\n"
          << text;
    } catch (const ops::Error& error) {
      ADD_FAILURE() << "seed " << seed << ": " << error.what() << "\n" << text;
    }
  }
}

TEST(RandomModels, OnTheCpu) {
  checkModels(engine::openCpu(2), ops::ElementType::Float32, {}, 120);
}

TEST(RandomModels, OnCuda) {
  if (engine::listCudaDevices().empty()) GTEST_SKIP() << "no NVIDIA GPU";
  checkModels(engine::openCuda(0), ops::ElementType::Float32, {}, 60);
  checkModels(engine::openCuda(0), ops::ElementType::Float16, {.exactBits = 11}, 60);
}

TEST(RandomModels, OnOpenCl) {
  const std::vector<engine::FoundGpu> found = engine::listOpenClDevices();
  if (found.empty() || !found[0].obstacle.empty()) GTEST_SKIP() << "no OpenCL device takes SPIR-V";
  checkModels(engine::openOpenCl(0), ops::ElementType::Float32, {.elements = 5000}, 4);
}

TEST(RandomModels, OnAnEmulatedGpu) {
  checkModels(emulator::openEmulatedGpu(codegen::namedTarget("sm_80")), ops::ElementType::Float32,
              {.elements = 5000}, 20);
}

TEST(RandomModels, OnEmulatedTensorCores) {
  checkModels(emulator::openEmulatedGpu(codegen::namedTarget("sm_90a")), ops::ElementType::Float16,
              {.elements = 5000, .exactBits = 11}, 30);
}

}  // namespace
}  // namespace smalti::internal::tests
