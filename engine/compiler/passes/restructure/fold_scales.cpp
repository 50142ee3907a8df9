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

/// Looking through more, for each of them, would take quadratic time.
constexpr size_t mostReaders = 8;

/// The parts of a Contract or Conv, if a scale and a shift may change them.
std::optional<MatmulParts> asLinear(Value& value) {
  return isFloat(value.type) && !value.numerics.exact ? matmulPartsOf(value.definition)
                                                      : std::nullopt;
}

/// `slope`, if expr == slope * x + something, and x occurs once.
std::optional<Expr> slopeOf(const Expr& expr, const Expr& x) {
  if (expr == x) return realConstant(x.type(), 1);
  const Exprs& operands = expr.operands();
  const auto hasX = [&](const Expr& operand) { return contains(operand, x); };
  if (std::ranges::count_if(operands, hasX) != 1) return std::nullopt;
  const auto side = std::ranges::find_if(operands, hasX) - operands.begin();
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

/// The Map `id` as a function of `x`, an element of the value that it reads with `load`, over that
/// value's axes. `others` are the other loads of the value, which must see no change.
std::optional<Expr> functionOf(const Graph& graph, ValueId id, const Expr& load, const Expr& x,
                               const Exprs& columns, const Exprs& others) {
  const Value &source = graph[load.id()], &value = graph[id];
  const Expr body = substitute(std::get<Map>(value.definition).body, {load}, {x});
  if (others.empty()) {
    if (elementsOf(source) != elementsOf(value)) return std::nullopt;
    const Exprs axes = axesOf(value.shape);
    const auto point =
        invertIndices(axes, indicesOf(load), source.shape, asIndices(axesOf(source.shape)));
    return point ? std::optional(substitute(body, axes, *point)) : std::nullopt;
  }
  // A range of columns may be scaled down, as the queries are in one projection of Q, K and V.
  const double scale = body.op() == Op::Multiply ? body.operand(1).real().value_or(1) : 1;
  if (columns.size() != 1 || std::abs(scale) >= 1 || body.operand(0) != x) return std::nullopt;
  const Bounds range = load.operand(columns[0].id()).bounds();
  for (const Expr& other : others) {
    const Bounds theirs = other.operand(columns[0].id()).bounds();
    if (theirs.low <= range.high && theirs.high >= range.low) return std::nullopt;
  }
  return x * where((columns[0] >= range.low) & (columns[0] <= range.high), body.operand(1), 1);
}

/// Folds the Map `id` into the matmul that it reads with `load`, and leaves it a view of that,
/// or a power of two times one.
bool fold(Graph& graph, ValueId id, const Expr& load, const Exprs& others,
          const Arithmetic& arithmetic) {
  Value& source = graph[load.id()];
  Value& value = graph[id];
  const auto linear = asLinear(source);
  if (!linear || source.type != value.type) return false;

  const Exprs sourceAxes = axesOf(source.shape);
  const Expr x = variable(0, source.type);
  const auto function = functionOf(graph, id, load, x, linear->columns, others);
  if (!function) return false;
  const Expr& body = *function;
  Exprs rows = sourceAxes;
  for (const Expr& column : linear->columns) std::erase(rows, column);
  if (!overConstants(graph, body) || !isStatic(body) || containsAny(body, rows)) return false;

  const auto slope = slopeOf(body, x);
  if (!slope) return false;
  const auto rest =
      factorLeftOver(graph, *linear->right, *slope, arithmetic.operandType(graph, source));
  // A Float16 matmul might be stored before that factor, and lose its small results.
  if (!rest || (*rest != 1 && source.type == ElementType::Float16)) return false;
  const Expr weights = *linear->right * (*slope * (1 / *rest));
  const Expr bias = substitute(body, {x}, {*linear->bias}) * (1 / *rest);
  if (!isManageable(weights) || !isManageable(bias)) return false;
  *linear->right = weights;
  *linear->bias = bias;
  addOrigins(source, value.origins);
  value.definition = Map{load * *rest};
  return true;
}

}  // namespace

void foldScales(Graph& graph, const Arithmetic& arithmetic) {
  auto readers = readersOf(graph);
  std::vector<bool> folded(graph.values.size());
  const auto throughFolded = [&](const Expr& body) {
    return replaceLoads(body, [&](const Expr& load) {
      return folded[load.id()] && isPlainLoad(load) ? inlineLoad(graph, load) : load;
    });
  };
  // The loads of `source` by all its readers but `id`; nothing if they are not all known.
  const auto otherLoads = [&](ValueId source, ValueId id) -> std::optional<Exprs> {
    Exprs loads;
    if (readers[source].size() > mostReaders) return std::nullopt;
    for (const ValueId reader : readers[source]) {
      if (reader == id) continue;
      if (reader == outputPort) return std::nullopt;
      const size_t before = loads.size();
      bool hidden = false;
      forEachBody(graph[reader].definition, [&](const Expr& body) {
        for (const Expr& load : collect(throughFolded(body), Op::Load)) {
          if (load.id() == source) loads.push_back(load);
          hidden |= folded[load.id()];
        }
      });
      if (hidden || loads.size() == before) return std::nullopt;
    }
    return loads;
  };
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    auto* map = std::get_if<Map>(&graph[id].definition);
    if (!map || isRoll(graph[id])) continue;
    const Expr inlined = throughFolded(map->body);
    if (!isManageable(inlined)) continue;
    map->body = inlined;
    const Expr load = largestLoad(graph, map->body);
    if (!load.defined() || !isPlainLoad(load) || !asLinear(graph[load.id()])) continue;
    const auto others = otherLoads(load.id(), id);
    folded[id] = others && fold(graph, id, load, *others, arithmetic) && others->empty();
    if (folded[id]) readers[load.id()] = readers[id];
  }
}

}  // namespace smalti::internal::engine
