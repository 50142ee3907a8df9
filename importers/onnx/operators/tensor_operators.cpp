// The operators that make, rearrange, index and reduce tensors.

#include "importers/onnx/operators/operator_table.h"
#include "ops/library/common/support.h"
#include "ops/library/operators.h"

namespace smalti::internal::importers {
namespace {

using N = const Node&;
using enum ElementType;

template <class Element>
Array constantOf(N node, const std::vector<Element>& elements, bool isScalar) {
  constexpr bool isWhole = std::integral<Element>;
  const Tensor tensor(isWhole ? Int64 : Float32, Integers(isScalar ? 0 : 1, std::ssize(elements)));
  std::ranges::copy(elements, tensor.as<std::conditional_t<isWhole, int64_t, float>>().begin());
  return node.builder.constant(tensor);
}

Array constant(N node) {
  if (node.has("value")) return node.builder.constant(node.tensor("value"));
  if (node.has("value_int")) return constantOf(node, Integers{node.integer("value_int")}, true);
  if (node.has("value_ints")) return constantOf(node, node.integers("value_ints"), false);
  if (node.has("value_float")) return constantOf(node, Reals{node.real("value_float")}, true);
  if (node.has("value_floats")) return constantOf(node, node.reals("value_floats"), false);
  if (node.has("sparse_value")) return node.builder.constant(node.tensor("sparse_value"));
  invalidInput("it has no value");
}

Array constantOfShape(N node) {
  return filled(
      node.sizes("input"),
      node.builder.constant(node.has("value") ? node.tensor("value") : Tensor(Float32, {})));
}

Array melWeightsNode(N node) {
  const auto only = [&](std::string_view name) {
    const Reals values = node.reals(name);
    if (values.size() != 1) invalidInput("{} has {} elements, but needs one", name, values.size());
    return values[0];
  };
  const auto count = [&](std::string_view name) {
    return static_cast<int64_t>(std::clamp(only(name), -1e15, 1e15));
  };
  return melWeights(node.builder, node.type("output_datatype", Float32), count("num_mel_bins"),
                    count("dft_length"), count("sample_rate"), only("lower_edge_hertz"),
                    only("upper_edge_hertz"));
}

Array rangeNode(N node) {
  node.ignore({"stash_type"});  // 16-bit floats are computed in float32
  return range(node[0], node[1], node[2]);
}

template <Taper Kind>
Array windowNode(N node) {
  return cosineWindow(node.builder, node.type("output_datatype", Float32), Kind, node.size("size"),
                      node.flag("periodic"));
}

Array squeezeNode(N node) {
  const Integers axes = node.integers("axes");
  return squeeze(node[0], axes.empty() ? std::nullopt : std::optional(axes));
}

Arrays splitNode(N node) {
  const Exprs sizes = node.sizes("split");
  const int64_t parts =
      sizes.empty() ? node.integer("num_outputs", node.outputCount) : std::ssize(sizes);
  node.assume("num_outputs", parts);
  if (parts != node.outputCount) invalidInput("{} parts go to {} outputs", parts, node.outputCount);
  return sizes.empty() ? splitEvenly(node[0], node.axis(), parts)
                       : split(node[0], node.axis(), sizes);
}

Array padNode(N node) {
  using enum PadMode;
  const auto mode = node.choice<PadMode>(
      "mode", {{"constant", Constant}, {"reflect", Reflect}, {"edge", Edge}, {"wrap", Wrap}});
  Array value =
      node.has("value") ? node.builder.literal(node[0].type, {}, {node.real("value")}) : node[2];
  if (value && product(value.shape) == 0) value = {};
  return pad(node[0], node.sizes("pads"), node.integers("axes"), mode, value);
}

bool channelsFirst(N node) { return node.choice<bool>("mode", {{"DCR", false}, {"CRD", true}}); }

std::optional<Combiner> scatterCombiner(N node) {
  using enum Combiner;
  return node.choice<std::optional<Combiner>>(
      "reduction",
      {{"none", std::nullopt}, {"add", Sum}, {"mul", Product}, {"min", Minimum}, {"max", Maximum}});
}

Array scatterElementsNode(N node) {
  return scatterElements(node[0], node[1], node[2], node.axis(), scatterCombiner(node));
}

Arrays topKNode(N node) {
  node.ignore({"sorted"});  // Without it any order will do
  return topK(node[0], node.has("k") ? node.integer("k") : node.size("K"), node.axis(),
              node.integer("largest", 1) != 0);
}

Array fourierNode(N node) {
  return fourierTransform(node[0], node.has("axis") || node[2] ? node.axis() : -2,
                          node[1] ? node.size("dft_length") : Expr(), node.flag("inverse"),
                          node.flag("onesided"));
}

Array shortTimeFourierNode(N node) {
  return shortTimeFourierTransform(node[0], node.size("frame_step"), node[2],
                                   node[3] ? node.size("frame_length") : Expr(),
                                   node.flag("onesided"));
}

template <Reduction Kind>
Array reduceNode(N node) {
  Integers axes = node.integers("axes");
  if (!node.flag("noop_with_empty_axes") && axes.empty()) axes = axesFrom(0, node[0].rank());
  return reduce(node[0], Kind, axes, node.flag("keepdims"));
}

template <Combiner Kind>
Array argNode(N node) {
  return argExtreme(node[0], Kind, node.axis(), node.flag("keepdims"),
                    node.flag("select_last_index"));
}

template <Combiner Kind>
Array cumulativeNode(N node) {
  return cumulative(node[0], Kind, node.axis(), node.flag("exclusive"), node.flag("reverse"));
}

}  // namespace

std::span<const Row> tensorRows() {
  // clang-format off
  static const Row rows[] = {
    {"Constant", constant},
    {"ConstantOfShape", constantOfShape, {"input"}},
    {"Shape", [](N n) {
       return shapeOf(n[0], n.integer("start", 0), n.integer("end", INT32_MAX)); },
     {}, Flow::Sizes},
    {"Size", [](N n) { return n.builder.literal(Int64, {}, {product(n[0].shape)}); },
     {}, Flow::Sizes},
    {"Range", rangeNode, {"start", "limit", "delta"}},
    {"EyeLike", [](N n) { return eyeLike(n[0], n.type("dtype", n[0].type), n.integer("k")); }},
    {"OneHot", [](N n) { return oneHot(n[0], n.size("depth"), n[2], n.axis()); }, {"depth"}},
    {"MelWeightMatrix", melWeightsNode,
     {"num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz"}},
    {"HannWindow", windowNode<Taper::Hann>, {"size"}},
    {"HammingWindow", windowNode<Taper::Hamming>, {"size"}},
    {"BlackmanWindow", windowNode<Taper::Blackman>, {"size"}},
    {"If", BySegments{}},

    {"Reshape", [](N n) { return reshape(n[0], n.sizes("shape"), n.flag("allowzero")); },
     {"shape"}, Flow::Arithmetic},
    {"Flatten", [](N n) { return flattenAt(n[0], n.axis()); }},
    {"Squeeze", squeezeNode, {"axes"}, Flow::Arithmetic},
    {"Unsqueeze", [](N n) { return unsqueeze(n[0], n.integers("axes")); }, {"axes"},
     Flow::Arithmetic},
    {"Transpose", [](N n) { return transpose(n[0], n.integers("perm")); }, {}, Flow::Arithmetic},
    {"Expand", [](N n) { return expand(n[0], n.sizes("shape")); }, {"shape"}, Flow::Arithmetic},
    {"Tile", [](N n) { return tile(n[0], n.sizes("repeats")); }, {"repeats"}},
    {"DepthToSpace", [](N n) { return depthToSpace(n[0], n.integer("blocksize"), channelsFirst(n)); }},
    {"SpaceToDepth", [](N n) { return spaceToDepth(n[0], n.integer("blocksize"), channelsFirst(n)); }},

    {"Slice", [](N n) {
       return slice(n[0], n.sizes("starts"), n.sizes("ends"), n.integers("axes"), n.integers("steps")); },
     {"starts", "ends", "axes", "steps"}, Flow::Arithmetic},
    {"Split", splitNode, {"split"}, Flow::Arithmetic},
    {"Concat", [](N n) { return concat(n.inputs, n.axis()); }, {}, Flow::Arithmetic},
    {"Pad", padNode, {"pads", "axes"}},
    {"CenterCropPad", [](N n) { return centreCropOrPad(n[0], n.sizes("shape"), n.integers("axes")); },
     {"shape"}},
    {"Trilu", [](N n) { return triangle(n[0], n[1], n.flag("upper")); }},

    {"Gather", [](N n) { return gather(n[0], n[1], n.axis()); }, {}, Flow::Arithmetic},
    {"GatherElements", [](N n) { return gatherElements(n[0], n[1], n.axis()); }},
    {"GatherND", [](N n) { return gatherNd(n[0], n[1], n.integer("batch_dims", 0)); }},
    {"Scatter", scatterElementsNode},
    {"ScatterElements", scatterElementsNode},
    {"ScatterND", [](N n) { return scatterNd(n[0], n[1], n[2], scatterCombiner(n)); }},
    {"ReverseSequence", [](N n) {
       return reverseSequence(n[0], n[1], n.integer("batch_axis"), n.integer("time_axis")); }},
    {"TensorScatter", [](N n) {
       const bool circular = n.choice<bool>("mode", {{"linear", false}, {"circular", true}});
       return updateCache(n[0], n[1], n[2], n.axis(), circular); }},

    {"ReduceSum", reduceNode<Reduction::Sum>, {"axes"}},
    {"ReduceProd", reduceNode<Reduction::Product>, {"axes"}},
    {"ReduceMin", reduceNode<Reduction::Minimum>, {"axes"}},
    {"ReduceMax", reduceNode<Reduction::Maximum>, {"axes"}},
    {"ReduceMean", reduceNode<Reduction::Mean>, {"axes"}},
    {"ReduceL1", reduceNode<Reduction::L1>, {"axes"}},
    {"ReduceL2", reduceNode<Reduction::L2>, {"axes"}},
    {"ReduceSumSquare", reduceNode<Reduction::SumSquare>, {"axes"}},
    {"ReduceLogSum", reduceNode<Reduction::LogSum>, {"axes"}},
    {"ReduceLogSumExp", reduceNode<Reduction::LogSumExp>, {"axes"}},
    {"ArgMin", argNode<Combiner::Minimum>},
    {"ArgMax", argNode<Combiner::Maximum>},
    {"CumSum", cumulativeNode<Combiner::Sum>, {"axis"}},
    {"CumProd", cumulativeNode<Combiner::Product>, {"axis"}},
    {"TopK", topKNode, {"K"}},
    {"DFT", fourierNode, {"dft_length", "axis"}},
    {"STFT", shortTimeFourierNode, {"frame_step", "frame_length"}},

    {"Loop", BySegments{}},
    {"Scan", BySegments{}},
    {"SequenceMap", BySegments{}},
    {"LinearAttention", BySegments{}},
    {"NonZero", BySegments{}},
    {"Compress", BySegments{}},
    {"Unique", BySegments{}},
    {"NonMaxSuppression", BySegments{}},
    {"Optional", BySegments{}},
    {"OptionalGetElement", BySegments{}},
    {"OptionalHasElement", BySegments{Opcode::OptionalHasElement}},
    {"SequenceEmpty", BySegments{Opcode::SequenceConstruct}},
    {"SequenceConstruct", BySegments{Opcode::SequenceConstruct}},
    {"SequenceInsert", BySegments{Opcode::SequenceInsert}},
    {"SequenceErase", BySegments{Opcode::SequenceErase}},
    {"SequenceAt", BySegments{Opcode::SequenceAt}},
    {"SequenceLength", BySegments{Opcode::SequenceLength}},
    {"SplitToSequence", BySegments{Opcode::Split}},
    {"ConcatFromSequence", BySegments{Opcode::Join}},
    {"StringConcat", BySegments{Opcode::StringConcat}},
    {"StringSplit", BySegments{Opcode::StringSplit}},
    {"StringNormalizer", BySegments{Opcode::StringNormalizer}},
    {"RegexFullMatch", BySegments{Opcode::RegexFullMatch}},
    {"TfIdfVectorizer", BySegments{Opcode::TfIdfVectorizer}},
    {"ImageDecoder", BySegments{Opcode::ImageDecoder}},
  };
  // clang-format on
  return rows;
}

}  // namespace smalti::internal::importers
