// The matmul that rounds its activations to bytes, against the interpreter on the rounded ones.

#include <gmock/gmock.h>

#include <cmath>

#include "codegen/templates/generate.h"
#include "tests/codegen/cpu/host_run.h"
#include "tests/codegen/cpu/layers.h"

namespace smalti::internal::codegen::tests {
namespace {

using enum ElementType;
using testing::HasSubstr;
using testing::Not;

struct Layer {
  Expr rows;
  int64_t columns = 70;
  int64_t depth = 200;
  int64_t block = 32;
  int bits = 4;
  bool hasZeros = false;
  ElementType scaleType = Float32;
};

/// With one code in each byte of the weights.
Stage roundingStage(const Layer& layer) {
  Stage stage = stageOf(MatmulLayer{layer.rows, layer.columns, layer.depth});
  auto& contract = std::get<Contract>(stage.anchor);
  const Buffer output = stage.buffers.back();
  stage.buffers.pop_back();
  const auto table = [&](ElementType type) {
    const int id = static_cast<int>(stage.buffers.size());
    stage.buffers.push_back({id, type, ceilDivide(layer.depth, layer.block) * layer.columns, true});
    return load(id, type, {contract.k[0] / layer.block * layer.columns + contract.n[0]});
  };
  stage.buffers[contract.right.id()].type = UInt8;
  const Expr byte = load(contract.right.id(), UInt8, {contract.right.operand(0)});
  const Expr zero = layer.hasZeros ? table(Float32) * 9 : Expr(1 << (layer.bits - 1));
  contract.right =
      (cast(layer.bits == 4 ? byte & 15 : byte, Float32) - zero) * table(layer.scaleType);
  stage.outputs[0].buffer = static_cast<int>(stage.buffers.size());
  stage.buffers.push_back(output);
  stage.numerics.roundsToBytes = true;
  return stage;
}

/// Makes each block whole steps of its own size, up to 127, plus `noise` of a step at most. Every
/// fifth block has 127 throughout, which could saturate a sum in 16 bits.
void fillActivations(Tensor& x, const Layer& layer, double noise) {
  const int64_t length = std::min<int64_t>(layer.block, 64);
  for (int64_t i = 0; i < x.elements(); ++i) {
    const int64_t k = i % layer.depth, block = i / layer.depth + k / length;
    const double inner = static_cast<double>(i * 37 % 253 - 126) + noise * std::sin(i);
    const double steps = k % length == 3 || block % 5 == 4 ? (block % 2 ? 127 : -127) : inner;
    x.set(i, block % 7 == 6 ? 0 : std::ldexp(steps, -7 - static_cast<int>(block % 3)));
  }
}

std::vector<Target> targetsFor(int bits) {
  std::vector<Target> targets{laterArmTarget(), hostTarget(3)};
  for (const Target& target : runnableTargets()) targets.push_back(target);
  std::erase_if(targets, [&](const Target& it) {
    const bool isX86 = it.architecture == Architecture::X86;
    const bool hasDots = it.byteDots != DotUnit::None;
    return bits == 8 ? !(isX86 && hasDots) : !hasDots && it.vectorBytes < 32;
  });
  return targets;
}

void check(const Layer& layer, const SymbolValues& limits = {}, const SymbolValues& sizes = {},
           std::optional<double> oddOne = std::nullopt) {
  const Stage stage = roundingStage(layer);
  for (const Target& target : targetsFor(layer.bits)) {
    const Program program = candidates({{stage}}, target, limits).front()();
    SCOPED_TRACE(program.name + " on " + target.processor);
    EXPECT_THAT(program.name, HasSubstr("int8"));
    std::vector<Tensor> buffers = buffersFor(stage, sizes);
    // A row with an infinity or a NaN is not rounded.
    fillActivations(buffers[0], layer, oddOne ? 0 : 0.45);
    if (oddOne) buffers[0].set(40, *oddOne);
    ASSERT_EQ(HostRun(program, target, buffers, sizes).run(), Fault::None);
    if (!oddOne) fillActivations(buffers[0], layer, 0);
    const std::vector<double> expected = expectedOutput(stage, buffers, sizes);
    const double tolerance = 2e-5 * (1 << layer.bits);
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_THAT(buffers.back().realAt(i), testing::NanSensitiveDoubleNear(expected[i], tolerance))
          << "at " << i;
    }
  }
}

TEST(RoundedGemm, OneRow) { check({.rows = 1, .columns = 200}); }

TEST(RoundedGemm, FewerRowsThanItsBucket) {
  for (const int64_t rows : {1, 70}) check({symbol("n")}, {{"n", 128}}, {{"n", rows}});
}

TEST(RoundedGemm, ZeroPointsAndSixteenBitScales) {
  check({.rows = 3, .block = 16, .hasZeros = true, .scaleType = Float16});
  check({.rows = 9, .block = 128, .scaleType = BFloat16});
}

TEST(RoundedGemm, EightBitWeights) {
  if (targetsFor(8).empty()) GTEST_SKIP() << "this CPU has no VNNI";
  for (const bool hasZeros : {false, true}) check({.rows = 5, .bits = 8, .hasZeros = hasZeros});
}

TEST(RoundedGemm, InfinitiesAndNansGoWhereTheStandardSendsThem) {
  for (const double odd : {-HUGE_VAL, std::nan("")}) check({.rows = 6}, {}, {}, odd);
}

TEST(RoundedGemm, NeedsPermissionAndInstructions) {
  const auto nameOn = [](const Stage& stage, const char* target) {
    const Target named = namedTarget(target);
    return candidates({{stage}}, named, {}).front()().name;
  };
  Stage stage = roundingStage({.rows = 4});
  EXPECT_THAT(nameOn(stage, "x86-64-v3"), HasSubstr("int8"));
  EXPECT_THAT(nameOn(stage, "x86-64"), Not(HasSubstr("int8")));
  EXPECT_THAT(nameOn(roundingStage({.rows = 4, .bits = 8}), "x86-64-v3"), Not(HasSubstr("int8")));
  stage.numerics.roundsToBytes = false;
  EXPECT_THAT(nameOn(stage, "x86-64-v3"), Not(HasSubstr("int8")));
}

}  // namespace
}  // namespace smalti::internal::codegen::tests
