// A kernel gives each row of a Reduce to one task. Where that would leave processors idle, or read
// memory with a stride, the rows are cut into pieces that are reduced first.
//
// GroupNorm over channels-last x[h, w, c], with 512 x 512 pixels and 32 groups of 4 channels:
//
//   sum[g] = the sum over (m, h, w) of x[h, w, 4g + m]        32 rows, in runs of 4 elements
//
//   partial[g, m, p] = the sum over k < 256 of x[pixel 256p + k, 4g + m]      131,072 rows
//   sum[g] = the sum over (m, p) of partial[g, m, p]
//
// The pieces are the same on every run, and so are the bits of the result.

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "engine/compiler/passes/analysis/memory_order.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

/// The rows that take a task about as long as the launches that a split adds. One block of an H100
/// sums a contiguous row at 150 GB/s, and eight neighbouring columns at 30.
constexpr int64_t longestContiguousRow = 65536, longestColumn = 4096;
/// A block takes about 3 ns for each element of a row that comes in runs, since it divides to find
/// it.
constexpr int64_t longestBrokenRow = 3000;
/// A CPU unrolls such a row, and would divide in every lane of a longer one.
constexpr int64_t longestUnrolledRow = 16;
/// A GPU reads such a window from its L1 cache as fast as it could store and load the columns.
constexpr int64_t largestWindowOnGpu = 64;
/// A shorter run of a row's elements wastes part of a cache line, or of a vector.
constexpr int64_t shortestRun = 64;
/// A piece stays in a block's registers: alone if it is contiguous, and else beside 31 neighbours.
constexpr int64_t contiguousPiece = 4096, stridedPiece = 256;
/// The fewest rows of a GEMM's tile whose epilogue sums the pieces, as in `column_sums.h`.
constexpr int64_t tiledPiece = 128;

/// Splits each inner axis that a reshape has merged into the dimensions that it came from.
Reduce inDigits(const Graph& graph, Reduce reduce, int firstId) {
  for (const Expr& digit : collect(largestLoad(graph, reduce.body), Op::FloorDivide)) {
    const auto merged = std::ranges::find(reduce.inner, digit.operand(0));
    const Expr& radix = digit.operand(1);
    if (merged == reduce.inner.end() || has(radix, Op::Axis) || merged->extent() % radix != 0)
      continue;
    const Exprs parts = axesOf({merged->extent() / radix, radix}, firstId);
    reduce.body = substitute(reduce.body, {*merged}, {flat(parts)});
    reduce.inner.insert(reduce.inner.erase(merged), parts.begin(), parts.end());
    return inDigits(graph, reduce, firstId + 2);
  }
  return reduce;
}

/// How a Reduce is cut. Its inner axes are `cut`, in memory order, and `kept`.
struct Pieces {
  Exprs cut;
  Exprs kept;  ///< They lie inside an axis of the result, so they wait for the second Reduce
  int64_t length;
};

/// It asks first what is seldom true, so that most sizes share a regime.
std::optional<Pieces> choosePieces(const Graph& graph, const Value& value, const Reduce& reduce,
                                   const Arithmetic& arithmetic, Regime& regime) {
  const Exprs outer = varying(axesOf(value.shape));
  const auto reach = [&](const Exprs& axes, int64_t count) {
    return regime.reaches(countOf(axes), count);
  };
  const Expr load = largestLoad(graph, reduce.body);
  const auto ordered = [&](const Exprs& axes) {
    return inMemoryOrder(axes, graph[load.id()], indicesOf(load));
  };
  const Exprs inner = ordered(varying(reduce.inner));
  const Exprs all = ordered(joined({outer, inner}));
  const auto run = std::mismatch(inner.rbegin(), inner.rend(), all.rbegin()).first.base();
  Pieces strided{{inner.begin(), run}, {run, inner.end()}, stridedPiece};

  const bool gpu = arithmetic.mmaUnits;
  if (!strided.kept.empty() && !strided.cut.empty() &&
      reach(inner, gpu ? longestBrokenRow : longestUnrolledRow + 1) &&
      !reach(strided.kept, gpu ? stridedPiece : shortestRun)) {
    return strided;
  }
  const int64_t processors = arithmetic.processors;
  if (processors == 1) return std::nullopt;
  if (!strided.kept.empty()) {
    const bool idles = reach(inner, longestContiguousRow) && !reach(outer, processors);
    return idles ? std::optional(Pieces{inner, {}, contiguousPiece}) : std::nullopt;
  }
  // Neighbouring columns share a task.
  const bool idles = reach(inner, longestColumn) && !reach(outer, 32 * processors);
  return idles ? std::optional(strided) : std::nullopt;
}

class Splitter {
 public:
  Splitter(Graph& graph, const Arithmetic& arithmetic, Regime& regime)
      : graph_(graph), arithmetic_(arithmetic), regime_(regime) {}

  void split(ValueId id) {
    const Value value = graph_[id];
    const auto* whole = std::get_if<Reduce>(&value.definition);
    if (!whole || !largestLoad(graph_, whole->body).defined()) return;
    const int rank = std::ssize(value.shape);
    if (separate(id, value, *whole)) return;
    const Reduce reduce = inDigits(graph_, *whole, rank + std::ssize(whole->inner));
    const auto pieces = choosePieces(graph_, value, reduce, arithmetic_, regime_);
    if (!pieces) return;

    // The partial results have the value's axes, and then the inner axes of the second Reduce.
    const Expr length = product(extentsOf(pieces->cut));
    const auto deviation = asDeviation(value, reduce);
    // Its sum and its variance must have the same pieces.
    const bool isPartial =
        deviation ? graph_[sums_.at(deviation->element).partial.id()].numerics.partial
                  : pieces->length == stridedPiece && length.integer() && sumsGemm(value, reduce);
    const int64_t piece = isPartial ? tiledPiece : std::min(pieces->length, length.bounds().high);
    // A GEMM's halo adds rows, and its tiles need not start where an image does.
    const Expr count = isPartial ? (length + length / 8) / piece + 2 : ceilDivide(length, piece);
    const Shape rest = joined({extentsOf(pieces->kept), {count}});
    const Shape shape = joined({value.shape, rest});
    const Exprs second = axesOf(rest, rank);
    const Expr k = axis(std::ssize(shape), piece);
    const Expr first = second.back() * piece, inside = first + k < length;
    const Exprs positions =
        joined({unflatten(first + k, extentsOf(pieces->cut)), {second.begin(), second.end() - 1}});
    const auto inPiece = [&](const Expr& body) {
      return guard(substitute(body, joined({pieces->cut, pieces->kept}), positions), inside);
    };
    const ElementType type = reduce.body.type();
    const auto add = [&](Definition definition) {
      const Numerics numerics{.exact = value.numerics.exact, .partial = isPartial};
      return graph_.at(
          graph_.add({type, shape, std::move(definition), value.origins, {}, numerics}),
          axesOf(shape));
    };
    const auto addPartial = [&](const Expr& term) {
      return add(
          Reduce{reduce.combiner, {k}, where(inside, term, identityOf(reduce.combiner, type))});
    };

    Expr term;
    if (deviation && isPartial) {
      // The square is multiplied out. What cancels then is less than the elements' own rounding.
      const Expr element = inPiece(deviation->element), &centre = deviation->centre;
      const Expr share = cast(length, type) / cast(count, type);
      term = addPartial(element * element) +
             centre * (centre * share - sums_.at(deviation->element).partial * 2.0);
      Value sum = value;
      sum.definition = Reduce{Combiner::Sum, second, term};
      const Expr total = graph_.at(graph_.add(std::move(sum)), axesOf(value.shape));
      graph_[id].definition = Map{maximum(total, zeroOf(type))};
      return;
    }
    if (deviation) {
      // Each piece measures from its own mean, so that one read gives the mean and the variance.
      const Expr size = cast(minimum(length - first, piece), type);
      const Expr mean = add(Map{sums_.at(deviation->element).partial / size});
      const Expr within = inPiece(deviation->element) - mean, between = mean - deviation->centre;
      term = addPartial(within * within) + size * (between * between);
    } else {
      term = addPartial(inPiece(reduce.body));
      if (reduce.combiner == Combiner::Sum) sums_[reduce.body] = {value.shape, reduce.inner, term};
    }
    graph_[id].definition = Reduce{reduce.combiner, second, term};
  }

 private:
  /// Whether it sums what a GEMM's epilogue computes in Float16, and so might sum too, or its ReLU.
  bool sumsGemm(const Value& value, const Reduce& reduce) const {
    if (reduce.combiner != Combiner::Sum || value.numerics.exact) return false;
    const Expr& element = reduce.body;
    const Exprs loads = collect(element, Op::Load);
    if (!arithmetic_.mmaUnits || loads.size() != 1 || !isPlainLoad(loads[0])) return false;
    const Expr rectified = maximum(loads[0], zeroOf(loads[0].type()));
    if (element != loads[0] && element != rectified) return false;
    const Value& source = graph_[loads[0].id()];
    return source.type == ElementType::Float16 && (isMatmul(source) || readsMatmul(graph_, source));
  }

  /// Pools a large window one dimension at a time, which takes k + k steps in place of k * k:
  ///
  ///   columns[y, p] = the largest of x[y + i, p]
  ///   result[y, x] = the largest of columns[y, x + j]
  bool separate(ValueId id, const Value& value, const Reduce& reduce) {
    const Expr load = largestLoad(graph_, reduce.body);
    Exprs taps = inMemoryOrder(varying(reduce.inner), graph_[load.id()], indicesOf(load));
    const int64_t largest = arithmetic_.mmaUnits ? largestWindowOnGpu : longestUnrolledRow;
    if (taps.size() < 2 || countOf(taps).integer().value_or(0) <= largest) return false;
    const Expr tap = taps.back();
    taps.pop_back();
    const Exprs indices = indicesOf(load), axes = axesOf(value.shape);
    const auto indexOf = [&](const Expr& inner) {
      const auto found =
          std::ranges::find_if(indices, [&](const Expr& it) { return contains(it, inner); });
      return found == indices.end() ? Expr(0) : *found;
    };
    // A group norm's channels look like one window, but its pixels are no other.
    if (!containsAny(indexOf(taps.back()), axes)) return false;
    const Expr index = indexOf(tap);
    const Exprs outputs = axesIn({index}, axes);
    const auto stride = outputs.size() == 1 ? strideOf(index, outputs[0]) : std::nullopt;
    if (!stride || !isTrue(*stride > 0) || !isTrue(*stride <= tap.extent())) return false;

    const Expr &output = outputs[0], under = output * *stride + tap;
    Shape shape = value.shape;
    shape[output.id()] = (output.extent() - 1) * *stride + tap.extent();
    const Expr position = axesOf(shape)[output.id()];
    const Expr body = substitute(reduce.body, {output, tap}, {0, position});
    if (substitute(body, {position}, {under}) != reduce.body) return false;
    Exprs inner = reduce.inner, place = axes;
    std::erase(inner, tap);
    place[output.id()] = under;
    const ValueId columns = graph_.add({body.type(),
                                        shape,
                                        Reduce{reduce.combiner, inner, body},
                                        value.origins,
                                        value.layout,
                                        {.exact = value.numerics.exact}});
    graph_[id].definition = Reduce{reduce.combiner, {tap}, graph_.at(columns, place)};
    split(columns);
    return true;
  }

  struct Deviation {
    Expr element, centre;
  };

  /// For a sum of (element - centre)^2, where the sum of the same elements has been split.
  std::optional<Deviation> asDeviation(const Value& value, const Reduce& reduce) const {
    const Expr& square = reduce.body;
    if (reduce.combiner != Combiner::Sum || value.numerics.exact || !isFloat(square.type()) ||
        square.op() != Op::Multiply || square.operand(0) != square.operand(1) ||
        square.operand(0).op() != Op::Subtract) {
      return std::nullopt;
    }
    Deviation found{square.operand(0).operand(0), square.operand(0).operand(1)};
    const auto sum = sums_.find(found.element);
    if (sum == sums_.end() || sum->second.shape != value.shape ||
        sum->second.inner != reduce.inner || containsAny(found.centre, reduce.inner)) {
      return std::nullopt;
    }
    return found;
  }

  struct SplitSum {
    Shape shape;
    Exprs inner;
    Expr partial;
  };

  Graph& graph_;
  const Arithmetic& arithmetic_;
  Regime& regime_;
  std::unordered_map<Expr, SplitSum> sums_;  ///< By what they add up
};

}  // namespace

void splitReductions(Graph& graph, const Arithmetic& arithmetic, Regime& regime) {
  Splitter splitter(graph, arithmetic, regime);
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) splitter.split(id);
}

}  // namespace smalti::internal::engine
