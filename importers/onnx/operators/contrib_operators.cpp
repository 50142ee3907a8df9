// ONNX Runtime's own operators, other than attention.

#include <cmath>

#include "importers/onnx/operators/operator_table.h"
#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/support.h"
#include "ops/library/layers/experts.h"

namespace smalti::internal::importers {
namespace {

using N = const Node&;
using X = const Exprs&;
using enum ElementType;

template <UnaryRule Function>
Array withBias(N node) {
  return elementwise({sumOf({node[0], node[1]})}, [](X x) { return Function(x[0]); });
}

Arrays skipLayerNorm(N node) {
  const Array sum = sumOf({node[0], node[1], node[4]});
  Arrays results = layerNorm(sum, node[2], node[3], -1, node.real("epsilon", 1e-12));
  results.push_back(sum);
  return results;
}

Arrays skipRmsNorm(N node) {
  const Array sum = sumOf({node[0], node[1], node[3]});
  return {rmsNorm(sum, node[2], -1, node.real("epsilon", 1e-12)), {}, {}, sum};
}

Arrays embedLayerNorm(N node) {
  node.ignore({"mask_index_type"});  // Only for ONNX Runtime's shape inference
  checkRank(node[0], "input_ids", 2, 2);
  const Shape& shape = node[0].shape;
  const Array positions =
      node[8] ? node[8] : node.builder.map(Int32, {shape[1]}, [](X i) { return i[0]; });
  if (bool(node[1]) != bool(node[4])) invalidInput("segment_ids and segment_embedding go together");
  const Array sum = sumOf({gather(node[2], node[0], 0), gather(node[3], positions, 0),
                           node[1] ? gather(node[4], node[1], 0) : Array{}});
  if (node[7]) requireShape(node[7], "mask", shape);
  const Array lengths = node.builder.reduce(
      Int32, {shape[0]}, Combiner::Sum, {shape[1]},
      [&](X i, X k) { return node[7] ? equal(node[7]({i[0], k[0]}), 1) : boolean(false); });
  return {layerNorm(sum, node[5], node[6], -1, node.real("epsilon", 1e-12))[0], lengths, sum};
}

Array transposedIf(const Array& input, bool swaps) {
  if (!swaps || input.rank() < 2) return input;
  Integers order = axesFrom(0, input.rank());
  std::swap(order[order.size() - 2], order.back());
  return transpose(input, order);
}

Array fusedMatmul(N node) {
  const Array sums = matmul(transposedIf(node[0], node.flag("transA")),
                            transposedIf(node[1], node.flag("transB")));
  return elementwise({sums}, [&](X x) { return x[0] * node.real("alpha", 1); });
}

int checkedBits(N node, std::string_view name = "bits") {
  const int64_t bits = node.integer(name, 4);
  if (bits != 2 && bits != 4 && bits != 8) unsupported("{}-bit weights are not supported", bits);
  return static_cast<int>(bits);
}

/// Bytes hold fields of `bits` along the last dimension, lowest first.
Expr fieldAt(const Array& bytes, int bits, X i) {
  const int last = bytes.rank() - 1, perByte = 8 / bits;
  const Expr byte = bytes(replaced(i, last, i[last] / perByte));
  return apply(Op::ShiftRight, {byte, cast(i[last] % perByte * bits, UInt8)}) & ((1 << bits) - 1);
}

/// The first `length` fields of each row.
Array unpacked(const Array& bytes, int bits, const Expr& length) {
  return bytes.builder->map(UInt8, replaced(bytes.shape, bytes.rank() - 1, length),
                            [&](X i) { return fieldAt(bytes, bits, i); });
}

Array midpoints(const Array& scales, int bits) {
  return scales.builder->map(UInt8, scales.shape, [&](X) { return Expr(1 << (bits - 1)); });
}

Array matmulNBits(N node) {
  const int64_t depth = node.integer("K"), columns = node.integer("N"),
                block = node.integer("block_size");
  const int bits = checkedBits(node);
  // The least precise type to which A may be rounded. Only int8 is faster than A's own.
  constexpr int64_t int8Level = 4;
  const bool permitsBytes = node.integer("accuracy_level", 0) == int8Level;
  if (std::min({depth, columns, block}) < 1 || block % 8 != 0)
    invalidInput("K, N and block_size are {}, {} and {}", depth, columns, block);
  if (node[1].type != UInt8) unsupported("B must be uint8");
  const Expr blocks = ceilDivide(depth, block);
  const Array codes =
      unpacked(reshape(node[1], {columns, blocks * (block / 8 * bits)}), bits, depth);
  const Array scales = reshape(node[2], {columns, blocks});
  Array zeros = midpoints(scales, bits);
  if (node[3]) {
    zeros = node[3].type == UInt8
                ? unpacked(reshape(node[3], {columns, ceilDivide(blocks * bits, 8)}), bits, blocks)
                : reshape(node[3], scales.shape);
  }
  if (node[4]) {
    checkRank(node[4], "g_idx", 1, 1);
    node.builder.require(node[4].shape[0] >= depth, "g_idx is shorter than K");
  }
  const Array weights = node.builder.map(node[0].type, {depth, columns}, [&](X i) {
    const Exprs group{i[1], node[4] ? checkedIndex(node[4]({i[0]}), blocks) : i[0] / block};
    const ElementType wide = computeType(scales.type);
    return (cast(codes({i[1], i[0]}), wide) - cast(zeros(group), wide)) * scales(group);
  });
  const Array sums = matmul(node[0], weights);
  if (permitsBytes) node.builder.permitBytes(sums);
  return sumOf({sums, node[5]});
}

Array gatherBlockQuantised(N node) {
  Array codes = node[0], zeros = node[3];
  const Array& scales = node[2];
  checkRank(codes, "data", 1);
  checkRank(scales, "scales", codes.rank(), codes.rank());
  if (!codes.format) {
    if (codes.type != UInt8) invalidInput("data cannot be {}", nameOf(codes.type));
    const int bits = checkedBits(node);
    codes = unpacked(codes, bits, codes.shape.back() * (8 / bits));
    const int last = scales.rank() - 1;
    if (zeros)
      requireShape(zeros, "zero_points",
                   replaced(scales.shape, last, ceilDivide(scales.shape[last] * bits, 8)));
    zeros = zeros ? unpacked(zeros, bits, scales.shape[last]) : midpoints(scales, bits);
  } else {
    node.assume("bits", int64_t{4});
  }
  const Quantisation quantisation{scales, zeros, node.integer("quantize_axis", 1),
                                  node.integer("block_size", 128)};
  return gather(dequantise(codes, quantisation, scales.type), node[1],
                node.integer("gather_axis", 0));
}

/// Checks that the input at `position` has `shape`, unless it is absent.
const Array& inputOfShape(N node, int position, const Shape& shape) {
  if (node[position]) requireShape(node[position], node.inputNames[position], shape);
  return node[position];
}

/// Reads the layer that ONNX Runtime calls fc1, fc2 or fc3, given 0, 1 or 2 and its shape.
using LayerReader = std::function<ExpertLayer(int, const Shape&)>;

/// The activation of an expert's first layer, gated by `third` if there is one.
Array activateExperts(N node, const Array& first, const Array& third, bool isSwiglu,
                      int64_t fusion) {
  if (!isSwiglu) {
    const auto function = node.choice<UnaryRule>(
        "activation_type", {{"relu", [](const Expr& x) { return maximum(x, 0); }},
                            {"gelu", tanhGelu},
                            {"silu", [](const Expr& x) { return x * sigmoid(x); }},
                            {"identity", [](const Expr& x) { return x; }}});
    node.assume("activation_alpha", 1.0);
    node.assume("activation_beta", 0.0);
    node.assume("swiglu_limit", double{INFINITY});
    if (!third) return elementwise({first}, [&](X x) { return function(x[0]); });
    return elementwise({first, third}, [&](X x) { return function(x[0]) * x[1]; });
  }
  const Expr width = first.shape[2] / (fusion == 0 ? 1 : 2);
  const double alpha = node.real("activation_alpha", 1), beta = node.real("activation_beta", 0),
               limit = node.real("swiglu_limit", INFINITY);
  return node.builder.map(first.type, replaced(first.shape, 2, width), [&](X i) {
    const auto half = [&](int which) {
      return first(replaced(i, 2, fusion == 1 ? i[2] * 2 + which : i[2] + width * which));
    };
    const Expr gate = minimum(half(0), limit), linear = fusion == 0 ? third(i) : half(1);
    return gate * sigmoid(gate * alpha) * (clamp(linear, -limit, limit) + beta);
  });
}

/// `width` is that of an expert's hidden layer.
Array mixtureOfExperts(N node, const Expr& width, bool hasThird, const Array& routerWeights,
                       const LayerReader& layer) {
  checkRank(node[0], "input", 2, 3);
  checkRank(node[1], "router_probs", 2, 2);
  const Array input = flattenAt(node[0], -1);
  const Expr &hidden = input.shape[1], &experts = node[1].shape[1];
  const Array& logits = inputOfShape(node, 1, {input.shape[0], experts});
  if (routerWeights) requireShape(routerWeights, "router_weights", logits.shape);
  const bool isSwiglu = node.has("activation_type") && node.text("activation_type") == "swiglu";
  const int64_t fusion = node.integer("swiglu_fusion", 0);
  if (fusion < 0 || fusion > (isSwiglu ? 2 : 0))
    invalidInput("swiglu_fusion cannot be {} with this activation_type", fusion);
  if (isSwiglu && hasThird != (fusion == 0))
    invalidInput("swiglu needs either fc3_experts_weights or swiglu_fusion");

  const Routing routing = routeTokens(logits, routerWeights, node.integer("k", 1),
                                      node.flag("normalize_routing_weights"));
  const Shape up{experts, width * (fusion == 0 ? 1 : 2), hidden};
  const Array first = applyExperts(input, routing.experts, layer(0, up));
  const Array third = hasThird ? applyExperts(input, routing.experts, layer(2, up)) : Array();
  const Array outputs = applyExperts(activateExperts(node, first, third, isSwiglu, fusion),
                                     routing.experts, layer(1, {experts, hidden, width}));
  return reshape(convert(mixExperts(outputs, routing), input.type), node[0].shape);
}

Array floatExperts(N node) {
  checkRank(node[4], "fc2_experts_weights", 3, 3);
  return mixtureOfExperts(node, node[4].shape[2], bool(node[6]), {}, [&](int n, X shape) {
    return ExpertLayer{shape, inputOfShape(node, 2 + 2 * n, shape),
                       inputOfShape(node, 3 + 2 * n, part(shape, 0, 2))};
  });
}

Array quantisedExperts(N node) {
  if (node.has("quant_type") && node.text("quant_type") != "int")
    unsupported("quant_type \"{}\" is not supported", node.text("quant_type"));
  node.assume("weights_prepacked", int64_t{-1});
  const int bits = checkedBits(node, "expert_weight_bits"), perByte = 8 / bits;
  const int64_t block = node.integer("block_size", 0);
  if (block < 0) invalidInput("block_size is {}", block);
  checkRank(node[5], "fc2_experts_weights", 3, 3);
  const auto layer = [&](int n, X shape) {
    // Scales are for each row, or for each block of one.
    const Shape rows = part(shape, 0, 2),
                groups = block > 0 ? join(rows, {ceilDivide(shape[2], block)}) : rows;
    const auto packed = [&](const Shape& it) {
      return replaced(it, static_cast<int>(it.size()) - 1, ceilDivide(it.back(), perByte));
    };
    const Array &codes = inputOfShape(node, 2 + 3 * n, packed(shape)),
                &scales = inputOfShape(node, 3 + 3 * n, groups),
                &zeros = inputOfShape(node, 11 + n, packed(groups));
    if (!scales) invalidInput("{} is missing", node.inputNames[3 + 3 * n]);
    if (codes.type != UInt8) unsupported("{} must be uint8", node.inputNames[2 + 3 * n]);
    const auto weight = [=](X i) {
      const Exprs group = block > 0 ? replaced(i, 2, i[2] / block) : part(i, 0, 2);
      const ElementType wide = computeType(scales.type);
      const Expr zero = zeros ? fieldAt(zeros, bits, group) : Expr(1 << (bits - 1));
      return (cast(fieldAt(codes, bits, i), wide) - cast(zero, wide)) * scales(group);
    };
    return ExpertLayer{shape, weight, inputOfShape(node, 4 + 3 * n, rows)};
  };
  return mixtureOfExperts(node, node[5].shape[2] * perByte, bool(node[8]), node[14], layer);
}

Array matmulIntegerToFloat(N node) {
  return dequantisedProduct(matmul(centred(node[0], node[4], -2), centred(node[1], node[5], -1)),
                            node[2], node[3], node[6]);
}

Array dynamicQuantiseMatmul(N node) {
  const Arrays left = quantiseDynamically(node[0]);
  return dequantisedProduct(matmul(centred(left[0], left[2], 0), centred(node[1], node[3], -1)),
                            left[1], node[2], node[4]);
}

Array quantisedGemm(N node) {
  const Array left = centred(transposedIf(node[0], node.flag("transA")), node[2], 0);
  const Array right = centred(transposedIf(node[3], node.flag("transB")), node[5], 1);
  const Array sums =
      dequantisedProduct(gemm(left, right, node[6], 1, 1, false, false), node[1], node[4], {});
  Array real = elementwise({sums}, [&](X x) { return x[0] * node.real("alpha", 1); });
  if (!node[7]) return real;
  return quantise(real, {node[7], node[8]}, node[8] ? node[8].type : node[0].type, Float32);
}

/// The inputs are triples of a tensor, its scale and its zero point; then the result's scale and
/// zero point.
Array inFloats(N node, int operands, const std::function<Array(const Arrays&)>& function) {
  Arrays reals;
  for (int k = 0; k < 3 * operands; k += 3)
    reals.push_back(dequantise(node[k], {node[k + 1], node[k + 2]}, Float32));
  return quantise(function(reals), {node[3 * operands], node[3 * operands + 1]}, node[0].type,
                  Float32);
}

template <Op Operation>
Array quantisedBinary(N node) {
  return inFloats(node, 2, [](const Arrays& x) {
    return elementwise(x, [](X e) { return apply(Operation, e); });
  });
}

Array quantisedSigmoid(N node) {
  return inFloats(
      node, 1, [](const Arrays& x) { return elementwise(x, [](X e) { return sigmoid(e[0]); }); });
}

Array quantisedGlobalPool(N node) {
  const int rank = node[0].rank();
  const Integers axes = node.flag("channels_last") ? axesFrom(1, rank - 1) : axesFrom(2, rank);
  return inFloats(node, 1,
                  [&](const Arrays& x) { return reduce(x[0], Reduction::Mean, axes, true); });
}

}  // namespace

std::span<const ContribRow> contribRows() {
  constexpr std::string_view unary = "X:A X_scale:F X_zero_point:A? Y_scale:F Y_zero_point:A?";
  constexpr std::string_view binary =
      "A:A A_scale:F A_zero_point:A? B:A B_scale:F B_zero_point:A? C_scale:F C_zero_point:A?";
  // clang-format off
  static const ContribRow rows[] = {
    {{"Gelu", gelu}, "X:F"},
    {{"BiasGelu", withBias<gelu>}, "A:F B:F"},
    {{"FastGelu", withBias<tanhGelu>}, "X:F bias:F?"},
    {{"QuickGelu", [](N n, X x) { return x[0] * sigmoid(x[0] * n.real("alpha", 1.702)); }}, "X:F"},
    {{"FusedMatMul", fusedMatmul}, "A:F B:F", {"transBatchA", "transBatchB"}},

    {{"SimplifiedLayerNormalization", findRow("RMSNormalization")->rule}, "X:F scale:G"},
    {{"SkipLayerNormalization", skipLayerNorm}, "input:F skip:F gamma:F beta:F? bias:F?"},
    {{"SkipSimplifiedLayerNormalization", skipRmsNorm}, "input:F skip:F gamma:F bias:F?"},
    {{"EmbedLayerNormalization", embedLayerNorm},
     "input_ids:I segment_ids:I? word_embedding:F position_embedding:F segment_embedding:F? gamma:F "
     "beta:F mask:I? position_ids:I?"},

    {{"MatMulNBits", matmulNBits}, "A:F B:B scales:F zero_points:Z? g_idx:I? bias:F?",
     {"weight_prepacked"}},
    {{"GatherBlockQuantized", gatherBlockQuantised}, "data:Q indices:J scales:F zero_points:Q?"},
    {{"MatMulIntegerToFloat", matmulIntegerToFloat},
     "A:A B:B a_scale:F b_scale:F a_zero_point:A? b_zero_point:B? bias:F?"},
    {{"DynamicQuantizeMatMul", dynamicQuantiseMatmul}, "A:F B:B b_scale:F b_zero_point:B? bias:F?"},
    {{"QGemm", quantisedGemm},
     "A:A a_scale:F a_zero_point:A B:B b_scale:F b_zero_point:B C:I? y_scale:F? y_zero_point:Y?"},
    {{"QLinearAdd", quantisedBinary<Op::Add>}, binary},
    {{"QLinearMul", quantisedBinary<Op::Multiply>}, binary},
    {{"QLinearSigmoid", quantisedSigmoid}, unary},
    {{"QLinearGlobalAveragePool", quantisedGlobalPool}, unary},

    {{"MoE", floatExperts},
     "input:F router_probs:F fc1_experts_weights:F fc1_experts_bias:F? fc2_experts_weights:F "
     "fc2_experts_bias:F? fc3_experts_weights:F? fc3_experts_bias:F?",
     {"use_sparse_mixer"}},
    {{"QMoE", quantisedExperts},
     "input:F router_probs:F fc1_experts_weights:B fc1_scales:G? fc1_experts_bias:F? "
     "fc2_experts_weights:B fc2_scales:G? fc2_experts_bias:F? fc3_experts_weights:B? fc3_scales:G? "
     "fc3_experts_bias:F? fc1_zero_points:B? fc2_zero_points:B? fc3_zero_points:B? router_weights:F? "
     "fc1_global_scale:X? fc2_global_scale:X? fc1_act_scale:X? fc2_act_scale:X? "
     "fc1_act_block_scale:X? fc2_act_block_scale:X?",
     {"use_sparse_mixer", "weights_prepacked"}},
  };
  // clang-format on
  return rows;
}

}  // namespace smalti::internal::importers
