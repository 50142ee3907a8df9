#include "engine/compiler/fusion/stages/absorb_row_sums.h"

#include "codegen/templates/gpu/matmul/gemm.h"
#include "engine/compiler/fusion/stages/dense.h"
#include "engine/compiler/fusion/stages/kernel_buffers.h"
#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// Apart from the ids that either kernel uses.
constexpr int firstSumId = 810;

/// Every tile of columns repeats the sums, and on an H100 they delay its matrix instructions. That
/// costs about as much as a launch for 200 rows, and for 12,000 thrice what their own kernel takes.
constexpr double mostRows = 512;

/// A function of the operand alone that is zero where it is, as it is in a tile's padding. Its type
/// must be that of the matmul's sums, with which it is exchanged when the depth is split.
bool isSummable(const Expr& term, const Expr& operand) {
  const auto at = [&](const Expr& value) { return substitute(term, {operand}, {value}); };
  const Expr argument = variable(firstSumId - 1, operand.type());
  const Expr function = at(argument);
  return term.type() == operand.type() && at(zeroOf(operand.type())).real() == 0 &&
         !has(function, Op::Axis) && !has(function, Op::Load) &&
         collect(function, Op::Variable) == Exprs{argument};
}

std::optional<Kernel> absorb(const Kernel& first, const Kernel& second) {
  if (!std::holds_alternative<Reductions>(first.anchor) ||
      !std::holds_alternative<Contract>(second.anchor) || first.prequel || second.sequel ||
      second.operandType == computeType(second.operandType)) {
    return std::nullopt;
  }
  Kernel statistics = first, kernel = second;
  adoptBuffers(kernel, statistics);
  const auto& reductions = std::get<Reductions>(statistics.anchor);
  const auto& contract = std::get<Contract>(kernel.anchor);
  if (feedOf(kernel, {contract}) != Feed::Copied || !varying(contract.batch).empty() ||
      typicalCount(contract.rows) > mostRows ||
      countOf(statistics.axes) != countOf(contract.rows) ||
      countOf(reductions.inner) != countOf(contract.depth)) {
    return std::nullopt;
  }

  Point place = Point()
                    .within(statistics.axes, flat(contract.rows))
                    .within(reductions.inner, flat(contract.depth));
  for (const auto& [combiner, body, result] : reductions.steps) {
    const Expr term = place(body);
    if (combiner != Combiner::Sum || !isSummable(term, contract.left)) return std::nullopt;
    const Expr sum = variable(firstSumId + static_cast<int>(kernel.rowSums.size()), result.type());
    kernel.rowSums.push_back({combiner, term, sum});
    place = place.with(result, sum);
  }
  for (const Output& output : statistics.outputs) {
    const Buffer& buffer = kernel.buffers[output.buffer];
    if (containsAny(output.offset, reductions.inner)) return std::nullopt;
    const Output moved{output.buffer, place(output.offset), place(output.value)};
    for (Output& reader : kernel.outputs) {
      reader.value = substitute(reader.value, {load(moved.buffer, buffer.type, {moved.offset})},
                                {moved.value});
    }
    kernel.outputs.push_back(moved);
  }
  kernel.origins.insert(kernel.origins.begin(), statistics.origins.begin(),
                        statistics.origins.end());
  return readsWhatItStores(kernel) ? std::nullopt : std::optional(std::move(kernel));
}

}  // namespace

void absorbRowSums(FusedModel& model, const Target& target) {
  if (target.mmaUnit != MmaUnit::Warpgroup) return;
  joinNeighbours(model, absorb);
}

}  // namespace smalti::internal::engine
