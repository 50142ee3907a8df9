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

#include "codegen/templates/gpu/matmul/column_sums.h"
#include "engine/compiler/passes/analysis/memory_order.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/library/common/scalar_functions.h"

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

/// The partial results of one Reduce. They have the value's axes, and then `second`, the inner axes
/// of the Reduce that finishes them.
class Partials {
 public:
  Partials(Graph& graph, const Value& value, const Pieces& pieces, bool inEpilogue)
      : length(countOf(pieces.cut)),
        piece(inEpilogue ? codegen::fewestSummedRows
                         : std::min(pieces.length, length.bounds().high)),
        // A GEMM's halo adds rows, and its tiles need not start where an image does.
        count(inEpilogue ? (length + length / 8) / piece + 2 : ceilDivide(length, piece)),
        second(axesOf(joined({extentsOf(pieces.kept), {count}}), std::ssize(value.shape))),
        first(second.back() * piece),
        graph_(graph),
        pieces_(pieces),
        like_{.shape = joined({value.shape, extentsOf(second)}),
              .origins = value.origins,
              .numerics = {.exact = value.numerics.exact, .partial = inEpilogue}},
        k_(axis(std::ssize(like_.shape), piece)) {}

  const Expr length;
  const int64_t piece;
  const Expr count;
  const Exprs second;
  const Expr first;  ///< Of the piece's elements

  Expr inside() const { return first + k_ < length; }

  /// `body`, which is over the Reduce's own inner axes, at each element of a piece.
  Expr inPiece(const Expr& body) const {
    const Exprs positions =
        joined({unflatten(first + k_, extentsOf(pieces_.cut)), {second.begin(), second.end() - 1}});
    return guard(substitute(body, joined({pieces_.cut, pieces_.kept}), positions), inside());
  }

  Expr add(ElementType type, Definition definition) const {
    Value value = like_;
    value.type = type;
    value.definition = std::move(definition);
    return graph_.at(graph_.add(std::move(value)), axesOf(like_.shape));
  }

  /// `term` must be harmless past the last element.
  Expr reduceAll(Combiner combiner, const Expr& term) const {
    return add(term.type(), Reduce{combiner, {k_}, term});
  }

  Expr reduce(Combiner combiner, const Expr& term) const {
    return reduceAll(combiner, where(inside(), term, identityOf(combiner, term.type())));
  }

 private:
  Graph& graph_;
  Pieces pieces_;
  Value like_;
  Expr k_;
};

class Splitter {
 public:
  Splitter(Graph& graph, const Arithmetic& arithmetic, Regime& regime)
      : graph_(graph), arithmetic_(arithmetic), regime_(regime) {}

  void split(ValueId id) {
    const Value value = graph_[id];
    const auto* whole = std::get_if<Reduce>(&value.definition);
    if (!whole || !largestLoad(graph_, whole->body).defined()) return;
    if (separate(id, value, *whole)) return;
    const Reduce reduce =
        inDigits(graph_, *whole, std::ssize(value.shape) + std::ssize(whole->inner));
    const auto pieces = choosePieces(graph_, value, reduce, arithmetic_, regime_);
    if (!pieces) return;

    Definition finished;
    if (const Split* sum = sumBeforeVariance(value, reduce)) {
      finished = splitVariance(value, reduce, *pieces, sum->partial);
    } else if (const Split* extreme = extremeBeforePosition(value, reduce)) {
      finished = splitPosition(value, reduce, *pieces, *extreme);
    } else {
      const bool inEpilogue = pieces->length == stridedPiece && countOf(pieces->cut).integer() &&
                              sumsGemm(value, reduce);
      const Partials partials(graph_, value, *pieces, inEpilogue);
      const Expr partial = partials.reduce(reduce.combiner, partials.inPiece(reduce.body));
      splits_.push_back({id, reduce, partial});
      finished = Reduce{reduce.combiner, partials.second, partial};
    }
    graph_[id].definition = std::move(finished);
  }

 private:
  struct Split {
    ValueId id;
    Reduce whole;
    Expr partial;
  };

  /// An earlier split, of the same rows, that passes `test`.
  const Split* findSplit(const Value& value, const Reduce& reduce,
                         const std::function<bool(const Split&)>& test) const {
    const auto found = std::find_if(splits_.rbegin(), splits_.rend(), [&](const Split& it) {
      return it.whole.inner == reduce.inner && graph_[it.id].shape == value.shape && test(it);
    });
    return found == splits_.rend() ? nullptr : &*found;
  }

  /// For a sum of (element - centre)^2, the sum of the same elements.
  const Split* sumBeforeVariance(const Value& value, const Reduce& reduce) const {
    const Expr& square = reduce.body;
    if (reduce.combiner != Combiner::Sum || value.numerics.exact || !isFloat(square.type()) ||
        square.op() != Op::Multiply || square.operand(0) != square.operand(1) ||
        square.operand(0).op() != Op::Subtract ||
        containsAny(square.operand(0).operand(1), reduce.inner)) {
      return nullptr;
    }
    return findSplit(value, reduce, [&](const Split& it) {
      return it.whole.combiner == Combiner::Sum && it.whole.body == square.operand(0).operand(0);
    });
  }

  /// One read gives the mean and the variance. `sum` is that of each piece.
  Definition splitVariance(const Value& value, const Reduce& reduce, const Pieces& pieces,
                           const Expr& sum) {
    const ElementType type = reduce.body.type();
    const bool inEpilogue = graph_[sum.id()].numerics.partial;
    const Partials partials(graph_, value, pieces, inEpilogue);
    const Expr &deviation = reduce.body.operand(0), &centre = deviation.operand(1);
    const Expr element = partials.inPiece(deviation.operand(0));
    if (inEpilogue) {
      // The square is multiplied out. What cancels then is less than the elements' own rounding.
      const Expr share = cast(partials.length, type) / cast(partials.count, type);
      Value squares = value;
      squares.definition = Reduce{Combiner::Sum, partials.second,
                                  partials.reduce(Combiner::Sum, element * element) +
                                      centre * (centre * share - sum * 2.0)};
      const Expr total = graph_.at(graph_.add(std::move(squares)), axesOf(value.shape));
      return Map{maximum(total, zeroOf(type))};
    }
    // Each piece measures from its own mean.
    const Expr size = cast(minimum(partials.length - partials.first, partials.piece), type);
    const Expr mean = partials.add(type, Map{sum / size});
    const Expr within = element - mean, between = mean - centre;
    return Reduce{Combiner::Sum, partials.second,
                  partials.reduce(Combiner::Sum, within * within) + size * (between * between)};
  }

  /// For the first or last position that holds a row's extreme or a NaN, that extreme.
  const Split* extremeBeforePosition(const Value& value, const Reduce& reduce) const {
    const auto selects = [](Combiner it) {
      return it == Combiner::Minimum || it == Combiner::Maximum;
    };
    if (!selects(reduce.combiner) || reduce.body.op() != Op::Cast) return nullptr;
    const Expr& choice = reduce.body.operand(0);
    if (choice.op() != Op::Select || containsAny(choice.operand(2), reduce.inner)) return nullptr;
    const Expr &position = choice.operand(1), &otherwise = choice.operand(2);
    if (!isTrue(reduce.combiner == Combiner::Minimum ? position <= otherwise
                                                     : position >= otherwise))
      return nullptr;
    return findSplit(value, reduce, [&](const Split& it) {
      const Expr& element = it.whole.body;
      if (!selects(it.whole.combiner)) return false;
      const Expr holds = equal(element, graph_.at(it.id, axesOf(value.shape)));
      return choice.operand(0) == (isFloat(element.type()) ? holds | isNaN(element) : holds);
    });
  }

  /// One read gives both: each piece finds the position of its own extreme.
  Reduce splitPosition(const Value& value, const Reduce& reduce, const Pieces& pieces,
                       const Split& extreme) {
    const Partials partials(graph_, value, pieces, false);
    const Expr& choice = reduce.body.operand(0);
    const Expr &wins = choice.operand(0), &otherwise = choice.operand(2);
    const Expr winsInPiece = substitute(
        partials.inPiece(wins), {partials.inPiece(graph_.at(extreme.id, axesOf(value.shape)))},
        {extreme.partial});
    const Expr own = partials.reduceAll(
        reduce.combiner,
        cast(where(partials.inside() & winsInPiece, partials.inPiece(choice.operand(1)), otherwise),
             value.type));
    return {reduce.combiner, partials.second,
            where(substitute(wins, {extreme.whole.body}, {extreme.partial}), own,
                  cast(otherwise, value.type))};
  }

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

  Graph& graph_;
  const Arithmetic& arithmetic_;
  Regime& regime_;
  std::vector<Split> splits_;
};

}  // namespace

void splitReductions(Graph& graph, const Arithmetic& arithmetic, Regime& regime) {
  Splitter splitter(graph, arithmetic, regime);
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) splitter.split(id);
}

}  // namespace smalti::internal::engine
