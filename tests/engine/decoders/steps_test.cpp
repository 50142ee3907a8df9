// One layer of a Llama, in each exporter's spelling, run from a prefill through several decode
// steps.

#include <gmock/gmock.h>

#include <atomic>

#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "tests/engine/decoders/model_text.h"
#include "tests/support/forwarding_device.h"
#include "tests/support/graph_runner.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using namespace engine;

enum class Spelling : uint8_t { Optimum, GroupQueryAttention, OnnxAttention };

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
  if (spelling == Spelling::GroupQueryAttention) {
    const std::string lengths = node("ReduceSum(mask, {})", ints("1"));
    const std::string lasts = node("Cast<to = 6>({})", node("Sub({}, {})", lengths, ints("1")));
    const std::string total = node("Cast<to = 6>({})", node("Shape<start = 1>(mask)"));
    text.line(fmt::format(
        "mixed, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 6, "
        "kv_num_heads = 2, do_rotary = 1>({}, {}, {}, past_k, past_v, {}, {}, {}, {})",
        q, k, v, lasts, total, cosines, sines));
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

importers::OnnxModel layerOf(Spelling spelling, int bits) {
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
  return text.finish(R"(
      (float[b,n,384] x, int64[b,t] mask, int64[b,n] positions, float[b,2,p,64] past_k,
       float[b,2,p,64] past_v) => (float[b,n,384] y, float[b,2,t,64] present_k,
       float[b,2,t,64] present_v))");
}

/// A session, beside the interpreter that is given the whole cache each time.
class Conversation {
 public:
  Conversation(const importers::OnnxModel& source, const Machine& machine, int64_t batch,
               const WideNodes& wide = {})
      : source_(source),
        machine_(machine),
        model_(
            std::make_shared<CompiledModel>(source, Specialisation(), machine.device,
                                            Settings{.precision = machine.precision, .wide = wide},
                                            StateNames{{"past_*", "present_*"}})),
        runner_(model_),
        batch_(batch),
        cache_(2, Tensor(ElementType::Float32, {batch, 2, 0, 64})) {}

  void startAt(int64_t past) {
    const std::vector<Tensor> made =
        inputsFor(source_.toGraph(), {{"b", batch_}, {"n", 1}, {"t", past + 1}, {"p", past}});
    cache_ = {made[3], made[4]};
    for (const size_t which : {0, 1}) runner_.states().write(which, viewOf(cache_[which]));
  }

  ElementType cacheType() const { return model_->outline().states[0].type; }

  /// Gives what ran. The mask hides `hiddenKey`. Only a run that is not `submitted` can be repeated
  /// for padded KV caches.
  Planned say(int64_t tokens, int64_t hiddenKey = -1, bool submitted = false) {
    const int64_t past = cache_[0].shape()[2], total = past + tokens;
    std::vector<Tensor> inputs{Tensor(ElementType::Float32, {batch_, tokens, hidden}),
                               Tensor(ElementType::Int64, {batch_, total}),
                               Tensor(ElementType::Int64, {batch_, tokens})};
    for (int64_t i = 0; i < inputs[0].elements(); ++i)
      inputs[0].set(i, std::sin(i * (total + 0.5)));
    for (int64_t i = 0; i < inputs[1].elements(); ++i) inputs[1].set(i, i != hiddenKey);
    for (int64_t i = 0; i < inputs[2].elements(); ++i) inputs[2].set(i, past + i % tokens);
    const Tensor y(ElementType::Float32, inputs[0].shape());

    std::vector<TensorView> in{viewOf(inputs[0]), viewOf(inputs[1]), viewOf(inputs[2])};
    std::vector<TensorView> out{viewOf(y)};
    Planned planned = plannedFor(runner_, in);
    EXPECT_EQ(planned.graph->traits().appends, std::vector<bool>(2, true));
    if (submitted) {
      runner_.wait(runner_.submit(in, out));
    } else {
      runner_.run(in, out);
    }

    importers::Specialisation limits;
    if (past == 0) limits.shapes["past_k"] = {{batch_, batch_}, {2, 2}, {0, 0}, {64, 64}};
    inputs.insert(inputs.end(), cache_.begin(), cache_.end());
    const std::vector<Tensor> expected = interpret(source_.toGraph(limits), inputs);
    cache_ = {expected[1], expected[2]};
    const std::vector<Tensor> actual{y, runner_.states().read(0), runner_.states().read(1)};
    for (size_t port = 0; port < actual.size(); ++port) {
      EXPECT_EQ(difference(actual[port], expected[port], toleranceOf(machine_.precision)), "")
          << machine_.name << ", output " << port << " of " << tokens << " after " << past;
    }
    return planned;
  }

 private:
  const importers::OnnxModel& source_;
  const Machine& machine_;
  std::shared_ptr<CompiledModel> model_;
  Runner runner_;
  int64_t batch_;
  std::vector<Tensor> cache_;
};

/// The templates of the layer's kernels, from the first GEMV on.
std::string templatesOf(const Planned& planned) {
  std::string names;
  for (const CompiledKernel& kernel : planned.bucket->kernels) {
    const std::string name = kernel.program.name.substr(0, kernel.program.name.find('_'));
    if (name == "gemv" || name == "decode" || names.find("decode") != std::string::npos)
      names += name + " ";
  }
  return names;
}

void checkSteps(Spelling spelling, int bits) {
  const importers::OnnxModel source = layerOf(spelling, bits);
  for (const Machine& machine : machines()) {
    Conversation conversation(source, machine, 1);
    conversation.startAt(255);  // The second step outgrows the cache's room
    const auto first = conversation.say(1);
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
  struct CountingDevice : ForwardingDevice {
    using ForwardingDevice::ForwardingDevice;
    Memory allocate(int64_t bytes, MemoryKind kind) const override {
      ++allocations;
      return ForwardingDevice::allocate(bytes, kind);
    }
    mutable std::atomic<int> allocations = 0;
  };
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
  Runner runner(std::make_shared<CompiledModel>(
      source, Specialisation(), machines()[0].device, Settings(),
      StateNames{{"past", "present"}, {"past_encoded", "present_encoded"}}));
  const Tensor x(ElementType::Float32, {1, 1}), past(ElementType::Float32, {1, 5});
  Tensor cached(ElementType::Bool, {1});
  cached.set(0, 1);
  for (const size_t which : {0, 1}) runner.states().write(which, viewOf(past));
  const GraphTraits& step =
      plannedFor(runner, std::array{viewOf(x), viewOf(cached)}).graph->traits();
  EXPECT_TRUE(step.appends.at(0));
  EXPECT_TRUE(step.lengthens);
}

TEST(Steps, InAFixedSizeCacheShareTheirCode) {
  const importers::OnnxModel source = layerOf(Spelling::GroupQueryAttention, 0);
  int compilations = 0;
  Runner runner(
      std::make_shared<CompiledModel>(source, Specialisation(), machines()[0].device,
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

TEST(Steps, FollowPrefillsInABatch) {
  for (const Spelling spelling : {Spelling::OnnxAttention, Spelling::GroupQueryAttention}) {
    const importers::OnnxModel source = layerOf(spelling, 0);
    for (const Machine& machine : machines()) {
      if (machine.name == "sm80_fp32") continue;
      Conversation conversation(source, machine, 2);
      const int64_t hiddenKey = spelling == Spelling::OnnxAttention ? 1 : -1;
      for (const int64_t tokens : {5, 1, 3}) conversation.say(tokens, hiddenKey);
    }
  }
}

TEST(Steps, OfGroupQueryAttentionNoticePadding) {
  const importers::OnnxModel source = layerOf(Spelling::GroupQueryAttention, 4);
  Conversation conversation(source, machines()[0], 1);
  conversation.startAt(4);
  EXPECT_THAT([&] { conversation.say(1, 4, true); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("each sequence fills its cache")));
  conversation.startAt(4);
  conversation.say(1);
}

}  // namespace
}  // namespace smalti::internal::tests
