// The runtime, with no compiler behind it: the script, the plan and the kernel are written here.

#include <gmock/gmock.h>

#include "engine/devices/cpu/host_device.h"
#include "engine/runtime/runner/runner.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// Its one kernel doubles each element.
class Doubler : public HostDevice {
 public:
  std::string name() const override { return "doubler"; }
  const codegen::Target& target() const override { return target_; }
  std::shared_ptr<const Function> load(std::string_view, const Linkage&) const override {
    return nullptr;
  }
  void run(std::span<const Launch> launches, Scratch&) const override {
    for (const Launch& launch : launches) {
      const auto* from = reinterpret_cast<const float*>(launch.words[0]);
      auto* to = reinterpret_cast<float*>(launch.words[1]);
      for (int64_t i = 0; i < launch.blocks; ++i) to[i] = 2 * from[i];
    }
  }

 private:
  codegen::Target target_{};
};

/// y = 2 * (2 * x), through the arena, for any length.
class Quadrupling : public GraphCode {
 public:
  Quadrupling() {
    for (int value = 0; value < 3; ++value) graph_.add({Float32, {length}, Input{}});
    graph_.inputs = {{"x", 0}};
    graph_.outputs = {{"y", 2}};
    bucket_->fusion = std::make_shared<Fusion>(Fusion{3, {0, 2}, {{}, {}}});
    for (const int from : {0, 1}) {
      bucket_->kernels.push_back({.signature = {{0, 1}},
                                  .geometry = {length},
                                  .arguments = {{from, length * 4}, {from + 1, length * 4}}});
    }
  }

  const Graph& graph() const override { return graph_; }
  const GraphTraits& traits() const override { return traits_; }
  std::shared_ptr<const Schedule> scheduleFor(const SymbolValues& sizes) const override {
    const int64_t bytes = 4 * sizes.at("n");
    return std::make_shared<Schedule>(Schedule{
        bucket_,
        {.symbols = sizes, .buffers = {{1, bytes}}, .steps = {{0}, {1}}, .arenaBytes = bytes}});
  }

  const Expr length = symbol("n");

 private:
  Graph graph_;
  GraphTraits traits_;
  std::shared_ptr<Bucket> bucket_ = std::make_shared<Bucket>();
};

/// y = go ? 4 * x : x
class Conditional : public ModelCode {
 public:
  Conditional() {
    constexpr SlotId x = 0, go = 1;
    const auto code = std::make_shared<Quadrupling>();
    const auto script = std::make_shared<Script>();
    script->slots.resize(2);
    script->instructions = {{.opcode = Opcode::Branch, .inputs = {go}, .target = 2},
                            {.opcode = Opcode::Compute}};
    script->outputs = {x};
    outline_ = {.device = std::make_shared<Doubler>(),
                .inputs = {{"x", Float32, {code->length}}, {"go", Bool, {}}},
                .outputs = {{"y", Float32, {code->length}}},
                .script = script};
    segment_ =
        std::make_shared<Segment>(Segment{.operands = {{x, Float32, 1, false, {code->length}}},
                                          .inputs = {x},
                                          .graph = code,
                                          .givesOutputs = true});
  }

  const ModelOutline& outline() const override { return outline_; }
  std::shared_ptr<const Segment> segmentFor(int, Operands&) const override {
    ++questions;
    return segment_;
  }
  const Content& constant(SlotId slot) const override { internalError("{} is no constant", slot); }

  mutable int questions = 0;

 private:
  ModelOutline outline_;
  std::shared_ptr<const Segment> segment_;
};

TEST(RuntimeAlone, RunsCodeThatNoCompilerMade) {
  const auto model = std::make_shared<Conditional>();
  Runner runner(model);
  const auto run = [&](const std::vector<float>& elements, bool goes) {
    const Tensor x(Float32, {std::ssize(elements)}), y(Float32, x.shape());
    std::ranges::copy(elements, x.as<float>().begin());
    runner.run(std::array{viewOf(x), viewOf(scalarOf(Bool, goes ? 1 : 0).tensor)},
               std::array{viewOf(y)});
    return std::vector(y.as<float>().begin(), y.as<float>().end());
  };
  EXPECT_THAT(run({1, -2}, false), testing::ElementsAre(1, -2));
  EXPECT_EQ(model->questions, 0);
  EXPECT_THAT(run({1, -2}, true), testing::ElementsAre(4, -8));
  EXPECT_THAT(run({3, 0, 5}, true), testing::ElementsAre(12, 0, 20));
  EXPECT_EQ(model->questions, 1) << "the guard admits another length";
}

}  // namespace
}  // namespace smalti::internal::engine
