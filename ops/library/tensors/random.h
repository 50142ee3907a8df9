#pragma once

// Random numbers without side effects. A generator is a UInt64[2]: how many draws there have been,
// and a secret that stands in for the seed of an operator that has none. A graph takes it as an
// input and gives it back advanced, so nothing that is drawn can be folded, merged or replayed:
//
//   Array key = drawKey(generator, std::nullopt);     // generator is now the next one
//   Array noise = randomNumbers(key, Float32, shape, Distribution::Normal, 0, 1);

#include <optional>

#include "ops/library/common/graph_builder.h"

namespace smalti::internal::inline ops {

/// A generator before its first draw, with a secret from the operating system.
Tensor newGenerator();

/// A UInt64 scalar that decides all the numbers of one draw. Advances `generator`.
Array drawKey(Array& generator, std::optional<double> seed);

enum class Distribution { Uniform, Normal };
/// offset + scale * x, for x uniform in [0, 1) or standard normal.
Array randomNumbers(const Array& key, ElementType type, const Shape& shape,
                    Distribution distribution, double offset, double scale);

/// [batch, samples] Int64 classes, for [batch, classes] unnormalised log-probabilities.
Array multinomial(const Array& key, const Array& logits, int64_t samples);

}  // namespace smalti::internal::inline ops
