#include "codegen/templates/gpu/matmul/row_sums.h"

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/handover.h"
#include "codegen/templates/gpu/matmul/gemv.h"

namespace smalti::internal::codegen {
namespace {

/// Every tile of columns repeats the sums, and on an H100 they delay its MMAs. That costs about as
/// much as a launch for 200 rows, and for 12,000 thrice what their own kernel takes.
constexpr int64_t mostRows = 512;

/// A function of the operand alone that is zero where it is, as it is in a tile's padding. Its type
/// must be that of the matmul's sums, with which it is exchanged under split-K.
bool isSummable(const Expr& term, const Expr& operand) {
  const auto at = [&](const Expr& value) { return substitute(term, {operand}, {value}); };
  const Expr argument = variable(firstJoinedId, operand.type());
  const Expr function = at(argument);
  return term.type() == operand.type() && at(zeroOf(operand.type())).real() == 0 &&
         !has(function, Op::Axis) && !has(function, Op::Load) &&
         collect(function, Op::Variable) == Exprs{argument};
}

}  // namespace

std::optional<Gemm> withRowSums(Gemm gemm, const Stage& statistics) {
  const auto& [inner, steps] = std::get<Reductions>(statistics.anchor);
  if (countOf(statistics.axes) != countOf(gemm.m) || countOf(inner) != countOf(gemm.k))
    return std::nullopt;
  Point place = Point().within(statistics.axes, flat(gemm.m)).within(inner, flat(gemm.k));
  for (const auto& [combiner, body, result] : steps) {
    const Expr term = place(body);
    if (combiner != Combiner::Sum || !isSummable(term, gemm.left)) return std::nullopt;
    const Expr sum = variable(firstJoinedId + 1 + std::ssize(gemm.rowSums), result.type());
    gemm.rowSums.push_back({combiner, term, sum});
    place = place.with(result, sum);
  }
  for (const Output& output : statistics.outputs) {
    if (containsAny(output.offset, inner)) return std::nullopt;
    const Output moved{output.buffer, place(output.offset), place(output.value)};
    forward(statistics, moved, gemm.outputs);
    if (!statistics.buffers[output.buffer].onChip) gemm.rowOutputs.push_back(moved);
  }
  Exprs operands = {gemm.left, gemm.right, gemm.bias};
  for (const Twin& twin : gemm.twins) operands.insert(operands.end(), {twin.right, twin.bias});
  return feeds(statistics, operands, gemm.outputs) ? std::nullopt : std::optional(std::move(gemm));
}

Verdict acceptGemmWithRowSums(const Kernel& kernel, const Target& target) {
  const auto matched = matmulStagesOf(kernel);
  const auto* stages = std::get_if<MatmulStages>(&matched);
  if (!stages || !stages->reductions || isGemv(stages->stage) || hasPackedWeights(stages->stage))
    return {};
  const Stage& stage = stages->stage;
  if (!stages->twins.empty()) {
    const Verdict pair = acceptGatedGemm({{kernel.stages[1], kernel.stages[2]}}, target);
    if (std::holds_alternative<Refusal>(pair)) return pair;
  }
  Gemm plain = gemmOf({stage, target});
  plain.twins = stages->twins;
  const auto gemm = withRowSums(plain, *stages->reductions);
  if (!gemm) return Refusal{"the reductions are not plain sums over the rows that are multiplied"};
  if (!isHalfOnWarpgroups(stage, target) || feedOf(stage, *gemm) != Feed::Copied ||
      !varying(gemm->batch).empty()) {
    return Refusal{"it needs warpgroup MMA of one matrix of 16-bit operands that TMA can fetch"};
  }
  if (!isTrue(countOf(gemm->n) > 0))
    return Refusal{"N may be zero, and no task would then sum the rows"};
  return accepted(
      stage, target, [gemm](const Problem& problem) { return gemmCandidates(problem, {*gemm}); },
      Ceiling{countOf(gemm->m),
              mostRows,
              {"with so many rows the sums are faster in a kernel of their own"}});
}

RowSums::RowSums(Builder& b, const Problem& problem, const Gemm& gemm, const Expr& i)
    : b_(b), gemm_(gemm) {
  if (gemm.rowSums.empty()) return;
  part_ = b.arange(accumulatorLayoutOf(problem.target, problem.stage.operandType)->threads);
  for (const auto& step : gemm.rowSums)
    partial_.push_back(b.tile({i, part_}, realConstant(step.result.type(), 0)));
}

void RowSums::add(const GemmBand& band) {
  for (size_t n = 0; n < partial_.size(); ++n) {
    const int64_t run = lengthOf(band.k()) / lengthOf(part_);
    Expr sum = partial_[n];
    for (int64_t next = 0; next < run; ++next) {
      const Expr element = substitute(band.leftAt(0), {band.k()}, {part_ * run + next});
      sum = combine(Combiner::Sum, sum, substitute(gemm_.rowSums[n].body, {gemm_.left}, {element}));
    }
    b_.assign(partial_[n], sum);
  }
}

Exprs RowSums::totals() {
  return mapped(partial_, [&](const Expr& sum) { return b_.reduce(Combiner::Sum, sum, {part_}); });
}

void RowSums::store(const Exprs& totals, const Expr& row, const Expr& valid) {
  Point point = Point().at(gemm_.m, row).onlyIf(valid);
  for (size_t n = 0; n < totals.size(); ++n) point = point.with(gemm_.rowSums[n].result, totals[n]);
  for (const Output& output : gemm_.rowOutputs) storeOutput(b_, output, point);
}

}  // namespace smalti::internal::codegen
