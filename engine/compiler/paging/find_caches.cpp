#include "engine/compiler/paging/find_caches.h"

#include <algorithm>
#include <map>

#include "engine/compiler/paging/find_append.h"
#include "engine/compiler/passes/analysis/attention_mask.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/support/text.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

class CacheFinder {
 public:
  explicit CacheFinder(OneToken& step) : graph_(step.graph), position_(step.position) {}

  std::vector<KvCache> run(const Arithmetic& arithmetic) {
    simplify(graph_);
    tidy(graph_);
    recogniseAttention(graph_, arithmetic, refusals_);
    tidy(graph_);
    inlineGrowingMaps();
    tidy(graph_);

    const auto end = static_cast<ValueId>(graph_.values.size());
    std::vector<KvCache> caches;
    for (size_t input = 1; input < graph_.inputs.size(); ++input)
      caches.push_back(takeCache(graph_.inputs[input]));
    keepOnlyLogits();
    // From the logits back, since what only the caches' outputs needed is no longer computed.
    std::vector<bool> needed(graph_.values.size());
    needed[graph_.outputs[0].value] = true;
    for (const KvCache& cache : caches) {
      for (const ValueId operand : operandsOf(graph_[cache.fresh].definition))
        needed[operand] = true;
    }
    for (ValueId id = end; id-- > 0;) {
      if (!needed[id] || is<Input>(graph_[id])) continue;
      for (const ValueId operand : operandsOf(graph_[id].definition)) needed[operand] = true;
      if (auto* attention = std::get_if<Attention>(&graph_[id].definition)) readCaches(*attention);
      checkIsPerToken(id);
    }
    return caches;
  }

 private:
  struct Continuation {
    ValueId output;  ///< The model's own
    KvCache cache;
  };

  bool grows(const Shape& shape) const { return contains(product(shape), position_); }

  /// Masks, concatenations and the views of those are computed where they are read.
  void inlineGrowingMaps() {
    for (Value& value : graph_.values) {
      forEachBody(value.definition, [&](Expr& body) {
        body = replaceLoads(body, [&](const Expr& read) {
          const Value& source = graph_[read.id()];
          return is<Map>(source) && grows(source.shape) ? inlineLoad(graph_, read) : read;
        });
      });
    }
  }

  /// Takes from the graph's outputs the one that continues `past`.
  KvCache takeCache(const Port& past) {
    const Value input = graph_[past.value];
    const int dimension =
        static_cast<int>(std::ranges::find(input.shape, position_) - input.shape.begin());
    std::optional<Append> append;
    const auto port = std::ranges::find_if(graph_.outputs, [&](const Port& output) {
      append = findAppend(graph_, past.value, output.value, dimension);
      return append && !append->start.defined() && append->count() == 1;
    });
    if (port == graph_.outputs.end()) {
      unsupported("input \"{}\" is not a KV cache: no output is that input and one more position",
                  past.name);
    }
    const ValueId output = port->value;
    graph_.outputs.erase(port);

    const Shape longer = graph_[output].shape;
    const Value fresh{input.type, append->shape, Map{append->element}, graph_[output].origins};
    KvCache cache{past.name, dimension, graph_.add(fresh)};
    checkIsPerToken(cache.fresh);
    const Exprs all = axesOf(longer);
    Exprs own = all;
    own[dimension] = 0;
    const Expr element = guardedWhere(all[dimension] < position_, graph_.at(past.value, all),
                                      graph_.at(cache.fresh, own));
    cache.present = graph_.add({input.type, longer, Map{element}, fresh.origins});
    continuations_[past.value] = {output, cache};
    return cache;
  }

  void keepOnlyLogits() {
    if (graph_.outputs.size() > 1)
      std::erase_if(graph_.outputs, [](const Port& port) { return port.name != "logits"; });
    if (graph_.outputs.empty())
      unsupported("beside its KV cache, a decoder needs one output, or one named \"logits\"");
    const Value& logits = graph_[graph_.outputs[0].value];
    if (!isFloat(logits.type) || logits.shape.empty() || !elementsOf(logits).integer() ||
        elementsOf(logits) != logits.shape.back() || logits.shape.back() == 0) {
      unsupported("output \"{}\" is {}{} for one token, and not a row of logits",
                  graph_.outputs[0].name, nameOf(logits.type), toString(logits.shape));
    }
  }

  void readCaches(Attention& it) const {
    // Some exports fold the heads that share their keys into the queries. Those are a batch too.
    const auto single = std::ranges::find(it.batch, Expr(1), &Expr::extent);
    if (it.query.extent() != 1 && single != it.batch.end()) std::swap(it.query, *single);
    // One more key after the token's own is an attention sink, which is in no cache.
    const Expr count = it.key.extent();
    if ((count != position_ + 1 && count != position_ + 2) || it.query.extent() != 1) return;
    Attention cached = it;
    cached.key = axis(it.key.id(), position_ + 1);
    cached.score = substitute(it.score, {it.key}, {cached.key});
    for (Expr* operand : {&it.keys, &it.values}) {
      const Expr stored = fromCaches(substitute(*operand, {it.key}, {cached.key}), cached.key);
      *operand = count == cached.key.extent()
                     ? stored
                     : where(it.key <= position_,
                             substitute(stored, {cached.key}, {minimum(it.key, position_)}),
                             substitute(*operand, {it.key}, {count - 1}));
    }
    const auto mask = maskOf(cached);
    const auto seen = mask ? solveForKeys(cached, mask->isSeen) : std::nullopt;
    const auto word = [](const Expr& index) { return cast(index, ElementType::Int32); };
    it.ranges = {word(seen ? seen->first : 0), word(count), word(0), word(0), it.product};
  }

  /// `operand` over the caches with the new token in them, if that is what it is: what it makes of
  /// each earlier key, it must make of the newest. Otherwise it is left alone.
  Expr fromCaches(const Expr& operand, const Expr& key) const {
    const Expr earlier = axis(key.id(), position_);
    const Expr old = substitute(operand, {key}, {earlier});
    bool atKey = true;
    const auto redirected = [&](const Expr& at, const auto& read) {
      const Expr moved = replaceLoads(old, [&](const Expr& it) {
        const auto found = continuations_.find(it.id());
        if (found == continuations_.end()) return it;
        atKey &= it.operand(found->second.cache.dimension) == earlier;
        return read(found->second, it);
      });
      return substitute(moved, {earlier}, {at});
    };
    const auto from = [](ValueId id, const Expr& it) {
      return load(id, it.type(), indicesOf(it), it.mask());
    };
    const Expr stored = redirected(position_, [&](const Continuation& next, const Expr& it) {
      return inlineLoad(graph_, substitute(from(next.output, it), {earlier}, {position_}));
    });
    if (!atKey || stored != substitute(operand, {key}, {position_})) return operand;
    return redirected(key, [&](const Continuation& next, const Expr& it) {
      return from(next.cache.present, it);
    });
  }

  void checkIsPerToken(ValueId id) const {
    const Value& value = graph_[id];
    const auto* attention = std::get_if<Attention>(&value.definition);
    const bool takesAnyLength = is<Reduce>(value) || (attention && attention->ranges);
    if (grows(value.shape) ||
        (!takesAnyLength && grows(extentsOf(innerAxesOf(value.definition))))) {
      unsupported("{} works on all the positions so far, and is not attention{}{}",
                  labelOf(graph_, id), refusals_.empty() ? "" : ". ",
                  refusals_.empty() ? "" : refusals_.front());
    }
    for (const ValueId operand : operandsOf(value.definition)) {
      if (!is<Input>(graph_[operand]) || !grows(graph_[operand].shape)) continue;
      unsupported("{} reads \"{}\" other than as the keys or values of attention",
                  labelOf(graph_, id),
                  std::ranges::find(graph_.inputs, operand, &Port::value)->name);
    }
  }

  Graph& graph_;
  Expr position_;
  Refusals refusals_;
  std::map<ValueId, Continuation> continuations_;  ///< By past input
};

}  // namespace

std::vector<KvCache> findCaches(OneToken& step, const Arithmetic& arithmetic) {
  return CacheFinder(step).run(arithmetic);
}

}  // namespace smalti::internal::engine
