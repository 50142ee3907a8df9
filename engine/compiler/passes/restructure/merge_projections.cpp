// Which projections of one operand are one GEMM.

#include <algorithm>
#include <set>
#include <unordered_map>

#include "codegen/templates/common/quantised.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

constexpr size_t mostSiblings = 8;
/// Keeps the start of every slice aligned, in any type.
constexpr int64_t columnMultiple = 8;

const Contract& contractOf(const Value& value) { return std::get<Contract>(value.definition); }

/// A slice cannot be an epilogue, so merging pays only where no epilogue follows; or in a decoder's
/// step, whose attention also stores the new keys and values.
bool isProjection(const Graph& graph, ValueId id, const std::vector<ValueId>& readers) {
  const auto* contract = std::get_if<Contract>(&graph[id].definition);
  const auto isStep = [&](ValueId reader) { return isDecodeAttention(graph[reader]); };
  const auto attends = [&](ValueId reader) { return is<Attention>(graph[reader]); };
  return contract && contract->batch.empty() && contract->n.size() == 1 &&
         contract->n[0].extent().integer().value_or(1) % columnMultiple == 0 &&
         overConstants(graph, contract->right) && overConstants(graph, contract->bias) &&
         std::ranges::count(readers, outputPort) == 0 &&
         (std::ranges::all_of(readers, attends) || std::ranges::any_of(readers, isStep));
}

/// Of the codes in which its weights are kept; zero for floats.
int bitsOf(const Contract& contract) {
  if (!codegen::staysPacked(contract.right, contract.k)) return 0;
  return codegen::asQuantised(contract.right, contract.k[0])->bits;
}

bool areSiblings(const Value& a, const Value& b) {
  return a.type == b.type && bitsOf(contractOf(a)) == bitsOf(contractOf(b)) &&
         contractOf(a).m == contractOf(b).m && contractOf(a).k == contractOf(b).k;
}

/// Appends the merged Contract, and makes each sibling a view of it.
void merge(Graph& graph, const std::vector<ValueId>& siblings) {
  Value merged = graph[siblings[0]];
  auto& whole = std::get<Contract>(merged.definition);
  const int dimension = whole.n[0].id();
  Exprs starts{0};
  for (const ValueId id : siblings) starts.push_back(starts.back() + graph[id].shape[dimension]);
  merged.shape[dimension] = starts.back();
  merged.origins.clear();
  const Expr column = axis(dimension, starts.back());
  whole.n = {column};

  for (size_t which = 0; which < siblings.size(); ++which) {
    const Contract& part = contractOf(graph[siblings[which]]);
    const auto extend = [&](Expr& before, const Expr& own) {
      const Expr moved = substitute(own, part.n, {column - starts[which]});
      before = which == 0 ? moved : guardedWhere(column < starts[which], before, moved);
    };
    extend(whole.right, part.right);
    extend(whole.bias, part.bias);
    addOrigins(merged, graph[siblings[which]].origins);
  }

  const ValueId mergedId = graph.add(std::move(merged));
  for (size_t which = 0; which < siblings.size(); ++which) {
    Exprs indices = axesOf(graph[siblings[which]].shape);
    indices[dimension] = indices[dimension] + starts[which];
    graph[siblings[which]].definition = Map{graph.at(mergedId, indices)};
  }
}

Value columnsOf(Value value, int64_t first, int64_t count) {
  auto& part = std::get<Contract>(value.definition);
  const Expr column = axis(part.n[0].id(), count);
  for (Expr* body : {&part.right, &part.bias}) *body = substitute(*body, part.n, {column + first});
  part.n = {column};
  value.shape[column.id()] = count;
  return value;
}

}  // namespace

void mergeProjections(Graph& graph) {
  const auto readers = readersOf(graph);
  std::vector<std::vector<ValueId>> families;
  std::unordered_map<Expr, size_t> familyByLeft;
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    if (!isProjection(graph, id, readers[id])) continue;
    size_t& family =
        familyByLeft.try_emplace(contractOf(graph[id]).left, families.size()).first->second;
    if (family == families.size() || families[family].size() == mostSiblings ||
        !areSiblings(graph[families[family][0]], graph[id])) {
      family = families.size();
      families.emplace_back();
    }
    families[family].push_back(id);
  }

  for (const std::vector<ValueId>& siblings : families) {
    if (siblings.size() < 2) continue;
    merge(graph, siblings);
    for (const ValueId id : siblings) {
      const auto readSlice = [&](const Expr& load) {
        return load.id() == id ? inlineLoad(graph, load) : load;
      };
      for (const ValueId reader : readers[id]) {
        forEachBody(graph[reader].definition,
                    [&](Expr& body) { body = replaceLoads(body, readSlice); });
      }
    }
  }
}

void splitProjections(Graph& graph) {
  const auto readers = readersOf(graph);
  for (ValueId id = 0; id < std::ssize(readers); ++id) {
    const auto* contract = std::get_if<Contract>(&graph[id].definition);
    if (!contract || contract->n.size() != 1 || !hasFloatWeights(graph, contract->right)) continue;
    const Expr column = contract->n[0];
    const int64_t half = column.extent().integer().value_or(0) / 2;
    // Which half a load reads, or two for both.
    const auto halfOf = [&](const Expr& load) {
      const Bounds read = load.operand(column.id()).bounds();
      return read.high < half ? 0 : read.low >= half ? 1 : 2;
    };
    std::set<int> halves;
    for (const ValueId reader : readers[id]) {
      if (reader == outputPort || !is<Map>(graph[reader])) halves.insert(2);
      for (const Expr& load :
           halves.contains(2) ? Exprs()
                              : collect(std::get<Map>(graph[reader].definition).body, Op::Load)) {
        if (load.id() == id)
          halves.insert(isPlainLoad(load) && elementsOf(graph[reader]) * 2 == elementsOf(graph[id])
                            ? halfOf(load)
                            : 2);
      }
    }
    if (halves != std::set{0, 1} || column.extent() != 2 * half) continue;

    const ValueId first = graph.add(columnsOf(graph[id], 0, half));
    graph.add(columnsOf(graph[id], half, half));
    const auto readHalf = [&](const Expr& load) {
      if (load.id() != id) return load;
      Exprs indices = indicesOf(load);
      indices[column.id()] = indices[column.id()] - halfOf(load) * half;
      return graph.at(first + halfOf(load), indices);
    };
    for (const ValueId reader : readers[id])
      forEachBody(graph[reader].definition,
                  [&](Expr& body) { body = replaceLoads(body, readHalf); });
  }
}

}  // namespace smalti::internal::engine
