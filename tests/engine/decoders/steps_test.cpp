// One layer of a Llama, in each exporter's spelling, run from a prefill through several decode
// steps.

#include <gmock/gmock.h>

#include <atomic>
#include <set>

#include "codegen/templates/common/decode_attention.h"
#include "engine/support/stop.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/engine/decoders/model_text.h"
#include "tests/support/forwarding_device.h"
#include "tests/support/graph_runner.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using namespace engine;

enum class Spelling : uint8_t { Optimum, GroupQueryAttention, WithSinksAndWindow, OnnxAttention };

constexpr int64_t hidden = 384, inner = 344;

std::string integers(ModelText& text, std::string_view list) {
  return text.node(fmt::format("Constant<value_ints = [{}]>()", list));
}

/// Six query heads and two key heads, of 64.
std::string attend(ModelText& text, Spelling spelling, std::string q, std::string k,
                   std::string v) {
  const auto node = [&](std::string_view format, const auto&... operands) {
    return text.node(fmt::format(fmt::runtime(format), operands...));
  };
  const auto ints = [&](std::string_view list) { return integers(text, list); };
  const std::string cosines = text.floats({600, 32}, 0, 1), sines = text.floats({600, 32}, 0, 1);
  if (const bool more = spelling == Spelling::WithSinksAndWindow;
      more || spelling == Spelling::GroupQueryAttention) {
    const std::string lengths = node("ReduceSum(mask, {})", ints("1"));
    const std::string lasts = node("Cast<to = 6>({})", node("Sub({}, {})", lengths, ints("1")));
    const std::string total = node("Cast<to = 6>({})", node("Shape<start = 1>(mask)"));
    text.line(fmt::format(
        "mixed, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 6, "
        "kv_num_heads = 2, do_rotary = 1{}>({}, {}, {}, past_k, past_v, {}, {}, {}, {}{})",
        more ? ", local_window_size = 3" : "", q, k, v, lasts, total, cosines, sines,
        more ? R"(, "", "", )" + text.floats({6}, 0, 1) : ""));
    return "mixed";
  }
  for (std::string* operand : {&q, &k, &v}) {
    *operand =
        node("Transpose<perm = [0,2,1,3]>({})",
             node("Reshape({}, {})", *operand, ints(operand == &q ? "0,0,6,64" : "0,0,2,64")));
  }
  for (std::string* operand : {&q, &k})
    *operand = node("RotaryEmbedding({}, {}, {}, positions)", *operand, cosines, sines);
  const std::string keep = node("Cast<to = 9>({})", node("Unsqueeze(mask, {})", ints("1,2")));
  if (spelling == Spelling::OnnxAttention) {
    text.line(fmt::format(
        "mixed, present_k, present_v = Attention<is_causal = 1>({}, {}, {}, {}, past_k, past_v)", q,
        k, v, keep));
  } else {
    text.line(fmt::format("present_k = Concat<axis = 2>(past_k, {})", k));
    text.line(fmt::format("present_v = Concat<axis = 2>(past_v, {})", v));
    const auto repeated = [&](std::string_view cache) {
      const std::string spread =
          node("Expand({}, {})", node("Unsqueeze({}, {})", cache, ints("2")), ints("1,1,3,1,1"));
      return node("Reshape({}, {})", spread, ints("0,6,-1,64"));
    };
    const std::string scores =
        node("MatMul({}, {})", q, node("Transpose<perm = [0,1,3,2]>({})", repeated("present_k")));
    const std::string masked =
        node("Where({}, {}, {})", keep,
             node("Mul({}, {})", scores, text.node("Constant<value_float = 0.125>()")),
             text.node("Constant<value_float = -3e38>()"));
    text.line(
        fmt::format("mixed = MatMul({}, {})", node("Softmax({})", masked), repeated("present_v")));
  }
  return node("Reshape({}, {})", node("Transpose<perm = [0,2,1,3]>(mixed)"), ints("0,0,384"));
}

/// `past` is the length that its caches declare.
importers::OnnxModel layerOf(Spelling spelling, int bits, std::string_view past = "p") {
  ModelText text;
  const auto norm = [&](const std::string& x) {
    return text.node(fmt::format("RMSNormalization({}, {})", x, text.floats({hidden}, 1, 0.2)));
  };
  const auto binary = [&](std::string_view op, const std::string& a, const std::string& b) {
    return text.node(fmt::format("{}({}, {})", op, a, b));
  };
  const std::string first = norm("x"), q = text.product(first, hidden, hidden, bits);
  const std::string k = text.product(first, hidden, 128, bits);
  const std::string v = text.product(first, hidden, 128, bits);
  const std::string sum =
      binary("Add", "x", text.product(attend(text, spelling, q, k, v), hidden, hidden, bits));
  const std::string second = norm(sum), gate = text.product(second, hidden, inner, bits);
  const std::string silu = binary("Mul", gate, text.node("Sigmoid(" + gate + ")"));
  const std::string gated = binary("Mul", silu, text.product(second, hidden, inner, bits));
  text.line(fmt::format("y = Add({}, {})", sum, text.product(gated, inner, hidden, bits)));
  return text.finish(fmt::format(R"(
      (float[b,n,384] x, int64[b,t] mask, int64[b,n] positions, float[b,2,{0},64] past_k,
       float[b,2,{0},64] past_v) => (float[b,n,384] y, float[b,2,q,64] present_k,
       float[b,2,q,64] present_v))",
                                 past));
}

struct CountingDevice : ForwardingDevice {
  using ForwardingDevice::ForwardingDevice;
  Memory allocate(int64_t bytes, MemoryKind kind) const override {
    ++allocations;
    return ForwardingDevice::allocate(bytes, kind);
  }
  mutable std::atomic<int> allocations = 0;
};

struct Turn {
  /// The mask hides so many keys of the first sequence, from its second on.
  int64_t padding = 0;
  Flights::Manner manner = Flights::Manner::Awaited;
};

/// A session, beside the interpreter that is given the whole cache each time.
class Conversation {
 public:
  Conversation(const importers::OnnxModel& source, const Machine& machine, int64_t batch,
               const WideNodes& wide = {})
      : source_(source),
        machine_(machine),
        model_(loadModel(source, Specialisation(), machine.device,
                         Settings{.precision = machine.precision,
                                  .wide = wide,
                                  .mayCompile = [this] { return ++compilations > 0; }},
                         StateNames{{"past_*", "present_*"}})),
        runner_(model_),
        batch_(batch),
        cache_(2, Tensor(ElementType::Float32, {batch, 2, 0, 64})) {}

  /// With a `capacity`, the caches are buffers of that size.
  void startAt(int64_t past, int64_t capacity = 0) {
    const Graph graph = source_.toGraph(pinsFor(1, past + 1, std::max(past, capacity)));
    const std::vector<Tensor> made = inputsFor(graph);
    cache_ = {made[3], made[4]};
    length_ = past;
    for (const size_t which : {0, 1}) runner_.states().write(which, viewOf(cache_[which]));
  }
  void startAgain(int64_t batch, int64_t past) {
    batch_ = batch;
    startAt(past);
  }

  ElementType cacheType() const { return model_->outline().states[0].type; }

  /// Gives what ran.
  Planned say(int64_t tokens, Turn turn = {}) {
    const int64_t past = length_, total = past + tokens;
    std::vector<Tensor> inputs{Tensor(ElementType::Float32, {batch_, tokens, hidden}),
                               Tensor(ElementType::Int64, {batch_, total}),
                               Tensor(ElementType::Int64, {batch_, tokens})};
    for (int64_t i = 0; i < inputs[0].elements(); ++i)
      inputs[0].set(i, std::sin(i * (total + 0.5)));
    for (int64_t i = 0; i < inputs[1].elements(); ++i) inputs[1].set(i, i == 0 || i > turn.padding);
    for (int64_t i = 0; i < inputs[2].elements(); ++i) inputs[2].set(i, past + i % tokens);
    const Tensor y(ElementType::Float32, inputs[0].shape());

    std::vector<TensorView> in{viewOf(inputs[0]), viewOf(inputs[1]), viewOf(inputs[2])};
    std::vector<TensorView> out{viewOf(y)};
    Planned planned = plannedFor(runner_, in);
    EXPECT_THAT(
        planned.graph->traits().renewals,
        testing::AllOf(testing::SizeIs(2), testing::Not(testing::Contains(Renewal::Whole))));
    if (turn.manner == Flights::Manner::Submitted) {
      runner_.wait(runner_.submit(in, out));
    } else if (turn.manner == Flights::Manner::Enqueued) {
      runner_.enqueue(in, out, nullptr);
      runner_.finish();
    } else {
      runner_.run(in, out);
    }

    inputs.insert(inputs.end(), cache_.begin(), cache_.end());
    const std::vector<Tensor> expected =
        interpret(source_.toGraph(pinsFor(tokens, total, cache_[0].shape()[2])), inputs);
    length_ = total;
    cache_ = {expected[1], expected[2]};
    const std::vector<Tensor> actual{y, runner_.states().read(0), runner_.states().read(1)};
    for (size_t port = 0; port < actual.size(); ++port) {
      EXPECT_EQ(difference(actual[port], expected[port], toleranceOf(machine_.precision)), "")
          << machine_.name << ", output " << port << " of " << tokens << " after " << past;
    }
    return planned;
  }

  int compilations = 0;  ///< Of graphs and of buckets

 private:
  Specialisation pinsFor(int64_t tokens, int64_t total, int64_t cached) const {
    const Bounds batch{batch_, batch_};
    return {.shapes = {{"positions", {batch, {tokens, tokens}}},
                       {"mask", {batch, {total, total}}},
                       {"past_k", {batch, {2, 2}, {cached, cached}, {64, 64}}}}};
  }

  const importers::OnnxModel& source_;
  const Machine& machine_;
  std::shared_ptr<const LoadedModel> model_;
  Runner runner_;
  int64_t batch_;
  int64_t length_ = 0;
  std::vector<Tensor> cache_;
};

/// The templates of the layer's kernels, from the first GEMV on.
std::string templatesOf(const Planned& planned) {
  std::string names;
  for (const KernelCode& kernel : planned.bucket->kernels) {
    const std::string name = kernel.linkage.name.substr(0, kernel.linkage.name.find('_'));
    if (name == "gemv" || name == "decode" || names.find("decode") != std::string::npos)
      names += name + " ";
  }
  return names;
}

/// Whether decode attention reads the cached keys as they lie, apart from the new one.
bool takesNewKeyLast(const Planned& planned) {
  return std::ranges::any_of(planned.bucket->fusion->kernels, [](const KernelOutline& kernel) {
    return kernel.summary.find(" cached=") != std::string::npos;
  });
}

void checkSteps(Spelling spelling, int bits) {
  const importers::OnnxModel source = layerOf(spelling, bits);
  for (const Machine& machine : machines()) {
    Conversation conversation(source, machine, 1);
    conversation.startAt(255);  // The second step outgrows the cache's room
    const auto first = conversation.say(1);
    EXPECT_TRUE(takesNewKeyLast(first));
    for (int step = 0; step < 2; ++step) EXPECT_EQ(conversation.say(1).bucket, first.bucket);
    const codegen::Target& target = machine.device->target();
    if (!target.isGpu()) continue;
    EXPECT_EQ(templatesOf(first), fmt::format("gemv decode {}gemv gemv gemv ",
                                              target.processors > 2 ? "pointwise " : ""));
  }
}

TEST(Steps, OfOptimum) { checkSteps(Spelling::Optimum, 0); }
TEST(Steps, OfOnnxAttention) { checkSteps(Spelling::OnnxAttention, 8); }
TEST(Steps, OfGroupQueryAttention) { checkSteps(Spelling::GroupQueryAttention, 4); }

TEST(Steps, AllocateNothingAndMayGoBack) {
  const importers::OnnxModel source = layerOf(Spelling::Optimum, 0);
  const auto device = std::make_shared<CountingDevice>(machines()[1].device);
  const Machine machine{"counted", device, machines()[1].precision};
  Conversation conversation(source, machine, 1);
  conversation.startAt(40);
  conversation.say(1);
  const int allocations = device->allocations;
  for (int step = 0; step < 3; ++step) conversation.say(1);
  conversation.startAt(43);  // Not the step for which the executor has got ready
  conversation.say(1);
  EXPECT_EQ(device->allocations, allocations);
}

TEST(Steps, KeepTheCacheWideForAWideAttention) {
  const importers::OnnxModel source = layerOf(Spelling::OnnxAttention, 0);
  EXPECT_EQ(Conversation(source, machines()[1], 1).cacheType(), ElementType::Float16);
  Conversation conversation(source, machines()[1], 1, {.whole = source.nodesNamed({"mixed"})});
  EXPECT_EQ(conversation.cacheType(), ElementType::Float32);
  for (const int64_t tokens : {3, 1}) conversation.say(tokens);
}

TEST(Steps, OfAMergedExportAppendUnderOnePlan) {
  const auto source = importers::OnnxModel::fromText(R"(
      <ir_version: 9, opset_import: ["" : 20]>
      merged (float[b,n] x, bool[1] cached, float[b,p] past, float[b,e] past_encoded)
          => (float[b,t] present, float[b,e] present_encoded) {
        present, present_encoded = If(cached) <
          then_branch = step () => (float[] longer, float[] none) {
            longer = Concat<axis = 1>(past, x)
            none = Constant<value = float[0,1] {}>()
          },
          else_branch = prompt () => (float[] first, float[] encoded) {
            first = Identity(x)
            encoded = Neg(x)
          }>
      })");
  Runner runner(loadModel(source, Specialisation(), machines()[0].device, Settings(),
                          StateNames{{"past", "present"}, {"past_encoded", "present_encoded"}}));
  const Tensor x(ElementType::Float32, {1, 1}), past(ElementType::Float32, {1, 5});
  Tensor cached(ElementType::Bool, {1});
  cached.set(0, 1);
  for (const size_t which : {0, 1}) runner.states().write(which, viewOf(past));
  const GraphTraits& step =
      plannedFor(runner, std::array{viewOf(x), viewOf(cached)}).graph->traits();
  EXPECT_EQ(step.renewals.at(0), Renewal::Appended);
  EXPECT_TRUE(step.lengthens);
}

void checkFixedSizeInputs(const importers::OnnxModel& source) {
  int compilations = 0;
  Runner runner(loadModel(source, Specialisation(), machines()[0].device,
                          Settings{.mayCompile = [&] { return ++compilations > 0; }}));
  int afterFirst = 0;
  for (const int64_t total : {70, 71, 72, 128}) {
    const Graph pinned =
        source.toGraph({.shapes = {{"mask", {{1, 1}, {total, total}}},
                                   {"past_k", {{1, 1}, {2, 2}, {128, 128}, {64, 64}}}}});
    const std::vector<Tensor> inputs = inputsFor(pinned, {{"n", 1}});
    std::ranges::fill(inputs[1].as<int64_t>(), 1);
    const std::vector<Tensor> expected = interpret(pinned, inputs);
    const auto actual =
        mapped(expected, [](const Tensor& it) { return Tensor(it.type(), it.shape()); });
    const auto view = [](const Tensor& it) { return viewOf(it); };
    runner.run(mapped(inputs, view), mapped(actual, view));
    for (size_t port = 0; port < actual.size(); ++port)
      EXPECT_EQ(difference(actual[port], expected[port], toleranceOf(ElementType::Float32)), "");
    if (total == 70) afterFirst = compilations;
    EXPECT_EQ(compilations, afterFirst);
  }
}

TEST(Steps, OnAFixedSizeInputShareTheirCode) {
  for (const char* capacity : {"p", "128"})
    checkFixedSizeInputs(layerOf(Spelling::GroupQueryAttention, 0, capacity));
}

TEST(Steps, InAFixedSizeCacheAreInPlaceAndShareTheirCode) {
  for (const auto& [spelling, capacity] :
       {std::pair(Spelling::GroupQueryAttention, "p"), {Spelling::WithSinksAndWindow, "20"}}) {
    const importers::OnnxModel source = layerOf(spelling, 0, capacity);
    for (const Machine& machine : machines()) {
      if (machine.name == "sm80_fp32") continue;
      Conversation conversation(source, machine, 2);
      conversation.startAt(0, 20);
      conversation.say(14, {.padding = 2});
      const Planned step = conversation.say(1, {.padding = 2});
      EXPECT_TRUE(takesNewKeyLast(step));
      const int compilations = conversation.compilations;
      for (int total = 16; total <= 20; ++total) conversation.say(1, {.padding = 2});
      EXPECT_EQ(conversation.compilations, compilations);
    }
  }
}

TEST(Steps, OfTensorScatterAreInPlaceUnlessTheyFail) {
  const auto source = importers::OnnxModel::fromText(R"(
      <ir_version: 11, opset_import: ["" : 24]>
      scatter (float[2,2,3] x, int64[2] starts, int64[1] index, float[2,5,3] past)
          => (float[1,2,3] y, float[2,5,3] present) {
        present = TensorScatter(past, x, starts)
        y = Gather(x, index)
      })");
  for (const Machine& machine : machines()) {
    Runner runner(loadModel(source, Specialisation(), machine.device, Settings(),
                            StateNames{{"past", "present"}}));
    std::vector<Tensor> inputs = inputsFor(source.toGraph());
    const Tensor y(ElementType::Float32, {1, 2, 3});
    const std::array in{viewOf(inputs[0]), viewOf(inputs[1]), viewOf(inputs[2])};
    runner.states().write(0, viewOf(inputs[3]));
    for (const int first : {0, 3, 1}) {
      inputs[1].set(0, first);
      inputs[1].set(1, 3 - first);
      inputs[2].set(0, 2);
      EXPECT_THROW(runner.run(in, std::array{viewOf(y)}), Error);
      EXPECT_EQ(difference(runner.states().read(0), inputs[3], 0), "");
      inputs[2].set(0, 1);
      runner.run(in, std::array{viewOf(y)});
      inputs[3] = interpret(source.toGraph(), inputs)[1];
      EXPECT_EQ(difference(runner.states().read(0), inputs[3], 0), "");
    }
    EXPECT_EQ(plannedFor(runner, in).graph->traits().renewals.at(0), Renewal::Placed);
  }
}

std::set<const std::byte*> largeConstantsOf(const Planned& planned) {
  std::set<const std::byte*> found;
  for (const KernelCode& kernel : planned.bucket->kernels) {
    for (const KernelCode::Argument& argument : kernel.arguments) {
      if (argument.constant && argument.bytes.bounds().low >= hidden * 160)
        found.insert(argument.constant.get());
    }
  }
  return found;
}

TEST(Steps, OfEveryLargerBatchShareAGraphAndItsWeights) {
  for (const auto& [spelling, bits] :
       {std::pair(Spelling::Optimum, 0), {Spelling::GroupQueryAttention, 4}}) {
    const importers::OnnxModel source = layerOf(spelling, bits);
    for (const Machine& machine : machines()) {
      if (machine.name.ends_with("fp32")) continue;
      Conversation conversation(source, machine, 1);
      const auto stepOf = [&](int64_t batch) {
        conversation.startAgain(batch, 3);
        return conversation.say(1);
      };
      const Planned first = stepOf(5);
      const int compilations = conversation.compilations;
      for (const int64_t batch : {6, 16}) EXPECT_EQ(stepOf(batch).bucket, first.bucket);
      EXPECT_EQ(conversation.compilations, compilations);
      const Planned larger = stepOf(17);
      EXPECT_EQ(larger.graph, first.graph);
      EXPECT_THAT(largeConstantsOf(first), testing::SizeIs(testing::Ge(4)));
      EXPECT_EQ(largeConstantsOf(larger), largeConstantsOf(first));
      EXPECT_EQ(stepOf(2).graph, first.graph);
      EXPECT_EQ(largeConstantsOf(stepOf(1)), largeConstantsOf(first));
      EXPECT_EQ(largeConstantsOf(conversation.say(530)), largeConstantsOf(first));
    }
  }
}

TEST(Steps, FollowPrefillsInABatch) {
  for (const Spelling spelling : {Spelling::OnnxAttention, Spelling::GroupQueryAttention}) {
    const importers::OnnxModel source = layerOf(spelling, 0);
    for (const Machine& machine : machines()) {
      if (machine.name == "sm80_fp32") continue;
      Conversation conversation(source, machine, 2);
      for (const int64_t tokens : {5, 1, 3}) conversation.say(tokens, {.padding = 1});
    }
  }
}

TEST(Steps, OfGroupQueryAttentionUseOneGraphWithPaddingOrWithout) {
  using enum Flights::Manner;
  for (const Spelling spelling : {Spelling::GroupQueryAttention, Spelling::WithSinksAndWindow}) {
    const importers::OnnxModel source = layerOf(spelling, 4);
    for (const Machine& machine : machines()) {
      if (machine.name == "sm80_fp32") continue;
      Conversation conversation(source, machine, machine.device->target().isGpu() ? 1 : 3);
      conversation.startAt(6);
      const Planned full = conversation.say(1);
      EXPECT_TRUE(takesNewKeyLast(full));
      for (const Turn turn : {Turn{3}, Turn{3, Submitted}, Turn{0, Submitted}, Turn{8}, Turn{0}})
        EXPECT_EQ(conversation.say(1, turn).bucket, full.bucket);
      if (machine.device->usesHostMemory()) conversation.say(1, {2, Enqueued});
      conversation.say(3, {7});
    }
  }
}

TEST(Steps, DeferAStopWhileTheyPlace) {
  const std::stop_source source;
  const std::stop_token token = source.get_token();
  const std::function<bool()> never;
  const StopCheck check(token, StopCheck::Time::max(), never);
  source.request_stop();
  {
    const StopDeferral deferral;
    EXPECT_NO_THROW(checkStop());
  }
  EXPECT_THROW(checkStop(), Stopped);
}

}  // namespace
}  // namespace smalti::internal::tests
