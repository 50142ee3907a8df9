#include "ops/library/tensors/random.h"

#include <bit>
#include <cmath>
#include <numbers>
#include <random>

#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;

Expr word(uint64_t bits) { return integerConstant(UInt64, static_cast<int64_t>(bits)); }

/// SplitMix64's number at a count.
Expr scrambled(Expr x) {
  x = (x + 1) * word(0x9E3779B97F4A7C15);
  const auto folded = [&](int shift) {
    return apply(Op::Xor, {x, apply(Op::ShiftRight, {x, shift})});
  };
  x = folded(30) * word(0xBF58476D1CE4E5B9);
  x = folded(27) * word(0x94D049BB133111EB);
  return folded(31);
}

}  // namespace

Tensor newGenerator() {
  std::random_device entropy;
  Tensor generator(UInt64, {2});
  generator.as<uint64_t>()[1] = std::uniform_int_distribution<uint64_t>()(entropy);
  return generator;
}

Array drawKey(Array& generator, std::optional<double> seed) {
  SMALTI_CHECK(static_cast<bool>(generator));
  GraphBuilder& builder = *generator.builder;
  const Array before = generator;
  generator = builder.map(UInt64, before.shape,
                          [&](const Exprs& i) { return before(i) + cast(1 - i[0], UInt64); });
  return builder.map(UInt64, {}, [&](const Exprs&) {
    const Expr origin = seed ? scrambled(word(std::bit_cast<uint64_t>(*seed))) : before({1});
    return scrambled(origin + before({0}));
  });
}

Array randomNumbers(const Array& key, ElementType type, const Shape& shape,
                    Distribution distribution, double offset, double scale) {
  if (!isFloat(type)) invalidInput("random numbers cannot be {}", nameOf(type));
  // As many bits as `type` holds, so that rounding never gives 1.
  const int bits = distribution == Distribution::Normal || type == Float32 ? 24
                   : type == Float64                                       ? 53
                   : type == Float16                                       ? 11
                                                                           : 8;
  return key.builder->map(type, shape, [&](const Exprs& i) {
    // Each element has two counts.
    const auto uniform = [&](int count) {
      const Expr random = scrambled(cast(flatten(i, shape) * 2 + count, UInt64) + key({}));
      return cast(apply(Op::ShiftRight, {random, 64 - bits}), computeType(type)) *
             std::ldexp(1.0, -bits);
    };
    if (distribution == Distribution::Uniform) return uniform(0) * scale + offset;
    // Box and Muller's transform.
    const Expr radius = sqrt(log(1.0 - uniform(0)) * -2.0);
    return radius * apply(Op::Cos, {uniform(1) * (2 * std::numbers::pi)}) * scale + offset;
  });
}

// The largest logit after Gumbel noise is added has the wanted distribution. Unlike a search of
// rounded partial sums, this cannot land on a class whose probability is zero.
Array multinomial(const Array& key, const Array& logits, int64_t samples) {
  checkRank(logits, "input", 2, 2);
  if (samples < 0) invalidInput("sample_size is {}", samples);
  const ElementType type = computeType(logits.type);
  const Array peaks = reduce(logits, Reduction::Maximum, {1}, false);
  const Array uniform =
      randomNumbers(key, type, inserted(logits.shape, 1, samples), Distribution::Uniform, 0, 1);
  const Array noisy = key.builder->map(type, uniform.shape, [&](const Exprs& i) {
    return logits({i[0], i[2]}) - peaks({i[0]}) - log(-log(maximum(uniform(i), 0x1p-54)));
  });
  return argExtreme(noisy, Combiner::Maximum, 2, false, false);
}

}  // namespace smalti::internal::inline ops
