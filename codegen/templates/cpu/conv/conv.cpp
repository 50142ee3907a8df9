#include "codegen/templates/cpu/conv/conv.h"

#include <algorithm>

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

Candidates cpuConvCandidates(const Problem& problem) {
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
