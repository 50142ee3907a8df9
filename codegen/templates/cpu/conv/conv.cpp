#include "codegen/templates/cpu/conv/conv.h"

#include <algorithm>

#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/conv/patch.h"
#include "codegen/templates/cpu/matmul/gemm.h"

namespace smalti::internal::codegen {
namespace {

/// A convolution of one group as a GEMM, whose left operand is zero except where
/// `inside`.
struct Unfolded {
  Contract contract;
  Expr inside;
};

Unfolded unfold(const Conv& conv) {
  Contract contract{.m = {conv.batch}, .n = {conv.feature}};
  Point point = Point().with(conv.groupChannel, conv.channel);
  Expr inside = boolean(true);
  for (const Window& window : conv.windows) {
    const Expr tap = window.tap.extent().integer() == 1 ? 0 : window.tap;
    const Expr input = inputOf(window, window.output, tap);
    if (window.padding.integer() != 0 ||
        !isTrue(spanOf(window, window.output.extent()) <= window.input.extent())) {
      inside = inside & (input >= 0) & (input < window.input.extent());
    }
    contract.m.push_back(window.output);
    if (tap == window.tap) contract.k.push_back(tap);
    point = point.with(window.input, input).with(window.tap, tap);
  }
  contract.k.push_back(conv.channel);
  contract.left = point(conv.input);
  contract.right = point(conv.weight);
  contract.bias = conv.bias;
  return {contract, inside};
}

/// A window of one tap reads a slice of its input, which is then all that a task copies.
Problem withStridesAsSlices(Problem problem) {
  Conv& conv = std::get<Conv>(problem.stage.anchor);
  for (Window& window : conv.windows) {
    if (window.tap.extent() != 1 || window.stride == 1 || window.padding != 0 ||
        !isTrue(spanOf(window, window.output.extent()) <= window.input.extent())) {
      continue;
    }
    const Expr slice = axis(window.input.id(), window.output.extent());
    conv.input = substitute(conv.input, {window.input}, {slice * window.stride});
    window.input = slice;
    window.stride = 1;
  }
  return problem;
}

/// Makes one line of the last two windows, for as long as they have one tap and their pixels follow
/// one another in memory. Short lines then fill vectors too.
Problem withLinesJoined(Problem problem) {
  Stage& stage = problem.stage;
  Conv& conv = std::get<Conv>(stage.anchor);
  if (conv.groups == 1 || conv.windows.size() < 2) return problem;
  const std::vector<Window> pair(conv.windows.end() - 2, conv.windows.end());
  const Exprs inputs = mapped(pair, &Window::input), outputs = mapped(pair, &Window::output);
  const auto isPlain = [](const Window& it) {
    return it.tap.extent() == 1 && it.stride == 1 && it.padding == 0 &&
           it.input.extent() == it.output.extent();
  };
  if (!std::ranges::all_of(pair, isPlain) ||
      !mergeInnermost(inputs, loadOffsets(stage, {conv.input})).rows.empty() ||
      !mergeInnermost(outputs, mapped(stage.outputs, &Output::offset)).rows.empty()) {
    return problem;
  }
  conv.windows.pop_back();
  Window& line = conv.windows.back();
  line.input = axis(line.input.id(), countOf(inputs));
  line.output = axis(line.output.id(), countOf(outputs));
  const Point point =
      Point().within(inputs, line.input).within(outputs, line.output).with(pair[1].tap, 0);
  conv.input = point(conv.input);
  conv.weight = point(conv.weight);
  for (Output& output : stage.outputs)
    output = {output.buffer, point(output.offset), point(output.value)};
  stage.axes.pop_back();
  stage.axes.back() = line.output;
  return withLinesJoined(std::move(problem));
}

/// Where each group makes several features of one channel, gives each feature a copy of that.
std::optional<Problem> asDepthwise(Problem problem) {
  Conv& conv = std::get<Conv>(problem.stage.anchor);
  const int64_t features = conv.feature.extent().integer().value_or(0);
  if (conv.groups == 1 || features <= conv.groups) return std::nullopt;
  const Expr copy = axis(conv.channel.id(), features);
  conv.input = substitute(conv.input, {conv.channel}, {copy / (features / conv.groups)});
  conv.channel = copy;
  conv.groups = features;
  return cpu::isDepthwise(conv) ? std::optional(problem) : std::nullopt;
}

/// Sizes that do not depend on the bucket, for a choice that decides how weights are packed: one
/// image of a moderate size.
SymbolValues typicalSizes(const Conv& conv, SymbolValues sizes) {
  constexpr int64_t imageNetSide = 224;
  for (auto& [name, size] : sizes) size = imageNetSide;
  for (const Expr& batch : collect(conv.batch.extent(), Op::Symbol)) sizes[batch.name()] = 1;
  return sizes;
}

/// The middle of a bucket.
SymbolValues likelySizes(SymbolValues limits) {
  for (auto& [name, size] : limits) size -= size / 4;
  return limits;
}

struct Schedule {
  std::function<double(const Problem&)> cycles;
  Candidate candidate;
};

/// What it takes to transpose the input and the output, where they do not lie as a schedule's
/// vectors run.
double transposingCycles(const Problem& problem, const Conv& conv, bool alongLines) {
  constexpr double cyclesPerRead = 1, cyclesPerStore = 2;
  const auto& [stage, target, sizes] = problem;
  const Exprs inputs = joined({{conv.batch, conv.channel}, mapped(conv.windows, &Window::input)});
  const Exprs stored = inMemoryOrder(stage.axes, stage.outputs.front().offset, sizes);
  // A few channels are left in their planes.
  const bool readsAcross =
      cpu::liesInPlanes(problem, conv) != alongLines && sizeOf({conv.channel}, sizes) > 4;
  const bool storesAcross = !stored.empty() && (stored.back() != conv.feature) != alongLines;
  return ((readsAcross ? sizeOf(inputs, sizes) * cyclesPerRead : 0) +
          (storesAcross ? sizeOf(stage.axes, sizes) * cyclesPerStore : 0)) /
         target.processors;
}

}  // namespace

Candidates cpuConvCandidates(const Problem& original) {
  const Problem problem = withLinesJoined(withStridesAsSlices(original));
  const auto& [stage, target, sizes] = problem;
  const Conv& conv = std::get<Conv>(stage.anchor);
  const std::vector<int> squares = cpu::winogradSquares(problem);
  std::vector<Schedule> schedules;
  if (conv.groups == 1) {
    const Unfolded unfolded = unfold(conv);
    const auto& [contract, inside] = unfolded;
    Candidates narrow = cpu::narrowGemm(problem, contract, inside);
    if (!narrow.empty()) {
      if (squares.empty() || isFloat(stage.result.type())) return narrow;
      schedules.push_back(
          {[=](const Problem& it) { return cpu::narrowGemmCycles(it, unfolded.contract); },
           narrow.front()});
    } else if (contract.k.size() == 1 && isTrue(inside)) {
      return {[=] { return cpu::matmul(problem, unfolded.contract); }};
    }
  }
  if (cpu::isDepthwise(conv)) {
    schedules.push_back(
        {cpu::depthwiseConvCycles, [=] { return cpu::depthwiseConv(problem, {}); }});
  } else if (schedules.empty()) {
    schedules.push_back({cpu::directConvCycles, [=] { return cpu::directConv(problem); }});
  }
  if (const auto copied = asDepthwise(problem)) {
    const auto at = [copied](const SymbolValues& it) {
      return Problem{copied->stage, copied->target, it};
    };
    schedules.push_back({[=](const Problem& it) { return cpu::depthwiseConvCycles(at(it.sizes)); },
                         [=] { return cpu::depthwiseConv(*copied, {}); }});
  }
  for (const int outputs : squares) {
    schedules.push_back({[=](const Problem& it) { return cpu::winogradConvCycles(it, outputs); },
                         [=] { return cpu::winogradConv(problem, outputs); }});
  }
  const SymbolValues typical = typicalSizes(conv, sizes), likely = likelySizes(sizes);
  std::ranges::stable_sort(schedules, {},
                           [&](const Schedule& it) { return it.cycles({stage, target, typical}); });
  Candidates found = mapped(schedules, &Schedule::candidate);

  // The width of the image decides this, so it is worth a second form of the weights.
  const Problem here{stage, target, likely};
  if (cpu::suitsPlanarConv(stage) &&
      cpu::planarConvCycles(here) + transposingCycles(here, conv, true) <
          schedules[0].cycles(here) + transposingCycles(here, conv, false)) {
    found.emplace(found.begin(), [=] { return cpu::planarConv(problem); });
  }
  return found;
}

}  // namespace smalti::internal::codegen
