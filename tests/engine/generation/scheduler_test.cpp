#include "engine/generation/scheduler.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

namespace smalti::internal::tests {
namespace {

using engine::Batch;
using engine::Sampled;
using engine::Scheduler;
using testing::ElementsAre;
using testing::IsEmpty;
using Tokens = std::vector<int32_t>;

int32_t tokenAfter(const Tokens& tokens) {
  uint64_t hash = 0;
  for (const int32_t token : tokens) hash = (hash + token + 1) * 0x9e3779b97f4a7c15;
  return static_cast<int32_t>(hash >> 59);
}

/// Stores tokens where a decoder would store keys, and chooses by all that it reads back.
class FakeDecoder {
 public:
  explicit FakeDecoder(const GeneratorOptions& limits)
      : limits_(limits), slots_(limits.cacheTokens, -1) {}

  std::vector<Sampled> run(const Batch& batch) {
    EXPECT_LE(batch.tokens.size(), limits_.maxStepTokens);
    EXPECT_LE(batch.chunks.size(), limits_.maxSequences);
    const auto slot = [&](size_t token, int32_t position) {
      return batch.pages.at(batch.tables[token] + position / limits_.pageTokens) *
                 limits_.pageTokens +
             position % limits_.pageTokens;
    };
    std::set<int32_t> written;
    for (size_t i = 0; i < batch.tokens.size(); ++i) {
      const int32_t token = batch.tokens[i], place = slot(i, batch.positions[i]);
      EXPECT_TRUE(written.insert(place).second);
      slots_.at(place) = token >= 0 ? token : sampled_.at(-1 - token).token;
    }
    sampled_.clear();
    for (const int32_t last : batch.wanted) {
      Tokens tokens;
      for (int32_t position = 0; position <= batch.positions[last]; ++position)
        tokens.push_back(slots_.at(slot(last, position)));
      sampled_.push_back({tokenAfter(tokens)});
    }
    return sampled_;
  }

 private:
  GeneratorOptions limits_;
  Tokens slots_;
  std::vector<Sampled> sampled_;
};

constexpr GeneratorOptions small{
    .contextLength = 32, .cacheTokens = 32, .pageTokens = 4, .maxSequences = 3, .maxStepTokens = 6};

Batch step(Scheduler& scheduler, int32_t token = 1) {
  Batch batch = scheduler.schedule();
  scheduler.complete(batch, std::vector<Sampled>(batch.rows.size(), {token}));
  return batch;
}

TEST(Scheduler, FillsAStepWithDecodesAndThenAChunkOfPrefill) {
  Scheduler scheduler(small);
  scheduler.add({.prompt = {7, 8}});
  scheduler.add({.prompt = {10, 11, 12, 13, 14, 15, 16}});
  const Batch first = step(scheduler), second = step(scheduler);
  EXPECT_THAT(first.tokens, ElementsAre(7, 8, 10, 11, 12, 13));
  EXPECT_THAT(first.wanted, ElementsAre(1));
  EXPECT_THAT(second.tokens, ElementsAre(1, 14, 15, 16));
  EXPECT_THAT(second.positions, ElementsAre(2, 4, 5, 6));
  EXPECT_THAT(second.tables, ElementsAre(0, 1, 1, 1));
  EXPECT_THAT(second.pages, ElementsAre(0, 1, 2));
  EXPECT_THAT(second.wanted, ElementsAre(0, 3));
}

TEST(Scheduler, NamesUnreadTokensByRowAndDropsOneAfterAStop) {
  Scheduler scheduler(small);
  scheduler.add({.prompt = {7}, .maxTokens = 1});
  const RequestId id =
      scheduler.add({.prompt = {8, 8}, .sampling = {.presencePenalty = 1}, .stopTokens = {5}});
  const Batch first = scheduler.schedule(), second = scheduler.schedule();
  EXPECT_THAT(second.tokens, ElementsAre(-2));
  EXPECT_EQ(second.rows[0].unreadRow, 1);
  EXPECT_THAT(second.rows[0].seen, ElementsAre(ElementsAre(8, 0)));
  scheduler.complete(first, {{3}, {5}});
  scheduler.complete(second, {{6}});
  const std::vector<TokenEvent> events = scheduler.takeEvents();
  ASSERT_EQ(events.size(), 2);
  EXPECT_EQ(events[0].finish, FinishReason::Length);
  EXPECT_EQ(events[1].request, id);
  EXPECT_EQ(events[1].token, 5);
  EXPECT_EQ(events[1].finish, FinishReason::Stop);
  EXPECT_EQ(scheduler.statistics().pagesUsed, 0);
}

TEST(Scheduler, ComputesOnlyWhatFollowsACachedPrefix) {
  for (const bool caches : {true, false}) {
    GeneratorOptions limits = small;
    limits.prefixCaching = caches;
    Scheduler scheduler(limits);
    scheduler.add({.prompt = {1, 2, 3, 4, 5}, .maxTokens = 1});
    step(scheduler);
    scheduler.add({.prompt = {1, 2, 3, 4, 9}, .maxTokens = 1});
    EXPECT_EQ(step(scheduler).tokens.size(), caches ? 1 : 5);
    EXPECT_EQ(scheduler.statistics().prefixHitTokens, caches ? 4 : 0);
    scheduler.add({.prompt = {1, 2, 3, 4}});
    EXPECT_EQ(step(scheduler).tokens.size(), 4);  // Its last token needs logits
  }
}

/// Of running three requests, of which the pages hold two to their ends.
int64_t preemptionsOfThree(Scheduler& scheduler, const Tokens& stopTokens) {
  const int64_t before = scheduler.statistics().preemptions;
  for (const int32_t token : {2, 3, 4})
    scheduler.add({.prompt = {token}, .maxTokens = 13, .stopTokens = stopTokens});
  step(scheduler);
  EXPECT_GE(scheduler.statistics().running, 2);
  while (!step(scheduler).empty()) continue;
  return scheduler.statistics().preemptions - before;
}

TEST(Scheduler, AdmitsNoRequestThatItExpectsToPreempt) {
  GeneratorOptions limits = small;
  limits.prefixCaching = false;
  Scheduler scheduler(limits);
  EXPECT_EQ(preemptionsOfThree(scheduler, {}), 0);
  // It has yet to learn that these never stop early.
  EXPECT_GT(preemptionsOfThree(scheduler, {9}), 0);
  for (int round = 0; round < 100; ++round) preemptionsOfThree(scheduler, {9});
  EXPECT_EQ(preemptionsOfThree(scheduler, {9}), 0);
}

TEST(Scheduler, AMaskedRequestWaitsAloneForEachMask) {
  Scheduler scheduler(small);
  const RequestId masked = scheduler.add({.prompt = {7, 8, 9}, .masked = true});
  scheduler.add({.prompt = {4}});
  EXPECT_THAT(step(scheduler).tokens, ElementsAre(7, 8, 4));
  EXPECT_THAT(step(scheduler).tokens, ElementsAre(1));
  scheduler.setMask(masked, {6});
  const Batch batch = step(scheduler);
  EXPECT_THAT(batch.tokens, ElementsAre(9, 1));
  EXPECT_THAT(batch.rows[0].mask, ElementsAre(6));
  EXPECT_THAT(batch.rows[1].mask, IsEmpty());
  EXPECT_THAT(step(scheduler).tokens, ElementsAre(1));
}

TEST(Scheduler, AStepThatFailsEndsItsRequestsAndPublishesNothing) {
  Scheduler scheduler(small);
  scheduler.add({.prompt = {1, 2, 3, 4, 5, 6}});
  scheduler.add({.prompt = {1, 2, 3, 4, 5}});
  scheduler.fail(scheduler.schedule(), "broken");
  const std::vector<TokenEvent> events = scheduler.takeEvents();
  ASSERT_EQ(events.size(), 1);
  EXPECT_EQ(events[0].finish, FinishReason::Error);
  EXPECT_EQ(events[0].error, "broken");
  EXPECT_THAT(step(scheduler, -1).tokens, ElementsAre(1, 2, 3, 4, 5));
  EXPECT_EQ(scheduler.takeEvents().at(0).finish, FinishReason::Error);
  EXPECT_EQ(scheduler.statistics().pagesUsed, 0);
}

/// Random requests, cancellations and late masks, in too few pages.
void checkAgainstLoneRuns(unsigned seed, bool runsAhead, GeneratorStatistics& totals) {
  std::mt19937 random(seed);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const GeneratorOptions limits{.contextLength = 24,
                                .cacheTokens = 24 + 8 * below(3),
                                .pageTokens = 1 << below(3),
                                .maxSequences = 1 + below(6),
                                .maxStepTokens = 1 + below(12)};
  Scheduler scheduler(limits);
  FakeDecoder decoder(limits);
  struct Client {
    Tokens tokens;
    size_t mostLength;
    bool masked, owesMask;
  };
  std::map<RequestId, Client> clients;
  std::optional<std::pair<Batch, std::vector<Sampled>>> ahead;
  for (int turn = 0, submitted = 0; submitted < 30 || !clients.empty(); ++turn) {
    ASSERT_LT(turn, 10000) << "no progress";
    if (submitted < 30 && below(3) == 0) {
      GenerationRequest request{.prompt = Tokens(1 + below(20), 3),
                                .maxTokens = 1 + below(20),
                                .stopTokens = {0},
                                .masked = below(5) == 0};
      request.prompt[below(static_cast<int>(request.prompt.size()))] = below(4);
      const size_t most = std::min<size_t>(request.prompt.size() + request.maxTokens, 24);
      clients[scheduler.add(request)] = {request.prompt, most, request.masked, request.masked};
      ++submitted;
    }
    for (auto& [id, client] : clients) {
      if (below(300) == 0) scheduler.cancel(id);
      if (below(2) == 0 && std::exchange(client.owesMask, false)) scheduler.setMask(id, {~0U});
    }

    decltype(ahead) next;
    if (Batch batch = scheduler.schedule(); !batch.empty()) next.emplace(batch, decoder.run(batch));
    if (runsAhead) std::swap(next, ahead);
    if (next) scheduler.complete(next->first, next->second);
    for (const TokenEvent& event : scheduler.takeEvents()) {
      Client& client = clients.at(event.request);
      if (event.finish != FinishReason::Cancelled) {
        ASSERT_EQ(event.token, tokenAfter(client.tokens));
        client.tokens.push_back(*event.token);
        ASSERT_EQ(event.finish.has_value(),
                  event.token == 0 || client.tokens.size() == client.mostLength);
      }
      client.owesMask = client.masked;
      if (event.finish) clients.erase(event.request);
    }
  }
  const GeneratorStatistics end = scheduler.statistics();
  EXPECT_EQ(end.pagesUsed + end.running + end.waiting, 0);
  totals.preemptions += end.preemptions;
  totals.prefixHitTokens += end.prefixHitTokens;
}

TEST(Scheduler, EveryRequestGetsTheTokensThatItWouldAlone) {
  for (const bool runsAhead : {false, true}) {
    GeneratorStatistics totals;
    for (unsigned seed = 0; seed < 300; ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", ahead " << runsAhead);
      ASSERT_NO_FATAL_FAILURE(checkAgainstLoneRuns(seed, runsAhead, totals));
    }
    EXPECT_GT(totals.preemptions, 300);
    EXPECT_GT(totals.prefixHitTokens, 3000);
  }
}

}  // namespace
}  // namespace smalti::internal::tests
