#include "ops/operators/sliding_window.h"

namespace smalti::ops {
namespace {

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

// Outputs whose positions are equal modulo the stride, a phase, are reached by the same taps. So
// this is an ordinary convolution with one feature per phase and feature, whose phases are then
// interleaved. With stride 2 and taps a b c d:
//
//   output[2q]     = input[q - 1] * c + input[q] * a
//   output[2q + 1] = input[q - 1] * d + input[q] * b
Array convTranspose(const Array& input, const Array& weight, const Array& bias,
                    const WindowOptions& options, int64_t groups, Integers outputPadding,
                    const Integers& outputSizes) {
  GraphBuilder& builder = *input.builder;
  const auto slides = transposedSlides(input, withKernelOf(input, weight, options, groups),
                                       std::move(outputPadding), outputSizes);
  checkChannels(input, weight.shape[0]);
  const Expr channels = weight.shape[0] / groups, &members = weight.shape[1];
  if (bias) requireShape(bias, "bias", {members * groups});

  std::vector<Slide> forward;
  Shape phases;
  Exprs skipped;  // Leading values of q that the padding removes
  for (const Slide& slide : slides) {
    const int64_t taps = (slide.span() + slide.stride - 1) / slide.stride;
    phases.emplace_back(slide.stride);
    skipped.push_back(minimum(slide.before / slide.stride, taps - 1));
    forward.push_back(
        {.input = slide.input,
         .kernel = taps,
         .stride = 1,
         .dilation = 1,
         .before = taps - 1 - skipped.back(),
         .output = ceilDivide(slide.before + slide.output, slide.stride) - skipped.back()});
  }
  const Shape digits = join(join({groups}, phases), {members});  // Of a feature of the convolution

  const Array filters = builder.map(
      weight.type, join({product(digits), channels}, kernelsOf(forward)), [&](const Exprs& i) {
        const Exprs feature = unflatten(i[0], digits);
        Exprs indices{feature.front() * channels + i[1], feature.back()};
        Expr isTap = boolean(true);
        for (size_t k = 0; k < slides.size(); ++k) {
          const Expr reach = (forward[k].kernel - 1 - i[2 + k]) * slides[k].stride + feature[1 + k];
          isTap = isTap & (reach < slides[k].span()) & equal(reach % slides[k].dilation, 0);
          indices.push_back(reach / slides[k].dilation);
        }
        return guardedWhere(isTap, weight(indices), integerConstant(weight.type, 0));
      });
  const Array biases =
      !bias ? bias : builder.map(bias.type, {product(digits)}, [&](const Exprs& i) {
        const Exprs feature = unflatten(i[0], digits);
        return bias({feature.front() * members + feature.back()});
      });
  const Array byPhase = slideOver(input, filters, biases, forward, groups);

  return builder.map(input.type, join({input.shape[0], members * groups}, outputsOf(slides)),
                     [&](const Exprs& i) {
                       Exprs feature{i[1] / members}, positions;
                       for (size_t k = 0; k < slides.size(); ++k) {
                         const Expr padded = i[2 + k] + slides[k].before;
                         feature.push_back(padded % slides[k].stride);
                         positions.push_back(padded / slides[k].stride - skipped[k]);
                       }
                       feature.push_back(i[1] % members);
                       return byPhase(join({i[0], flatten(feature, digits)}, positions));
                     });
}

}  // namespace smalti::ops
