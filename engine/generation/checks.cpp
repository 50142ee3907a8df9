#include "engine/generation/checks.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "engine/compiler/paging/one_token.h"
#include "engine/generation/batch.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

template <class Number>
void checkWithin(std::string_view name, Number value, std::type_identity_t<Number> low,
                 std::type_identity_t<Number> high) {
  if (!(value >= low && value <= high))
    invalidInput("{} is {}, and must be from {} to {}", name, value, low, high);
}

void checkSampling(const Sampling& it) {
  const auto check = [](std::string_view name, float value, bool holds, std::string_view rule) {
    if (!holds || !std::isfinite(value))
      invalidInput("{} is {}, and must be {}", name, value, rule);
  };
  check("the temperature", it.temperature, it.temperature >= 0, "finite and not negative");
  if (it.topK < 0) invalidInput("top-k is {}, and must not be negative", it.topK);
  check("top-p", it.topP, it.topP > 0 && it.topP <= 1, "above 0 and at most 1");
  checkWithin("min-p", it.minP, 0, 1);
  check("the repetition penalty", it.repetitionPenalty, it.repetitionPenalty > 0,
        "finite and above 0");
  check("the presence penalty", it.presencePenalty, true, "finite");
  check("the frequency penalty", it.frequencyPenalty, true, "finite");
}

}  // namespace

void checkLimits(const GeneratorOptions& limits) {
  if (limits.contextLength != 0)
    checkWithin("the context length", limits.contextLength, 2, mostPositions);
  checkWithin("the number of tokens in the KV cache", limits.cacheTokens, 0, int64_t{1} << 26);
  checkWithin("the number of tokens in a page", limits.pageTokens, 1, 256);
  if (!std::has_single_bit<unsigned>(limits.pageTokens))
    invalidInput("a page has {} tokens, which is not a power of two", limits.pageTokens);
  checkWithin("the most sequences that run at once", limits.maxSequences, 1, 1024);
  checkWithin("the most tokens in a step", limits.maxStepTokens, 1, 1 << 16);
  checkWithin("the most requests that wait", limits.maxWaiting, 0, 1 << 24);
}

GeneratorOptions settled(GeneratorOptions limits, int64_t contextLength) {
  constexpr int64_t usualCacheTokens = 16384;
  limits.contextLength = contextLength;
  if (limits.cacheTokens == 0) limits.cacheTokens = std::max(contextLength, usualCacheTokens);
  if (limits.cacheTokens < contextLength) {
    invalidInput(
        "a KV cache of {} tokens cannot hold one context of {}; enlarge it, or shorten that",
        limits.cacheTokens, contextLength);
  }
  limits.cacheTokens =
      (limits.cacheTokens + limits.pageTokens - 1) / limits.pageTokens * limits.pageTokens;
  return limits;
}

void checkRequest(const GenerationRequest& request, int64_t contextLength, int64_t vocabulary) {
  if (request.prompt.empty()) invalidInput("the prompt has no tokens");
  if (std::ssize(request.prompt) >= contextLength) {
    throw PromptTooLong(fmt::format("the prompt has {} tokens, and a context of {} has room for {}",
                                    request.prompt.size(), contextLength, contextLength - 1));
  }
  for (const int64_t token : request.prompt)
    checkWithin("a token of the prompt", token, 0, vocabulary - 1);
  for (const int64_t token : request.stopTokens)
    checkWithin("a stop token", token, 0, vocabulary - 1);
  if (request.maxTokens < 1)
    invalidInput("the most tokens to generate is {}, and must be at least 1", request.maxTokens);
  checkWithin<int64_t>("the number of top log-probabilities", request.logprobs.value_or(0), 0,
                       std::min<int64_t>(mostTopLogprobs, vocabulary));
  checkSampling(request.sampling);
}

void checkMask(std::span<const uint32_t> mask, int64_t vocabulary) {
  const auto word = std::ranges::find_if(mask, [](uint32_t bits) { return bits != 0; });
  if (word == mask.end() || (word - mask.begin()) * 32 + std::countr_zero(*word) >= vocabulary)
    invalidInput("the mask allows none of the model's {} tokens", vocabulary);
}

}  // namespace smalti::internal::engine
