#include <algorithm>

#include "codegen/templates/common/quantised.h"
#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

class ConstantFolder {
 public:
  explicit ConstantFolder(Graph& graph)
      : graph_(graph), readers_(readersOf(graph)), known_(graph.values.size()) {}

  /// A known Map is left pending, expressed over Constants, until a reader needs it in memory.
  void run() {
    for (ValueId id = 0; id < graph_.values.size(); ++id) {
      Value& value = graph_[id];
      known_[id] = isKnown(value);
      const bool packs = is<Contract>(value) || is<Conv>(value);
      forEachBody(value.definition, [&](Expr& body) {
        if (known_[id] && is<Map>(value)) {
          // A broadcast operand is cheaper to compute once.
          inlinePending(body, typicalSize(elementsOf(value)));
        } else if (packs && isKnown(body)) {
          inlinePending(body, 0);
        } else {
          inlineQuantisedTables(body);
        }
        for (const Expr& load : collect(body, Op::Load)) materialise(load.id());
      });
      if (!is<Map>(value)) materialise(id);
    }
  }

 private:
  bool isKnown(const Expr& expr) const {
    const auto readsUnknown = [&](const Expr& it) {
      return it.op() == Op::Load && !known_[it.id()];
    };
    return isStatic(expr) && !anyNode(expr, readsUnknown);
  }

  bool isKnown(const Value& value) const {
    const Exprs axes = joined({axesOf(value.shape), innerAxesOf(value.definition)});
    bool known = !is<Input>(value) && !isOpaque(value) && std::ranges::all_of(axes, isStatic);
    forEachBody(value.definition, [&](const Expr& body) { known = known && isKnown(body); });
    return known;
  }

  void inlinePending(Expr& body, double fewestElements) const {
    const Expr inlined = replaceLoads(body, [&](const Expr& load) {
      const Value& source = graph_[load.id()];
      if (!is<Map>(source) || typicalSize(elementsOf(source)) < fewestElements) return load;
      const Expr element = inlineLoad(graph_, load);
      // Weights that the model itself quantises become what a quantised file would hold.
      if (bytesOf(source.type) == 1 && has(element, Op::RoundEven)) return load;
      // Every reader of quantised weights unpacks them alike, and must see that they are that.
      const auto isCode = [](const Expr& it) {
        return it.op() == Op::Load && isInteger(it.type());
      };
      const bool shared = readers_[load.id()].size() > 1 && !anyNode(element, isCode);
      return keepsChecks(load, element) ? asRead(source, element, shared) : load;
    });
    if (isManageable(inlined)) body = inlined;
  }

  /// A gather from quantised embeddings unpacks only the rows that it reads.
  void inlineQuantisedTables(Expr& body) const {
    if (!has(body, Op::CheckedIndex)) return;
    body = replaceLoads(body, [&](const Expr& load) {
      const auto* map = std::get_if<Map>(&graph_[load.id()].definition);
      const Exprs axes = axesOf(graph_[load.id()].shape);
      if (!map || !known_[load.id()] || !has(load, Op::CheckedIndex) || axes.empty() ||
          !codegen::asQuantised(map->body, axes.back())) {
        return load;
      }
      const Expr element = inlineLoad(graph_, load);
      return keepsChecks(load, element) ? element : load;
    });
  }

  void materialise(ValueId id) {
    if (!known_[id] || is<Constant>(graph_[id])) return;
    inContext(labelOf(graph_, id),
              [&] { graph_[id].definition = Constant{compute(graph_[id], constantsOf(graph_))}; });
  }

  Graph& graph_;
  const Readers readers_;
  std::vector<bool> known_;
};

}  // namespace

void foldConstants(Graph& graph) { ConstantFolder(graph).run(); }

}  // namespace smalti::internal::engine
