#include "engine/compiler/fusion/stages/keep_on_chip.h"

#include <algorithm>
#include <cmath>

#include "codegen/templates/common/access.h"
#include "codegen/templates/gpu/conv/depthwise.h"
#include "engine/compiler/fusion/stages/dense.h"
#include "engine/compiler/fusion/stages/join_kernels.h"
#include "engine/compiler/fusion/stages/kernel_buffers.h"
#include "ops/expr/expr_walk.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// A deeper matmul is bound by its arithmetic, which a kernel of its own does better.
constexpr double deepestProduct = 256;

/// The one Load with which `kernel` slides windows over `channels` channels, if it does that.
Expr windowLoadOf(const Kernel& kernel, const Expr& channels) {
  if (const auto* conv = std::get_if<Conv>(&kernel.anchor)) {
    return isUnrollableDepthwise(*conv) ? imageLoadOf(*conv, channels) : Expr();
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
  if (first.operandType == computeType(first.operandType) ||
      kernel.buffers[first.outputs[0].buffer].type != first.operandType) {
    return std::nullopt;
  }
  // The joined kernel has one type for both sets of weights.
  if (std::holds_alternative<Conv>(kernel.anchor) && kernel.operandType != first.operandType)
    return std::nullopt;
  if (!isWorthKeeping(*dense, kernel, target)) return std::nullopt;
  auto both = withPrequel(first, dense->rows, dense->columns, kernel,
                          windowLoadOf(kernel, countOf(dense->columns)));
  const SymbolValues anySizes;
  return both && !gemmThenWindowCandidates({*both, target, anySizes}).empty() ? both : std::nullopt;
}

}  // namespace

void keepProductsOnChip(FusedModel& model, const Target& target) {
  if (target.mmaUnit != MmaUnit::Warpgroup) return;
  const std::vector<int> users = countUsers(model);
  joinNeighbours(model, [&](const Kernel& before, const Kernel& after) {
    const ValueId value = before.buffers[before.outputs[0].buffer].value;
    return users[value] == 2 ? join(before, after, target) : std::nullopt;
  });
}

}  // namespace smalti::internal::engine
