// A GPU's paged attention against the CPU's, in steps that mix prefill and decode.

#include <gtest/gtest.h>

#include "codegen/templates/generate.h"
#include "engine/generation/generation_loop.h"
#include "tests/codegen/emulator/emulated_device.h"
#include "tests/engine/decoders/model_text.h"
#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

using namespace engine;

constexpr int64_t vocabulary = 20, context = 300;

struct Heads {
  int queries, keys, depth;
  int window;  ///< Or -1
  int pageTokens;
  size_t candidate;
  const char* attribute = "softcap = 0.0";
  ElementType precision = ElementType::Float16;
  bool fp8Cache = false;
  const char* target = "sm_90a";
  int processors = 3;  ///< With many, the keys are divided into shares
  const char* kernel = "paged_attention";
};

importers::OnnxModel decoderOf(const Heads& heads) {
  ModelText text;
  const auto table = [&](int count) {
    return text.floats({vocabulary, int64_t{count} * heads.depth}, 0, 1);
  };
  const std::string q = table(heads.queries), k = table(heads.keys), v = table(heads.keys);
  const auto angles = [&] { return text.floats({context, heads.depth / 2}, 0, 1); };
  const std::string cosines = angles(), sines = angles();
  const std::string head = text.floats({int64_t{heads.queries} * heads.depth, vocabulary}, 0, 0.1);
  text.line(fmt::format(R"(
      q = Gather({}, input_ids) k = Gather({}, input_ids) v = Gather({}, input_ids)
      one = Constant<value_ints = [1]>() counts = ReduceSum(attention_mask, one)
      ends = Sub(counts, one) lasts = Cast<to = 6>(ends)
      length = Shape<start = 1>(attention_mask) total = Cast<to = 6>(length)
      mixed, next_k, next_v = com.microsoft.GroupQueryAttention<num_heads = {}, kv_num_heads = {},
          do_rotary = 1, local_window_size = {}, {}>(q, k, v, past_k, past_v, lasts, total, {}, {})
      logits = MatMul(mixed, {}))",
                        q, k, v, heads.queries, heads.keys, heads.window, heads.attribute, cosines,
                        sines, head));
  return text.finish(fmt::format(
      "(int64[b,n] input_ids, int64[b,t] attention_mask, float[b,{0},p,{1}] past_k, "
      "float[b,{0},p,{1}] past_v) => (float[b,n,{2}] logits, float[b,{0},t,{1}] next_k, "
      "float[b,{0},t,{1}] next_v)",
      heads.keys, heads.depth, vocabulary));
}

/// Every token's log-probability, at each step of each request. Masks choose the tokens.
Tensor logprobsOn(const Heads& heads, const std::shared_ptr<const Device>& device,
                  const Settings& settings) {
  constexpr int64_t lengths[] = {5, 270, 1, 62, 31}, steps = 4;
  GenerationLoop loop(DecoderRunner(decoderOf(heads), device, settings,
                                    {.cacheTokens = 1024,
                                     .pageTokens = heads.pageTokens,
                                     .maxStepTokens = 100,
                                     .fp8Cache = heads.fp8Cache}));
  std::map<RequestId, int64_t> rows;
  for (const int64_t length : lengths) {
    std::vector<int32_t> prompt;
    for (int64_t i = 0; i < length; ++i) prompt.push_back((i * i + length) % vocabulary);
    const RequestId id = loop.submit({prompt, {}, steps, {}, vocabulary, true});
    rows.emplace(id, std::ssize(rows) * steps);
    loop.setMask(id, std::vector<uint32_t>{1});
  }
  Tensor logprobs(ElementType::Float64, {std::ssize(lengths) * steps, vocabulary});
  for (int64_t left = logprobs.shape()[0]; left > 0;) {
    for (const TokenEvent& event : loop.wait(std::nullopt)) {
      if (!event.error.empty()) throw std::runtime_error(event.error);
      const int64_t row = rows.at(event.request)++;
      for (const auto& [token, logprob] : event.topLogprobs)
        logprobs.set(row * vocabulary + token, logprob);
      loop.setMask(event.request, std::vector<uint32_t>{1U << row % vocabulary});
      --left;
    }
  }
  return logprobs;
}

class PagedAttention : public testing::TestWithParam<Heads> {};

TEST_P(PagedAttention, IsRight) {
  const Heads& heads = GetParam();
  codegen::Target target = codegen::namedTarget(heads.target);
  target.processors = heads.processors;
  const auto gpu = emulator::openEmulatedGpu(target);
  std::set<std::string> names;
  Settings settings{.precision = heads.precision};
  settings.choose = [&](const codegen::Kernel& kernel, size_t) -> size_t {
    if (!kernel.mainStage().is<Attention>()) return 0;
    const SymbolValues sizes{{"tokens", 100}};
    names.insert(codegen::candidates(kernel, gpu->target(), sizes)[heads.candidate]().name);
    return heads.candidate;
  };
  EXPECT_EQ(difference(logprobsOn(heads, gpu, settings),
                       logprobsOn(heads, machines()[0].device, {}), toleranceOf(heads.precision)),
            "");
  ASSERT_EQ(names.size(), 1);
  EXPECT_TRUE(names.begin()->starts_with(heads.kernel)) << *names.begin();
}

constexpr const char *plain = "softcap = 0.0", *sink = "smooth_softmax = 1";
constexpr ElementType half = ElementType::Float16, brain = ElementType::BFloat16;

INSTANTIATE_TEST_SUITE_P(Hopper, PagedAttention,
                         testing::Values(Heads{8, 2, 64, -1, 16, 0}, Heads{7, 1, 128, -1, 16, 1},
                                         Heads{2, 2, 32, 70, 8, 1}, Heads{4, 2, 96, 90, 128, 0},
                                         Heads{2, 1, 256, -1, 16, 0, "softcap = 1.5"},
                                         Heads{3, 1, 64, 1, 32, 1, "scale = 0.05", brain},
                                         Heads{4, 2, 64, -1, 16, 0, sink},
                                         Heads{4, 2, 64, 40, 16, 1, sink, brain}));
INSTANTIATE_TEST_SUITE_P(
    Shares, PagedAttention,
    testing::Values(Heads{4, 1, 64, -1, 16, 0, plain, half, false, "sm_90a", 132},
                    Heads{4, 1, 32, 100, 16, 1, sink, half, false, "sm_90a", 132}));
INSTANTIATE_TEST_SUITE_P(Float8, PagedAttention,
                         testing::Values(Heads{4, 1, 128, -1, 16, 0, plain, half, true},
                                         Heads{4, 2, 32, 70, 8, 1, sink, brain, true},
                                         Heads{4, 2, 64, -1, 16, 0, plain, half, true, "sm_80", 3,
                                               "decode_attention"},
                                         Heads{4, 2, 64, -1, 16, 0, plain, half, true, "gfx942", 3,
                                               "decode_attention"}));
INSTANTIATE_TEST_SUITE_P(OtherGpus, PagedAttention,
                         testing::Values(Heads{4, 1, 128, -1, 16, 0, plain, half, false, "sm_80"},
                                         Heads{4, 1, 64, 70, 16, 0, sink, brain, false, "sm_80",
                                               108},
                                         Heads{4, 1, 128, -1, 16, 0, plain, half, false, "gfx942"},
                                         Heads{2, 1, 256, 70, 8, 0, sink, half, false, "gfx942"}));

}  // namespace
}  // namespace smalti::internal::tests
