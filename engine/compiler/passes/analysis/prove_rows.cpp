// The proof goes from the outputs back. A claim says where a value keeps the rows: along one
// dimension, at (outer * rows + row) * stride + inner. That position is substituted into the
// definition. Each Load must then read the same row, which makes a claim about its operand, or read
// what all rows share; and apart from the Loads, neither `row` nor `rows` may be left.
//
//   %1 [rows*length,64] = Map %0[i / length, i % length, j]      claimed: dimension 0, stride
//   length
//     with i = row * length + inner, it reads %0[row, inner, j]: claims dimension 0, stride 1
//
// A maximum over the whole batch, as in dynamic quantisation, is read by all rows and reads an
// input, so it fails. So does a random number, which is a function of its position.

#include "engine/compiler/passes/analysis/prove_rows.h"

#include <algorithm>
#include <optional>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/graph/routine.h"

namespace smalti::internal::engine {
namespace {

struct Claim {
  /// None, for a value that all rows share.
  std::optional<int> dimension;
  Expr stride;

  bool operator==(const Claim&) const = default;
};

class Prover {
 public:
  Prover(const Graph& graph, const Expr& rows)
      : graph_(graph), rows_(rows), row_(axis(nextId_++, rows)), claims_(graph.values.size()) {}

  bool run() {
    for (const Requirement& requirement : graph_.requirements) {
      if (!isFree(requirement.condition)) return false;
    }
    for (const auto* ports : {&graph_.inputs, &graph_.outputs}) {
      for (const Port& port : *ports) {
        const Shape& shape = graph_[port.value].shape;
        if (shape.empty() || shape[0] != rows_) return false;
        add(port.value, {0, 1});
      }
    }
    for (auto id = std::ssize(graph_.values) - 1; id >= 0; --id) {
      for (const Claim& claim : claims_[id]) {
        if (!holds(graph_[id], claim)) return false;
      }
    }
    return true;
  }

 private:
  bool isFree(const Expr& expr) const { return !containsAny(expr, Exprs{row_, rows_}); }
  bool areFree(const Exprs& exprs) const {
    return std::ranges::all_of(exprs, [&](const Expr& expr) { return isFree(expr); });
  }

  void add(ValueId id, const Claim& claim) {
    if (std::ranges::count(claims_[id], claim) == 0) claims_[id].push_back(claim);
  }

  /// Any position of `row_` along a dimension, if the dimension can hold rows at that stride.
  std::optional<Expr> positionIn(const Expr& extent, const Expr& stride) {
    const Expr outer = extent / (rows_ * stride);
    if (!isFree(outer) || outer * rows_ * stride != extent) return std::nullopt;
    const Exprs digits = asIndices({axis(nextId_++, outer), axis(nextId_++, stride)});
    return (digits[0] * rows_ + row_) * stride + digits[1];
  }

  /// The stride, if `index` is such a position.
  std::optional<Expr> strideOfRow(const Expr& index) const {
    std::optional<Expr> stride = strideOf(index, row_);
    if (!stride || !isFree(*stride) || stride->bounds().low < 1) return std::nullopt;
    const Expr outer = index / (rows_ * *stride), inner = index % *stride;
    if (!areFree({outer, inner}) || (outer * rows_ + row_) * *stride + inner != index) return {};
    return stride;
  }

  /// What a Load asks of its operand, unless it may read another row.
  std::optional<Claim> claimOf(const Expr& load) const {
    if (!isFree(load.mask())) return std::nullopt;
    Claim claim;
    for (int dimension = 0; dimension < std::ssize(load.indices()); ++dimension) {
      if (isFree(load.indices()[dimension])) continue;
      const std::optional<Expr> stride = strideOfRow(load.indices()[dimension]);
      if (!stride || claim.dimension) return std::nullopt;
      claim = {dimension, *stride};
    }
    return claim;
  }

  /// Whether positions along `dimension` matter to a definition through its bodies alone.
  static bool isParallel(const Value& value, int dimension) {
    if (const auto* scan = std::get_if<Scan>(&value.definition))
      return scan->along != axesOf(value.shape)[dimension];
    if (const auto* scatter = std::get_if<Scatter>(&value.definition))
      return dimension < std::ssize(scatter->batch);
    if (is<Sort>(value)) return dimension + 1 < std::ssize(value.shape);
    if (is<Conv>(value)) return dimension == 0;
    return is<Input>(value) || is<Map>(value) || is<Reduce>(value) || is<RoutineCall>(value) ||
           isMatmul(value);
  }

  /// The sizes that a definition has beside its shape and its bodies.
  static Exprs innerSizesOf(const Definition& definition) {
    Exprs sizes = extentsOf(innerAxesOf(definition));
    if (const auto* conv = std::get_if<Conv>(&definition)) {
      for (const Window& window : conv->windows) sizes.push_back(window.padding);
    }
    return sizes;
  }

  bool holds(const Value& value, const Claim& claim) {
    const auto* call = std::get_if<RoutineCall>(&value.definition);
    if ((call && !call->isBuiltIn()) || (is<Input>(value) && claim != Claim{0, 1})) return false;
    if (call == nullptr && !areFree(innerSizesOf(value.definition))) return false;
    Shape others = value.shape;
    Exprs tasks = call != nullptr ? call->routine().tasks : Exprs();
    const auto countsRows = [&](const Expr& task) { return !isFree(task.extent()); };
    if (!claim.dimension) {
      return areFree(others) && std::ranges::none_of(tasks, countsRows) &&
             bodiesHold(value, {}, {}, {});
    }

    const int dimension = *claim.dimension;
    others.erase(others.begin() + dimension);
    const std::optional<Expr> position = positionIn(value.shape[dimension], claim.stride);
    if (!position || !areFree(others) || !isParallel(value, dimension)) return false;
    if (call == nullptr)
      return bodiesHold(value, {axesOf(value.shape)[dimension]}, {*position}, {});

    // A task must belong to one row, and touch that row of the result alone.
    if (std::ranges::count_if(tasks, countsRows) != 1) return false;
    const Expr task = *std::ranges::find_if(tasks, countsRows);
    const Expr flatStride = claim.stride * product(std::span(value.shape).subspan(dimension + 1));
    return task.extent() == rows_ && bodiesHold(value, {task}, {row_}, flatStride);
  }

  bool bodiesHold(const Value& value, const Exprs& axes, const Exprs& positions,
                  const Expr& resultStride) {
    bool holds = true;
    const auto hideRead = [&](const Expr& node) {
      if (node.op() == Op::Load) {
        const std::optional<Claim> claim = claimOf(node);
        if (claim) add(node.id(), *claim);
        holds = holds && claim.has_value();
      } else if (resultStride.defined() && node.op() == Op::Variable && node.id() == 0 &&
                 !node.indices().empty()) {
        holds = holds && strideOfRow(node.indices()[0]) == resultStride;
      } else {
        return node;
      }
      return variable(nextId_++, node.type());
    };
    forEachBody(value.definition, [&](const Expr& body) {
      const Expr rest = rewrite(substitute(body, axes, positions), hideRead);
      holds = holds && isFree(rest);
    });
    return holds;
  }

  const Graph& graph_;
  int nextId_ = 1 << 20;  ///< Above the ids of any definition's own axes and variables
  Expr rows_;
  Expr row_;
  std::vector<std::vector<Claim>> claims_;  ///< By value
};

}  // namespace

bool proveRowsIndependent(Graph graph) {
  if (graph.inputs.empty()) return false;
  const Shape first = graph[graph.inputs[0].value].shape;
  if (first.empty() || first[0].op() != Op::Symbol) return false;
  // A lone row would get another graph too.
  if (first[0].bounds().low > 1 || graph.assumesRank) return false;
  // Exporters index masks by a range over the rows, which must be inlined to be seen through.
  simplify(graph);
  tidy(graph);
  return Prover(graph, first[0]).run();
}

}  // namespace smalti::internal::engine
