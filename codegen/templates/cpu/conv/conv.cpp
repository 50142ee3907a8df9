#include "codegen/templates/cpu/conv/conv.h"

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

}  // namespace

Candidates cpuConvCandidates(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const Conv& conv = std::get<Conv>(stage.anchor);
  if (cpu::isDepthwise(conv)) return {[=] { return cpu::depthwiseConv(problem, {}); }};
  const SymbolValues typical = typicalSizes(conv, sizes);
  const Problem model{stage, target, typical};
  const std::vector<int> squares = cpu::winogradSquares(problem);
  std::multimap<double, Candidate> byCost;
  if (conv.groups == 1) {
    const Unfolded unfolded = unfold(conv);
    const auto& [contract, inside] = unfolded;
    Candidates narrow = cpu::narrowGemm(problem, contract, inside);
    if (!narrow.empty()) {
      if (squares.empty() || isFloat(stage.result.type())) return narrow;
      byCost.emplace(cpu::narrowGemmCycles(model, contract), narrow.front());
    } else if (contract.k.size() == 1 && isTrue(inside)) {
      return {[=] { return cpu::matmul(problem, unfolded.contract); }};
    }
  }
  const auto direct = [=] { return cpu::directConv(problem); };
  if (squares.empty()) return {direct};
  if (byCost.empty()) byCost.emplace(cpu::directConvCycles(model), direct);
  for (const int outputs : squares) {
    byCost.emplace(cpu::winogradConvCycles(model, outputs),
                   [=] { return cpu::winogradConv(problem, outputs); });
  }
  Candidates found;
  for (const auto& [cycles, candidate] : byCost) found.push_back(candidate);
  return found;
}

}  // namespace smalti::internal::codegen
