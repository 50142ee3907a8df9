// Layers of random sizes, as large as a real network's, each with a random choice of schedules and
// a random number of threads or SMs. The fixed cases leave most ways of cutting work
// into tasks untried.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "engine/devices/common/gpus.h"
#include "engine/devices/cpu/cpu_device.h"
#include "ops/reference/interpreter.h"
#include "tests/codegen/kernels/cases.h"
#include "tests/codegen/kernels/layer_text.h"
#include "tests/support/checked_run.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using ops::ElementType;

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  int below(int end) { return static_cast<int>(random_() % end); }

  template <class Item>
  Item pick(std::initializer_list<Item> items) {
    return items.begin()[below(static_cast<int>(items.size()))];
  }

  /// From `least` to about `most`, as often small as large, and half the time a round number.
  int size(int least, int most) {
    const int any = static_cast<int>(least * std::pow(1.0 * most / least, below(1001) / 1000.0));
    const int unit = pick({1, 1, 1, 8, 16, 64});
    return unit > most / 2 ? any : (any + unit - 1) / unit * unit;
  }

 private:
  std::mt19937 random_;
};

Case randomLayer(Dice& dice) {
  const int tokens = dice.size(1, 1500), images = dice.size(1, 6);
  const bool symbolic = dice.below(3) == 0;
  const std::string rows = symbolic ? "n" : std::to_string(tokens);
  const std::string batch = symbolic ? "b" : std::to_string(images);
  const int depth = dice.size(8, 1500), columns = dice.size(4, 1200);
  const int channels = dice.size(4, 200), features = dice.size(4, 200);
  const int side = dice.size(7, 48), otherSide = dice.below(2) == 0 ? side : dice.size(7, 48);
  const std::string pixels = fmt::format("{},{}", side, otherSide);
  const int filter = dice.pick({1, 3, 3, 3, 5}), stride = dice.pick({1, 1, 2});
  const std::string taps = fmt::format("{0},{1},{1}", channels, filter);
  const std::string window = fmt::format("pads = [{0},{0},{0},{0}], strides = [{1},{1}]",
                                         dice.below(4) == 0 ? 0 : filter / 2, stride);
  const int heads = dice.size(1, 6), head = dice.pick({16, 32, 40, 64, 80, 128});
  const int keys = dice.size(1, 500), queries = dice.size(1, 500);
  const bool flag = dice.below(2) == 0;
  const auto zero = [&] { return dice.pick<Text>({"u0", "u37", "u128", "s0", "s6", "lowest"}); };
  const Text zeros[] = {zero(), zero()};

  const std::string layers[] = {
      dense(rows, depth, columns, flag ? "Gelu" : "Relu"),
      denseResidual(rows, depth, columns),
      sparse(rows, (depth + 3) / 4 * 4, columns),
      product(fmt::format("{},{},{}", batch, queries, channels),
              fmt::format("{},{},{}", batch, channels, keys)),
      backToBack(rows, channels, columns, features, flag),
      normBetween(rows, columns + 12, features, "n = LayerNormalization(s, Scale, B)"),
      conv(fmt::format("{},{},{}", batch, channels, pixels), features, taps, window),
      innerConv(batch, pixels, channels, features, taps, window),
      squeezeAndExcite(batch, pixels, channels, filter, stride),
      invertedResidual(batch, pixels, channels, filter, window, flag),
      resnet(batch, 3 * side, features / 2 + 8),
      attention(fmt::format("{},{}", batch, heads), std::to_string(queries), std::to_string(keys),
                head),
      causalAttention(fmt::format("{},{}", batch, heads), keys, head),
      bertLayer(batch, std::to_string(keys / 2 + 4), heads, std::min(head, 64)),
      quantisedDense(rows, depth, columns, zeros[0], zeros[1]),
      quantisedBlock(batch, channels, features / 2 + 1, zeros[0])};
  return {"", layers[dice.below(std::ssize(layers))], {{{"n", tokens}, {"b", images}}}};
}

using Machine = std::pair<std::shared_ptr<const engine::Device>, ElementType>;

void checkLayers(unsigned usualCount, const std::function<Machine(Dice&)>& randomMachine) {
  const auto [first, end] = randomSeeds(usualCount);
  for (unsigned seed = first; seed < end; ++seed) {
    Dice dice(seed);
    const Case layer = randomLayer(dice);
    const auto [device, precision] = randomMachine(dice);
    const size_t candidate = dice.below(2) == 0 ? 0 : dice.below(12);
    const auto choose = [&](const codegen::Kernel&, size_t count) { return candidate % count; };
    const ops::Graph graph = layer.graph();
    const std::vector<ops::Tensor> inputs = inputsFor(graph, layer.sizes[0]);
    const CheckedRun run = runAndCompare(graph, device, inputs, interpret(graph, inputs),
                                         {.precision = precision, .choose = choose});
    const codegen::Target& target = device->target();
    EXPECT_EQ(run.failure, "") << fmt::format("seed {}, {} on {}:{} with n = {} and b = {}: {}\n{}",
                                              seed, nameOf(precision), target.processor,
                                              target.processors, layer.sizes[0].at("n"),
                                              layer.sizes[0].at("b"), run.programs, layer.model);
  }
}

TEST(RandomLayers, OnTheCpu) {
  checkLayers(24, [](Dice& dice) {
    const codegen::Target target = codegen::hostTarget(dice.size(1, 64));
    const bool rounds = target.bfloatDots != codegen::DotUnit::None && dice.below(3) == 0;
    // Two threads take the tasks that were cut for any number.
    return Machine{engine::openCpu(target, 2),
                   rounds ? ElementType::BFloat16 : ElementType::Float32};
  });
}

TEST(RandomLayers, OnCuda) {
  if (engine::listCudaDevices().empty()) GTEST_SKIP() << "no NVIDIA GPU";
  const auto plain = engine::openCuda(0), rounding = engine::openCuda(0, {}, true);
  const bool isHopper = plain->target().warpgroupMma;
  const auto earlier = isHopper ? engine::openCuda(0, "sm_80") : plain;
  checkLayers(24, [&](Dice& dice) {
    const auto [device, precision] = dice.pick<Machine>({{earlier, ElementType::Float16},
                                                         {plain, ElementType::Float16},
                                                         {plain, ElementType::BFloat16},
                                                         {plain, ElementType::Float32},
                                                         {rounding, ElementType::Float32}});
    const int processors = dice.pick({2, 4, 10, device->target().processors});
    return Machine{withProcessors(device, processors), precision};
  });
}

}  // namespace
}  // namespace smalti::internal::tests
