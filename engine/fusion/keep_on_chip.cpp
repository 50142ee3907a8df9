#include "engine/fusion/keep_on_chip.h"

#include <algorithm>
#include <cmath>

#include "codegen/templates/access.h"
#include "codegen/templates/depthwise.h"
#include "engine/fusion/dense.h"
#include "engine/fusion/kernel_buffers.h"
#include "engine/passes/queries.h"

namespace smalti::engine {
namespace {

using namespace codegen;

/// A deeper product is bound by its arithmetic, which a kernel of its own does better.
constexpr double deepestProduct = 256;

/// The one Load with which `kernel` slides windows over `channels` channels, if it does that.
Expr windowLoadOf(const Kernel& kernel, const Expr& channels) {
  if (const auto* conv = std::get_if<Conv>(&kernel.anchor)) {
    Exprs order = {conv->batch};
    for (const Window& window : conv->windows) order.push_back(window.input);
    order.push_back(conv->channel);
    const bool plain = isUnrollableDepthwise(*conv) && conv->channel.extent() == channels &&
                       isPlainLoad(conv->input) && conv->input.operand(0) == flat(order);
    return plain ? conv->input : Expr();
  }
  const auto& pooling = std::get<Reductions>(kernel.anchor);
  const Exprs loads = collect(pooling.steps[0].body, Op::Load);
  const auto alongRow = [&](const Output& it) { return containsAny(it.offset, pooling.inner); };
  const bool plain = loads.size() == 1 && !kernel.axes.empty() &&
                     kernel.axes.back().extent() == channels &&
                     std::ranges::none_of(kernel.outputs, alongRow);
  return plain ? loads[0] : Expr();
}

/// Measured on an H100. A task takes 32 channels, and a whole plane if it also sums that.
bool isWorthKeeping(const Dense& product, const Kernel& kernel, const Target& target) {
  const double slices = std::ceil(typicalCount(product.columns) / 32);
  const auto* conv = std::get_if<Conv>(&kernel.anchor);
  if (!conv) return typicalCount(product.rows) * slices >= target.processors * 4096.0;
  const double images = typicalCount({conv->batch});
  return !kernel.sequel || images * slices >= target.processors ||
         typicalCount(product.rows) / images <= 200;
}

std::optional<Kernel> join(const Kernel& before, const Kernel& after, const Target& target) {
  const auto dense = asDense(before);
  if (!dense || dense->depth > deepestProduct || before.sequel || before.outputs.size() != 1 ||
      !(std::holds_alternative<Conv>(after.anchor) ||
        std::holds_alternative<Reductions>(after.anchor))) {
    return std::nullopt;
  }
  Kernel first = before, kernel = after;
  adoptBuffers(kernel, first);
  const Output& output = first.outputs[0];
  const Expr load = windowLoadOf(kernel, countOf(dense->columns));
  if (!load.defined() || load.id() != output.buffer ||
      first.operandType == computeType(first.operandType) ||
      kernel.buffers[output.buffer].type != first.operandType ||
      output.offset != flat(joined({dense->rows, dense->columns}))) {
    return std::nullopt;
  }
  // The joined kernel has one type for both sets of weights.
  if (std::holds_alternative<Conv>(kernel.anchor) && kernel.operandType != first.operandType)
    return std::nullopt;
  if (!isWorthKeeping(*dense, kernel, target)) return std::nullopt;
  int uses = 0;
  forEachExpression(kernel, [&](Expr& expr) {
    uses += std::ranges::count(collect(expr, Op::Load), output.buffer, &Expr::id);
  });
  if (uses != 1) return std::nullopt;

  kernel.prequel = {first.axes, first.anchor, first.result, output};
  kernel.operandType = first.operandType;
  kernel.origins.insert(kernel.origins.begin(), first.origins.begin(), first.origins.end());
  const SymbolValues anySizes;
  if (afterProductCandidates({kernel, target, anySizes}).empty()) return std::nullopt;
  return kernel;
}

}  // namespace

void keepProductsOnChip(FusedModel& model, const Target& target) {
  if (target.matrixUnit != MatrixUnit::Warpgroup) return;
  const std::vector<int> users = countUsers(model);
  joinNeighbours(model, [&](const Kernel& before, const Kernel& after) {
    const ValueId value = before.buffers[before.outputs[0].buffer].value;
    return users[value] == 2 ? join(before, after, target) : std::nullopt;
  });
}

}  // namespace smalti::engine
