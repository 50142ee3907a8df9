// Quantised layers keep the fusions that they have in 16 bits, and store only their codes.

#include <gmock/gmock.h>

#include <algorithm>

#include "ops/reference/interpreter.h"
#include "tests/codegen/emulator/emulated_device.h"
#include "tests/codegen/kernels/cases.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

struct Fusion {
  std::string name;
  std::string model;
  std::string program;  ///< A regular expression for its name
  int programs;         ///< With those that quantise the inputs
};

class QuantisedFusion : public testing::TestWithParam<Fusion> {};

TEST_P(QuantisedFusion, IsMadeAndIsRight) {
  const Graph graph = modelOf(GetParam().model);
  const std::vector<Tensor> inputs = inputsFor(graph, {}), expected = interpret(graph, inputs);
  // With one SM, small layers count as large.
  const auto device = emulator::openEmulatedGpu(codegen::nvidiaTarget(90, 1));
  for (const size_t candidate : {0, 1}) {
    const auto choose = [&](const codegen::Kernel&, size_t count) { return candidate % count; };
    const CheckedRun run = runAndCompare(graph, device, inputs, expected,
                                         {.precision = ElementType::Float16, .choose = choose});
    EXPECT_EQ(run.failure, "") << run.programs;
    EXPECT_THAT(run.programs, testing::ContainsRegex(GetParam().program));
    EXPECT_EQ(std::ranges::count(run.programs, ' ') + 1, GetParam().programs) << run.programs;
  }
}

INSTANTIATE_TEST_SUITE_P(
    , QuantisedFusion,
    testing::ValuesIn(std::vector<Fusion>{
        {"mlp", quantisedMlp("400", 48, 160, "u128"), R"(chain\w+persistent)", 2},
        {"gate", quantisedGate("9", 144, "u37"), "matmul", 3},
        {"expansion", quantisedExpansion(3), R"(gemm\w+depthwise)", 2},
        {"pooling", quantisedPooling(), R"(gemm\w+pool)", 2},
        {"groups", quantisedGroups(64, 16, 64, 3, "s0"), "conv", 2},
        {"column_sums", quantisedMeans(), "conv", 3},
        {"float8_residual", float8Residual(), "halo_conv", 3},
        {"float8_attention", float8Attention("300", 64), R"(attention\w+e4m3)", 4}}),
    [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace smalti::internal::tests
