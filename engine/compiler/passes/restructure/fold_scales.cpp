#include <algorithm>
#include <cmath>
#include <optional>

#include "engine/compiler/passes/analysis/numerics.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/analysis/solve_indices.h"
#include "engine/compiler/passes/passes.h"
#include "ops/reference/interpreter.h"

namespace smalti::internal::engine {
namespace {

/// The parts of a Contract or Conv that a scale and a shift change.
struct Linear {
  Exprs columns;
  Expr* weights;
  Expr* bias;
};

std::optional<Linear> asLinear(Value& value) {
  if (!isFloat(value.type) || value.numerics.exact) return std::nullopt;
  if (auto* it = std::get_if<Contract>(&value.definition)) {
    return Linear{it->columns, &it->right, &it->bias};
  }
  if (auto* it = std::get_if<Conv>(&value.definition)) {
    return Linear{{it->feature}, &it->weight, &it->bias};
  }
  return std::nullopt;
}

/// `slope`, if expr == slope * x + something, and x occurs once.
std::optional<Expr> slopeOf(const Expr& expr, const Expr& x) {
  if (expr == x) return realConstant(x.type(), 1);
  const Exprs& operands = expr.operands();
  const auto hasX = [&](const Expr& operand) { return contains(operand, x); };
  if (std::count_if(operands.begin(), operands.end(), hasX) != 1) return std::nullopt;
  const auto side = std::find_if(operands.begin(), operands.end(), hasX) - operands.begin();
  auto slope = slopeOf(operands[side], x);
  if (!slope) return std::nullopt;
  switch (expr.op()) {
    case Op::Add: return slope;
    case Op::Subtract: return side == 0 ? *slope : -*slope;
    case Op::Negate: return -*slope;
    case Op::Multiply: return *slope * operands[1 - side];
    case Op::MultiplyAdd: return side == 2 ? *slope : *slope * operands[1 - side];
    case Op::Divide: return side == 0 ? std::optional(*slope / operands[1]) : std::nullopt;
    default: return std::nullopt;
  }
}

/// If `weights` can take `slope`, the power of two in it that must stay in the epilogue. Larger
/// weights could overflow a sum of Float32 terms where the model's does not. Float16 terms cannot
/// do that, but the weights themselves have little range to spare.
std::optional<double> factorLeftOver(const Graph& graph, const Expr& weights, const Expr& slope,
                                     ElementType operandType) {
  if (slope.real() == 1) return 1;
  if (!overConstants(graph, weights) || !isStatic(weights)) return std::nullopt;
  const bool half = operandType == ElementType::Float16;
  const double limit = half ? 0x1p6 : 0x1p20;
  const Tensor slopes = tabulate(slope.type(), collect(slope, Op::Axis), slope, constantsOf(graph));
  double steepest = 0, gentlest = 1;
  for (int64_t position = 0; position < slopes.elements(); ++position) {
    const double size = std::abs(slopes.realAt(position));
    if (size != 0 && !(size >= 1 / limit && size <= limit)) return std::nullopt;
    steepest = std::max(steepest, size);
    if (size != 0) gentlest = std::min(gentlest, size);
  }
  const double rest = half || steepest <= 1 ? 1 : std::exp2(std::ceil(std::log2(steepest)));
  // Weights well below the largest must stay normal numbers, after earlier folds too.
  const double largest = largestMagnitudeOf(graph, weights), least = half ? 0x1p-10 : 0x1p-100;
  const bool fits =
      largest * steepest / rest < largestOf(operandType) && largest * gentlest / rest >= least;
  return fits ? std::optional(rest) : std::nullopt;
}

/// Folds the Map `id` into the product that it reads with `load`, and leaves it a view of that,
/// or a power of two times one.
bool fold(Graph& graph, ValueId id, const Expr& load, const Arithmetic& arithmetic) {
  Value& source = graph[load.id()];
  Value& value = graph[id];
  const auto linear = asLinear(source);
  if (!linear || source.type != value.type || elementsOf(source) != elementsOf(value)) return false;

  const Exprs axes = axesOf(value.shape);
  const Exprs sourceAxes = axesOf(source.shape);
  const auto point = invertIndices(axes, indicesOf(load), source.shape, asIndices(sourceAxes));
  if (!point) return false;
  const Expr x = variable(0, source.type);
  const Expr body = substitute(std::get<Map>(value.definition).body, joined({axes, {load}}),
                               joined({*point, {x}}));
  Exprs others = sourceAxes;
  for (const Expr& column : linear->columns) std::erase(others, column);
  if (!overConstants(graph, body) || !isStatic(body) || containsAny(body, others)) return false;

  const auto slope = slopeOf(body, x);
  if (!slope) return false;
  const auto rest = factorLeftOver(graph, *linear->weights, *slope, arithmetic.operandType(source));
  // A Float16 product might be stored before that factor, and lose its small results.
  if (!rest || (*rest != 1 && source.type == ElementType::Float16)) return false;
  const Expr weights = *linear->weights * (*slope * (1 / *rest));
  const Expr bias = substitute(body, {x}, {*linear->bias}) * (1 / *rest);
  if (!isManageable(weights) || !isManageable(bias)) return false;
  *linear->weights = weights;
  *linear->bias = bias;
  addOrigins(source, value.origins);
  value.definition = Map{load * *rest};
  return true;
}

}  // namespace

void foldScales(Graph& graph, const Arithmetic& arithmetic) {
  auto readers = readersOf(graph);
  std::vector<bool> folded(graph.values.size());
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    auto* map = std::get_if<Map>(&graph[id].definition);
    if (!map || isRoll(graph[id])) continue;
    const Expr inlined = replaceLoads(map->body, [&](const Expr& load) {
      return folded[load.id()] && isPlainLoad(load) ? inlineLoad(graph, load) : load;
    });
    if (!isManageable(inlined)) continue;
    map->body = inlined;
    const Expr load = largestLoad(graph, map->body);
    if (!load.defined() || !isPlainLoad(load) || readers[load.id()].size() != 1) continue;
    folded[id] = fold(graph, id, load, arithmetic);
    if (folded[id]) readers[load.id()] = readers[id];
  }
}

}  // namespace smalti::internal::engine
