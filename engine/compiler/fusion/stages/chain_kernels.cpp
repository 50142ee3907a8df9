#include "engine/compiler/fusion/stages/chain_kernels.h"

#include "codegen/templates/gpu/conv/depthwise.h"
#include "engine/compiler/fusion/stages/dense.h"
#include "engine/compiler/fusion/stages/join_kernels.h"
#include "engine/compiler/fusion/stages/kernel_buffers.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// Measured on an H100. Every band of rows streams all the weights, so a chain pays where rows are
/// many and weights few, or where everything is so small that only launches count.
bool isWorthChaining(const Dense& first, const Dense& second, const Target& target) {
  const double rows = typicalCount(first.rows), middle = typicalCount(first.columns);
  const double last = typicalCount(second.columns);
  if (rows <= 64 && middle <= 64 && first.depth <= 768) return true;
  return rows >= target.processors * 256.0 && last <= 192 && middle >= 2 * last &&
         middle * (first.depth + last) <= 300e3;
}

/// A task pools whole planes, so there must be many of them or they must be small.
bool isWorthPooling(const Conv& conv, const Target& target) {
  return typicalCount({conv.batch, conv.feature}) >= target.processors * 12.0 ||
         typicalCount(pixelsOf(conv)) <= 1024;
}

std::optional<Kernel> chain(Kernel first, Kernel second, const Target& target) {
  if (first.sequel || first.operandType == computeType(first.operandType)) return std::nullopt;
  adoptBuffers(first, second);
  if (std::holds_alternative<Contract>(second.anchor)) {
    const auto before = asDense(first), after = asDense(second);
    if (!before || !after || second.operandType != first.operandType ||
        !isWorthChaining(*before, *after, target)) {
      return std::nullopt;
    }
    return withProductAfter(first, before->rows, before->columns, second);
  }
  const auto* conv = std::get_if<Conv>(&first.anchor);
  const bool pools = std::holds_alternative<Reductions>(second.anchor) && conv &&
                     isUnrollableDepthwise(*conv) && isWorthPooling(*conv, target);
  return pools ? withPooling(first, second) : std::nullopt;
}

}  // namespace

void chainKernels(FusedModel& model, const Target& target) {
  if (target.mmaUnit != MmaUnit::Warpgroup) return;
  joinNeighbours(model, [&](const Kernel& first, const Kernel& second) {
    return chain(first, second, target);
  });
}

}  // namespace smalti::internal::engine
