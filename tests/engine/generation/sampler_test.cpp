// The sampler's graph, beside the textbook's algorithm, which sorts.

#include "engine/generation/sampler.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "engine/compiler/paging/paged_decoder.h"
#include "engine/compiler/service/graph_compiler.h"
#include "engine/compiler/service/make_loader.h"
#include "tests/engine/decoders/model_text.h"

namespace smalti::internal::tests {
namespace {

using namespace engine;
using Logits = std::vector<float>;

constexpr SamplerSizes sizes{.vocabulary = 301, .rows = 4, .context = 16};

class Sampler {
 public:
  explicit Sampler(const Machine& machine)
      : loader_(makeLoader(machine.device, {machine.precision})),
        graphs_(mapped(samplerGraphs(ElementType::Float32, sizes),
                       [&](const Graph& graph) {
                         return loadGraph(graph, DeviceGraphs::useOn(loader_->target), loader_);
                       }),
                *loader_) {}

  /// All the rows have the same logits.
  std::vector<Sampled> run(const Logits& logits, const std::vector<SamplerRow>& rows) {
    Logits all;
    for (size_t row = 0; row < rows.size(); ++row)
      all.insert(all.end(), logits.begin(), logits.end());
    graphs_.step([&] {
      graphs_.upload(paged::logits, std::as_bytes(std::span(all)));
      launchSampler(graphs_, 0, sizes, rows);
    });
    graphs_.await();
    return readSampled(graphs_, rows);
  }

 private:
  std::shared_ptr<Loader> loader_;
  DeviceGraphs graphs_;
};

std::vector<int> likeliestFirst(const auto& scores) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int token) { return scores[token]; });
  return order;
}

std::vector<double> probabilitiesOf(const Logits& logits, const SamplerRow& row, int unread) {
  const Sampling& it = row.sampling;
  std::vector<double> scores(logits.begin(), logits.end());
  std::map<int, int> seen;
  for (const auto& [token, times] : row.seen) seen[token] = times;
  if (row.unreadRow) ++seen[unread];
  for (const auto& [token, times] : seen) {
    scores[token] *= scores[token] > 0 ? 1 / it.repetitionPenalty : it.repetitionPenalty;
    scores[token] -= it.frequencyPenalty * times + (times > 0 ? it.presencePenalty : 0);
  }
  for (size_t token = 0; token < scores.size() && !row.mask.empty(); ++token) {
    if (token / 32 >= row.mask.size() || (row.mask[token / 32] >> token % 32 & 1) == 0)
      scores[token] = -INFINITY;
  }
  std::vector<int> order = likeliestFirst(scores);
  if (it.temperature == 0 || it.topK > 0)
    order.resize(it.temperature == 0 ? 1 : std::min<size_t>(it.topK, order.size()));
  const auto weightOf = [&](int token) {
    return token == order[0] ? 1 : std::exp((scores[token] - scores[order[0]]) / it.temperature);
  };
  double total = 0, kept = 0;
  for (const int token : order) total += weightOf(token);
  std::vector<double> shares(scores.size());
  for (const int token : order) {
    if (kept >= it.topP * total || weightOf(token) < it.minP) break;
    kept += shares[token] = weightOf(token);
  }
  for (double& share : shares) share /= kept;
  return shares;
}

TEST(Sampler, ChoosesAsTheTextbookDoes) {
  for (const Machine& machine : machines()) {
    Sampler sampler(machine);
    std::mt19937 random(1);
    const auto oneOf = [&]<class Item>(std::initializer_list<Item> items) {
      return items.begin()[random() % items.size()];
    };
    std::vector<Sampled> last;
    for (int round = 0; round < (machine.device->target().isGpu() ? 8 : 400); ++round) {
      SCOPED_TRACE(machine.name + ", round " + std::to_string(round));
      Logits logits(sizes.vocabulary);
      for (float& logit : logits)
        logit = std::normal_distribution<float>(round % 3 * -4.0F, 2)(random);
      const std::vector<int> order = likeliestFirst(logits);
      std::vector<SamplerRow> rows(oneOf({1, 3, 4}));
      for (SamplerRow& row : rows) {
        row = {
            {oneOf({0.0F, 0.5F, 1.0F, 3.0F}), oneOf({0, 0, 1, 7, 1000}), oneOf({1.0F, 0.9F, 0.3F}),
             oneOf({0.0F, 0.1F}), oneOf({1.0F, 1.7F}), oneOf({0.0F, 1.5F}), oneOf({0.0F, -0.4F})},
            static_cast<float>(random() >> 9) * 0x1p-23F,
            oneOf({0, 3, mostTopLogprobs})};
        row.seen = {{order[0], oneOf({0, 2})}, {order[2], 1}};
        if (!last.empty() && oneOf({false, true})) {
          row.unreadRow = static_cast<int>(last.size()) - 1;
          const int32_t token = last.back().token;
          if (token != order[0] && token != order[2] && oneOf({false, true}))
            row.seen.push_back({token, 1});
        }
        row.mask.resize(oneOf({0, 0, 3, 12}));
        for (uint32_t& word : row.mask) word = random();
      }
      // So that the penalty of the token that the host has not read decides the choice.
      const int unread = last.empty() ? 0 : last.back().token;
      logits[unread] = logits[order[0]] + 0.5F;
      last = sampler.run(logits, rows);

      const std::vector<int> ranked = likeliestFirst(logits);
      double total = 0;
      for (const double logit : logits) total += std::exp(logit);
      for (size_t i = 0; i < rows.size(); ++i) {
        const std::vector<double> shares = probabilitiesOf(logits, rows[i], unread);
        const int token = last[i].token;
        ASSERT_GT(shares.at(token), 0);
        const double later = std::accumulate(shares.begin() + token + 1, shares.end(), 0.0);
        EXPECT_NEAR(rows[i].draw, later + shares[token] / 2, shares[token] / 2 + 1e-5);
        EXPECT_NEAR(last[i].logprob, logits[token] - std::log(total), 1e-5);
        ASSERT_EQ(last[i].top.size(), rows[i].topLogprobs);
        for (int rank = 0; rank < rows[i].topLogprobs; ++rank) {
          EXPECT_EQ(last[i].top[rank].token, ranked[rank]);
          EXPECT_NEAR(last[i].top[rank].logprob, logits[ranked[rank]] - std::log(total), 1e-5);
        }
      }
    }
  }
}

TEST(Sampler, HandlesTiesAndExtremes) {
  constexpr float lastDraw = 1 - 0x1p-23F;
  for (const Machine& machine : machines()) {
    SCOPED_TRACE(machine.name);
    Sampler sampler(machine);
    const auto tokensFor = [&](const Logits& logits, const std::vector<SamplerRow>& rows) {
      return mapped(sampler.run(logits, rows), &Sampled::token);
    };
    Logits logits(sizes.vocabulary, -INFINITY);
    logits[7] = -0.0F;
    logits[200] = 0;
    logits[90] = -1;
    const std::vector<SamplerRow> rows{{{.temperature = 0}, 0, 3},
                                       {{.topK = 1}, lastDraw},
                                       {{.temperature = 1e-44F}, 0},
                                       {{.temperature = 3e38F, .topP = 1e-44F}, 0.4F}};
    EXPECT_THAT(tokensFor(logits, rows), testing::ElementsAre(7, 7, 200, 200));
    EXPECT_THAT(mapped(sampler.run(logits, rows)[0].top, &TokenLogprob::token),
                testing::ElementsAre(7, 200, 90));
    EXPECT_THAT(tokensFor(logits, {{.mask = {1}}}), testing::ElementsAre(-1));
    for (const float bad : {NAN, INFINITY}) {
      logits[3] = bad;
      EXPECT_THAT(tokensFor(logits, rows), testing::Each(-1));
    }
  }
}

}  // namespace
}  // namespace smalti::internal::tests
