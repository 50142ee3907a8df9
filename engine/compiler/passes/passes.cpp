#include "engine/compiler/passes/passes.h"

#include <functional>

#include "ops/support/error.h"

namespace smalti::internal::engine {

std::vector<std::string> runPasses(Graph& graph, const Arithmetic& arithmetic, Regime& regime,
                                   Refusals& refusals, int limit) {
  struct Pass {
    const char* name;
    std::function<void(Graph&)> run;
  };
  const Pass passes[] = {
      // First, while slices still load the value that they cut.
      {"recogniseRolls", recogniseRolls},
      {"splitWideMaps", splitWideMaps},
      {"simplify", simplify},
      // Before any pass that changes a rounding.
      {"markExactValues", markExactValues},
      {"foldConstants", foldConstants},
      // Folding reveals uniform constants, such as a mask that is true everywhere.
      {"simplify", simplify},
      // A later simplify merges the groupings of the layers that share their picks.
      {"groupExperts", [&](Graph& it) { groupExperts(it, arithmetic, regime); }},
      // The next ones match one operator at a time, so they come before inlineMaps.
      {"recogniseAttention", [&](Graph& it) { recogniseAttention(it, arithmetic, refusals); }},
      {"normalisePrimitives", [&](Graph& it) { normalisePrimitives(it, arithmetic); }},
      {"holdFloat8AsCodes", [&](Graph& it) { holdFloat8AsCodes(it, arithmetic); }},
      {"spareHugeWeights", [&](Graph& it) { spareHugeWeights(it, arithmetic); }},
      {"foldScales", [&](Graph& it) { foldScales(it, arithmetic); }},
      {"mergeSummedGemms", [&](Graph& it) { mergeSummedGemms(it, arithmetic, regime); }},
      {"sumTapsLast", [&](Graph& it) { sumTapsLast(it, arithmetic); }},
      {"simplify", simplify},
      {"inlineCaches", inlineCaches},
      {"mergeProjections", mergeProjections},
      {"splitProjections", splitProjections},
      {"preferUnsignedBytes", preferUnsignedBytes},
      {"multiplyInIntegers", [&](Graph& it) { multiplyInIntegers(it, arithmetic); }},
      {"feedBytes", [&](Graph& it) { feedBytes(it, arithmetic); }},
      {"multiplyInFloat8", [&](Graph& it) { multiplyInFloat8(it, arithmetic); }},
      {"expandOrdering", [&](Graph& it) { expandOrdering(it, arithmetic, regime); }},
      {"inlineMaps", inlineMaps},
      {"foldRequantisation", foldRequantisation},
      {"foldSubexpressions", foldSubexpressions},
      {"keepWeightsPacked", [&](Graph& it) { keepWeightsPacked(it, arithmetic, regime); }},
      // The rest decide how values are stored. They add copies, which simplify would remove, and
      // which the planner turns into stores of the kernel that computes the original.
      {"narrowScales", [&](Graph& it) { narrowScales(it, arithmetic); }},
      {"isolateOutputs", isolateOutputs},
      {"chooseLayouts", chooseLayouts},
      {"widenChannels", [&](Graph& it) { widenChannels(it, arithmetic); }},
      {"narrowStorage", [&](Graph& it) { narrowStorage(it, arithmetic); }},
      {"foldNorms", [&](Graph& it) { foldNorms(it, arithmetic); }},
      {"stageOperands", [&](Graph& it) { stageOperands(it, arithmetic); }},
      // It needs the layouts, and its partial results must stay wide.
      {"splitReductions", [&](Graph& it) { splitReductions(it, arithmetic, regime); }},
      // It reads the operands as they are stored, and its readers must not sway the passes above.
      {"findKeyRanges", [&](Graph& it) { findKeyRanges(it, arithmetic); }},
      // Last, since the others look for products and sums.
      {"fuseMultiplyAdds", fuseMultiplyAdds},
  };

  std::vector<std::string> ran;
  for (const Pass& pass : passes) {
    if (ran.size() >= limit) break;
    try {
      pass.run(graph);
      tidy(graph);
      verify(graph);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Internal) throw;
      internalError("in pass {} ({}): {}", ran.size() + 1, pass.name, error.what());
    }
    ran.emplace_back(pass.name);
  }
  return ran;
}

}  // namespace smalti::internal::engine
