#pragma once

// What a generator refuses. These throw InvalidInput errors, unless they say otherwise.

#include "smalti/generation.h"

namespace smalti::internal::engine {

void checkLimits(const GeneratorOptions& limits);

/// `limits` with no default left open, for a model whose context is known, and with whole pages.
GeneratorOptions settled(GeneratorOptions limits, int64_t contextLength);

/// Throws PromptTooLong too.
void checkRequest(const GenerationRequest& request, int64_t contextLength, int64_t vocabulary);

void checkMask(std::span<const uint32_t> mask, int64_t vocabulary);

}  // namespace smalti::internal::engine
