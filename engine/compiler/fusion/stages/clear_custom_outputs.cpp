#include "engine/compiler/fusion/stages/stages.h"

#include "ops/expr/expr_walk.h"
#include "ops/expr/index_algebra.h"
#include "ops/graph/routine.h"

namespace smalti::internal::engine {
namespace {

using codegen::Kernel;
using codegen::Output;
using codegen::Stage;

Stage clearing(const Stage& stage, const Callee& callee, const Output& output) {
  // With several outputs there is no epilogue, and output k is the Variable k + 1.
  const Expr& result = callee.outputs.size() > 1 ? output.value : stage.result;
  // The zero may never have been an index of the model's, so it must not fail the run as one.
  const Expr cleared = rewrite(output.value, [&](const Expr& node) {
    if (node == result) return integerConstant(result.type(), 0);
    return node.op() == Op::CheckedIndex
               ? checkedIndex(node.operand(0), node.operand(1), boolean(false))
               : node;
  });
  return {.buffers = stage.buffers,
          .axes = axesOf(callee.outputs[result.id() - 1].shape),
          .outputs = {{output.buffer, output.offset, cleared}}};
}

}  // namespace

void clearCustomOutputs(FusedModel& model) {
  std::vector<Kernel> kernels;
  for (Kernel& kernel : model.kernels) {
    const Stage& stage = kernel.stages[0];
    const auto* call = std::get_if<RoutineCall>(&stage.anchor);
    if (call != nullptr && call->callee->leavesGaps) {
      for (const Output& output : stage.outputs)
        kernels.push_back(
            codegen::kernelOf({clearing(stage, *call->callee, output)}, kernel.origins));
    }
    kernels.push_back(std::move(kernel));
  }
  model.kernels = std::move(kernels);
}

}  // namespace smalti::internal::engine
