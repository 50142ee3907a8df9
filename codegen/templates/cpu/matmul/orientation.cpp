#include "codegen/templates/cpu/matmul/orientation.h"

#include <algorithm>

#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/common/parts.h"

namespace smalti::internal::codegen::cpu {
namespace {

/// A shorter run of rows makes too poor a matrix of its own.
constexpr int64_t fewestRows = 64;

/// The innermost of the rows' axes, which `offset` goes through by one short stride; maybe none.
Exprs runOfRows(const Problem& problem, const Contract& contract, const Expr& offset,
                int64_t mostStride) {
  const Exprs rows = codegen::inMemoryOrder(contract.m, offset, problem.sizes);
  if (rows.empty()) return {};
  const int64_t stride = strideOf(offset, rows.back()).value_or(0).integer().value_or(0);
  return stride >= 1 && stride <= mostStride ? mergeInnermost(rows, {offset}).columns : Exprs();
}

}  // namespace

Contract inMemoryOrder(const Problem& problem, Contract contract) {
  const Expr& stored = problem.stage.outputs.front().offset;
  const Expr read = mainLoad(contract.left);
  const auto order = [&](Exprs& axes, const Expr& offset) {
    const Exprs moving = codegen::inMemoryOrder(axes, offset, problem.sizes);
    std::erase_if(axes, [](const Expr& position) { return position.extent().integer() != 1; });
    axes.insert(axes.end(), moving.begin(), moving.end());
  };
  order(contract.n, stored);
  order(contract.m, read.defined() ? read.operand(0) : stored);
  if (read.defined()) order(contract.k, read.operand(0));
  return contract;
}

bool takesPlanes(const Contract& contract, double rows) {
  // With more, the products take several times as long as transposing the operand does.
  constexpr double mostColumns = 64;
  return rows >= fewestRows &&
         typicalCount(contract.n) <= std::min(typicalCount(contract.k), mostColumns);
}

Contract oriented(const Problem& problem, Contract contract) {
  const auto keepOnly = [&](const Exprs& run) {
    const auto isOuter = [&](const Expr& it) { return it.extent() != 1 && !containsAny(it, run); };
    std::ranges::copy_if(contract.m, std::back_inserter(contract.batch), isOuter);
    std::erase_if(contract.m, isOuter);
  };
  // What decides how weights are packed may not depend on the bucket.
  const Exprs stored = runOfRows(problem, contract, problem.stage.outputs.front().offset, 1);
  const bool storesAlongRows = typicalCount(stored) >= fewestRows;
  const bool readsAlongRows = runsAlong(problem, contract.left, contract.m, contract.k);
  // A single column has nothing to transpose.
  if (storesAlongRows && (readsAlongRows || !varying(contract.n).empty())) keepOnly(stored);
  if (!readsAlongRows) return inMemoryOrder(problem, contract);

  const Exprs read =
      runOfRows(problem, contract, mainLoad(contract.left).operand(0), longestShuffledStride);
  const bool swaps = storesAlongRows || takesPlanes(contract, typicalCount(read));
  if ((swaps ? sizeOf(read, problem.sizes) : typicalCount(read)) >= fewestRows) keepOnly(read);
  if (swaps) {
    std::swap(contract.m, contract.n);
    std::swap(contract.left, contract.right);
  }
  return inMemoryOrder(problem, contract);
}

}  // namespace smalti::internal::codegen::cpu
