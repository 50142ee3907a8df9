#include "engine/compiler/service/admission.h"

#include <algorithm>

#include "engine/compiler/passes/analysis/queries.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

bool isLimited(const Settings& settings) {
  return settings.mostRunBytes < std::numeric_limits<int64_t>::max();
}

double bytesAt(ElementType type, const Shape& shape, const SymbolValues& symbols) {
  double bytes = bytesOf(type);
  for (const int64_t size : evaluate(shape, symbols)) bytes *= static_cast<double>(size);
  return bytes;
}

void admitBytes(const Settings& settings, double bytes) {
  if (bytes <= static_cast<double>(settings.mostRunBytes)) return;
  invalidInput("these inputs need at least {:.0f} bytes of memory, and a run's limit is {}", bytes,
               settings.mostRunBytes);
}

}  // namespace

void admitCompilation(const Settings& settings) {
  if (settings.mayCompile && !settings.mayCompile())
    unsupported("these inputs need code that is not compiled yet, and compiling is refused");
}

void admitConstants(const Settings& settings, const Graph& graph) {
  if (!isLimited(settings)) return;
  std::vector<bool> known;
  for (const Value& value : graph.values) {
    Shape shape = value.shape;
    if (is<Reduce>(value)) shape = joined({shape, extentsOf(innerAxesOf(value.definition))});
    known.push_back(
        !is<Input>(value) && std::ranges::all_of(shape, isStatic) &&
        std::ranges::all_of(operandsOf(value.definition), [&](ValueId id) { return known[id]; }));
    if (known.back() && !is<Constant>(value)) admitBytes(settings, bytesAt(value.type, shape, {}));
  }
}

void admitRun(const Settings& settings, const Graph& graph, const SymbolValues& symbols,
              int64_t arenaBytes) {
  if (!isLimited(settings)) return;
  auto bytes = static_cast<double>(arenaBytes);
  for (const Port& output : graph.outputs)
    bytes += bytesAt(graph[output.value].type, graph[output.value].shape, symbols);
  admitBytes(settings, bytes);
}

}  // namespace smalti::internal::engine
