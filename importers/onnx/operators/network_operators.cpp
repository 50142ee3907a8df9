// The layers of neural networks.

#include "importers/onnx/operators/operator_table.h"
#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/support.h"
#include "ops/library/layers/experts.h"

namespace smalti::internal::importers {
namespace {

using N = const Node&;

WindowOptions window(N node) {
  using enum AutoPad;
  return {node.integers("kernel_shape"),
          node.integers("strides"),
          node.integers("dilations"),
          node.integers("pads"),
          node.choice<AutoPad>("auto_pad", {{"NOTSET", Explicit},
                                            {"", Explicit},
                                            {"VALID", Valid},
                                            {"SAME_UPPER", SameUpper},
                                            {"SAME_LOWER", SameLower}}),
          node.flag("ceil_mode")};
}

Array convTransposeNode(N node) {
  return convTranspose(node[0], node[1], node[2], window(node), node.integer("group"),
                       node.integers("output_padding"), node.integers("output_shape"));
}

Array globalPool(const Array& input, Reduction reduction) {
  checkRank(input, "input", 2);
  return reduce(input, reduction, axesFrom(2, input.rank()), true);
}

Array globalLpPool(N node) {
  const int64_t order = node.integer("p");
  if (order < 1) invalidInput("p is {}", order);
  const Array wide = convert(node[0], computeType(node[0].type));
  const Array sums =
      globalPool(elementwise({wide}, [&](const Exprs& x) { return power(ops::abs(x[0]), order); }),
                 Reduction::Sum);
  return convert(elementwise({sums}, [&](const Exprs& x) { return power(x[0], 1.0 / order); }),
                 node[0].type);
}

Array columnsToImageNode(N node) {
  WindowOptions options = window(node);
  options.kernel = node.integers("block_shape");
  return columnsToImage(node[0], node.sizes("image_shape"), options);
}

/// Before opset 13 these run over all the dimensions from the axis on.
template <Array (*Function)(const Array&, int64_t)>
Array alongAxis(N node) {
  const int axis = checkedAxis(node.axis(), node[0].rank());
  if (node.version >= 13 || axis == node[0].rank() - 1) return Function(node[0], axis);
  return reshape(Function(flattenAt(node[0], axis), 1), node[0].shape);
}

/// Statistics are computed in at least float32, whatever a stash_type allows.
Array stashed(N node, int position) {
  const bool isDouble = node.type("stash_type", ElementType::Float32) == ElementType::Float64;
  return isDouble && node[position] ? convert(node[position], ElementType::Float64)
                                    : node[position];
}

Arrays layerNormNode(N node) {
  const Arrays results = layerNorm(stashed(node, 0), stashed(node, 1), stashed(node, 2),
                                   node.axis(), node.real("epsilon"));
  const ElementType type = elementTypeOf(node.integer("stash_type"));
  return {convert(results[0], node[0].type), convert(results[1], type), convert(results[2], type)};
}

/// SimplifiedLayerNormalization too.
Array rmsNormNode(N node) {
  return convert(rmsNorm(stashed(node, 0), stashed(node, 1), node.integer("axis", -1),
                         node.real("epsilon", 1e-5)),
                 node[1].type);
}

Array groupNormNode(N node) {
  const int64_t groups = node.integer("num_groups");
  const auto perChannel = [&](int position) {
    Array given = stashed(node, position);
    if (node.version >= 21 || node[0].rank() < 2 || groups < 1) return given;
    // The first version has one for each group.
    return reshape(expand(reshape(given, {groups, 1}), {groups, node[0].shape[1] / groups}), {-1});
  };
  return convert(
      groupNorm(stashed(node, 0), perChannel(1), perChannel(2), groups, node.real("epsilon")),
      node[0].type);
}

Arrays batchNormNode(N node) {
  if (!node.flag("training_mode")) node.ignore({"momentum"});
  if (node.integer("spatial", 1) == 0) {
    // Each feature has parameters of its own, as if it were a channel.
    const auto flat = [&](int k) { return reshape(node[k], {-1}); };
    const Array features = batchNorm(flattenAt(node[0], 1),
                                     {flat(1), flat(2), flat(3), flat(4), node.real("epsilon")});
    return {reshape(features, node[0].shape)};
  }
  const BatchNormParameters parameters{node[1], node[2], node[3], node[4], node.real("epsilon")};
  if (node.flag("training_mode"))
    return trainingBatchNorm(node[0], parameters, node.real("momentum"));
  return {batchNorm(node[0], parameters)};
}

Array instanceNormNode(N node) {
  checkRank(node[0], "input", 2);
  return groupNorm(node[0], node[1], node[2], node[0].shape[1], node.real("epsilon"));
}

Array meanVarianceNormNode(N node) {
  const Integers axes = node.integers("axes");
  return meanVarianceNorm(node[0], axes.empty() ? axesFrom(0, node[0].rank()) : axes);
}

Array lossOf(N node, const Array& logProbabilities) {
  LossOptions options;
  if (node[2]) options.weights = convert(node[2], logProbabilities.type);
  if (node.has("ignore_index")) options.ignoredClass = node.integer("ignore_index");
  options.reduction = node.choice<std::optional<Reduction>>(
      "reduction", {{"mean", Reduction::Mean}, {"sum", Reduction::Sum}, {"none", std::nullopt}});
  return convert(negativeLogLikelihood(logProbabilities, node[1], options), node[0].type);
}

Arrays crossEntropyNode(N node) {
  const Array logProbabilities = logSoftmax(convert(node[0], computeType(node[0].type)), 1);
  return {lossOf(node, logProbabilities), convert(logProbabilities, node[0].type)};
}

Arrays causalConvNode(N node) {
  Arrays results = causalConv(node[0], node[1], node[2], node[3]);
  if (node.choice<bool>("activation", {{"none", false}, {"silu", true}, {"swish", true}}))
    results[0] = elementwise({results[0]}, [](const Exprs& x) { return x[0] * sigmoid(x[0]); });
  return results;
}

Interpolation interpolation(N node) {
  using enum Interpolation;
  return node.choice<Interpolation>("mode", {{"nearest", Nearest},
                                             {"linear", Linear},
                                             {"bilinear", Linear},
                                             {"cubic", Cubic},
                                             {"bicubic", Cubic}});
}

/// Upsample too.
Array resizeNode(N node) {
  using Coordinates = ResizeOptions::Coordinates;
  using Rounding = ResizeOptions::Rounding;
  using Aspect = ResizeOptions::Aspect;
  ResizeOptions options{node.reals("scales"), node.sizes("sizes"),     node.integers("axes"),
                        interpolation(node),  Coordinates::Asymmetric, Rounding::ByDirection};
  if (node.version < 11) return resize(node[0], options);
  options.coordinates = node.choice<Coordinates>(
      "coordinate_transformation_mode", {{"half_pixel", Coordinates::HalfPixel},
                                         {"half_pixel_symmetric", Coordinates::HalfPixelSymmetric},
                                         {"pytorch_half_pixel", Coordinates::PyTorchHalfPixel},
                                         {"align_corners", Coordinates::AlignCorners},
                                         {"asymmetric", Coordinates::Asymmetric},
                                         {"tf_half_pixel_for_nn", Coordinates::HalfPixelForNearest},
                                         {"tf_crop_and_resize", Coordinates::Crop}});
  options.rounding =
      node.choice<Rounding>("nearest_mode", {{"round_prefer_floor", Rounding::HalfDown},
                                             {"round_prefer_ceil", Rounding::HalfUp},
                                             {"floor", Rounding::Down},
                                             {"ceil", Rounding::Up}});
  options.aspect =
      node.choice<Aspect>("keep_aspect_ratio_policy", {{"stretch", Aspect::Stretch},
                                                       {"not_larger", Aspect::NotLarger},
                                                       {"not_smaller", Aspect::NotSmaller}});
  if (options.coordinates == Coordinates::Crop) options.region = node.reals("roi");
  node.ignore({"roi"});  // In the other modes
  options.outsideValue = node.real("extrapolation_value");
  options.cubicCoefficient = node.real("cubic_coeff_a");
  options.excludeOutside = node.flag("exclude_outside");
  options.antialias = node.flag("antialias");
  return resize(node[0], options);
}

Array gridSampleNode(N node) {
  const auto padding = node.choice<PadMode>(
      "padding_mode",
      {{"zeros", PadMode::Constant}, {"border", PadMode::Edge}, {"reflection", PadMode::Reflect}});
  return gridSample(node[0], node[1], interpolation(node), padding, node.flag("align_corners"));
}

Array regionAlignNode(N node) {
  const bool halfPixel = node.choice<bool>("coordinate_transformation_mode",
                                           {{"output_half_pixel", false}, {"half_pixel", true}});
  return regionAlign(node[0], node[1], node[2],
                     {node.integer("output_height"), node.integer("output_width"),
                      node.real("spatial_scale"), node.integer("sampling_ratio"), halfPixel,
                      node.choice<bool>("mode", {{"avg", false}, {"max", true}})});
}

Array maxRegionPoolNode(N node) {
  const Integers bins = node.integers("pooled_shape");
  if (bins.size() != 2) invalidInput("pooled_shape has {} entries, but needs 2", bins.size());
  return maxRegionPool(node[0], node[1], {bins[0], bins[1], node.real("spatial_scale")});
}

Array deformedConvNode(N node) {
  return deformedConv(node[0], node[1], node[3], {node[2], node[4], node.integer("offset_group")},
                      window(node), node.integer("group"));
}

Quantisation quantisation(N node) {
  return {node[1], node[2], node.integer("axis", 1), node.integer("block_size", 0)};
}

Array quantiseNode(N node) {
  const ElementType type = node[2] ? node[2].type : node.type("output_dtype", ElementType::UInt8);
  Quantisation target = quantisation(node);
  target.format = node[2] ? node[2].format : formatOf(node.integer("output_dtype", 0));
  if (const int64_t asked = node.integer("output_dtype", 0);
      asked != 0 && (elementTypeOf(asked) != type || formatOf(asked) != target.format))
    invalidInput("output_dtype is not the type of the zero point");
  target.saturate = node.integer("saturate", 1) != 0;
  return quantise(node[0], target, type, node.type("precision", node[1].type));
}

Array quantisedConvNode(N node) {
  return quantisedConv(node[0], {node[1], node[2]}, node[3], {node[4], node[5]}, node[8],
                       {node[6], node[7]}, window(node), node.integer("group"));
}

}  // namespace

std::span<const Row> networkRows() {
  // clang-format off
  static const Row rows[] = {
    {"MatMul", [](N n) { return matmul(n[0], n[1]); }},
    {"GroupedMatMul", [](N n) { return groupedMatmul(n[0], n[1], n[2], n[3], n.flag("transB")); }},
    {"Gemm", [](N n) {
       return gemm(n[0], n[1], n[2], n.real("alpha"), n.real("beta"), n.flag("transA"),
                   n.flag("transB")); }},
    {"Einsum", [](N n) { return einsum(n.text("equation"), n.inputs); }},
    {"Det", [](N n) { return determinant(n[0]); }},

    {"Conv", [](N n) { return conv(n[0], n[1], n[2], window(n), n.integer("group")); }},
    {"ConvTranspose", convTransposeNode},
    {"DeformConv", deformedConvNode},
    {"CausalConvWithState", causalConvNode},
    {"Col2Im", columnsToImageNode, {"image_shape", "block_shape"}},
    {"MaxPool", [](N n) { return maxPool(n[0], window(n), n.flag("storage_order")); }},
    {"MaxUnpool", [](N n) { return maxUnpool(n[0], n[1], window(n), n.sizes("output_shape")); },
     {"output_shape"}},
    {"AveragePool", [](N n) { return averagePool(n[0], window(n), n.flag("count_include_pad")); }},
    {"LpPool", [](N n) { return lpPool(n[0], window(n), n.integer("p")); }},
    {"GlobalMaxPool", [](N n) { return globalPool(n[0], Reduction::Maximum); }},
    {"GlobalAveragePool", [](N n) { return globalPool(n[0], Reduction::Mean); }},
    {"GlobalLpPool", globalLpPool},
    {"Resize", resizeNode, {"roi", "scales", "sizes"}},
    {"Upsample", resizeNode, {"scales"}},
    {"GridSample", gridSampleNode},
    {"RoiAlign", regionAlignNode},
    {"MaxRoiPool", maxRegionPoolNode},
    {"AffineGrid", [](N n) { return affineGrid(n[0], n.sizes("size"), n.flag("align_corners")); },
     {"size"}},

    {"Softmax", alongAxis<softmax>},
    {"LogSoftmax", alongAxis<logSoftmax>},
    {"Hardmax", alongAxis<hardmax>},
    {"LayerNormalization", layerNormNode},
    {"RMSNormalization", rmsNormNode},
    {"GroupNormalization", groupNormNode},
    {"InstanceNormalization", instanceNormNode},
    {"BatchNormalization", batchNormNode},
    {"MeanVarianceNormalization", meanVarianceNormNode},
    {"LpNormalization", [](N n) { return lpNormalise(n[0], n.axis(), n.integer("p")); }},
    {"LRN", [](N n) {
       return localResponseNorm(n[0], n.integer("size"), n.real("alpha"), n.real("beta"),
                                n.real("bias")); }},
    {"NegativeLogLikelihoodLoss", [](N n) { return lossOf(n, n[0]); }},
    {"SoftmaxCrossEntropyLoss", crossEntropyNode},

    {"QuantizeLinear", quantiseNode},
    {"DequantizeLinear", [](N n) {
       return dequantise(n[0], quantisation(n), n.type("output_dtype", n[1].type)); }},
    {"DynamicQuantizeLinear", [](N n) { return quantiseDynamically(n[0]); }},
    {"MatMulInteger", [](N n) { return matmul(centred(n[0], n[2], -2), centred(n[1], n[3], -1)); }},
    {"ConvInteger", [](N n) {
       return conv(centred(n[0], n[2], 1), centred(n[1], n[3], 0), {}, window(n),
                   n.integer("group")); }},
    {"QLinearMatMul", [](N n) {
       return quantisedMatmul(n[0], {n[1], n[2]}, n[3], {n[4], n[5]}, {n[6], n[7]}); }},
    {"QLinearConv", quantisedConvNode},
  };
  // clang-format on
  return rows;
}

}  // namespace smalti::internal::importers
