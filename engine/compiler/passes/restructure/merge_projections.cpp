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

/// What each value reaches through Maps alone.
struct Reach {
  bool attention = false, output = false;
};

std::vector<Reach> reachesOf(const Graph& graph, const Readers& readers) {
  std::vector<Reach> found(readers.size());
  for (ValueId id = readers.size(); id-- > 0;) {
    for (const ValueId reader : readers[id]) {
      const bool isOutput = reader == outputPort, passes = !isOutput && is<Map>(graph[reader]);
      found[id].output |= isOutput || (passes && found[reader].output);
      found[id].attention |=
          passes ? found[reader].attention : !isOutput && is<Attention>(graph[reader]);
    }
  }
  return found;
}

/// The projections of self-attention with a KV cache: one operand gives queries, and keys or values
/// that are outputs too.
std::set<ValueId> cachedProjectionsOf(const Graph& graph, const Readers& readers) {
  const std::vector<Reach> reaches = reachesOf(graph, readers);
  std::unordered_map<Expr, std::vector<ValueId>> byLeft;
  for (ValueId id = 0; id < std::ssize(readers); ++id) {
    if (is<Contract>(graph[id]) && reaches[id].attention)
      byLeft[contractOf(graph[id]).left].push_back(id);
  }
  std::set<ValueId> found;
  const auto isCached = [&](ValueId id) { return reaches[id].output; };
  for (const auto& [left, ids] : byLeft) {
    if (std::ranges::any_of(ids, isCached) && !std::ranges::all_of(ids, isCached))
      found.insert(ids.begin(), ids.end());
  }
  return found;
}

/// A slice cannot be an epilogue, so merging pays only where no epilogue follows; or in a decode
/// step, whose attention also stores the new keys and values. A prefill, which `isCached`, then
/// does the same, so that the two share their packed weights.
bool isProjection(const Graph& graph, ValueId id, const std::vector<ValueId>& readers,
                  bool isCached) {
  const auto* contract = std::get_if<Contract>(&graph[id].definition);
  const auto isStep = [&](ValueId reader) { return isDecodeAttention(graph[reader]); };
  const auto attends = [&](ValueId reader) { return is<Attention>(graph[reader]); };
  return contract && contract->batch.empty() && contract->n.size() == 1 &&
         contract->n[0].extent().integer().value_or(1) % columnMultiple == 0 &&
         overConstants(graph, contract->right) && overConstants(graph, contract->bias) &&
         std::ranges::count(readers, outputPort) == 0 &&
         (isCached || std::ranges::all_of(readers, attends) ||
          std::ranges::any_of(readers, isStep));
}

/// Of the codes in which its weights are kept; zero for floats.
int bitsOf(const Contract& contract) {
  if (!codegen::staysPacked(contract.right, contract.k)) return 0;
  return codegen::asQuantised(contract.right, contract.k[0])->bits;
}

bool areSiblings(const Value& a, const Value& b) {
  return a.type == b.type && a.numerics.roundsToBytes == b.numerics.roundsToBytes &&
         bitsOf(contractOf(a)) == bitsOf(contractOf(b)) && contractOf(a).m == contractOf(b).m &&
         contractOf(a).k == contractOf(b).k;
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

/// Whether it starts a short chain of Maps, each of one load, that ends in bytes.
bool leadsToCodes(const Graph& graph, const Readers& readers, ValueId id) {
  constexpr int longestChain = 4;
  for (int link = 0; link < longestChain && id != outputPort && id < std::ssize(readers); ++link) {
    const auto* map = std::get_if<Map>(&graph[id].definition);
    if (!map || collect(map->body, Op::Load).size() != 1) break;
    if (quantises(graph[id])) return true;
    if (readers[id].size() != 1) break;
    id = readers[id][0];
  }
  return false;
}

/// Cuts the columns of a Contract into equal parts, if each is read, and only on its own.
bool split(Graph& graph, ValueId id, const std::vector<ValueId>& readers, int parts) {
  const Expr column = contractOf(graph[id]).n[0];
  const int64_t width = column.extent().integer().value_or(0) / parts;
  if (width == 0 || column.extent() != parts * width) return false;
  const auto partOf = [&](const Expr& load) {
    return load.operand(column.id()).bounds().low / width;
  };
  std::set<int64_t> read;
  bool suits = true;
  for (const ValueId reader : readers) {
    const Value& value = graph[reader];
    suits &= is<Attention>(value) ||
             (is<Map>(value) && elementsOf(value) * parts == elementsOf(graph[id]));
    forEachBody(value.definition, [&](const Expr& body) {
      for (const Expr& load : collect(body, Op::Load)) {
        if (load.id() != id) continue;
        const Bounds range = load.operand(column.id()).bounds();
        suits &= isPlainLoad(load) && range.low >= 0 && range.high / width == partOf(load) &&
                 partOf(load) < parts;
        read.insert(partOf(load));
      }
    });
  }
  if (!suits || std::ssize(read) != parts) return false;

  const auto first = static_cast<ValueId>(graph.values.size());
  for (int part = 0; part < parts; ++part) graph.add(columnsOf(graph[id], part * width, width));
  const auto readPart = [&](const Expr& load) {
    if (load.id() != id) return load;
    Exprs indices = indicesOf(load);
    indices[column.id()] = indices[column.id()] - partOf(load) * width;
    return graph.at(first + partOf(load), indices);
  };
  for (const ValueId reader : readers)
    forEachBody(graph[reader].definition, [&](Expr& body) { body = replaceLoads(body, readPart); });
  return true;
}

}  // namespace

void mergeProjections(Graph& graph) {
  const auto readers = readersOf(graph);
  const std::set<ValueId> cached = cachedProjectionsOf(graph, readers);
  std::vector<std::vector<ValueId>> families;
  std::unordered_map<Expr, size_t> familyByLeft;
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    if (!isProjection(graph, id, readers[id], cached.contains(id))) continue;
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
    if (!contract || contract->n.size() != 1 || !overConstants(graph, contract->right) ||
        bitsOf(*contract) != 0 || std::ranges::count(readers[id], outputPort) > 0) {
      continue;
    }
    const auto isMap = [&](ValueId reader) { return is<Map>(graph[reader]); };
    const auto isRounded = [&](ValueId reader) { return leadsToCodes(graph, readers, reader); };
    const bool halves = std::ranges::all_of(readers[id], isMap) && split(graph, id, readers[id], 2);
    if (!halves && std::ranges::any_of(readers[id], isRounded)) split(graph, id, readers[id], 3);
  }
}

}  // namespace smalti::internal::engine
