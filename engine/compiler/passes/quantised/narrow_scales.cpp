// The scales of blocks of 32 4-bit weights are a fifth of their bytes in float32. A scale is often
// a weight of a bfloat16 checkpoint times a power of two, and then half of its bits are zeros.

#include <algorithm>

#include "codegen/templates/common/quantised.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {

void narrowScales(Graph& graph, const Arithmetic& arithmetic) {
  if (arithmetic.mmaUnits) return;
  const Readers readers = readersOf(graph);
  const auto needsItsType = [&](ValueId reader) {
    return reader == outputPort || isOpaque(graph[reader]);
  };
  for (const Value& value : graph.values) {
    const auto* contract = std::get_if<Contract>(&value.definition);
    if (!contract || !overConstants(graph, contract->right) ||
        !codegen::staysPacked(contract->right, contract->k)) {
      continue;
    }
    const Expr scale = codegen::asQuantised(contract->right, contract->k[0])->scale;
    for (const Expr& load : collect(scale, Op::Load)) {
      Value& scales = graph[load.id()];
      Tensor& tensor = std::get<Constant>(scales.definition).tensor;
      if (scales.type != ElementType::Float32 ||
          std::ranges::any_of(readers[load.id()], needsItsType) ||
          std::ranges::any_of(tensor.as<uint32_t>(), [](uint32_t it) { return it << 16 != 0; })) {
        continue;
      }
      const Exprs axes = axesOf(scales.shape);
      tensor = tabulate(ElementType::BFloat16, axes, graph.at(load.id(), axes), constantsOf(graph));
      scales.type = ElementType::BFloat16;
    }
  }
}

}  // namespace smalti::internal::engine
