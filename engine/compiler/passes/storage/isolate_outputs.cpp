#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {

void isolateOutputs(Graph& graph) {
  std::vector<bool> taken(graph.values.size());
  for (Port& port : graph.outputs) {
    const Value& source = graph[port.value];
    // No pass changes how such a value is stored, and its copy would cost a kernel.
    if (!takesEpilogue(source) && !taken[port.value]) {
      taken[port.value] = true;
      continue;
    }
    const bool empty = elementsOf(source).integer() == 0;
    const Expr body = empty ? zeroOf(source.type) : graph.at(port.value, axesOf(source.shape));
    port.value =
        graph.add({source.type, source.shape, Map{body}, {"output \"" + port.name + "\""}});
  }
}

}  // namespace smalti::internal::engine
