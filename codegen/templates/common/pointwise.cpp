#include "codegen/templates/common/traversal.h"

namespace smalti::internal::codegen {

Candidates pointwiseCandidates(const Problem& problem) {
  const Stage& stage = problem.stage;
  Exprs offsets = mapped(stage.outputs, &Output::offset);
  for (const Output& output : stage.outputs) {
    for (const Expr& read : collect(output.value, Op::Load)) offsets.push_back(read.operand(0));
  }
  return traversals(problem, "pointwise", offsets, 1,
                    [outputs = stage.outputs](Builder& b, const Point& point, const Exprs&) {
                      for (const Output& output : outputs) storeOutput(b, output, point);
                    });
}

}  // namespace smalti::internal::codegen
