#include "engine/fusion/chain_kernels.h"

#include <algorithm>

#include "codegen/templates/access.h"
#include "codegen/templates/depthwise.h"
#include "engine/fusion/dense.h"
#include "engine/fusion/kernel_buffers.h"
#include "engine/passes/queries.h"

namespace smalti::engine {
namespace {

using namespace codegen;

/// Apart from the ids that either kernel uses.
constexpr int sequelId = 800;

/// A kernel's axes as a matrix, and the other kernel's reading of one of its outputs.
struct Handover {
  Exprs kept;
  Exprs summed;
  Exprs theirKept;
  Exprs theirSummed;
  Expr load;
};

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
bool isWorthPooling(const Handover& handover, const Target& target) {
  return typicalCount(handover.kept) >= target.processors * 12.0 ||
         typicalCount(handover.summed) <= 1024;
}

/// `first` with `second`, whose buffers are already `first`'s, as its sequel; nothing unless the
/// load reads each result of `first` exactly where it was stored.
std::optional<Kernel> join(Kernel first, const Kernel& second, const Handover& handover,
                           const Exprs& columns, const Expr& weight, const Expr& bias,
                           const Expr& result) {
  if (handover.load.op() != Op::Load || !isTrue(handover.load.mask()) ||
      countOf(handover.kept) != countOf(handover.theirKept) ||
      countOf(handover.summed) != countOf(handover.theirSummed)) {
    return std::nullopt;
  }
  const Expr column = axis(sequelId, countOf(columns));
  const Expr total = variable(sequelId, result.type());
  const Point place = Point()
                          .within(handover.theirKept, flat(handover.kept))
                          .within(handover.theirSummed, flat(handover.summed))
                          .within(columns, column)
                          .with(result, total);
  const auto source =
      std::find_if(first.outputs.begin(), first.outputs.end(), [&](const Output& output) {
        return output.buffer == handover.load.id() &&
               output.offset == place(handover.load.operand(0));
      });
  if (source == first.outputs.end()) return std::nullopt;

  first.sequel = {source->value, handover.summed, column, place(weight), place(bias), total};
  for (const Output& output : second.outputs) {
    if (!contains(output.value, result) || containsAny(output.offset, handover.theirSummed)) {
      return std::nullopt;
    }
    first.outputs.push_back({output.buffer, place(output.offset), place(output.value)});
  }
  first.origins.insert(first.origins.end(), second.origins.begin(), second.origins.end());
  return readsWhatItStores(first) ? std::nullopt : std::optional(std::move(first));
}

std::optional<Kernel> chain(Kernel first, Kernel second, const Target& target) {
  if (first.sequel || first.operandType == computeType(first.operandType)) return std::nullopt;
  adoptBuffers(first, second);
  if (const auto* contract = std::get_if<Contract>(&second.anchor)) {
    const auto before = asDense(first), after = asDense(second);
    if (!before || !after || second.operandType != first.operandType ||
        !isWorthChaining(*before, *after, target)) {
      return std::nullopt;
    }
    return join(first, second,
                {before->rows, before->columns, contract->rows, contract->depth, contract->left},
                contract->columns, contract->right, contract->bias, second.result);
  }
  const auto* pooling = std::get_if<Reductions>(&second.anchor);
  const auto* conv = std::get_if<Conv>(&first.anchor);
  if (!pooling || !conv || !isUnrollableDepthwise(*conv) || pooling->steps.size() != 1 ||
      pooling->steps[0].combiner != Combiner::Sum) {
    return std::nullopt;
  }
  Handover handover{
      {conv->batch, conv->feature}, {}, second.axes, pooling->inner, pooling->steps[0].body};
  for (const Window& window : conv->windows) handover.summed.push_back(window.output);
  if (!isWorthPooling(handover, target)) return std::nullopt;
  const ElementType type = first.result.type();
  return join(first, second, handover, {}, realConstant(type, 1), zeroOf(type),
              pooling->steps[0].result);
}

}  // namespace

void chainKernels(FusedModel& model, const Target& target) {
  if (target.matrixUnit != MatrixUnit::Warpgroup) return;
  joinNeighbours(model, [&](const Kernel& first, const Kernel& second) {
    return chain(first, second, target);
  });
}

}  // namespace smalti::engine
