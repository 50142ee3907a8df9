#include <numeric>

#include "ops/library/common/sliding_window.h"

namespace smalti::internal::inline ops {
namespace {

/// Of the convolutions that make up one that is transposed.
constexpr size_t partLimit = 256;

void checkChannels(const Array& input, const Expr& channels) {
  input.builder->require(equal(channels, input.shape[1]),
                         "weight has {} input channels, input {} has {}", toString(channels),
                         toString(input.shape), toString(input.shape[1]));
}

Array slideOver(const Array& input, const Array& weight, const Array& bias,
                const std::vector<Slide>& slides, int64_t groups) {
  const Shape shape = join({input.shape[0], weight.shape[0]}, outputsOf(slides));
  const Exprs axes = axesOf(shape);
  int id = input.rank();
  Conv conv{.batch = axes[0], .feature = axes[1], .groups = groups};
  conv.channel = axis(id++, weight.shape[1] * groups);
  conv.groupChannel = axis(id++, weight.shape[1]);
  Exprs inputIndices{conv.batch, conv.channel}, weightIndices{conv.feature, conv.groupChannel};
  for (size_t k = 0; k < slides.size(); ++k) {
    const Slide& slide = slides[k];
    inputIndices.push_back(axis(id++, slide.input));
    weightIndices.push_back(axis(id++, slide.kernel));
    conv.windows.push_back({axes[2 + k], inputIndices.back(), weightIndices.back(), slide.stride,
                            slide.dilation, slide.before});
  }
  conv.input = input(inputIndices);
  conv.weight = weight(weightIndices);
  conv.bias = bias ? bias({conv.feature}) : integerConstant(input.type, 0);
  if (product(part(input.shape, 1)) == 0)
    return input.builder->add(input.type, shape, Map{conv.bias});
  return input.builder->add(input.type, shape, conv);
}

/// Here a Slide runs backwards: input position p and tap t add to output p * stride + t * dilation
/// - before.
std::vector<Slide> transposedSlides(const Array& input, const WindowOptions& options,
                                    Integers outputPadding, const Integers& outputSizes) {
  std::vector<Slide> slides = parseSlides(part(input.shape, 2), options);
  if (outputPadding.empty()) outputPadding.resize(slides.size());
  const bool isSized = !outputSizes.empty();
  if (outputPadding.size() != slides.size() ||
      (isSized && outputSizes.size() != slides.size() && outputSizes.size() != input.rank())) {
    invalidInput("output_padding and output_shape need {} entries", slides.size());
  }
  for (size_t k = 0; k < slides.size(); ++k) {
    Slide& slide = slides[k];
    const Expr full = (slide.input - 1) * slide.stride + slide.span() + outputPadding[k];
    slide.output = full - slide.before - slide.after;
    if (isSized || options.autoPad == AutoPad::SameUpper || options.autoPad == AutoPad::SameLower) {
      // Padding is never negative, so a kernel shorter than the stride leaves the output short.
      slide.output = isSized ? outputSizes[outputSizes.size() - slides.size() + k]
                             : minimum(slide.input * slide.stride, full);
      const Expr total = maximum(full - slide.output, 0);
      slide.before = (options.autoPad == AutoPad::SameUpper ? total : total + 1) / 2;
      slide.after = total - slide.before;
    }
    input.builder->require(slide.output > 0, "input {} gives an output of size {}",
                           toString(input.shape), toString(slide.output));
  }
  if (!isSized) checkPads(*input.builder, slides, options);
  return slides;
}

// Outputs whose positions are equal modulo the stride, a phase, are reached by the same taps. So a
// transposed convolution is an ordinary one with a feature per phase and feature, whose phases are
// then interleaved. With stride 2 and taps a b c d:
//
//   output[2q]     = input[q - 1] * c + input[q] * a
//   output[2q + 1] = input[q - 1] * d + input[q] * b
//
// Without d, the odd phase is a shorter convolution of its own. A weight of zero in d's place would
// carry an infinity or a NaN to outputs that never read it.

/// Along one dimension, the phases that read the same inputs.
struct Phases {
  int64_t firstTap, count;  ///< The phases begin at neighbouring taps
  int64_t period;           ///< From one tap of a phase to its next
  int64_t delay;            ///< The first tap reads input[q - delay]
  Expr skipped;             ///< Leading values of q that the padding removes
  Slide forward;
};

std::vector<Phases> phasesOf(const Slide& slide) {
  const int64_t common = std::gcd(slide.stride, slide.dilation), period = slide.stride / common,
                dilation = slide.dilation / common;
  std::vector<Phases> found;
  for (int64_t tap = 0; tap < std::min(slide.kernel, period) && found.size() <= partLimit; ++tap) {
    const int64_t taps = (slide.kernel - tap + period - 1) / period,
                  delay = tap * slide.dilation / slide.stride;
    if (!found.empty() && found.back().forward.kernel == taps && found.back().delay == delay) {
      ++found.back().count;
      continue;
    }
    const int64_t oldest = delay + (taps - 1) * dilation;
    const Expr skipped = minimum(slide.before / slide.stride, oldest);
    const Slide forward{.input = slide.input,
                        .kernel = taps,
                        .stride = 1,
                        .dilation = dilation,
                        .before = oldest - skipped,
                        .output = ceilDivide(slide.before + slide.output, slide.stride) - skipped};
    found.push_back({tap, 1, period, delay, skipped, forward});
  }
  return found;
}

/// A feature of convolvePhases() counts the group, each dimension's phase and the group's feature.
Shape featureDigits(const Array& weight, const std::vector<Phases>& phases, int64_t groups) {
  Shape digits{groups};
  for (const Phases& along : phases) digits.emplace_back(along.count);
  return join(digits, {weight.shape[1]});
}

Array convolvePhases(const Array& input, const Array& weight, const Array& bias,
                     const std::vector<Phases>& phases, int64_t groups) {
  GraphBuilder& builder = *input.builder;
  const Shape digits = featureDigits(weight, phases, groups);
  const Expr channels = weight.shape[0] / groups;
  const auto forward = mapped(phases, &Phases::forward);
  const Array filters = builder.map(
      weight.type, join({product(digits), channels}, kernelsOf(forward)), [&](const Exprs& i) {
        const Exprs feature = unflatten(i[0], digits);
        Exprs indices{feature.front() * channels + i[1], feature.back()};
        for (size_t k = 0; k < phases.size(); ++k) {
          indices.push_back((forward[k].kernel - 1 - i[2 + k]) * phases[k].period +
                            phases[k].firstTap + feature[1 + k]);
        }
        return weight(indices);
      });
  const Array biases =
      !bias ? bias : builder.map(bias.type, {product(digits)}, [&](const Exprs& i) {
        const Exprs feature = unflatten(i[0], digits);
        return bias({feature.front() * digits.back() + feature.back()});
      });
  return slideOver(input, filters, biases, forward, groups);
}

}  // namespace

Array conv(const Array& input, const Array& weight, const Array& bias, const WindowOptions& options,
           int64_t groups) {
  const WindowOptions complete = withKernelOf(input, weight, options, groups);
  checkChannels(input, weight.shape[1] * groups);
  if (bias) requireShape(bias, "bias", {weight.shape[0]});
  return slideOver(input, weight, bias, slidesOver(*input.builder, part(input.shape, 2), complete),
                   groups);
}

Arrays causalConv(const Array& input, const Array& weight, const Array& bias, const Array& past) {
  checkRank(input, "input", 3, 3);
  const Expr kept = withKernelOf(input, weight, {}, 1).kernel[0] - 1;
  const Expr &channels = weight.shape[0], &length = input.shape[2];
  requireShape(weight, "weight", {input.shape[1], 1, weight.shape[2]});
  if (past) requireShape(past, "past_state", replaced(input.shape, 2, kept));
  const Array whole =
      past ? concat({past, input}, 2) : pad(input, {kept, 0}, {2}, PadMode::Constant, {});
  return {product(input.shape) == 0 ? input : conv(whole, weight, bias, {}, *channels.integer()),
          split(whole, 2, {length, kept})[1]};
}

Array convTranspose(const Array& input, const Array& weight, const Array& bias,
                    const WindowOptions& options, int64_t groups, Integers outputPadding,
                    const Integers& outputSizes) {
  const auto slides = transposedSlides(input, withKernelOf(input, weight, options, groups),
                                       std::move(outputPadding), outputSizes);
  checkChannels(input, weight.shape[0]);
  const Expr features = weight.shape[1] * groups;
  if (bias) requireShape(bias, "bias", {features});

  std::vector<std::vector<Phases>> parts{{}};
  for (const Slide& slide : slides) {
    std::vector<std::vector<Phases>> longer;
    for (const Phases& phases : phasesOf(slide)) {
      if (longer.size() + parts.size() > partLimit)
        unsupported("its strides and dilations need more than {} convolutions", partLimit);
      for (const auto& outer : parts) longer.emplace_back(outer).push_back(phases);
    }
    parts = std::move(longer);
  }
  const Shape shape = join({input.shape[0], features}, outputsOf(slides));
  return input.builder->map(input.type, shape, [&](const Exprs& i) {
    Expr element = bias ? bias({i[1]}) : integerConstant(input.type, 0);
    for (const std::vector<Phases>& phases : parts) {
      const Array byPhase = convolvePhases(input, weight, bias, phases, groups);
      Exprs feature{i[1] / weight.shape[1]}, positions;
      Expr isHere = boolean(true);
      for (size_t k = 0; k < slides.size(); ++k) {
        const Slide& slide = slides[k];
        const Expr padded = i[2 + k] + slide.before;
        const Expr reach = padded % slide.stride + phases[k].delay * slide.stride;
        feature.push_back(reach / slide.dilation - phases[k].firstTap);
        positions.push_back(padded / slide.stride - phases[k].skipped);
        isHere =
            isHere & equal(reach % slide.dilation, 0) & within(feature.back(), phases[k].count);
      }
      feature.push_back(i[1] % weight.shape[1]);
      const Expr channel = flatten(feature, featureDigits(weight, phases, groups));
      element = guardedWhere(isHere, byPhase(join({i[0], channel}, positions)), element);
    }
    return element;
  });
}

}  // namespace smalti::internal::inline ops
