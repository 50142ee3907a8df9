
#include <algorithm>

#include "codegen/templates/common/handover.h"
#include "codegen/templates/gpu/matmul/gemm.h"

namespace smalti::internal::codegen {

std::variant<Refusal, MatmulStages> matmulStagesOf(const Kernel& kernel) {
  const bool reduces = kernel.stages[0].is<Reductions>();
  const auto matmuls = std::span(kernel.stages).subspan(reduces);
  if (matmuls.empty() || matmuls.size() > 2 || !std::ranges::all_of(matmuls, &Stage::is<Contract>))
    return {};
  MatmulStages found{reduces ? kernel.stages.data() : nullptr, withoutOnChipOutputs(matmuls[0])};
  if (matmuls.size() == 1) return found;

  const Stage &first = matmuls[0], &second = matmuls[1];
  const auto &one = std::get<Contract>(first.anchor), &other = std::get<Contract>(second.anchor);
  if (one.left != other.left) return {};
  if (first.axes != second.axes || one.n != other.n || one.k != other.k ||
      first.operandType != second.operandType || first.result.type() != second.result.type()) {
    return Refusal{"the matmuls differ in shape or type"};
  }
  found.twins = {{other.right, other.bias, variable(firstJoinedId, second.result.type())}};
  std::vector<Output> outputs = second.outputs;
  for (Output& it : outputs)
    it.value = substitute(it.value, {second.result}, {found.twins[0].result});
  for (const Output& output : first.outputs) forward(first, output, outputs);
  if (feeds(first, {other.right, other.bias}, outputs))
    return Refusal{"the second matmul reads results of the first that other threads compute"};
  found.stage.outputs.insert(found.stage.outputs.end(), outputs.begin(), outputs.end());
  return found;
}

}  // namespace smalti::internal::codegen
