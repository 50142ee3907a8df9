// A convolution on a GPU, as a matmul.

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/conv/depthwise.h"
#include "codegen/templates/gpu/matmul/gemm.h"
#include "codegen/templates/gpu/matmul/gemv.h"

namespace smalti::internal::codegen {
namespace {

/// Above the ids of a kernel's axes, and below those of a program's.
constexpr int groupId = 900;
/// With the tallest tile, the 1,024 pixels of one TMA copy would allow more; shared memory does
/// not.
constexpr int64_t longestHalo = 64;

/// TMA's im2col mode has 16 bits for the corners, and 16 for the offsets, of all the
/// windows together.
bool fitsPatches(const Conv& conv, const SymbolValues& sizes) {
  if (conv.windows.empty() || conv.windows.size() > 3) return false;
  const int64_t limit = int64_t{1} << (16 / conv.windows.size() - 1);
  for (const Window& window : conv.windows) {
    if (!window.tap.extent().integer() || window.stride > 8) return false;
    const int64_t reach = (*window.tap.extent().integer() - 1) * window.dilation;
    const Expr last = (window.output.extent() - 1) * window.stride - window.padding;
    const int64_t upper = evaluate(last - (window.input.extent() - 1), sizes);
    // Another size moves either corner by less than a stride or two, and a halo moves the upper
    // one.
    const int64_t corner =
        std::max({std::abs(evaluate(window.padding, sizes)), -upper, upper + reach});
    if (corner + 2 * window.stride >= limit || reach >= 2 * limit) return false;
  }
  return true;
}

std::optional<View> imageOf(const Problem& problem, const Conv& conv) {
  std::vector<Exprs> dimensions = {{conv.batch}};
  for (const Window& window : conv.windows) dimensions.push_back({window.input});
  dimensions.push_back({conv.channel});
  auto view = asView(conv.input, dimensions);
  const bool usable = view && isCopyable(problem.stage, *view, problem.stage.operandType);
  return usable && fitsPatches(conv, problem.sizes) ? view : std::nullopt;
}

/// Whether a sum may take in other groups' channels, with weights of zero. Nothing would repair
/// float8 sums that their NaNs spoil.
bool mayOverrunGroups(const Stage& stage, const Conv& conv) {
  return (isFloat(stage.operandType) || bytesOf(stage.operandType) == 1) &&
         !multipliesFloat8(stage) && isPackable(stage, conv.weight);
}

/// A GEMM for each `merged` groups, whose weights are zero outside their blocks on the diagonal.
/// For TMA, its K starts at the aligned channel before theirs.
Gemm gemmOf(const Problem& problem, const Conv& conv, int64_t merged) {
  const int64_t bytes = bytesOf(problem.stage.operandType);
  const Expr group = axis(groupId, conv.groups / merged);
  const Expr features = conv.feature.extent() / conv.groups, &channels = conv.groupChannel.extent();
  const Expr feature = axis(conv.feature.id(), features * merged), run = channels * merged;
  const Point grouped = Point().with(conv.feature, group * feature.extent() + feature);
  const auto image = imageOf(problem, conv);
  const bool mayOverrun = mayOverrunGroups(problem.stage, conv);
  const int64_t unit = image && mayOverrun && conv.groups > merged ? bufferAlignment / bytes : 1;
  const Expr k = axis(conv.groupChannel.id(), run + unit - std::gcd(knownMultiple(run), unit));
  const Expr firstChannel = group * run / unit * unit;

  Gemm gemm{{{group}, {conv.batch}, {feature}, {k}}};
  Point input = Point().at({conv.channel}, firstChannel + k);
  for (const Window& window : conv.windows) {
    gemm.m.push_back(window.output);
    gemm.taps.push_back(window.tap);
    input = underTap(input, window, window.output, window.tap);
  }
  gemm.left = input.orZero(conv.input);
  const bool plain = k.extent() == channels;
  const Expr own = firstChannel + k - group * run - feature / features * channels;
  gemm.right = plain ? grouped(conv.weight)
                     : grouped.at({conv.groupChannel}, own).onlyIf(own >= 0).orZero(conv.weight);
  gemm.bias = grouped(conv.bias);
  for (const Output& output : problem.stage.outputs) {
    gemm.outputs.push_back({output.buffer, grouped(output.offset), grouped(output.value)});
  }
  gemm.windows = conv.windows;
  gemm.firstChannel = firstChannel;
  const bool whole =
      conv.groups == merged || knownMultiple(k.extent()) % tileKOf(problem, gemm) == 0;
  if (whole || mayOverrun) gemm.image = image;
  gemm.overrunsGroups = !plain || (gemm.image && !whole);
  return gemm;
}

/// The numbers of groups that are worth merging: the most that fit in a step of 16-bit operands,
/// and in half of one.
std::set<int64_t> mergesOf(const Problem& problem, const Conv& conv) {
  const Stage& stage = problem.stage;
  const int64_t bytes = std::max(bytesOf(stage.operandType), 2);
  const auto channels = conv.groupChannel.extent().integer();
  if (!channels || !usesMma(problem.target, stage.operandType) || !mayOverrunGroups(stage, conv))
    return {1};
  std::set<int64_t> found;
  for (const int64_t stepBytes : {64, 128}) {
    int64_t merged =
        std::clamp<int64_t>(stepBytes / std::max<int64_t>(*channels * bytes, 1), 1, conv.groups);
    while (conv.groups % merged != 0) --merged;
    found.insert(merged);
  }
  return found;
}

std::optional<Gemm> withHalo(const Problem& problem, Gemm gemm) {
  const Stage& stage = problem.stage;
  if (!gemm.image || !problem.target.tma || !usesWarpgroupMma(problem.target, stage.operandType) ||
      !isPackable(stage, gemm.right) || feedOf(stage, gemm) != Feed::Copied) {
    return std::nullopt;
  }
  Window& line = gemm.windows.back();
  gemm.halo = (lengthOf(line.tap) - 1) * line.dilation;
  if (line.stride > 1 || gemm.halo == 0 || gemm.halo > longestHalo) return std::nullopt;
  const Expr longer = axis(line.output.id(), line.output.extent() + gemm.halo);
  const Point moved = Point().with(line.output, longer);
  for (Output& it : gemm.outputs) it = {it.buffer, moved(it.offset), moved(it.value)};
  gemm.m.back() = line.output = longer;
  return gemm;
}

/// With few channels, a step for each tap is mostly padding, in lines too short for TMA to be
/// fast. Threads can gather several taps into each step instead.
std::optional<Gemm> withTapsInK(const Problem& problem, Gemm gemm) {
  const Stage& stage = problem.stage;
  if (!usesMma(problem.target, stage.operandType) || gemm.overrunsGroups ||
      !isTrue(countOf(gemm.k) * bytesOf(stage.operandType) <= 32) ||
      countOf(gemm.taps).integer().value_or(0) < 2) {
    return std::nullopt;
  }
  gemm.k = joined({std::exchange(gemm.taps, {}), gemm.k});
  gemm.image.reset();
  return gemm;
}

}  // namespace

bool hasFixedWindows(const Conv& conv) {
  return std::ranges::all_of(conv.windows, [](const Window& window) {
    return window.input.extent().integer() && window.output.extent().integer() &&
           window.padding.integer() >= 0;
  });
}

Gemm gemmOf(const Problem& problem) {
  if (const auto* contract = std::get_if<Contract>(&problem.stage.anchor)) {
    return {*contract, {}, problem.stage.outputs};
  }
  return gemmOf(problem, std::get<Conv>(problem.stage.anchor), 1);
}

void repairGroups(Builder& b, const Stage& stage, const Gemm& gemm, const Point& point,
                  const Expr& sums) {
  if (!isFloat(sums.type())) return;
  const auto& conv = std::get<Conv>(stage.anchor);
  const Expr feature = point(gemm.batch[0] * gemm.n[0].extent() + gemm.n[0]);
  const Expr firstChannel =
      feature / (conv.feature.extent() / conv.groups) * conv.groupChannel.extent();
  b.when(!equal(sums, sums), [&] {
    const Expr spoilt = b.keep(!equal(sums, sums));
    const Point column = Point().at({conv.feature}, feature);
    b.assign(sums, where(spoilt, column(conv.bias), sums));
    b.loop(countOf(conv.depth()), [&](const Expr& position) {
      const Point weight = column.within(conv.depth(), position);
      Point input = Point()
                        .at({conv.batch}, point(conv.batch))
                        .at({conv.channel}, firstChannel + weight(conv.groupChannel));
      for (const Window& window : gemm.windows)
        input = underTap(input, window, point(window.output), weight(window.tap));
      b.assign(sums, where(spoilt, multiplyAdd(input.orZero(conv.input), weight(conv.weight), sums),
                           sums));
    });
  });
}

std::optional<Dense> asDense(const Stage& stage) {
  const auto fixed = [](const Exprs& axes) { return countOf(axes).integer().value_or(0) > 0; };
  if (const auto* it = std::get_if<Contract>(&stage.anchor)) {
    if (!varying(it->batch).empty() || !fixed(it->n) || !fixed(it->k) ||
        !isPackable(stage, it->right) || isGemv(stage) || hasPackedWeights(stage)) {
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

std::vector<Gemm> formsOf(const Problem& problem) {
  if (problem.stage.is<Contract>()) {
    const Gemm plain = gemmOf(problem);
    const auto planes = withLeftAlongM(problem, plain);
    return {planes && sizeOf(planes->m, problem.sizes) >= fewestRowsAlongM ? *planes : plain};
  }
  const auto& conv = std::get<Conv>(problem.stage.anchor);
  std::vector<Gemm> forms;
  for (const int64_t merged : mergesOf(problem, conv)) {
    const Gemm plain = gemmOf(problem, conv, merged);
    forms.push_back(plain);
    if (auto sliding = withHalo(problem, plain)) forms.push_back(std::move(*sliding));
    if (auto gathered = withTapsInK(problem, plain)) forms.push_back(std::move(*gathered));
  }
  return forms;
}

Candidates convCandidates(const Problem& problem) {
  if (runsInStrips(problem)) return depthwiseCandidates(problem, std::nullopt);
  return matmulCandidates(problem);
}

}  // namespace smalti::internal::codegen
