#include "engine/compiler/paging/paged_decoder.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "engine/compiler/paging/find_caches.h"
#include "engine/compiler/paging/replace_axes.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "ops/expr/float8.h"
#include "ops/graph/routine_builder.h"
#include "ops/library/common/support.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

Exprs after(const Expr& first, const Exprs& rest) { return joined({{first}, rest}); }

/// The caches that lie side by side in each slot of a pool, and that one kernel appends to.
using Pool = std::vector<const KvCache*>;

/// By each cache's present. Those that are alike, and that the same values read, share a pool: a
/// layer's keys and values.
std::map<ValueId, Pool> poolsOf(const Graph& graph, const std::vector<KvCache>& caches) {
  const Readers readers = readersOf(graph);
  std::map<ValueId, Pool> pools;
  for (const KvCache& cache : caches) {
    for (const KvCache& other : caches) {
      const Value &one = graph[cache.present], &two = graph[other.present];
      if (one.type == two.type && one.shape == two.shape &&
          readers[cache.present] == readers[other.present]) {
        pools[cache.present].push_back(&other);
      }
    }
  }
  return pools;
}

/// Gives a leading axis, over the step's tokens, to each value that depends on the token or its
/// position. One token's results therefore cannot depend on another's, but through the pools.
class Batcher {
 public:
  Batcher(const OneToken& step, const std::vector<KvCache>& caches, const PagingLimits& limits,
          const Arithmetic& arithmetic)
      : source_(step.graph),
        position_(step.position),
        limits_(limits),
        arithmetic_(arithmetic),
        token_(axis(0, symbol("tokens", {1, limits.tokens}))),
        tableLength_((step.contextLength() + limits.pageTokens - 1) / limits.pageTokens),
        tokens_(addInput(paged::tokens, token_.extent())),
        sampled_(addInput(paged::sampled, limits.sequences)),
        positions_(addInput(paged::positions, token_.extent())),
        tables_(addInput(paged::tables, token_.extent())),
        pages_(addInput(paged::pages, limits.sequences * tableLength_)),
        ownPosition_(asIndexBelow(graph_.at(positions_, {token_}), step.contextLength())),
        pools_(poolsOf(source_, caches)) {}

  /// Its outputs are the pools, and then the logits of every token.
  Graph run() {
    const ValueId logits = source_.outputs[0].value;
    for (const ValueId id : orderFor(logits)) {
      if (!made_.contains(id)) made_[id] = batched(id);
    }
    const Shape& shape = source_[logits].shape;
    const Exprs row = unflatten(axis(1, shape.back()), shape);
    const Map flat{read(source_.at(logits, row))};
    graph_.outputs.push_back(
        {paged::logits, graph_.add({source_[logits].type, {token_.extent(), shape.back()}, flat})});
    return std::move(graph_);
  }

 private:
  struct Made {
    ValueId id;
    bool perToken;
  };

  ValueId addInput(const char* name, const Expr& length) {
    return graph_.inputs.emplace_back(Port{name, graph_.add({Int32, {length}, Input{}})}).value;
  }

  std::vector<ValueId> sourcesOf(ValueId id) const {
    return pools_.contains(id) ? mapped(pools_.at(id), &KvCache::fresh)
                               : operandsOf(source_[id].definition);
  }

  /// The values that `root` needs, operands first.
  std::vector<ValueId> orderFor(ValueId root) const {
    std::vector<ValueId> order;
    std::vector<bool> seen(source_.values.size());
    std::vector<std::pair<ValueId, bool>> pending{{root, false}};  // With whether it is ready
    while (!pending.empty()) {
      const auto [id, isReady] = pending.back();
      pending.pop_back();
      if (isReady) order.push_back(id);
      if (isReady || seen[id]) continue;
      seen[id] = true;
      pending.emplace_back(id, true);
      std::vector<ValueId> sources = sourcesOf(id);
      std::ranges::sort(sources, std::greater());  // So that the model's own order stays
      for (const ValueId operand : sources) pending.emplace_back(operand, false);
    }
    return order;
  }

  Expr slotOf(const Expr& position) const {
    const Expr table =
        asIndexBelow(graph_.at(tables_, {token_}), (limits_.sequences - 1) * tableLength_ + 1);
    const Expr page = graph_.at(pages_, {table + position / limits_.pageTokens});
    return asIndexBelow(page, limits_.pages) * limits_.pageTokens + position % limits_.pageTokens;
  }

  /// A Load of the source graph, in the new one.
  Expr read(const Expr& it) const {
    const auto [id, perToken] = made_.at(it.id());
    Exprs indices = indicesOf(it);
    if (const auto pool = pools_.find(it.id()); pool != pools_.end()) {
      const auto cache = std::ranges::find(pool->second, it.id(), &KvCache::present);
      const int dimension = (*cache)->dimension;
      indices = joined({{slotOf(indices[dimension]), cache - pool->second.begin()},
                        without(indices, dimension)});
      if (limits_.float8) return cast(decodeFloat8(load(id, UInt8, indices, it.mask())), it.type());
    } else if (perToken) {
      indices = after(token_, indices);
    }
    return load(id, it.type(), indices, it.mask());
  }

  bool variesByToken(const Expr& body) const {
    return anyNode(body, [&](const Expr& node) {
      return node == position_ || (node.op() == Op::Load && made_.at(node.id()).perToken);
    });
  }

  Made batched(ValueId id) {
    if (pools_.contains(id)) return {addPool(pools_.at(id)), true};
    Value value = source_[id];
    if (is<Input>(value)) return {addTokens(value), true};
    bool perToken = contains(countOf(innerAxesOf(value.definition)), position_);
    forEachBody(value.definition, [&](const Expr& body) { perToken |= variesByToken(body); });
    if (perToken) addTokenAxis(value, id);
    forEachBody(value.definition, [&](Expr& body) {
      body = replaceLoads(body, [&](const Expr& it) { return read(it); });
      body = substitute(body, {position_}, {ownPosition_});
    });
    return {graph_.add(std::move(value)), perToken};
  }

  ValueId addTokens(const Value& input) {
    const Expr given = graph_.at(tokens_, {token_});
    const Expr sampled = graph_.at(sampled_, {asIndexBelow(-1 - given, limits_.sequences)});
    // The sampler gives -1 for a sequence that has failed, and will be dropped.
    const Expr token = where(given < 0, maximum(sampled, 0), given);
    return graph_.add(
        {input.type, after(token_.extent(), input.shape), Map{cast(token, input.type)}});
  }

  /// Stores each token's keys and values in its slot, and leaves the other slots as they are.
  ValueId addPool(const Pool& caches) {
    const Value& fresh = source_[caches[0]->fresh];
    const Shape entry = without(fresh.shape, caches[0]->dimension);
    // A matmul that is kept wide may be the attention that reads it.
    const bool narrows = fresh.type == Float32 && arithmetic_.wide.whole.empty();
    const ElementType type = limits_.float8 ? UInt8
                             : narrows      ? arithmetic_.operandType(Float32)
                                            : fresh.type;
    RoutineBuilder r(type, {token_.extent()});
    r.promiseToStoreOnce();
    r.phase(product(entry), [&](const Expr& element) {
      for (int64_t place = 0; place < std::ssize(caches); ++place) {
        const Expr real = read(source_.at(caches[place]->fresh, unflatten(element, fresh.shape)));
        r.write(r.result()[(slotOf(ownPosition_) * std::ssize(caches) + place) * product(entry) +
                           element],
                limits_.float8 ? encodeFloat8(cast(real, Float32)) : real);
      }
    });
    const ValueId pool =
        graph_.add({type,
                    joined({{limits_.pages * limits_.pageTokens, std::ssize(caches)}, entry}),
                    r.finish(),
                    {fmt::format("the pages of \"{}\"", caches[0]->name)},
                    {},
                    {.narrowed = isFloat(type) && type != fresh.type}});
    graph_.outputs.push_back({"pool " + caches[0]->name, pool});
    for (const KvCache* cache : caches) made_[cache->present] = {pool, true};
    return pool;
  }

  /// An axis over the positions so far becomes one over the whole context, of which it uses those.
  void addTokenAxis(Value& value, ValueId id) const {
    const Exprs inner = innerAxesOf(value.definition);
    const auto moved = [&](const Expr& old) {
      return axis(old.id() + 1, old.extent().bounds().high);
    };
    replaceAxes(value, moved);
    value.shape = after(token_.extent(), value.shape);
    const auto lead = [&](Exprs& axes) { axes = after(token_, axes); };
    if (auto* it = std::get_if<Reduce>(&value.definition)) {
      it->body = guardedWhere(isInside(it->inner, extentsOf(inner)), it->body,
                              identityOf(it->combiner, it->body.type()));
    } else if (auto* it = std::get_if<Contract>(&value.definition)) {
      if (variesByToken(it->bias))
        unsupported("the bias of {} depends on the token", labelOf(source_, id));
      lead(!variesByToken(it->right) ? it->m : variesByToken(it->left) ? it->batch : it->n);
    } else if (auto* it = std::get_if<Scatter>(&value.definition)) {
      lead(it->batch);
    } else if (auto* it = std::get_if<Attention>(&value.definition)) {
      lead(it->batch);
      if (it->ranges)
        hideLaterKeys(*it, std::get<Attention>(source_[id].definition).key.extent() - 1);
    }
  }

  /// Those after `last` have no weight, and stand for it, so that no stale slot is ever read.
  void hideLaterKeys(Attention& it, const Expr& last) const {
    for (Expr* body : {&it.keys, &it.values, &it.score})
      *body = substitute(*body, {it.key}, {minimum(it.key, last)});
    it.score = where(it.key <= last, it.score, -INFINITY);
  }

  const Graph& source_;
  Expr position_;
  const PagingLimits& limits_;
  const Arithmetic& arithmetic_;
  Graph graph_;
  Expr token_;
  int64_t tableLength_;
  ValueId tokens_, sampled_, positions_, tables_, pages_;
  Expr ownPosition_;  ///< Of the token `token_`
  std::map<ValueId, Pool> pools_;
  std::map<ValueId, Made> made_;
};

/// The first value of the head, which has the last matmul and the norm before it, but nothing that
/// reads a pool.
ValueId startOfHead(const Graph& graph) {
  const auto isPool = [&](ValueId id) {
    return std::ranges::count(graph.outputs, id, &Port::value) > 0;
  };
  ValueId id = static_cast<ValueId>(graph.values.size()) - 1;
  for (int matmuls = 0; id > 0; --id) {
    const Value& before = graph[id - 1];
    matmuls += is<Contract>(before) ? 1 : 0;
    if (matmuls > 1 || is<Input>(before) || is<Conv>(before) || is<RoutineCall>(before) ||
        std::ranges::any_of(operandsOf(before.definition), isPool)) {
      break;
    }
  }
  return id;
}

PagedDecoder splitOffHead(Graph whole, const PagingLimits& limits) {
  const Expr tokens = whole[whole.inputs[0].value].shape[0];
  const Expr row = axis(0, symbol("wanted", {1, std::min(limits.sequences, limits.tokens)}));
  const auto isPerToken = [&](ValueId id) {
    return !whole[id].shape.empty() && whole[id].shape[0] == tokens;
  };
  Graph head{.values = whole.values, .outputs = {whole.outputs.back()}};
  whole.outputs.pop_back();
  const ValueId wanted = head.add({Int32, {row.extent()}, Input{}});
  head.inputs.push_back({paged::wanted, wanted});

  const ValueId start = startOfHead(whole);
  std::set<ValueId> handed;
  for (ValueId id = start; id < std::ssize(whole.values); ++id) {
    replaceSymbols(head[id], {tokens}, {row.extent()});
    for (const ValueId operand : operandsOf(whole[id].definition)) {
      if (operand < start && isPerToken(operand)) handed.insert(operand);
    }
  }
  for (const ValueId id : handed) {
    const std::string name = fmt::format("hidden {}", head.inputs.size());
    const Shape& shape = whole[id].shape;
    whole.outputs.push_back({name, id});
    const ValueId all = head.add({whole[id].type, replaced(shape, 0, limits.tokens), Input{}});
    head.inputs.push_back({name, all});
    const Expr token = asIndexBelow(head.at(wanted, {row}), limits.tokens);
    head[id] = {whole[id].type, replaced(shape, 0, row.extent()),
                Map{head.at(all, replaced(axesOf(shape), 0, token))}};
  }
  return {std::move(whole), std::move(head)};
}

}  // namespace

Expr asIndexBelow(const Expr& integer, const Expr& end) {
  return clamp(cast(integer, Index), 0, end - 1);
}

PagedDecoder pageDecoder(OneToken step, const PagingLimits& limits, const Arithmetic& arithmetic) {
  const std::vector<KvCache> caches = findCaches(step, arithmetic);
  PagedDecoder decoder = splitOffHead(Batcher(step, caches, limits, arithmetic).run(), limits);
  for (Graph* graph : {&decoder.trunk, &decoder.head}) {
    tidy(*graph);
    verify(*graph);
  }
  return decoder;
}

}  // namespace smalti::internal::engine
