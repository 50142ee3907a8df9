// Which keys an Attention may skip. A mask that compares positions is solved for the key. Any other
// is scanned by Reduces, once for all the layers that share it.
//
// A masked key still matters if its value is not finite, since zero times that is NaN, or if its
// q * k is so large that it outweighs a finite mask. So each Attention also gets the largest
// magnitude among its operands, and skips nothing unless that rules out both.

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "engine/compiler/passes/analysis/attention_mask.h"
#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/expr/float8.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;
using enum Combiner;

/// Under a causal mask with fewer keys, reading the operands takes as long as the skipped tiles
/// would.
constexpr int64_t fewestKeysOnGpu = 512, fewestKeysOnCpu = 128;
/// With fewer scores for each SM, the launches do.
constexpr int64_t fewestScores = 1 << 16;
/// A mask is scanned if each of its elements serves this many scores. Layers count for at most half
/// of that, since a bias that differs between heads is seldom a mask.
constexpr int fewestUses = 8;

/// A bias up to the first masks its key, in a row where some other is at least the second. The
/// shallowest mask in use is -10,000.
constexpr double maskedBias = -9000, seenBias = -1000;
/// Stands for minus infinity's depth, so that infinity can say that nothing is masked.
constexpr double deepest = 3e38;

/// Apart from the ids of an Attention's axes.
constexpr int firstNewId = 700;

Expr real(double value) { return realConstant(Float32, value); }
Expr word(const Expr& index) { return cast(index, Int32); }

struct Scanned {
  KeyRanges ranges;
  Expr depth;  ///< Of the shallowest mask among the keys outside them
};

class RangeFinder {
 public:
  RangeFinder(Graph& graph, const Arithmetic& arithmetic) : graph_(graph), arithmetic_(arithmetic) {
    for (const Value& value : graph.values) {
      if (const auto* it = std::get_if<Attention>(&value.definition)) ++layers_[biasOf(*it)];
    }
  }

  void find(ValueId id) {
    const Value value = graph_[id];
    const auto* it = std::get_if<Attention>(&value.definition);
    if (!it || computeType(value.type) != Float32 || !contains(it->score, it->key) ||
        has(it->score, Op::CheckedIndex) || !std::ranges::all_of(factorsOf(*it), isPlainLoad) ||
        isDecodeAttention(value)) {
      return;
    }
    const Expr& keys = it->key.extent();
    const Expr scores = countOf(joined({it->batch, {it->query, it->key}}));
    pays_ = arithmetic_.mmaUnits
                ? minimum(minimum(keys / fewestKeysOnGpu,
                                  scores / (arithmetic_.processors * fewestScores)),
                          1)
                : minimum(minimum(keys / fewestKeysOnCpu, it->query.extent() / 16), 1);
    const auto mask = maskOf(*it);
    if (!mask || pays_ == 0) return;

    origins_ = {"mask of " + labelOf(graph_, id)};
    const auto found = rangesOf(*it, *mask);
    if (!found) return;
    const auto read = [&](const Expr& it) { return guard(it, pays_ > 0); };
    const Expr safe = (pays_ > 0) & read(isSafeToSkip(value, *mask, found->depth));
    const KeyRanges& ranges = found->ranges;
    std::get<Attention>(graph_[id].definition).ranges = {
        where(safe, read(ranges.first), 0), where(safe, read(ranges.end), word(keys)),
        read(ranges.plainFirst), read(ranges.plainEnd), mask->plainScore};
  }

 private:
  static Expr biasOf(const Attention& it) {
    return substitute(it.score, {it.product}, {zeroOf(it.product.type())});
  }

  std::optional<Scanned> rangesOf(const Attention& it, const AttentionMask& mask) {
    if (const auto seen = solveForKeys(it, mask.isSeen); seen && !isTrue(mask.isSeen)) {
      if (const auto plain = solveForKeys(it, mask.isPlain)) {
        return Scanned{
            {word(seen->first), word(seen->second), word(plain->first), word(plain->second)},
            real(deepest)};
      }
    }
    // Layers share a scan if all that it is made from is the same.
    const Expr key =
        where(mask.isPlain & (pays_ > 0), biasOf(it), cast(flat({it.query, it.key}), Float32));
    if (!scans_.contains(key)) scans_[key] = scan(it, mask);
    return scans_[key];
  }

  /// A Reduce of `body` over `inner` at each point of `given`, as a Load. It is empty, and so is
  /// not launched, at sizes where skipping does not pay.
  Expr reduce(Combiner combiner, const Exprs& given, const Exprs& inner, const Expr& body) {
    const Exprs outer = given.empty() ? Exprs{axis(firstNewId, 1)} : given;
    Shape shape = extentsOf(outer);
    shape[0] = shape[0] * pays_;
    const Exprs axes = axesOf(shape), summed = axesOf(extentsOf(inner), std::ssize(shape));
    const Expr term = substitute(body, joined({outer, inner}), joined({axes, summed}));
    Value value{term.type(), shape, Reduce{combiner, summed, term}, origins_};
    if (has(term, Op::Load) && overConstants(graph_, term) && isStatic(term) &&
        countOf(joined({axes, summed})).integer())
      value.definition = Constant{compute(value, constantsOf(graph_))};
    return graph_.at(graph_.add(std::move(value)), asIndices(outer));
  }

  std::optional<Scanned> scan(const Attention& it, const AttentionMask& mask) {
    const Expr bias = biasOf(it);
    const Exprs batch = axesIn({bias, mask.isPlain}, it.batch),
                query = axesIn({bias, mask.isPlain}, {it.query});
    const Exprs rows = joined({batch, query});
    if (typicalCount(joined({it.batch, {it.query}})) * std::min(layers_[bias], fewestUses / 2) <
        typicalCount(rows) * fewestUses)
      return std::nullopt;

    const auto ofRow = [&](Combiner combiner, const Expr& body) {
      return reduce(combiner, rows, {it.key}, body);
    };
    const Expr keys = word(it.key.extent()), key = word(it.key);
    const Expr masked = (bias <= maskedBias) & (ofRow(Maximum, bias) >= seenBias);
    const Expr first = ofRow(Minimum, where(masked, keys, key));
    const Expr end = ofRow(Maximum, where(masked, 0, key + 1));
    const Expr holes = ofRow(Maximum, word((key >= first) & (key < end) & !mask.isPlain));
    const Expr depth = ofRow(Minimum, where(masked, minimum(-bias, deepest), INFINITY));

    Scanned found{{first, end, first, where(holes > 0, 0, end)}, reduce(Minimum, {}, rows, depth)};
    const auto* known = std::get_if<Constant>(&graph_[found.depth.id()].definition);
    if (known && std::isinf(known->tensor.realAt(0))) return std::nullopt;
    if (query.empty()) return found;

    // Each span of queries takes the same bounds, so that a tile needs to load only a few. One
    // Maximum finds all four.
    const Exprs axes = axesOf({ceilDivide(it.query.extent(), KeyRanges::span), 4, KeyRanges::span},
                              firstNewId + 1);
    const Expr &span = axes[0], &which = axes[1], &member = axes[2];
    const Expr bound = where(which < 2, where(which < 1, -first, end),
                             where(which < 3, first, -found.ranges.plainEnd));
    const Expr row = minimum(span * KeyRanges::span + member, it.query.extent() - 1);
    const Expr widest = reduce(Maximum, joined({batch, {span, which}}), {member},
                               substitute(bound, {it.query}, {row}));
    const auto at = [&](int place) {
      return substitute(widest, {span, which}, {it.query / KeyRanges::span, place});
    };
    found.ranges = {-at(0), at(1), at(2), -at(3)};
    return found;
  }

  Expr isSafeToSkip(const Value& value, const AttentionMask& mask, const Expr& depth) {
    const auto& it = std::get<Attention>(value.definition);
    // No finite Float16s overflow a sum, and a query that is not finite spoils its row either way.
    const double largestHalf = largestOf(Float16);
    const bool isBounded = arithmetic_.operandType(graph_, value) == Float16 &&
                           !has(it.score, Op::Tanh) && !has(it.score, Op::Narrow);
    const auto swingOf = [&](const Expr& product) {
      // One score may rise by so much and another fall, and both are rounded.
      return product * (2.1 * mask.slope) - 2 * seenBias;
    };
    const Expr terms = cast(it.depth.extent(), Float32), masks = depth < INFINITY;
    const Expr needsQueries =
        isBounded ? depth <= swingOf(terms * (largestHalf * largestHalf)) : masks;
    const Expr largest =
        largestAmong({{it.keys, masks}, {it.values, masks}, {it.queries, needsQueries}});
    const Expr product = largest * largest * terms;
    const bool rounds = has(it.score, Op::Narrow);
    return (swingOf(product) < depth) &
           (product * std::max(mask.slope, 1.0) < (rounds ? 6e4 : deepest));
  }

  struct Operand {
    Expr load;
    Expr wanted;  ///< Whether it is read
  };

  /// The part of a value that a load may read, such as the keys in a merged projection.
  struct Region {
    Exprs first;
    Shape shape;
  };

  Region regionOf(const Expr& load) const {
    Region region{{}, graph_[load.id()].shape};
    for (size_t dimension = 0; dimension < region.shape.size(); ++dimension) {
      const Bounds read = load.operand(dimension).bounds();
      const bool isInside =
          read.low >= 0 && read.low <= read.high && read.high < region.shape[dimension].integer();
      region.first.emplace_back(isInside ? read.low : 0);
      if (isInside) region.shape[dimension] = read.high - read.low + 1;
    }
    return region;
  }

  /// The largest magnitude in all of these, or NaN.
  Expr largestAmong(std::vector<Operand> operands) {
    constexpr int64_t pieceLength = 8192;
    std::erase_if(operands, [](const Operand& it) { return isTrue(!it.wanted); });
    Expr most = 0;
    for (const Operand& it : operands) most = maximum(most, product(regionOf(it.load).shape));
    const Expr piece = axis(0, ceilDivide(most, pieceLength)), within = axis(1, pieceLength);
    const Expr position = piece * pieceLength + within;
    Expr magnitude = real(0);
    for (const auto& [load, wanted] : operands) {
      auto [indices, shape] = regionOf(load);
      std::vector<int> order = graph_[load.id()].layout;
      for (int dimension = std::ssize(order); dimension < shape.size(); ++dimension)
        order.push_back(dimension);
      const Exprs digits = unflatten(position, mapped(order, [&](int it) { return shape[it]; }));
      for (size_t n = 0; n < order.size(); ++n) indices[order[n]] = indices[order[n]] + digits[n];
      const Expr element =
          guard(graph_.at(load.id(), indices), wanted & (position < product(shape)));
      magnitude = maximum(magnitude, apply(Op::Abs, {widenedOperand(element, magnitude.type())}));
    }
    return reduce(Maximum, {}, {piece}, reduce(Maximum, {piece}, {within}, magnitude));
  }

  Graph& graph_;
  const Arithmetic& arithmetic_;
  std::unordered_map<Expr, int> layers_;  ///< By their bias
  std::unordered_map<Expr, std::optional<Scanned>> scans_;
  // Of the Attention at hand:
  Expr pays_;  ///< One at the sizes where skipping does, and else zero
  std::vector<std::string> origins_;
};

}  // namespace

void findKeyRanges(Graph& graph, const Arithmetic& arithmetic) {
  RangeFinder finder(graph, arithmetic);
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) finder.find(id);
}

}  // namespace smalti::internal::engine
