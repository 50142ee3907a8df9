// A grouped GEMM. In a mixture of experts, each row is multiplied by the matrix that it picks:
//
//   y[row,n] = the sum over k of x[row,k] * w[pick[row],n,k]
//
// As a Reduce, that reads a matrix for each row. With many rows, those that pick the same matrix
// are gathered into tiles, and each tile is one matrix of a batched Contract. In tiles of two:
//
//   pick     [2, 0, 2, 2, 0]
//   source   [1, 4,   0, 2,   3, -1,   -1, -1]    the row at each place; -1 is padding
//   owner    [0,      2,      2,       2]         the matrix of each tile
//   place    [2, 0, 3, 4, 1]                      of each row
//
// No size depends on data: there are tiles enough for any picks. One that is left empty takes the
// first row's matrix, so that a matrix that no row picks is never read.

#include <algorithm>

#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// A matrix with a shorter side would leave most of a GEMM's tile empty.
constexpr int64_t shortestSide = 16;

/// The parts of such a Reduce.
struct PickedProduct {
  Exprs rows, columns;
  Expr depth;
  Expr pick;     ///< Over rows
  Expr matrix;   ///< An axis over what can be picked
  Expr left;     ///< Over rows and depth
  Expr weights;  ///< Over matrix, columns and depth
};

std::optional<PickedProduct> asPickedProduct(const Value& value) {
  const auto* it = std::get_if<Reduce>(&value.definition);
  if (it == nullptr || it->combiner != Combiner::Sum || it->inner.size() != 1 ||
      it->body.op() != Op::Multiply || !isFloat(value.type) || value.numerics.exact) {
    return std::nullopt;
  }
  const Exprs axes = axesOf(value.shape);
  const Expr& depth = it->inner[0];
  for (const int side : {0, 1}) {
    const Expr &left = it->body.operand(side), &right = it->body.operand(1 - side);
    const Exprs picks = collect(right, Op::CheckedIndex);
    if (picks.size() != 1) continue;
    const Expr &pick = picks[0], &count = pick.operand(1);
    if (!isTrue(pick.mask()) || contains(pick, depth) || !(count.integer() > 1)) continue;
    const Expr matrix = axis(depth.id() + 1, count);
    const Expr weights = substitute(right, {pick}, {matrix});
    const Exprs rows = axesIn({left, pick}, axes), columns = axesIn({weights}, axes);
    if (!containsAny(weights, rows) && isTrue(countOf(rows) > 0) &&
        isTrue(minimum(countOf(columns), depth.extent()) >= shortestSide)) {
      return PickedProduct{rows, columns, depth, pick, matrix, left, weights};
    }
  }
  return std::nullopt;
}

/// The rows of a tile, or nothing if each matrix has too few on average to be worth grouping.
std::optional<int64_t> tileRowsFor(const PickedProduct& it, const Arithmetic& arithmetic,
                                   Regime& regime) {
  const auto averages = [&](int64_t rows) {
    return regime.reaches(countOf(it.rows), rows * *it.matrix.extent().integer());
  };
  // On an AVX-512 core, with matrices of 1,024 by 1,024, grouping breaks even at 3 rows for each
  // in Float32 and at 7 in 4 bits. Tiles of 32 overtake those of 16 at 32 rows, and those of 64
  // overtake them at about 256. A GPU's are twice as long, for its MMA's sake, and not measured.
  if (!averages(arithmetic.mmaUnits ? 4 : 8)) return std::nullopt;
  const int64_t shortest = arithmetic.mmaUnits ? 32 : 16;
  return shortest * (!averages(32) ? 1 : !averages(256) ? 2 : 4);
}

class Grouper {
 public:
  Grouper(Graph& graph, ValueId id, PickedProduct product, int64_t tileRows)
      : graph_(graph),
        value_(graph[id]),
        it_(std::move(product)),
        tileRows_(tileRows),
        rows_(countOf(it_.rows)),
        matrices_(it_.matrix.extent()),
        tiles_((rows_ + matrices_ * (tileRows - 1)) / tileRows) {}

  /// An element of the Reduce, from the GEMM's results.
  Expr run(const Arithmetic& arithmetic) {
    const Expr row = axis(0, rows_);
    const ValueId picks = add(Int32, {rows_}, Map{cast(inRow(it_.pick, row), Int32)});
    const ValueId places = placeRows(picks);
    const auto placeOf = [&](const Expr& index) {
      return checkedIndex(graph_.at(places, {index}), tiles_ * tileRows_);
    };
    const Expr update = axis(2, rows_);
    const ValueId sources = add(Int32, {tiles_, tileRows_},
                                Scatter{.update = update,
                                        .initial = integerConstant(Int32, -1),
                                        .place = placeOf(update),
                                        .element = cast(update, Int32)});
    const Expr place = placeOf(flat(it_.rows));
    return graph_.at(multiply(picks, sources, arithmetic),
                     {place / tileRows_, place % tileRows_, flat(it_.columns)});
  }

 private:
  ValueId add(ElementType type, Shape shape, Definition definition) {
    return graph_.add({type, std::move(shape), std::move(definition), value_.origins});
  }

  Expr inRow(const Expr& body, const Expr& row, const Expr& depth = 0) const {
    return substitute(body, joined({it_.rows, {it_.depth}}),
                      joined({unflatten(row, extentsOf(it_.rows)), {depth}}));
  }

  /// A counting sort, in which each matrix's rows start a tile.
  ValueId placeRows(ValueId picks) {
    const Exprs table = axesOf({matrices_, rows_});
    const Expr isOwn = equal(graph_.at(picks, {table[1]}), cast(table[0], Int32));
    const ValueId counts =
        add(Int32, extentsOf(table), Scan{Combiner::Sum, table[1], cast(isOwn, Int32)});

    const Expr other = axis(1, matrices_);
    const Expr count = checkedIndex(graph_.at(counts, {other, rows_ - 1}), rows_ + 1);
    const Expr padded = cast(ceilDivide(count, tileRows_) * tileRows_, Int32);
    const ValueId starts =
        add(Int32, {matrices_},
            Reduce{Combiner::Sum, {other}, where(other < table[0], padded, zeroOf(Int32))});

    const Expr row = axis(0, rows_), own = checkedIndex(graph_.at(picks, {row}), matrices_);
    return add(Int32, {rows_}, Map{graph_.at(starts, {own}) + graph_.at(counts, {own, row}) - 1});
  }

  /// [tile, row of the tile, column]
  ValueId multiply(ValueId picks, ValueId sources, const Arithmetic& arithmetic) {
    const Exprs in = axesOf({tiles_, tileRows_, it_.depth.extent()});
    const auto rowAt = [&](const Expr& place) {
      return checkedIndex(maximum(graph_.at(sources, {in[0], place}), 0), rows_);
    };
    const ValueId owners = add(Int32, {tiles_}, Map{graph_.at(picks, {rowAt(0)})});
    const Expr element = where(graph_.at(sources, {in[0], in[1]}) >= 0,
                               inRow(it_.left, rowAt(in[1]), in[2]), zeroOf(it_.left.type()));
    const ElementType stored =
        it_.left.op() == Op::Load ? graph_[it_.left.id()].type : it_.left.type();
    const ValueId gathered = add(stored, extentsOf(in), Map{element});

    const Shape shape{tiles_, tileRows_, countOf(it_.columns)};
    const Expr n = axis(2, shape[2]), k = axis(3, it_.depth.extent());
    const Expr owner = checkedIndex(graph_.at(owners, {in[0]}), matrices_);
    const Expr right = substitute(it_.weights, joined({{it_.matrix, it_.depth}, it_.columns}),
                                  joined({{owner, k}, unflatten(n, extentsOf(it_.columns))}));
    Contract gemm{.batch = {in[0]},
                  .m = {in[1]},
                  .n = {n},
                  .k = {k},
                  .left = graph_.at(gathered, {in[0], in[1], k}),
                  .right = right,
                  .bias = zeroOf(right.type())};
    // A CPU copies the left operand along K and the right one along N. The weights are the larger,
    // so they take the side on which they are not transposed.
    if (!arithmetic.mmaUnits && weightsRunAlongDepth()) {
      std::swap(gemm.left, gemm.right);
      std::swap(gemm.m, gemm.n);
    }
    const ValueId sums = add(value_.type, shape, gemm);
    graph_[sums].numerics.wide = value_.numerics.wide || overflows(arithmetic);
    return sums;
  }

  bool weightsRunAlongDepth() const {
    return anyNode(it_.weights, [&](const Expr& node) {
      return node.op() == Op::Load && contains(node, it_.matrix) &&
             contains(indicesOf(node).back(), it_.depth);
    });
  }

  /// Whether the precision would round some weight to infinity.
  bool overflows(const Arithmetic& arithmetic) const {
    return value_.type == Float32 && arithmetic.operandType(Float32) == Float16 &&
           overConstants(graph_, it_.weights) && isStatic(it_.weights) &&
           largestMagnitudeOf(graph_, it_.weights) > largestOf(Float16);
  }

  Graph& graph_;
  const Value value_;
  PickedProduct it_;
  int64_t tileRows_;
  Expr rows_, matrices_, tiles_;
};

}  // namespace

void groupExperts(Graph& graph, const Arithmetic& arithmetic, Regime& regime) {
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    const auto product = asPickedProduct(graph[id]);
    const auto tileRows = product ? tileRowsFor(*product, arithmetic, regime) : std::nullopt;
    if (!tileRows) continue;
    const Expr element = Grouper(graph, id, *product, *tileRows).run(arithmetic);
    graph[id].definition = Map{element};
  }
}

}  // namespace smalti::internal::engine
