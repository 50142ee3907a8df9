#include "importers/onnx/operators/operator_table.h"
#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/support.h"
#include "ops/library/tensors/random.h"

namespace smalti::internal::importers {
namespace {

using N = const Node&;
using X = const Exprs&;

Array clip(N node) {
  const auto bound = [&](std::string_view name, int position) {
    if (node.has(name)) return Expr(node.real(name));
    return node[position] ? onlyElement(node[position], name) : Expr();
  };
  const Expr low = bound("min", 1), high = bound("max", 2);
  return elementwise({node[0]}, [&](X x) {
    const Expr raised = low.defined() ? maximum(x[0], low) : x[0];
    return high.defined() ? minimum(raised, high) : raised;
  });
}

Expr erf(const Expr& x) {
  return cast(apply(Op::Erf, {isFloat(x.type()) ? x : cast(x, ElementType::Float64)}), x.type());
}

Array mean(N node) {
  const Array sum = applyRow(*findRow("Sum"), node)[0];
  return elementwise({sum}, [&](X x) { return x[0] / node.inputs.size(); });
}

Array parametricRelu(N node) {
  Array slope = node[1];
  if (node.flag("__per_channel") && slope.rank() == 1 && node[0].rank() > 2) {
    slope = reshape(slope, replaced(Shape(node[0].rank() - 1, 1), 0, slope.shape[0]));
  }
  requireBroadcast(slope, "slope", node[0].shape);
  return elementwise({node[0], slope}, [](X x) { return where(x[0] < 0, x[0] * x[1], x[0]); });
}

Array castTo(N node, ElementType type, const SmallFormat* format) {
  node.ignore({"saturate", "round_mode"});  // They concern only some of the small floats
  if (!format) return convert(node[0], type);
  using enum SmallRounding::Direction;
  const auto direction = node.choice<SmallRounding::Direction>(
      "round_mode", {{"up", Up}, {"down", Down}, {"nearest", Nearest}});
  return convert(node[0], *format, {isFloat(type) && node.flag("saturate"), direction});
}

Array bitCast(N node) {
  if (node[0].format || formatOf(node.integer("to")))
    unsupported("the bits of float8 and smaller types cannot be reinterpreted");
  return reinterpret(node[0], elementTypeOf(node.integer("to")));
}

Array keyOf(N node) {
  std::optional<double> seed;
  if (node.has("seed"))
    seed = std::holds_alternative<double>(node.attributes.at("seed")) ? node.real("seed")
                                                                      : node.integer("seed");
  return drawKey(*node.generator, seed);
}

/// Like the input, if there is one.
template <Distribution Kind>
Array randomNode(N node) {
  const bool isNormal = Kind == Distribution::Normal;
  const double offset = node.real(isNormal ? "mean" : "low");
  return randomNumbers(keyOf(node), node.type("dtype", node[0].type),
                       node[0] ? node[0].shape : node.sizes("shape"), Kind, offset,
                       isNormal ? node.real("scale") : node.real("high") - offset);
}

Array uniformLike(N node) {
  return randomNumbers(keyOf(node), computeType(node[0].type), node[0].shape, Distribution::Uniform,
                       0, 1);
}

Array bernoulli(N node) {
  return convert(elementwise({uniformLike(node), node[0]}, [](X x) { return x[0] < x[1]; }),
                 node.type("dtype", node[0].type));
}

Array multinomialNode(N node) {
  const ElementType type = node.type("dtype", ElementType::Int32);
  if (type != ElementType::Int32 && type != ElementType::Int64)
    invalidInput("classes cannot be {}", nameOf(type));
  return convert(multinomial(keyOf(node), node[0], node.integer("sample_size")), type);
}

Arrays dropout(N node) {
  if (!node[2] || node.size("training_mode") == 0) {
    node.ignore({"ratio", "seed"});
    const ElementType maskType = node.version < 10 ? node[0].type : ElementType::Bool;
    return {node[0], node.builder.map(maskType, node[0].shape, [](X) { return boolean(true); })};
  }
  const Expr ratio = cast(node[1] ? onlyElement(node[1], "ratio") : 0.5, computeType(node[0].type));
  const Array kept = elementwise({uniformLike(node)}, [&](X x) { return x[0] >= ratio; });
  return {elementwise({node[0], kept}, [&](X x) { return where(x[1], x[0] / (1 - ratio), 0); }),
          kept};
}

}  // namespace

std::span<const Row> elementwiseRows() {
  // clang-format off
  static const Row rows[] = {
    {"Add", Op::Add, {}, Flow::Arithmetic},
    {"Sub", Op::Subtract, {}, Flow::Arithmetic},
    {"Mul", Op::Multiply, {}, Flow::Arithmetic},
    {"Div", Op::Divide, {}, Flow::Arithmetic},
    {"Sum", Op::Add},
    {"Min", Op::Minimum, {}, Flow::Arithmetic},
    {"Max", Op::Maximum, {}, Flow::Arithmetic},
    {"Mean", mean},
    {"Pow", [](N, X x) { return power(x[0], x[1]); }},
    {"Mod", [](N n, X x) { return n.flag("fmod") ? x[0] % x[1] : flooredRemainder(x[0], x[1]); },
     {}, Flow::Arithmetic},
    {"Neg", Op::Negate, {}, Flow::Arithmetic},
    {"Abs", ops::abs, {}, Flow::Arithmetic},
    {"Sign", sign},
    {"Reciprocal", [](N, X x) { return 1.0 / x[0]; }},
    {"Floor", Op::Floor, {}, Flow::Arithmetic},
    {"Ceil", Op::Ceil, {}, Flow::Arithmetic},
    {"Round", Op::RoundEven},
    {"Clip", clip},

    {"Sqrt", Op::Sqrt},
    {"Exp", Op::Exp},
    {"Log", Op::Log},
    {"Erf", erf},
    {"Sin", Op::Sin},
    {"Cos", Op::Cos},
    {"Tan", ops::tan},
    {"Asin", ops::asin},
    {"Acos", ops::acos},
    {"Atan", ops::atan},
    {"Sinh", ops::sinh},
    {"Cosh", ops::cosh},
    {"Tanh", Op::Tanh},
    {"Asinh", ops::asinh},
    {"Acosh", ops::acosh},
    {"Atanh", ops::atanh},

    {"Equal", Op::Equal, {}, Flow::Arithmetic},
    {"Less", Op::Less, {}, Flow::Arithmetic},
    {"LessOrEqual", Op::LessEqual, {}, Flow::Arithmetic},
    {"Greater", [](N, X x) { return x[0] > x[1]; }, {}, Flow::Arithmetic},
    {"GreaterOrEqual", [](N, X x) { return x[0] >= x[1]; }, {}, Flow::Arithmetic},
    {"IsNaN", isNaN},
    {"IsInf", [](N n, X x) {
       return isInfinite(x[0], n.flag("detect_negative"), n.flag("detect_positive")); }},
    {"Where", [](N, X x) { return where(x[0], x[1], x[2]); }, {}, Flow::Arithmetic},
    {"And", Op::And, {}, Flow::Arithmetic},
    {"Or", Op::Or, {}, Flow::Arithmetic},
    {"Xor", Op::Xor},
    {"Not", Op::Not, {}, Flow::Arithmetic},
    {"BitwiseAnd", Op::And},
    {"BitwiseOr", Op::Or},
    {"BitwiseXor", Op::Xor},
    {"BitwiseNot", Op::Not},
    {"BitShift", [](N n, X x) {
       const Op op = n.choice<Op>("direction", {{"LEFT", Op::ShiftLeft}, {"RIGHT", Op::ShiftRight}});
       return apply(op, x); }},

    {"Relu", [](N, X x) { return maximum(x[0], 0); }},
    {"LeakyRelu", [](N n, X x) { return where(x[0] < 0, x[0] * n.real("alpha"), x[0]); }},
    {"PRelu", parametricRelu},
    {"ThresholdedRelu", [](N n, X x) { return where(x[0] > n.real("alpha"), x[0], 0); }},
    {"Elu", [](N n, X x) { return elu(x[0], n.real("alpha")); }},
    {"Selu", [](N n, X x) { return elu(x[0], n.real("alpha")) * n.real("gamma"); }},
    {"Celu", [](N n, X x) {
       return where(x[0] < 0, (exp(x[0] / n.real("alpha")) - 1) * n.real("alpha"), x[0]); }},
    {"Gelu", [](N n, X x) {
       return n.choice<UnaryRule>("approximate", {{"none", gelu}, {"tanh", tanhGelu}})(x[0]); }},
    {"Sigmoid", sigmoid},
    {"HardSigmoid", [](N n, X x) { return hardSigmoid(x[0], n.real("alpha"), n.real("beta")); }},
    {"HardSwish", [](N, X x) { return x[0] * hardSigmoid(x[0], 1.0 / 6, 0.5); }},
    {"Swish", [](N n, X x) { return x[0] * sigmoid(x[0] * n.real("alpha")); }},
    {"SwiGLU", [](N n, X x) { return x[0] * sigmoid(x[0] * n.real("alpha")) * x[1]; }},
    {"Mish", [](N, X x) { return x[0] * tanh(softplus(x[0])); }},
    {"Softplus", softplus},
    {"Softsign", [](N, X x) { return x[0] / (ops::abs(x[0]) + 1); }},
    {"Shrink", [](N n, X x) { return shrink(x[0], n.real("bias"), n.real("lambd")); }},

    {"Identity", [](N n) { return n[0]; }},
    {"Dropout", dropout, {"training_mode"}},
    {"Bernoulli", bernoulli},
    {"Multinomial", multinomialNode},
    {"RandomUniform", randomNode<Distribution::Uniform>},
    {"RandomUniformLike", randomNode<Distribution::Uniform>},
    {"RandomNormal", randomNode<Distribution::Normal>},
    {"RandomNormalLike", randomNode<Distribution::Normal>},
    {"Cast", [](N n) {
       return castTo(n, elementTypeOf(n.integer("to")), formatOf(n.integer("to"))); },
     {}, Flow::Arithmetic},
    {"CastLike", [](N n) { return castTo(n, n[1].type, n[1].format); }, {}, Flow::Conversion},
    {"BitCast", bitCast},
  };
  // clang-format on
  return rows;
}

}  // namespace smalti::internal::importers
