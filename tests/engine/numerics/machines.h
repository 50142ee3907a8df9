#pragma once

// The machines on which the numerical contract is tested, and what its tests share.

#include <gtest/gtest.h>

#include <functional>

#include "engine/devices/common/gpus.h"
#include "engine/devices/cpu/cpu_device.h"
#include "engine/tools/tools.h"
#include "ops/reference/interpreter.h"
#include "tests/codegen/emulator/emulated_device.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {

struct Machine {
  std::string name;
  std::function<std::shared_ptr<const engine::Device>()> open;
  ElementType precision = ElementType::Float32;
};

inline Machine emulated(const std::string& name, ElementType precision,
                        bool tensorFloat32 = false) {
  codegen::Target target = codegen::namedTarget(name);
  target.processors = 3;
  target.tensorFloat32 = tensorFloat32;
  return {name + "_" + std::string(tensorFloat32 ? "tf32" : nameOf(precision)),
          [target] { return emulator::openEmulatedGpu(target); }, precision};
}

/// Emulated GPUs, and the first NVIDIA one if there is any.
inline std::vector<Machine> gpusAt(ElementType precision) {
  std::vector<Machine> all = {emulated("sm_90a", precision), emulated("gfx90a", precision)};
  if (!engine::listCudaDevices().empty()) {
    all.push_back(
        {"cuda_" + std::string(nameOf(precision)), [] { return engine::openCuda(0); }, precision});
  }
  return all;
}

inline std::vector<Machine> everyMachine() {
  std::vector<Machine> all = {{"cpu", [] { return engine::openCpu(2); }},
                              emulated("sm_90a", ElementType::Float32, true)};
  for (const ElementType precision : {ElementType::Float32, ElementType::Float16}) {
    for (const Machine& gpu : gpusAt(precision)) all.push_back(gpu);
  }
  return all;
}

class OnMachine : public testing::TestWithParam<Machine> {
 public:
  static std::string nameOf(const testing::TestParamInfo<Machine>& info) { return info.param.name; }

 protected:
  static std::vector<Tensor> run(const Graph& graph, const std::vector<Tensor>& inputs) {
    return engine::runGraph(graph, GetParam().open(), inputs, {.precision = GetParam().precision});
  }

  /// The first output of a model whose inputs hold these numbers, repeated as needed.
  static std::vector<double> resultOf(std::string_view model,
                                      const std::vector<std::vector<double>>& numbers) {
    const Graph graph = modelOf(model);
    std::vector<Tensor> inputs = inputsFor(graph);
    for (size_t port = 0; port < numbers.size(); ++port) {
      for (int64_t next = 0; next < inputs[port].elements(); ++next)
        inputs[port].set(next, numbers[port][next % numbers[port].size()]);
    }
    const Tensor output = run(graph, inputs)[0];
    std::vector<double> result(output.elements());
    for (size_t next = 0; next < result.size(); ++next) result[next] = output.realAt(next);
    return result;
  }

  /// Gives the names of the programs that ran.
  static std::string expectAsInterpreted(const Graph& graph, const std::vector<Tensor>& inputs) {
    const CheckedRun run = runAndCompare(graph, GetParam().open(), inputs, interpret(graph, inputs),
                                         {.precision = GetParam().precision});
    EXPECT_EQ(run.failure, "") << run.programs;
    return run.programs;
  }
};

}  // namespace smalti::internal::tests
