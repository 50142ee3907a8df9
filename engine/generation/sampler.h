#pragma once

// Sampling is a graph like any other, so it runs on every device, and no logits reach the host.
//
// It sorts nothing. Top-k and top-p each find a threshold on the logits a bit at a time, with one
// sum over the row for each bit; tokens that tie with the last one kept are kept too. The draw is
// found in the same way, as the token at which the sum of the kept weights passes a random fraction
// of their total. A row skips the searches that it does not need.

#include "engine/generation/batch.h"
#include "engine/generation/device_graphs.h"

namespace smalti::internal::engine {

struct SamplerSizes {
  int64_t vocabulary;
  int64_t rows;     ///< The most in one step
  int64_t context;  ///< The most tokens that a row has seen
};

/// One chooses the tokens, and the next finds log-probabilities in the steps that want them. They
/// read the ports paged::logits, of type `type`, and paged::sampled.
std::vector<Graph> samplerGraphs(ops::ElementType type, const SamplerSizes& sizes);

/// Queues those graphs, the first of which is at `position`, and the copies of their results: to
/// the host, and to paged::sampled for the next step.
void launchSampler(DeviceGraphs& graphs, size_t position, const SamplerSizes& sizes,
                   std::span<const SamplerRow> rows);

/// The results of those rows, once their step has been awaited.
std::vector<Sampled> readSampled(const DeviceGraphs& graphs, std::span<const SamplerRow> rows);

}  // namespace smalti::internal::engine
