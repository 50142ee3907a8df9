// GEMMs that unpack 4- and 8-bit weights into tensor cores, against the reference interpreter.

#include <gmock/gmock.h>

#include "codegen/target/target.h"
#include "codegen/tile/analysis.h"
#include "engine/devices/common/gpus.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/codegen/emulator/emulated_device.h"
#include "tests/engine/decoders/model_text.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using codegen::divideUp;
using enum ElementType;
using testing::MatchesRegex;

class QuantisedGemm : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda") {
      if (engine::listCudaDevices().empty()) GTEST_SKIP() << "no NVIDIA GPU";
      device_ = engine::openCuda(0);
      return;
    }
    codegen::Target target = codegen::namedTarget(GetParam());
    target.processors = 2;
    device_ = emulator::openEmulatedGpu(target);
  }

  /// Runs up to `most` of the candidates, for an input of so many `rows`.
  void check(const Graph& graph, int64_t rows, size_t most = 1, ElementType precision = Float16,
             const std::string& kernels = "quantised_matmul_[0-9a-z_]+ ?") const {
    const std::vector<Tensor> inputs = inputsFor(graph, {{"n", rows}});
    const std::vector<Tensor> expected = interpret(graph, inputs);
    for (size_t choice = 0; choice < most; ++choice) {
      const auto choose = [&](const codegen::Kernel& kernel, size_t count) -> size_t {
        if (!kernel.mainStage().is<Contract>()) return 0;
        most = std::min(most, count);
        return choice;
      };
      const CheckedRun run = runAndCompare(graph, device_, inputs, expected,
                                           {.precision = precision, .choose = choose});
      EXPECT_EQ(run.failure, "") << run.programs;
      EXPECT_THAT(run.programs, MatchesRegex(kernels));
    }
  }

 private:
  std::shared_ptr<const engine::Device> device_;
};

struct Weights {
  int64_t k, n, bits, block;
  ElementType type = Float16;
  enum Zeros : uint8_t { None, Codes, Floats } zeros = None;
};

std::string productOf(ModelText& text, const Weights& it) {
  const int64_t blocks = divideUp(it.k, it.block), middle = 1 << (it.bits - 1);
  std::string operands = text.codes("uint8", {it.n, blocks, it.block * it.bits / 8});
  operands += ", " + text.floats({it.n, blocks}, 0, 0.1 / middle, it.type);
  if (it.zeros == Weights::Codes)
    operands += ", " + text.codes("uint8", {it.n, divideUp(blocks * it.bits, 8)});
  if (it.zeros == Weights::Floats)
    operands += ", " + text.floats({it.n, blocks}, middle, 3, it.type);
  return text.node(
      fmt::format("com.microsoft.MatMulNBits<K = {}, N = {}, bits = {}, block_size = {}>(x, {})",
                  it.k, it.n, it.bits, it.block, operands));
}

Graph graphOf(const ModelText& text, const Weights& it, std::string_view rows = "n") {
  return text
      .finish(fmt::format("({0}[{2},{1}] x) => ({0}[] y)",
                          it.type == Float32 ? "float" : nameOf(it.type), it.k, rows))
      .toGraph();
}

Graph layerOf(const Weights& it, std::string_view rows = "n") {
  ModelText text;
  const std::string product = productOf(text, it);
  text.line(fmt::format("y = Add({}, {})", product, text.floats({it.n}, 0, 1, it.type)));
  return graphOf(text, it, rows);
}

TEST_P(QuantisedGemm, EveryScheduleWithPartialTiles) {
  check(layerOf({1096, 70, 4, 32}), 3, 12);
  check(layerOf({264, 300, 4, 32}), 150, 12);
}

TEST_P(QuantisedGemm, EveryFormat) {
  for (const Weights& it : {Weights{256, 48, 4, 16, Float16, Weights::Codes},
                            {384, 48, 4, 128, Float16, Weights::Floats},
                            {512, 48, 8, 256, Float16, Weights::Codes},
                            {128, 48, 8, 32},
                            {256, 48, 4, 64, BFloat16, Weights::Codes},
                            {256, 48, 4, 128, BFloat16},
                            {128, 48, 8, 32, BFloat16}}) {
    check(layerOf(it), 9, 1, it.type);
    check(layerOf(it, "1"), 1, 1, it.type, "gemv_[0-9a-z_]+ ?");
    check(layerOf(it), 6, 1, Float32, ".*(gemv|quantised_matmul).*");
  }
}

TEST_P(QuantisedGemm, Float32ModelsAndRowsThatAreNotAligned) {
  const std::string kernels = ".*quantised_matmul.*";
  check(layerOf({256, 48, 4, 32, Float32, Weights::Codes}), 20, 1, Float16, kernels);
  check(layerOf({203, 45, 4, 32}), 20, 1, Float16, kernels);
}

TEST_P(QuantisedGemm, SignedCodesOfDequantizeLinear) {
  for (const std::string_view type : {"int4", "int8"}) {
    ModelText text;
    const std::string codes = text.codes(type, {320, 36}), zeros = text.codes(type, {3, 36});
    const std::string scales = text.floats({3, 36}, 0, 0.1 / (1 << (type.back() - '0')), Float16);
    text.line(fmt::format("w = DequantizeLinear<axis = 0, block_size = 128>({}, {}, {})", codes,
                          scales, zeros));
    text.line("y = MatMul(x, w)");
    check(graphOf(text, {320}), 12);
  }
}

TEST_P(QuantisedGemm, AGatedPairIsOneKernel) {
  const Weights weights{256, 150, 4, 32};
  ModelText text;
  const std::string gate = productOf(text, weights), up = productOf(text, weights);
  text.line(fmt::format("s = Sigmoid({}) y = Mul(s, {})", gate, up));
  check(graphOf(text, weights), 40, 4, Float16, "gated_quantised_matmul_[0-9a-z_]+ ?");
}

INSTANTIATE_TEST_SUITE_P(, QuantisedGemm,
                         testing::Values("sm_90a", "sm_80", "gfx942", "gfx1100", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace smalti::internal::tests
