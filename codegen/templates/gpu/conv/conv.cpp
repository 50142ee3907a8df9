// A convolution on a GPU, as a matmul.

#include "codegen/templates/gpu/conv/depthwise.h"
#include "codegen/templates/gpu/matmul/gemm.h"
#include "codegen/templates/gpu/matmul/gemv.h"

namespace smalti::internal::codegen {
namespace {

/// Above the ids of a kernel's axes, and below those of a program's.
constexpr int groupId = 900;

/// TMA's im2col mode has 16 bits for the corners, and 16 for the offsets, of all the
/// windows together.
bool fitsPatches(const Conv& conv, const SymbolValues& sizes) {
  if (conv.windows.empty() || conv.windows.size() > 3) return false;
  const int64_t limit = int64_t{1} << (16 / conv.windows.size() - 1);
  for (const Window& window : conv.windows) {
    if (!window.tap.extent().integer() || window.stride > 8) return false;
    const Expr overhang = (window.output.extent() - 1) * window.stride - window.input.extent();
    // Another size moves either corner by less than a stride or two.
    const int64_t reach = *window.tap.extent().integer() * window.dilation + 2 * window.stride +
                          std::abs(evaluate(window.padding, sizes));
    if (reach >= limit || std::abs(evaluate(overhang, sizes)) + reach >= limit) return false;
  }
  return true;
}

std::optional<View> imageOf(const Problem& problem, const Conv& conv, int64_t tileK) {
  std::vector<Exprs> dimensions = {{conv.batch}};
  for (const Window& window : conv.windows) dimensions.push_back({window.input});
  dimensions.push_back({conv.channel});
  auto view = asView(conv.input, dimensions);
  // A step that overran its group would multiply the next group's infinities by zero.
  const bool whole = conv.groups == 1 || knownMultiple(conv.groupChannel.extent()) % tileK == 0;
  const bool usable = view && whole && isCopyable(problem.stage, *view, problem.stage.operandType);
  return usable && fitsPatches(conv, problem.sizes) ? view : std::nullopt;
}

}  // namespace

Gemm gemmOf(const Problem& problem) {
  if (const auto* contract = std::get_if<Contract>(&problem.stage.anchor)) {
    return {*contract, {}, problem.stage.outputs};
  }
  const auto& conv = std::get<Conv>(problem.stage.anchor);
  const Expr group = axis(groupId, conv.groups);
  const Expr feature = axis(conv.feature.id(), conv.feature.extent() / conv.groups);
  const Point grouped = Point().with(conv.feature, group * feature.extent() + feature);

  Gemm gemm{{{group}, {conv.batch}, {feature}, {conv.groupChannel}}};
  Point input = Point().with(conv.channel, group * conv.groupChannel.extent() + conv.groupChannel);
  for (const Window& window : conv.windows) {
    gemm.m.push_back(window.output);
    gemm.taps.push_back(window.tap);
    input = underTap(input, window, window.output, window.tap);
  }
  gemm.left = input.orZero(conv.input);
  gemm.right = grouped(conv.weight);
  gemm.bias = grouped(conv.bias);
  for (const Output& output : problem.stage.outputs) {
    gemm.outputs.push_back({output.buffer, grouped(output.offset), grouped(output.value)});
  }
  gemm.windows = conv.windows;
  gemm.image = imageOf(problem, conv, tileKOf(problem, gemm));
  return gemm;
}

std::optional<Dense> asDense(const Stage& stage) {
  const auto fixed = [](const Exprs& axes) { return countOf(axes).integer().value_or(0) > 0; };
  if (const auto* it = std::get_if<Contract>(&stage.anchor)) {
    if (!varying(it->batch).empty() || !fixed(it->n) || !fixed(it->k) ||
        !isPackable(stage, it->right) || isGemv(stage)) {
      return std::nullopt;
    }
    return Dense{it->m, it->n, typicalCount(it->k)};
  }
  const auto* conv = std::get_if<Conv>(&stage.anchor);
  if (!conv || conv->groups != 1 || isUnrollableDepthwise(*conv)) return std::nullopt;
  const Exprs depth = conv->depth();
  if (!fixed({conv->feature}) || !fixed(depth) || !isPackable(stage, conv->weight))
    return std::nullopt;
  return Dense{joined({{conv->batch}, pixelAxesOf(*conv)}), {conv->feature}, typicalCount(depth)};
}

Candidates convCandidates(const Problem& problem) {
  if (isUnrollableDepthwise(std::get<Conv>(problem.stage.anchor)))
    return depthwiseCandidates(problem, std::nullopt);
  return gemmCandidates(problem, gemmOf(problem));
}

}  // namespace smalti::internal::codegen
