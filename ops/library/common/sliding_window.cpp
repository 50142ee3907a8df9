#include "ops/library/common/sliding_window.h"

namespace smalti::internal::inline ops {
namespace {

constexpr int64_t optionLimit = int64_t{1} << 30;

Integers checked(const Integers& values, std::string_view name, size_t count, int64_t least) {
  if (values.empty()) return Integers(count, least);
  if (values.size() != count)
    invalidInput("{} has {} entries, but needs {}", name, values.size(), count);
  for (int64_t value : values) {
    if (value < least || value > optionLimit) invalidInput("{} holds {}", name, value);
  }
  return values;
}

}  // namespace

WindowOptions withKernelOf(const Array& input, const Array& weight, WindowOptions options,
                           int64_t groups) {
  checkRank(input, "input", 3);
  checkRank(weight, "weight", input.rank(), input.rank());
  const auto sizes = staticSizes(weight.shape);
  if (!sizes) unsupported("weight {} must have a constant shape", toString(weight.shape));
  const Integers kernel(sizes->begin() + 2, sizes->end());
  if (!options.kernel.empty() && options.kernel != kernel) {
    invalidInput("kernel_shape {} is not that of weight {}",
                 toString(Shape(options.kernel.begin(), options.kernel.end())),
                 toString(weight.shape));
  }
  if (groups < 1 || sizes->front() % groups != 0)
    invalidInput("{} groups do not divide weight {}", groups, toString(weight.shape));
  options.kernel = kernel;
  return options;
}

std::vector<Slide> parseSlides(const Shape& sizes, const WindowOptions& options) {
  const size_t rank = sizes.size();
  const Integers kernel = checked(options.kernel, "the kernel's shape", rank, 1);
  const Integers strides = checked(options.strides, "strides", rank, 1);
  const Integers dilations = checked(options.dilations, "dilations", rank, 1);
  const Integers pads = checked(options.autoPad == AutoPad::Explicit ? options.pads : Integers{},
                                "pads", 2 * rank, 0);
  std::vector<Slide> slides;
  for (size_t k = 0; k < rank; ++k)
    slides.push_back({sizes[k], kernel[k], strides[k], dilations[k], pads[k], pads[rank + k]});
  return slides;
}

std::vector<Slide> slidesOver(GraphBuilder& builder, const Shape& sizes,
                              const WindowOptions& options, bool mayOverhang) {
  std::vector<Slide> slides = parseSlides(sizes, options);
  for (Slide& slide : slides) {
    if (options.autoPad == AutoPad::SameUpper || options.autoPad == AutoPad::SameLower) {
      slide.output = ceilDivide(slide.input, slide.stride);
      const Expr total = maximum((slide.output - 1) * slide.stride + slide.span() - slide.input, 0);
      slide.before = (options.autoPad == AutoPad::SameLower ? total + 1 : total) / 2;
      slide.after = total - slide.before;
      continue;
    }
    const Expr travel = slide.input + slide.before + slide.after - slide.span() +
                        (options.roundUp ? slide.stride - 1 : 0);
    // Rounding down, ONNX's shape inference and ONNX Runtime both round toward zero.
    if (mayOverhang && isTrue((travel < 0) & (travel > -2 * slide.stride))) {
      slide.output = where(boolean(!options.roundUp) & (travel > -slide.stride), 1, 0);
      continue;
    }
    builder.require(travel >= 0, "a window of {} does not fit in {}", toString(kernelsOf(slides)),
                    toString(sizes));
    slide.output = travel / slide.stride + 1;
    // Rounding up adds no window that starts in the padding.
    if (options.roundUp && isTrue(slide.after + slide.stride > slide.span())) {
      slide.output = minimum(slide.output, ceilDivide(slide.input + slide.before, slide.stride));
    }
  }
  checkPads(builder, slides, options);
  return slides;
}

void checkPads(GraphBuilder& builder, const std::vector<Slide>& slides,
               const WindowOptions& options) {
  if (std::ranges::all_of(options.pads, [](int64_t amount) { return amount == 0; })) return;
  const Integers pads = checked(options.pads, "pads", 2 * slides.size(), 0);
  for (size_t k = 0; k < slides.size(); ++k) {
    builder.require(
        equal(slides[k].before, pads[k]) & equal(slides[k].after, pads[slides.size() + k]),
        "pads {} contradict auto_pad", toString(Shape(pads.begin(), pads.end())));
  }
}

Shape outputsOf(const std::vector<Slide>& slides) { return mapped(slides, &Slide::output); }

Shape kernelsOf(const std::vector<Slide>& slides) {
  Shape sizes;
  for (const Slide& slide : slides) sizes.emplace_back(slide.kernel);
  return sizes;
}

}  // namespace smalti::internal::inline ops
