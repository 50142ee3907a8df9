// A norm that feeds a matmul need not be stored. For a row x with mean m and scale r,
//
//   ((x - m) * r * gain + shift) @ W  =  r * (x @ V) + shift @ W
//
// where V is gain * W less the mean of each of its columns, so that V ignores m. The matmul reads
// x as it is, and of the norm there remain a sum and a sum of squares, which take one pass.
//
// Rounding V, and taking the variance in one pass, each err in proportion to m. Neither errs by
// more than storing x in 16 bits does, so this is done only where x is such a value.
//
// A quantised matmul reads bytes, which the kernel of the sums stores. The norm's floats are still
// spared: a residual connection computes them again from x.

#include <algorithm>
#include <cmath>
#include <optional>

#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

constexpr ElementType wide = ElementType::Float32;

/// scale * deviation * gain + shift. The scale is the same along a row; the gain and the shift are
/// constant, and the same for every row.
struct Factors {
  Expr scale = realConstant(wide, 1);
  Expr gain = realConstant(wide, 1);
  Expr shift;
};

/// Over the axes of the normalised value.
struct Norm : Factors {
  Expr x;
  Expr sum;      ///< The Load of the sum of x, if the mean is taken away
  Expr squares;  ///< The Load of the sum of the squared deviations
};

class NormFolder {
 public:
  NormFolder(Graph& graph, const Readers& readers, const Arithmetic& arithmetic, ValueId id)
      : graph_(graph),
        readers_(readers),
        arithmetic_(arithmetic),
        id_(id),
        rows_(axesOf(graph[id].shape)),
        along_(rows_.back()) {
    rows_.pop_back();
  }

  void fold() {
    const std::vector<ValueId>& readers = readers_[id_];
    const auto norm = recognise();
    if (!norm || !keepsRange(norm->gain) ||
        !std::ranges::all_of(readers, [&](ValueId reader) { return canTake(reader, *norm); })) {
      return;
    }
    const Expr sum = norm->sum.defined() ? addSum(norm->x) : Expr();
    const Expr scale = addStatistic(scaleOf(*norm, sum, addSum(norm->x * norm->x)));
    const Expr normal = sum.defined()
                            ? multiplyAdd(norm->x, scale, addStatistic(-sum / count() * scale))
                            : norm->x * scale;
    graph_[id_].definition = Map{
        norm->shift.defined() ? multiplyAdd(normal, norm->gain, norm->shift) : normal * norm->gain};

    for (const ValueId reader : readers) {
      if (is<Map>(graph_[reader])) {
        Expr body = std::get<Map>(graph_[reader].definition).body;
        const bool unshifted = norm->shift.defined() && moveShift(body, norm->shift);
        graph_[reader].definition = Map{replaceLoads(body, [&](const Expr& load) {
          if (load.id() != id_) return load;
          return unshifted
                     ? substitute(normal * norm->gain, axesOf(graph_[id_].shape), indicesOf(load))
                     : inlineLoad(graph_, load);
        })};
      } else {
        foldInto(reader, *norm, scale);
      }
    }
  }

 private:
  double count() const { return *along_.extent().integer(); }

  /// `expr` with the Maps of statistics inlined, and those that only take one away from a row.
  Expr expanded(const Expr& expr, int depth = 8) const {
    return replaceLoads(expr, [&](const Expr& load) {
      const auto* map = std::get_if<Map>(&graph_[load.id()].definition);
      if (!map || !isPlainLoad(load) || depth == 0) return load;
      const Expr element = inlineLoad(graph_, load);
      const bool shared = load.id() < std::ssize(readers_) && readers_[load.id()].size() > 1;
      if (!contains(load, along_))
        return asRead(graph_[load.id()], expanded(element, depth - 1), shared);
      const bool deviates = element.op() == Op::Subtract && isPlainLoad(element.operand(0)) &&
                            !contains(element.operand(1), along_);
      return deviates ? element.operand(0) - expanded(element.operand(1), depth - 1) : load;
    });
  }

  /// What `load` adds up, if it is a sum along the row.
  Expr termOf(const Expr& load) const { return reducedTermOf(graph_, load, Combiner::Sum, along_); }

  std::optional<Factors> factorsOf(const Expr& expr, const Expr& deviation) const {
    if (expr == deviation) return Factors();
    if (expr.operands().size() != 2) return std::nullopt;
    const int side = contains(expr.operand(0), deviation) ? 0 : 1;
    const Expr& other = expr.operand(1 - side);
    auto factors = factorsOf(expr.operand(side), deviation);
    if (!factors) return std::nullopt;
    const bool constant =
        overConstants(graph_, other) && isStatic(other) && !containsAny(other, rows_);
    const bool scales = expr.op() == Op::Multiply || (expr.op() == Op::Divide && side == 0);
    if (expr.op() == Op::Add && constant) {
      factors->shift = factors->shift.defined() ? factors->shift + other : other;
    } else if (scales && !factors->shift.defined() && (constant || !contains(other, along_))) {
      Expr& factor = constant ? factors->gain : factors->scale;
      factor = apply(expr.op(), {factor, other});
    } else {
      return std::nullopt;
    }
    return factors;
  }

  std::optional<Norm> recognise() const {
    const Expr body = expanded(std::get<Map>(graph_[id_].definition).body);
    Norm norm;
    norm.x = largestLoad(graph_, body);
    if (body.type() != wide || !norm.x.defined() || !isPlainLoad(norm.x)) return std::nullopt;
    const Value& source = graph_[norm.x.id()];
    const bool followsProduct =
        isMatmul(source) || (is<Map>(source) && readsMatmul(graph_, source));
    if (!followsProduct || source.type == computeType(source.type)) return std::nullopt;

    Expr deviation = norm.x;
    for (const Expr& load : collect(body, Op::Load)) {
      if (termOf(load) != norm.x) continue;
      for (const Expr& mean : {load / count(), load * (1 / count())}) {
        if (!contains(body, norm.x - mean)) continue;
        deviation = norm.x - mean;
        norm.sum = load;
      }
    }
    const auto factors = factorsOf(body, deviation);
    if (!factors) return std::nullopt;
    static_cast<Factors&>(norm) = *factors;
    for (const Expr& load : collect(norm.scale, Op::Load)) {
      if (is<Constant>(graph_[load.id()])) continue;
      const Expr term = termOf(load);
      if (!term.defined() || norm.squares.defined() || expanded(term) != deviation * deviation) {
        return std::nullopt;
      }
      norm.squares = load;
    }
    return norm.squares.defined() ? std::optional(norm) : std::nullopt;
  }

  /// Whether 16-bit weights can take the gain. A few small gains matter little beside the others.
  bool keepsRange(const Expr& gain) const {
    const Tensor gains = tabulate(wide, {along_}, gain, constantsOf(graph_));
    float largest = 0;
    for (const float each : gains.as<float>()) {
      if (std::isnan(each)) return false;
      largest = std::max(largest, std::abs(each));
    }
    return largest >= 0x1p-6F && largest <= 0x1p6F;
  }

  bool canTake(ValueId reader, const Norm& norm) const {
    if (reader == outputPort) return false;
    const Value& value = graph_[reader];
    if (const auto* map = std::get_if<Map>(&value.definition)) {
      // Only as the residual of another matmul or quantised, for anything else would store it.
      const Exprs loads = collect(map->body, Op::Load);
      return isManageable(map->body) && std::ranges::all_of(loads, isPlainLoad) &&
             (readsMatmul(graph_, value) || quantises(value));
    }
    const auto* contract = std::get_if<Contract>(&value.definition);
    if (!contract || !isPlainLoad(contract->left) || contract->left.id() != id_ ||
        arithmetic_.operandType(graph_, value) != graph_[norm.x.id()].type) {
      return false;
    }
    Exprs indices = indicesOf(contract->left);
    std::erase(indices, Expr(0));
    const auto holdsFloats = [&](const Expr& load) {
      return is<Constant>(graph_[load.id()]) && isFloat(load.type()) &&
             bytesOf(graph_[load.id()].type) > 1;
    };
    return contract->k == Exprs{contract->left.indices().back()} &&
           indices == varying(joined({contract->m, contract->k})) &&
           countOf(indices) == elementsOf(graph_[id_]) && varying(contract->batch).empty() &&
           isStatic(contract->right) && std::ranges::all_of(contract->n, isStatic) &&
           std::ranges::all_of(collect(contract->right, Op::Load), holdsFloats) &&
           overConstants(graph_, contract->bias) && isStatic(contract->bias) &&
           // Centring at most doubles a weight.
           2 * largestMagnitudeOf(graph_, norm.gain) * largestMagnitudeOf(graph_, contract->right) <
               largestOf(arithmetic_.operandType(graph_, value));
  }

  /// If `body` is the norm plus a matmul that nothing else reads, gives that matmul's bias the
  /// shift, for which its epilogue would have no registers.
  bool moveShift(Expr& body, const Expr& shift) {
    const auto isNorm = [&](const Expr& it) { return it.op() == Op::Load && it.id() == id_; };
    if (body.op() != Op::Add || std::ranges::none_of(body.operands(), isNorm)) return false;
    const int side = isNorm(body.operand(0)) ? 0 : 1;
    const Expr sums = body.operand(1 - side), column = body.operand(side).indices().back();
    // A quantised matmul's bias follows its scale.
    if (sums.op() == Op::Add && overConstants(graph_, sums.operand(1)) &&
        collect(sums.operand(1), Op::Axis) == Exprs{column} && isStatic(sums.operand(1)) &&
        column.extent() == along_.extent() &&
        std::ranges::none_of(collect(sums, Op::Load), isNorm)) {
      const Expr bias = substitute(sums.operand(1), {column}, {along_}) + shift;
      const ValueId biases = graph_.add(
          {wide, {along_.extent()}, Constant{tabulate(wide, {along_}, bias, constantsOf(graph_))}});
      body = sums.operand(0) + graph_.at(biases, {column}) + body.operand(side);
      return true;
    }
    if (!isPlainLoad(sums)) return false;
    Value& value = graph_[sums.id()];
    auto* contract = std::get_if<Contract>(&value.definition);
    if (!contract || readers_[sums.id()].size() != 1 || computeType(value.type) != wide ||
        value.shape != graph_[id_].shape || contract->n != Exprs{along_} ||
        sums.indices().back() != column) {
      return false;
    }
    contract->bias = contract->bias + shift;
    return true;
  }

  /// A value with one element for each row, and the Load of it.
  Expr addForRows(const std::function<Definition(const Exprs& axes)>& define) {
    const Shape shape = extentsOf(rows_);
    return graph_.at(graph_.add({wide, shape, define(axesOf(shape)), graph_[id_].origins}),
                     asIndices(rows_));
  }

  Expr addStatistic(const Expr& body) {
    return addForRows([&](const Exprs& axes) { return Map{substitute(body, rows_, axes)}; });
  }

  Expr addSum(const Expr& term) {
    return addForRows([&](const Exprs& axes) {
      const Expr inner = axis(static_cast<int>(axes.size()), along_.extent());
      return Reduce{Combiner::Sum,
                    {inner},
                    substitute(term, joined({rows_, {along_}}), joined({axes, {inner}}))};
    });
  }

  Expr scaleOf(const Norm& norm, const Expr& sum, const Expr& squares) const {
    if (!sum.defined()) return substitute(norm.scale, {norm.squares}, {squares});
    // A constant row must give the shift alone, however large a scale the rounding of V would meet.
    const Expr deviations = squares - sum * sum / count();
    return where(deviations < squares * 0x1p-21, 0,
                 substitute(norm.scale, {norm.squares}, {deviations}));
  }

  /// The constants mean(gain * W) and bias + shift @ W, over the matmul's columns.
  std::pair<Expr, Expr> addColumnSums(const Contract& contract, const Expr& gain,
                                      const Expr& shift) {
    const Shape shape = joined({{2}, extentsOf(contract.n)});
    const Exprs axes = axesOf(shape);
    const Exprs columns(axes.begin() + 1, axes.end());
    const Expr depth = axis(static_cast<int>(axes.size()), along_.extent());
    const auto placed = [&](const Expr& expr) {
      return substitute(expr, joined({contract.n, contract.k}), joined({columns, {depth}}));
    };
    const Expr left = where(axes[0] < 1, placed(gain) / count(), placed(shift));
    const Contract sums{{},          {axes[0]}, columns, {depth}, left, placed(contract.right),
                        zeroOf(wide)};
    const ValueId bare =
        graph_.add({wide, shape, Constant{compute({wide, shape, sums}, constantsOf(graph_))}});
    const Expr biased =
        graph_.at(bare, asIndices(axes)) + where(axes[0] < 1, 0, placed(contract.bias));
    const ValueId id =
        graph_.add({wide, shape, Constant{tabulate(wide, axes, biased, constantsOf(graph_))}});
    return {graph_.at(id, joined({{0}, asIndices(contract.n)})),
            graph_.at(id, joined({{1}, asIndices(contract.n)}))};
  }

  void foldInto(ValueId reader, const Norm& norm, const Expr& scale) {
    Value value = graph_[reader];
    auto& contract = std::get<Contract>(value.definition);
    const auto placed = [&, indices = indicesOf(contract.left)](const Expr& expr) {
      return substitute(expr, axesOf(graph_[id_].shape), indices);
    };
    Expr weights = contract.right * placed(norm.gain);
    Expr bias = contract.bias;
    if (norm.sum.defined() || norm.shift.defined()) {
      const auto [means, shifts] = addColumnSums(
          contract, placed(norm.gain), norm.shift.defined() ? placed(norm.shift) : zeroOf(wide));
      if (norm.sum.defined()) weights = weights - means;
      bias = shifts;
    }
    contract.left = placed(norm.x);
    contract.right = weights;
    contract.bias = zeroOf(wide);
    const Expr product = graph_.at(graph_.add(value), asIndices(axesOf(value.shape)));
    // The scale first, so that the matmul is the later operand and takes this as its epilogue. Were
    // the product stored without its scale, it could overflow 16 bits.
    graph_[reader].definition = Map{multiplyAdd(placed(scale), product, bias)};
  }

  Graph& graph_;
  const Readers& readers_;
  const Arithmetic& arithmetic_;
  ValueId id_;
  Exprs rows_;
  Expr along_;
};

}  // namespace

void foldNorms(Graph& graph, const Arithmetic& arithmetic) {
  if (!arithmetic.mmaUnits) return;
  const auto readers = readersOf(graph);
  // Last first, so that every norm still follows its matmul when it is looked at.
  for (ValueId id = graph.values.size(); id-- > 0;) {
    if (!is<Map>(graph[id]) || graph[id].shape.empty()) continue;
    const auto multiplies = [&](ValueId it) {
      return it != outputPort && (is<Contract>(graph[it]) || quantises(graph[it]));
    };
    if (graph[id].shape.back().integer() > 1 && std::ranges::any_of(readers[id], multiplies)) {
      NormFolder(graph, readers, arithmetic, id).fold();
    }
  }
}

}  // namespace smalti::internal::engine
