#include "engine/compiler/paging/reorder_keys.h"

#include <algorithm>
#include <cmath>

#include "engine/compiler/passes/analysis/queries.h"
#include "ops/library/common/support.h"

namespace smalti::internal::engine {
namespace {

/// Where a cache's new positions go, over the axes of an Attention that reads it.
struct Insertion {
  Expr start;
  Expr count;
  Expr length;  ///< Of the past
  bool hasFixedSize;

  bool operator==(const Insertion&) const = default;

  /// Whether the present still holds this position of the past.
  Expr keeps(const Expr& old) const {
    return hasFixedSize ? !within(old - start, count) : old < start;
  }
};

class Reorderer {
 public:
  Reorderer(Graph& graph, const std::vector<Append>& appends, const std::vector<ValueId>& fresh)
      : graph_(graph),
        appends_(appends),
        fresh_(fresh),
        presents_(mapped(appends, &Append::present)) {}

  std::optional<Attention> reordered(Attention it) const {
    it.keys = readingDirectly(graph_, it.keys, presents_);
    it.values = readingDirectly(graph_, it.values, presents_);
    Exprs reads = nodesOf({it.keys, it.values}, Op::Load);
    std::erase_if(reads, [&](const Expr& read) { return whichIs(read) == presents_.size(); });
    const std::optional<Insertion> insertion = sharedInsertion(reads, it.key);
    if (!insertion || it.ranges) return std::nullopt;

    // Any keys after the cache's, such as a sink, stay there.
    const auto& [start, count, length, hasFixedSize] = *insertion;
    const Expr others = it.key.extent() - graph_[reads[0].id()].shape[dimensionOf(reads[0])];
    if (others.integer().value_or(-1) < 0) return std::nullopt;
    const Expr key = axis(it.key.id(), length + count + others);
    const Expr isKept = insertion->keeps(key);
    const Expr ofOld = hasFixedSize ? key : where(isKept, key, key + count);
    const Expr ofOther = hasFixedSize ? key - count : key;
    const Expr position =
        where(key < length, ofOld, where(key < length + count, start + key - length, ofOther));

    Exprs from{it.key}, to{position};
    for (const Expr& read : reads) {
      from.push_back(read);
      to.push_back(asStored(read, key, *insertion, substitute(read.mask(), {it.key}, {position})));
    }
    it.keys = substitute(it.keys, from, to);
    it.values = substitute(it.values, from, to);
    it.score = substitute(withMasksInlined(it.score, it.key), {it.key}, {position});
    if (hasFixedSize) it.score = where((key >= length) | isKept, it.score, -INFINITY);
    it.key = key;
    return it;
  }

 private:
  size_t whichIs(const Expr& read) const {
    return std::ranges::find(presents_, read.id()) - presents_.begin();
  }
  int dimensionOf(const Expr& read) const { return appends_[whichIs(read)].dimension; }

  /// Nothing unless each of `reads` is at `key`, and they agree.
  std::optional<Insertion> sharedInsertion(const Exprs& reads, const Expr& key) const {
    std::optional<Insertion> shared;
    for (const Expr& read : reads) {
      const Append& append = appends_[whichIs(read)];
      const Exprs indices = indicesOf(read);
      const auto isAlongKeys = [&](const Expr& index) { return contains(index, key); };
      if (indices[append.dimension] != key || std::ranges::count_if(indices, isAlongKeys) > 1)
        return std::nullopt;
      const Insertion own{substitute(append.start, axesOf(graph_[append.present].shape), indices),
                          append.count(), graph_[append.past].shape[append.dimension],
                          append.hasFixedSize};
      if (shared.value_or(own) != own) return std::nullopt;
      shared = own;
    }
    return shared;
  }

  Expr asStored(const Expr& read, const Expr& key, const Insertion& insertion,
                const Expr& mask) const {
    const auto from = [&](ValueId id, const Expr& position, const Expr& isRead) {
      return load(id, read.type(), replaced(indicesOf(read), dimensionOf(read), position),
                  mask & isRead);
    };
    const Expr isOld = key < insertion.length, step = key - insertion.length;
    return where(isOld, from(appends_[whichIs(read)].past, key, isOld & insertion.keeps(key)),
                 from(fresh_[whichIs(read)], step, within(step, insertion.count)));
  }

  /// A mask that compares positions costs less to compute than to look up.
  Expr withMasksInlined(const Expr& score, const Expr& key) const {
    return replaceLoads(score, [&](const Expr& read) {
      if (!contains(read, key) || !is<Map>(graph_[read.id()])) return read;
      const Expr element = inlineLoad(graph_, read);
      return isCheap(element) && !has(element, Op::CheckedIndex) ? element : read;
    });
  }

  const Graph& graph_;
  const std::vector<Append>& appends_;
  const std::vector<ValueId>& fresh_;
  std::vector<ValueId> presents_;
};

}  // namespace

void takeNewKeysLast(Graph& graph, const std::vector<Append>& appends,
                     const std::vector<ValueId>& fresh) {
  const Reorderer reorderer(graph, appends, fresh);
  for (Value& value : graph.values) {
    if (!isDecodeAttention(value)) continue;
    if (auto attention = reorderer.reordered(std::get<Attention>(value.definition)))
      value.definition = std::move(*attention);
  }
}

}  // namespace smalti::internal::engine
