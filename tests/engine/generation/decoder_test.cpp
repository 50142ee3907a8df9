// Small decoders in each exporter's spelling generate for several requests at once. The interpreter
// then runs the export itself on each whole text, with no cache.

#include <gmock/gmock.h>

#include "codegen/templates/common/paged_attention.h"
#include "engine/compiler/fusion/lower_graph.h"
#include "engine/compiler/paging/paged_decoder.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/generation/generation_loop.h"
#include "ops/reference/interpreter.h"
#include "tests/codegen/emulator/emulated_device.h"
#include "tests/engine/decoders/model_text.h"
#include "tests/engine/generation/late_device.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using namespace engine;
using importers::OnnxModel;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Tokens = std::vector<int32_t>;

enum class Spelling : uint8_t { GroupQueryAttention, OnnxAttention, Matmuls };

constexpr int64_t hidden = 64, vocabulary = 72, positions = 40, layers = 2;

struct Design {
  Spelling spelling;
  int window = 0;
  int bits = 0;
  bool causal = true;
  bool hasExperts = false;
  bool hasSinks = false;
  /// Of the weights of a QMoE node, or 32 for an MoE node.
  int expertBits = 0;
};

/// Four query heads and two key heads, of 16.
class DecoderText {
 public:
  explicit DecoderText(const Design& design) : design_(design) {}

  OnnxModel write() {
    std::string x = node("Gather({}, input_ids)", text_.floats({vocabulary, hidden}, 0, 1));
    std::string inputs, outputs;
    for (int layer = 0; layer < layers; ++layer) {
      const std::string norm = node("RMSNormalization({}, {})", x, text_.floats({hidden}, 1, 0.2));
      const std::string q = product(norm, 64), k = product(norm, 32), v = product(norm, 32);
      x = node("Add({}, {})", x, product(attend(layer, q, k, v), hidden));
      x = node("Add({}, {})", x,
               node("Tanh({})", design_.expertBits > 0 ? expertsNode(x)
                                : design_.hasExperts   ? mixExperts(x)
                                                       : product(x, hidden)));
      inputs += fmt::format(", float[b,2,p,16] past_k{0}, float[b,2,p,16] past_v{0}", layer);
      // In another order, since only their structure pairs them with the inputs.
      outputs.insert(0,
                     fmt::format("float[b,2,t,16] next_v{0}, float[b,2,t,16] next_k{0}, ", layer));
    }
    text_.line(fmt::format("logits = Identity({})", product(x, vocabulary)));
    return text_.finish(fmt::format(
        "(int64[b,n] input_ids, int64[b,t] attention_mask, int64[b,n] position_ids{}) => "
        "({}float[b,n,{}] logits)",
        inputs, outputs, vocabulary));
  }

 private:
  std::string node(std::string_view format, const auto&... operands) {
    return text_.node(fmt::format(fmt::runtime(format), operands...));
  }
  std::string ints(std::string_view list) { return node("Constant<value_ints = [{}]>()", list); }
  std::string product(const std::string& x, int64_t columns) {
    return text_.product(x, hidden, columns, design_.bits);
  }

  /// Two of four for each token, which takes a sort, a scatter, a scan, and every kind of matmul.
  std::string mixExperts(const std::string& x) {
    const std::string gates = "gates" + x, picks = "picks" + x;
    text_.line(fmt::format("{}, {} = TopK({}, {})", gates, picks,
                           node("Softmax({})", product(x, 4)), ints("2")));
    const std::string shares =
        node("ScatterElements<axis = 2>({}, {}, {})", product(x, 4), picks,
             node("CumSum({}, {})", gates, node("Constant<value_int = 2>()")));
    const std::string columns = node("MatMul({}, {})", text_.floats({4 * hidden, hidden}, 0, 0.2),
                                     node("Unsqueeze({}, {})", x, ints("3")));
    const std::string mixed = node("MatMul({}, {})", node("Unsqueeze({}, {})", shares, ints("2")),
                                   node("Reshape({}, {})", columns, ints("0,0,4,64")));
    return node("Squeeze({}, {})", mixed, ints("2"));
  }

  /// Every token takes all three, so that 16-bit rounding can change their order but not the sum.
  std::string expertsNode(const std::string& x) {
    const int bits = design_.expertBits;
    const auto layer = [&](int64_t rows, int64_t depth) {
      if (bits == 32) return text_.floats({3, rows, depth}, 0, 0.2);
      const std::string codes = text_.codes("uint8", {3, rows, depth * bits / 8});
      return codes + ", " + text_.floats({3, rows, depth / 16}, 0, 0.5 / (1 << bits));
    };
    const std::string up = layer(64, hidden), down = layer(hidden, 32);
    return node(
        R"(com.microsoft.{}k = 3, activation_type = "swiglu", swiglu_fusion = 1>({}, {}, {}, , {}))",
        bits == 32 ? "MoE<" : fmt::format("QMoE<block_size = 16, expert_weight_bits = {}, ", bits),
        x, node("Reshape({}, {})", product(x, 3), ints("-1,3")), up, down);
  }

  std::string attend(int layer, std::string q, std::string k, std::string v) {
    const std::string cosines = text_.floats({positions, 8}, 0, 1),
                      sines = text_.floats({positions, 8}, 0, 1);
    const std::string results = fmt::format("mixed{0}, next_k{0}, next_v{0}", layer);
    std::string mixed = fmt::format("mixed{}", layer);
    const std::string past = fmt::format("past_k{0}, past_v{0}", layer);
    if (design_.spelling == Spelling::GroupQueryAttention) {
      const std::string lasts =
          node("Sub({}, {})", node("ReduceSum(attention_mask, {})", ints("1")), ints("1"));
      const std::string sinks = design_.hasSinks ? ", , , " + text_.floats({4}, 1, 2) : "";
      text_.line(fmt::format(
          "{} = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1, "
          "local_window_size = {}>({}, {}, {}, {}, {}, {}, {}, {}{})",
          results, design_.window > 0 ? design_.window : -1, q, k, v, past,
          node("Cast<to = 6>({})", lasts),
          node("Cast<to = 6>({})", node("Shape<start = 1>(attention_mask)")), cosines, sines,
          sinks));
      return mixed;
    }
    for (std::string* operand : {&q, &k, &v}) {
      *operand =
          node("Transpose<perm = [0,2,1,3]>({})",
               node("Reshape({}, {})", *operand, ints(operand == &q ? "0,0,4,16" : "0,0,2,16")));
    }
    // Positions as some exports find them: by counting the mask.
    const std::string counts =
        node("CumSum(attention_mask, {})", node("Constant<value_int = 1>()"));
    const std::string keys = node("Sub({}, {})", counts, ints("1"));
    const std::string own =
        node("Slice({}, {}, {}, {})", keys, node("Shape<start = 2, end = 3>(past_k0)"),
             node("Shape<start = 1>(attention_mask)"), ints("1"));
    q = node("RotaryEmbedding({}, {}, {}, position_ids)", q, cosines, sines);
    k = node("RotaryEmbedding({}, {}, {}, {})", k, cosines, sines, own);
    if (design_.spelling == Spelling::OnnxAttention) {
      const std::string keep =
          node("Cast<to = 9>({})", node("Unsqueeze(attention_mask, {})", ints("1,2")));
      text_.line(fmt::format("{} = Attention<is_causal = {}, softcap = 2.0>({}, {}, {}, {}, {})",
                             results, int{design_.causal}, q, k, v, keep, past));
    } else {
      mixed = attendByMatmuls(layer, q, k, v, keys);
    }
    return node("Reshape({}, {})", node("Transpose<perm = [0,2,1,3]>({})", mixed), ints("0,0,64"));
  }

  /// With an additive mask, and a bias that falls with distance, as ALiBi's does.
  std::string attendByMatmuls(int layer, const std::string& q, const std::string& k,
                              const std::string& v, const std::string& keys) {
    const auto cached = [&](char which, const std::string& fresh) {
      text_.line(
          fmt::format("next_{0}{1} = Concat<axis = 2>(past_{0}{1}, {2})", which, layer, fresh));
      const std::string apart = node("Unsqueeze(next_{}{}, {})", which, layer, ints("2"));
      return node("Reshape({}, {})", node("Expand({}, {})", apart, ints("1,1,2,1,1")),
                  ints("0,4,-1,16"));
    };
    const auto real = [&](std::string_view value) {
      return node("Constant<value_float = {}>()", value);
    };
    const std::string distance =
        node("Sub({}, {})", node("Unsqueeze(position_ids, {})", ints("1,3")),
             node("Unsqueeze({}, {})", keys, ints("1,2")));
    const std::string seen =
        node("And({}, {})",
             node("GreaterOrEqual({}, {})", distance, ints(design_.causal ? "0" : "-1000")),
             node("Less({}, {})", distance,
                  ints(design_.window > 0 ? std::to_string(design_.window) : "1000")));
    const std::string bias =
        node("Mul({}, {})", node("Cast<to = 1>({})", distance), text_.floats({4, 1, 1}, -0.1, 0.1));
    const std::string products =
        node("MatMul({}, {})", q, node("Transpose<perm = [0,1,3,2]>({})", cached('k', k)));
    // The mask is assigned to a copy, along the keys.
    const std::string mask =
        node("Transpose({})", node("Where({}, {}, {})", seen, bias, real("-3e38")));
    const std::string range = node("Range({}, {}, {})", node("Constant<value_int = 0>()"),
                                   node("Squeeze({})", node("Shape<start = 1>(attention_mask)")),
                                   node("Constant<value_int = 1>()"));
    const std::string copy = node("ScatterND({}, {}, {})", node("Neg({})", mask),
                                  node("Unsqueeze({}, {})", range, ints("1")), mask);
    const std::string scores = node("Add({}, {})", node("Mul({}, {})", products, real("0.25")),
                                    node("Transpose({})", copy));
    return node("MatMul({}, {})", node("Softmax({})", scores), cached('v', v));
  }

  Design design_;
  ModelText text_;
};

/// The export's log-probabilities of each token after each position of `tokens`.
std::vector<std::vector<double>> logprobsOf(const OnnxModel& model, const Tokens& tokens) {
  const int64_t length = std::ssize(tokens);
  std::vector<Tensor> inputs;
  for (int input = 0; input < 3; ++input) {
    Tensor& tensor = inputs.emplace_back(ElementType::Int64, std::vector<int64_t>{1, length});
    for (int i = 0; i < length; ++i) tensor.set(i, input == 0 ? tokens[i] : input == 1 ? 1 : i);
  }
  inputs.resize(3 + 2 * layers, Tensor(ElementType::Float32, {1, 2, 0, 16}));
  const importers::Specialisation empty{
      .shapes = {{"past_k0", {{1, 1}, {2, 2}, {0, 0}, {16, 16}}}}};
  const Tensor logits = interpret(model.toGraph(empty), inputs).back();
  std::vector<std::vector<double>> rows(length);
  for (int64_t position = 0; position < length; ++position) {
    double total = 0;
    for (int token = 0; token < vocabulary; ++token)
      total += std::exp(rows[position].emplace_back(logits.realAt(position * vocabulary + token)));
    for (double& logit : rows[position]) logit -= std::log(total);
  }
  return rows;
}

/// Too few pages for all its requests, and steps that are shorter than their prompts.
constexpr GeneratorOptions tight{
    .cacheTokens = 40, .pageTokens = 4, .maxSequences = 4, .maxStepTokens = 4};

void check(const Design& design, const Machine& machine, const GeneratorOptions& limits = tight) {
  SCOPED_TRACE(machine.name);
  const OnnxModel model = DecoderText(design).write();
  GenerationLoop loop(DecoderRunner(model, machine.device, {machine.precision}, limits));
  EXPECT_EQ(loop.runner().limits().contextLength, positions);
  EXPECT_EQ(loop.runner().vocabularySize(), vocabulary);

  std::map<RequestId, Tokens> texts;
  std::map<RequestId, std::vector<TokenEvent>> events;
  const auto generate = [&](const std::vector<Tokens>& prompts, int64_t most) {
    // Masked ones wait at their last token, so all of them start to decode together. Their stop
    // token is masked, but keeps the scheduler from planning for their lengths.
    for (const Tokens& prompt : prompts)
      texts[loop.submit({prompt, {.seed = texts.size()}, most, {0}, 2, true})] = prompt;
    const std::vector<uint32_t> all{~1U, ~0U, ~0U};
    for (const auto& [id, text] : texts) loop.setMask(id, all);
    const RequestId unmasked = loop.submit({{9}, {.seed = 9}, most, {}, 2});
    texts[unmasked] = {9};
    for (size_t left = prompts.size() + 1; left > 0;) {
      for (const TokenEvent& event : loop.wait(std::nullopt)) {
        ASSERT_EQ(event.error, "");
        texts[event.request].push_back(event.token.value());
        events[event.request].push_back(event);
        if (event.request != unmasked) loop.setMask(event.request, all);
        left -= event.finish ? 1 : 0;
      }
    }
  };
  generate({{1, 2, 3, 4, 5, 6, 7, 8, 9}}, 2);
  generate({{1, 2, 3, 4, 5, 6, 7, 8, 70}, {1, 2, 3, 4, 0}},
           machine.device->target().isGpu() ? 18 : Range::unlimited);
  const GeneratorStatistics totals = loop.statistics();
  EXPECT_EQ(totals.prefixHitTokens, 12);
  EXPECT_GT(totals.preemptions, 0);

  for (auto& [id, text] : texts) {
    const auto expected = logprobsOf(model, text);
    const std::vector<TokenEvent>& own = events[id];
    Tensor actual(ElementType::Float64, {std::ssize(own), 3}),
        wanted(actual.type(), actual.shape());
    for (int64_t i = 0; i < std::ssize(own); ++i) {
      const std::vector<double>& row = expected[text.size() - own.size() - 1 + i];
      const std::pair<double, double> pairs[] = {
          {own[i].logprob.value(), row[*own[i].token]},
          {own[i].topLogprobs.at(0).logprob, std::ranges::max(row)},
          {own[i].topLogprobs.at(1).logprob, row[own[i].topLogprobs[1].token]}};
      for (int k = 0; k < 3; ++k) {
        actual.set(i * 3 + k, pairs[k].first);
        wanted.set(i * 3 + k, pairs[k].second);
      }
    }
    EXPECT_EQ(difference(actual, wanted, toleranceOf(machine.precision)), "");
  }
}

TEST(PagedDecoder, GroupQueryAttention) {
  for (const Machine& machine : machines()) check({Spelling::GroupQueryAttention}, machine);
}

TEST(PagedDecoder, ASlidingWindowAndFourBitWeights) {
  for (const Machine& machine : machines())
    check({.spelling = Spelling::GroupQueryAttention, .window = 6, .bits = 4}, machine);
}

TEST(PagedDecoder, AttentionSinks) {
  for (const Machine& machine : machines())
    check({.spelling = Spelling::GroupQueryAttention, .window = 6, .hasSinks = true}, machine);
  GeneratorOptions limits = tight;
  limits.maxStepTokens = 32;
  check({.spelling = Spelling::GroupQueryAttention, .hasSinks = true}, machines()[0], limits);
}

TEST(PagedDecoder, ASinkKeepsTheWorkWithinTheWindow) {
  const Design design{.spelling = Spelling::GroupQueryAttention, .window = 6, .hasSinks = true};
  const Graph trunk =
      pageDecoder(traceOneToken(DecoderText(design).write(), 0), {4, 10, 4, 4}, {}).trunk;
  const auto skipsKeys = [](const Value& value) {
    const auto* it = std::get_if<Attention>(&value.definition);
    return it != nullptr && has(it->ranges.value().first, Op::Load);
  };
  const auto scansKeys = [](const Value& value) {
    return is<Reduce>(value) && countOf(innerAxesOf(value.definition)) == positions + 1;
  };
  EXPECT_EQ(std::ranges::count_if(trunk.values, skipsKeys), layers);
  EXPECT_EQ(std::ranges::count_if(trunk.values, scansKeys), 0);
}

TEST(PagedDecoder, MixturesOfExperts) {
  check({.spelling = Spelling::GroupQueryAttention, .expertBits = 32}, machines()[0]);
  for (const Machine& machine : machines())
    check({.spelling = Spelling::GroupQueryAttention, .expertBits = 4}, machine);
}

TEST(PagedDecoder, TheExpertsOfALongStepAreGroupedGemms) {
  const Design design{.spelling = Spelling::GroupQueryAttention, .expertBits = 4};
  GeneratorOptions limits = tight;
  limits.maxStepTokens = 16;
  for (const int machine : {0, 1}) {
    check(design, machines()[machine], limits);
    const Graph trunk =
        pageDecoder(traceOneToken(DecoderText(design).write(), 0), {4, 10, 4, 16}, {}).trunk;
    const auto groupedAt = [&](int64_t tokens) {
      const FusedModel model = lowerGraph(trunk, machines()[machine].device->target(),
                                          machines()[machine].precision, {}, {{"tokens", tokens}});
      return std::ranges::count_if(model.graph.values, [](const Value& value) {
        const auto* it = std::get_if<Contract>(&value.definition);
        return it != nullptr && has(it->left * it->right, Op::CheckedIndex);
      });
    };
    EXPECT_EQ(groupedAt(1), 0);
    EXPECT_EQ(groupedAt(16), 2 * (layers - 1));  // The last layer's are in the head
  }
}

TEST(PagedDecoder, OnnxAttention) { check({Spelling::OnnxAttention}, machines()[0]); }

TEST(PagedDecoder, EachTokenPicksItsOwnExperts) {
  for (const int machine : {0, 2})
    check({.spelling = Spelling::GroupQueryAttention, .hasExperts = true}, machines()[machine]);
}

TEST(PagedDecoder, MatmulsWithABiasAndAWindow) {
  const Design design{.spelling = Spelling::Matmuls, .window = 6};
  check(design, machines()[0]);
  check(design, {"gfx942", emulator::openEmulatedGpu(codegen::namedTarget("gfx942")),
                 ElementType::Float16});
}

TEST(PagedDecoder, TheCpuPrefillsLongerChunksInTiles) {
  GeneratorOptions limits = tight;
  limits.maxStepTokens = 32;
  for (const Spelling spelling : {Spelling::GroupQueryAttention, Spelling::Matmuls}) {
    const Design design{.spelling = spelling, .window = 6};
    check(design, machines()[0], limits);

    // The proof that tokens share their keys must survive the passes.
    Graph trunk =
        pageDecoder(traceOneToken(DecoderText(design).write(), 0), {4, 10, 4, 32}, {}).trunk;
    const FusedModel model =
        lowerGraph(std::move(trunk), machines()[0].device->target(), ElementType::Float32);
    const auto isPaged = [](const codegen::Kernel& kernel) {
      const auto* attention = std::get_if<Attention>(&kernel.mainStage().anchor);
      return attention != nullptr && codegen::asPaged(*attention);
    };
    EXPECT_EQ(std::ranges::count_if(model.kernels, isPaged), layers);
  }
}

TEST(PagedDecoder, AGpuGetsEachStepBeforeTheLastIsRead) {
  const auto device = std::make_shared<LateDevice>(machines()[2].device);
  check({Spelling::GroupQueryAttention}, {"late", device, machines()[2].precision});
  EXPECT_GT(device->record.overlaps, 10);
  EXPECT_LE(device->record.recordings, 8);  // Four graphs, each with buckets of 1 and 4
}

TEST(PagedDecoder, ClosingFreesItsMemory) {
  struct WatchedDevice : ForwardingDevice {
    using ForwardingDevice::ForwardingDevice;
    Memory allocate(int64_t bytes, MemoryKind kind) const override {
      Memory memory = ForwardingDevice::allocate(bytes, kind);
      if (kind == MemoryKind::Device) given.emplace_back(memory);
      return memory;
    }
    mutable std::vector<std::weak_ptr<std::byte>> given;
  };
  const auto device = std::make_shared<WatchedDevice>(machines()[0].device);
  GenerationLoop loop(
      DecoderRunner(DecoderText({Spelling::GroupQueryAttention}).write(), device, {}, tight));
  const auto isFreed = [](const auto& memory) { return memory.expired(); };
  EXPECT_FALSE(std::ranges::all_of(device->given, isFreed));
  loop.close();
  EXPECT_TRUE(std::ranges::all_of(device->given, isFreed));
}

TEST(PagedDecoder, AStepThatFailsEndsOnlyItsOwnRequests) {
  const auto device = std::make_shared<LateDevice>(machines()[1].device);
  GenerationLoop loop(DecoderRunner(DecoderText({Spelling::GroupQueryAttention}).write(), device,
                                    {machines()[1].precision}, tight));
  const auto next = [&] { return loop.wait(std::chrono::minutes(1)).at(0); };
  const GenerationRequest request{
      .prompt = {1, 2, 3}, .sampling = {.temperature = 0}, .maxTokens = 1};
  loop.submit(request);
  const std::optional<int32_t> token = next().token;
  device->record.fails = true;
  loop.submit(request);
  EXPECT_EQ(next().error, "the launch failed");
  loop.submit(request);
  EXPECT_EQ(next().token, token.value());
  EXPECT_EQ(loop.statistics().pagesUsed, 0);
}

TEST(PagedDecoder, HeadsMayBeFoldedIntoTheQueriesOfOneToken) {
  ModelText text;
  text.line(fmt::format(R"(
      q = Gather({}, input_ids)
      x = Gather({}, input_ids)
      next = Concat<axis = 1>(past, x)
      s = Einsum<equation = "bnhd,btd->bht">(q, next)
      w = Softmax(s)
      y = MatMul(w, next)
      logits = Flatten(y))",
                        text.floats({8, 2, 4}, 0, 2), text.floats({8, 4}, 0, 2)));
  const OnnxModel model = text.finish(
      "(int64[1,1] input_ids, float[1,p,4] past) => (float[1,8] logits, float[1,t,4] next)");
  const Graph trunk = pageDecoder(traceOneToken(model, 8), {4, 2, 1, 4}, {}).trunk;
  EXPECT_TRUE(std::ranges::any_of(trunk.values, [](const internal::Value& value) {
    return is<Attention>(value) && codegen::asPaged(std::get<Attention>(value.definition));
  }));

  const Tokens prompt{3, 1, 4};
  std::vector<Tensor> results{{}, Tensor(ElementType::Float32, {1, 0, 4})};
  for (int64_t past = 0; past < std::ssize(prompt); ++past) {
    Tensor token(ElementType::Int64, {1, 1});
    token.set(0, prompt[past]);
    results = interpret(model.toGraph({.shapes = {{"past", {{1, 1}, {past, past}, {4, 4}}}}}),
                        {token, results[1]});
  }
  GenerationLoop loop(
      DecoderRunner(model, machines()[0].device, {}, {.contextLength = 8, .maxStepTokens = 4}));
  loop.submit({.prompt = prompt, .maxTokens = 1, .logprobs = 8});
  const std::vector<TokenLogprob> top = loop.wait(std::nullopt).at(0).topLogprobs;
  ASSERT_EQ(top.size(), 8);
  for (const auto& [token, logprob] : top) {
    EXPECT_NEAR(logprob - top[0].logprob,
                results[0].realAt(token) - results[0].realAt(top[0].token), 1e-5);
  }
}

TEST(PagedDecoder, ABadIndexFailsItsStepAndSparesTheNext) {
  // It has logits for three tokens, and embeddings for two.
  const OnnxModel model = OnnxModel::fromText(R"(
      <ir_version: 11, opset_import: ["": 23]>
      model (int64[b,n] input_ids, float[b,1,p,2] k, float[b,1,p,2] v)
          => (float[b,n,3] logits, float[b,1,t,2] next_k, float[b,1,t,2] next_v)
      <float[2,2] table = {1,2,3,4}, float[2,3] head = {0,1,0,0,2,0}> {
        x = Gather(table, input_ids)
        y, next_k, next_v = Attention<is_causal = 1, q_num_heads = 1, kv_num_heads = 1>(x, x, x, "", k, v)
        logits = MatMul(y, head)
      })");
  GenerationLoop loop(DecoderRunner(model, std::make_shared<LateDevice>(machines()[2].device), {},
                                    {.contextLength = 8, .maxStepTokens = 1}));
  for (const int32_t token : {2, 0}) loop.submit({{token}, {.temperature = 0}, 3});
  std::vector<TokenEvent> events;
  while (events.size() < 4) {
    const std::vector<TokenEvent> more = loop.wait(std::chrono::minutes(1));
    ASSERT_FALSE(more.empty());
    events.insert(events.end(), more.begin(), more.end());
  }
  EXPECT_THAT(events[0].error, HasSubstr("an index is out of range"));
  EXPECT_THAT(mapped(events, &TokenEvent::token), testing::ElementsAre(std::nullopt, 1, 1, 1));
}

void load(const OnnxModel& model, const GeneratorOptions& limits = tight) {
  const DecoderRunner runner(model, machines()[0].device, {}, limits);
}

TEST(PagedDecoder, RefusesAContextBeyondTheTableOfPositions) {
  EXPECT_THAT(
      [] { load(DecoderText({Spelling::GroupQueryAttention}).write(), {.contextLength = 41}); },
      ThrowsMessage<Error>(HasSubstr("41 tokens is asked for, and the model takes 40")));
}

TEST(PagedDecoder, RefusesAttentionThatIsNotCausal) {
  for (const Spelling spelling : {Spelling::OnnxAttention, Spelling::Matmuls}) {
    EXPECT_THAT([&] { load(DecoderText({.spelling = spelling, .causal = false}).write()); },
                ThrowsMessage<Error>(HasSubstr("lets a token see the one after it")));
  }
}

TEST(PagedDecoder, RefusesWhatIsNotAKvCache) {
  const auto refusal = [](std::string_view inputs, std::string_view body, const std::string& why) {
    const OnnxModel model = OnnxModel::fromText(fmt::format(
        R"(<ir_version: 10, opset_import: ["": 23]> model (int64[b,n] input_ids{}) =>
           (float[b,n,2] logits, float[b,t,2] next) <float[2,2] w = {{1,2,3,4}}, int64[1] one = {{1}}>
           {{ x = Gather(w, input_ids) {} }})",
        inputs, body));
    EXPECT_THAT([&] { load(model, {.contextLength = 8}); }, ThrowsMessage<Error>(HasSubstr(why)));
  };
  const std::string past = ", float[b,p,2] past", kept = "next = Concat<axis = 1>(past, x) ";
  refusal("", "logits = Relu(x) next = Neg(x)", "no inputs for past keys and values");
  refusal(past + ", int64[b,n] token_type_ids", kept + "logits = Relu(x)",
          "input \"token_type_ids\" is int64[b,n]: a decoder's inputs are");
  refusal(past, "next = Concat<axis = 1>(x, past) logits = Relu(x)", "\"past\" is not a KV cache");
  refusal(past, kept + "mean = ReduceMean(next, one) logits = Add(x, mean)",
          "reads \"past\" other than as the keys or values of attention");
  refusal(past, kept + "s = Einsum<equation = \"bnd,btd->bnt\">(x, next) logits = MatMul(s, next)",
          "works on all the positions so far, and is not attention");
}

}  // namespace
}  // namespace smalti::internal::tests
