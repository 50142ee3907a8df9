#include "codegen/cpu/templates/conv.h"

#include <algorithm>

#include "codegen/cpu/templates.h"
#include "codegen/cpu/templates/contract.h"
#include "codegen/cpu/templates/patch.h"
#include "ops/expr_walk.h"

namespace smalti::codegen {
namespace {

/// A convolution with one tap and no padding is a matrix product.
std::optional<Contract> asContract(const Conv& conv) {
  if (conv.groups != 1) return std::nullopt;
  Contract contract{.rows = {conv.batch}, .columns = {conv.feature}, .depth = {conv.channel}};
  Point point = Point().with(conv.groupChannel, conv.channel);
  for (const Window& window : conv.windows) {
    if (window.tap.extent().integer() != 1 || window.padding.integer() != 0 ||
        !isTrue(cpu::spanOf(window, window.output.extent()) <= window.input.extent())) {
      return std::nullopt;
    }
    contract.rows.push_back(window.output);
    point = point.with(window.input, window.output * window.stride).with(window.tap, 0);
  }
  contract.left = point(conv.input);
  contract.right = point(conv.weight);
  contract.bias = conv.bias;
  return contract;
}

bool isDepthwise(const Conv& conv) {
  return conv.groups > 1 && conv.groupChannel.extent().integer() == 1 &&
         conv.feature.extent().integer() == conv.groups &&
         std::all_of(conv.windows.begin(), conv.windows.end(),
                     [](const Window& window) { return window.tap.extent().integer(); });
}

/// Sizes that do not depend on the bucket, for a choice that decides how weights are packed: one
/// image of a moderate size.
SymbolValues typicalSizes(const Conv& conv, SymbolValues sizes) {
  for (auto& [name, size] : sizes) size = 224;
  for (const Expr& batch : collect(conv.batch.extent(), Op::Symbol)) sizes[batch.name()] = 1;
  return sizes;
}

}  // namespace

Candidates cpuConvCandidates(const Kernel& kernel, const Target& target,
                             const SymbolValues& sizes) {
  const Problem problem{kernel, target, sizes};
  const Conv& conv = std::get<Conv>(kernel.anchor);
  if (const auto contract = asContract(conv)) {
    return {[=] { return cpu::matmul(problem, *contract); }};
  }
  if (isDepthwise(conv)) return {[=] { return cpu::depthwiseConv(problem); }};
  const auto direct = [=] { return cpu::directConv(problem); };
  if (!cpu::suitsWinograd(problem)) return {direct};

  const SymbolValues typical = typicalSizes(conv, sizes);
  const Problem model{kernel, target, typical};
  std::multimap<double, Candidates::value_type> byCost{{cpu::directConvCycles(model), direct}};
  for (const int outputs : {2, 4}) {
    byCost.emplace(cpu::winogradConvCycles(model, outputs),
                   [=] { return cpu::winogradConv(problem, outputs); });
  }
  Candidates found;
  for (const auto& [cycles, candidate] : byCost) found.push_back(candidate);
  return found;
}

}  // namespace smalti::codegen
