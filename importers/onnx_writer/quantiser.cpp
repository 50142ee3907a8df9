#include "importers/onnx_writer/quantiser.h"

#include <onnx/defs/attr_proto_util.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "importers/onnx_writer/model_editor.h"

namespace smalti::internal::importers {
namespace {

using enum ElementType;
using Proto = onnx::TensorProto;
using Weight = ModelEditor::Weight;

/// A Conv over fewer, such as an image's, gains nothing from narrow operands.
constexpr int64_t fewestChannels = 8;
/// Smaller tables, such as those of positions, cost more accuracy than they save bytes.
constexpr int64_t smallestTable = 1 << 18;

/// Smoothing brings many channels to the ends of the range, where new inputs would often be
/// clipped.
constexpr float headroom = 1.1F;

/// A node that is to be quantised.
struct Site {
  Weight weight;
  /// Whether the node takes its weight as [depth, outputs] rather than [outputs, depth...].
  bool isDepthFirst = false;
  int activation = -1;  ///< None for a Gather

  Integers shape() const {
    const Integers& stored = weight.stored.shape();
    return weight.isTransposed ? Integers{stored[1], stored[0]} : stored;
  }

  /// With a row for each output.
  Matrix<float> matrix() const {
    const Tensor& stored = weight.stored;
    Matrix<float> values(stored.shape()[0], stored.elements() / stored.shape()[0]);
    for (int64_t i = 0; i < std::ssize(values.elements); ++i) {
      values.elements[i] = static_cast<float>(stored.realAt(i));
      if (!std::isfinite(values.elements[i])) invalidInput("a weight is not finite");
    }
    return weight.isTransposed != isDepthFirst ? values.transposed() : values;
  }
};

/// What multiplies one or more weights, and what the samples have shown of each of its channels. A
/// Conv's input counts as one channel.
struct Activation {
  std::string name;
  ElementType type;
  bool isImage;
  std::vector<float> low, high, energy;
  std::vector<int> readers;  ///< Positions of nodes
};

int64_t integerOf(const onnx::NodeProto& node, std::string_view name, int64_t fallback = 0) {
  for (const auto& attribute : node.attribute()) {
    if (attribute.name() == name) return attribute.i();
  }
  return fallback;
}

template <class Number>
Tensor tensorOf(ElementType type, const Integers& shape, const std::vector<Number>& elements) {
  Tensor tensor(type, shape);
  for (size_t i = 0; i < elements.size(); ++i) tensor.set(i, static_cast<double>(elements[i]));
  return tensor;
}

/// For each channel, what it is multiplied by: halfway, in proportion, between giving all channels
/// of the activation one range and giving all those of the weights one norm.
std::vector<float> smoothingOf(const Activation& x, const std::map<int, Site>& sites) {
  std::vector<float> peaks, weights(x.low.size());
  for (size_t k = 0; k < x.low.size(); ++k) peaks.push_back(std::max(-x.low[k], x.high[k]));
  for (const int reader : x.readers) {
    const Matrix<float> matrix = sites.at(reader).matrix();
    for (int64_t row = 0; row < matrix.rows; ++row) {
      for (int64_t k = 0; k < matrix.columns; ++k) weights[k] += matrix[row][k] * matrix[row][k];
    }
  }
  for (float& weight : weights) weight = std::sqrt(weight);
  // A channel that the samples left quiet may not stay so.
  for (std::vector<float>* sizes : {&peaks, &weights}) {
    const double mean = std::accumulate(sizes->begin(), sizes->end(), 0.0) / sizes->size();
    for (float& size : *sizes) size = mean > 0 ? std::max<float>(size / mean, 0.25F) : 1;
  }
  std::vector<float> factors;
  for (size_t k = 0; k < peaks.size(); ++k)
    factors.push_back(representable(std::sqrt(weights[k] / peaks[k]), x.type));
  return factors;
}

/// Appends the nodes and constants that stand for quantised tensors.
class Writer {
 public:
  Writer(ModelEditor& editor, WeightFormat format) : editor_(editor), format_(format) {}

  /// `factors` may be empty.
  std::string int8Activation(const Activation& x, const std::vector<float>& factors) {
    std::string source = x.name;
    if (!factors.empty()) {
      source = editor_.addNode(
          x.name + "_smooth", "Mul",
          {source, reals(x.name + "_smoothing", x.type, {std::ssize(factors)}, factors)});
    }
    float low = 0, high = 0;
    for (size_t k = 0; k < x.low.size(); ++k) {
      const float factor = factors.empty() ? 1 : factors[k] * headroom;
      low = std::min(low, x.low[k] * factor);
      high = std::max(high, x.high[k] * factor);
    }
    const float step = representable((high - low) / 255, x.type);
    const auto zero = static_cast<char>(std::min(std::lround(-low / step), 255L));
    const std::string scale = reals(x.name + "_scale", x.type, {}, {step});
    const std::string zeroPoint =
        editor_.addConstant(x.name + "_zero_point", Proto::UINT8, {}, {zero});
    return roundTrip(x.name, source, scale, scale, zeroPoint);
  }

  /// ONNX Runtime 1.30 takes float8 for int8 when it fuses: it drops a Relu before a
  /// QuantizeLinear, and fails on a matmul of two DequantizeLinears. So here and for weights, a
  /// Mul does the scaling.
  std::string float8Activation(const Activation& x) {
    const float peak = std::max(-std::ranges::min(x.low), std::ranges::max(x.high));
    // A power of two costs a float no digits. ONNX Runtime would drop a Mul by one.
    float step = std::exp2(std::ceil(std::log2(representable(peak / largestFloat8, x.type))));
    if (step == 1) step = 2;
    const std::string scaled = editor_.addNode(
        x.name + "_scaled", "Mul", {x.name, reals(x.name + "_factor", x.type, {}, {1 / step})});
    return roundTrip(x.name, scaled, reals(x.name + "_unit", x.type, {}, {1}),
                     reals(x.name + "_scale", x.type, {}, {step}),
                     editor_.addConstant(x.name + "_zero_point", Proto::FLOAT8E4M3FN, {}, {0}));
  }

  std::string weight(const std::string& name, const Site& site, RoundedWeights rounded) {
    const ElementType type = site.weight.stored.type();
    if (site.isDepthFirst) {
      rounded = {rounded.codes.transposed(), rounded.scales.transposed(),
                 rounded.zeroPoints.transposed()};
    }
    const std::vector<float>& scales = rounded.scales.elements;
    const std::string all = codes(name + "_quantized", site.shape(), rounded.codes, format_);
    Integers shape{rounded.scales.rows, rounded.scales.columns};
    if (format_ == WeightFormat::Float8) {
      shape.resize(site.shape().size(), 1);
      const std::string unscaled = editor_.addNode(name + "_unscaled", "DequantizeLinear",
                                                   {all, reals(name + "_unit", type, {}, {1})});
      return editor_.addNode(name + "_dequantized", "Mul",
                             {unscaled, reals(name + "_scale", type, shape, scales)});
    }
    const bool isBlocked = format_ == WeightFormat::Int4;
    if (!isBlocked) shape = {std::ssize(scales)};
    std::vector attributes{
        onnx::MakeAttribute("axis", int64_t{site.isDepthFirst != isBlocked ? 1 : 0})};
    if (isBlocked) attributes.push_back(onnx::MakeAttribute("block_size", int4Block));
    return editor_.addNode(name + "_dequantized", "DequantizeLinear",
                           {all, reals(name + "_scale", type, shape, scales),
                            codes(name + "_zero_point", shape, rounded.zeroPoints, format_)},
                           attributes);
  }

  /// Turns a Gather into one of Int8 rows and one of their scales, so that no runtime dequantises
  /// the whole table.
  void lookUp(onnx::NodeProto& node, const Site& site) {
    const ElementType type = site.weight.stored.type();
    const RoundedWeights rounded = roundWeights(site.matrix(), WeightFormat::Int8, type);
    const std::string &table = node.input(0), &indices = node.input(1), &result = node.output(0);
    const std::string rows = editor_.addNode(
        result + "_quantized", "Gather",
        {codes(table + "_quantized", site.shape(), rounded.codes, WeightFormat::Int8), indices});
    const std::string allScales =
        reals(table + "_scale", type, {rounded.scales.rows, 1}, rounded.scales.elements);
    const std::string scales = editor_.addNode(result + "_scale", "Gather", {allScales, indices});
    const std::string unscaled = editor_.addNode(
        result + "_unscaled", "Cast", {rows}, {onnx::MakeAttribute("to", int64_t{codeOf(type)})});
    node.set_op_type("Mul");
    node.clear_attribute();
    node.set_input(0, unscaled);
    node.set_input(1, scales);
  }

 private:
  std::string roundTrip(const std::string& name, const std::string& source,
                        const std::string& divisor, const std::string& scale,
                        const std::string& zeroPoint) {
    const std::string rounded =
        editor_.addNode(name + "_quantized", "QuantizeLinear", {source, divisor, zeroPoint});
    return editor_.addNode(name + "_dequantized", "DequantizeLinear", {rounded, scale, zeroPoint});
  }

  std::string reals(const std::string& name, ElementType type, const Integers& shape,
                    const std::vector<float>& elements) {
    return editor_.addConstant(name, tensorOf(type, shape, elements));
  }

  std::string codes(const std::string& name, const Integers& shape, const Matrix<uint8_t>& matrix,
                    WeightFormat format) {
    const std::vector<uint8_t>& all = matrix.elements;
    if (format != WeightFormat::Int4) {
      return editor_.addConstant(name,
                                 format == WeightFormat::Int8 ? Proto::INT8 : Proto::FLOAT8E4M3FN,
                                 shape, {all.begin(), all.end()});
    }
    std::string pairs((all.size() + 1) / 2, 0);
    for (size_t i = 0; i < all.size(); ++i)
      pairs[i / 2] = static_cast<char>(pairs[i / 2] | all[i] << i % 2 * 4);
    return editor_.addConstant(name, Proto::UINT4, shape, std::move(pairs));
  }

  ModelEditor& editor_;
  WeightFormat format_;
};

}  // namespace

struct Quantiser::Plan {
  ModelEditor editor;
  WeightFormat format;
  std::map<int, Site> sites;  ///< By the position of the node
  std::vector<Activation> activations;
  std::vector<std::string> quantised, kept;

  void findSites(const std::set<std::string>& spared);
  /// Whether a node that multiplies by a weight or looks one up is of a form that gains.
  bool suits(const onnx::NodeProto& node, const Integers& shape, int readers) const;
};

bool Quantiser::Plan::suits(const onnx::NodeProto& node, const Integers& shape, int readers) const {
  if (std::count(shape.begin(), shape.end(), 0) > 0) return false;
  if (node.op_type() == "Conv") {
    return format != WeightFormat::Int4 && integerOf(node, "group", 1) == 1 &&
           shape[1] >= fewestChannels;
  }
  if (node.op_type() == "Gather" && (readers > 1 || integerOf(node, "axis") != 0)) return false;
  return shape.size() == 2 && integerOf(node, "transA") == 0;
}

void Quantiser::Plan::findSites(const std::set<std::string>& spared) {
  const std::map<std::string, Weight> weights = editor.weights();
  std::map<std::string, int> reads = editor.readCounts();
  std::map<std::pair<std::string, int64_t>, int> known;  // By name and depth
  for (int position = 0; position < editor.graph().node_size(); ++position) {
    const onnx::NodeProto& node = editor.graph().node(position);
    const std::string& kind = node.op_type();
    const bool isLookUp = kind == "Gather", isConv = kind == "Conv";
    if (!isLookUp && !isConv && kind != "MatMul" && kind != "Gemm") continue;
    if (node.input_size() < 2 || node.output_size() != 1 || !node.domain().empty()) continue;
    const auto weight = weights.find(node.input(isLookUp ? 0 : 1));
    if (weight == weights.end() || (isLookUp && weight->second.stored.elements() < smallestTable))
      continue;
    Site site{weight->second, !isLookUp && !isConv && integerOf(node, "transB") == 0};
    if (spared.contains(describe(node)) || !suits(node, site.shape(), reads[weight->first])) {
      kept.push_back(describe(node));
      continue;
    }
    quantised.push_back(describe(node));
    if (!isLookUp) {
      const int64_t depth = isConv ? 0 : site.shape()[site.isDepthFirst ? 0 : 1];
      const auto [entry, isNew] =
          known.emplace(std::pair(node.input(0), depth), activations.size());
      if (isNew) {
        const std::vector<float> zeros(isConv ? 1 : depth);
        activations.push_back(
            {node.input(0), site.weight.stored.type(), isConv, zeros, zeros, zeros});
      }
      site.activation = entry->second;
      activations[site.activation].readers.push_back(position);
    }
    sites[position] = std::move(site);
  }
}

Quantiser::Quantiser(const OnnxModel& model, WeightFormat format,
                     const std::set<std::string>& spared)
    : plan_(new Plan{ModelEditor(model), format}) {
  const auto isHalf = [](const Proto& tensor) { return tensor.data_type() == Proto::FLOAT16; };
  const auto holdsHalf = [&](const onnx::NodeProto& node) {
    return node.attribute_size() > 0 && isHalf(node.attribute(0).t());
  };
  // The first opsets with blocks, with float8 or float16, and with a scale for each output.
  const onnx::GraphProto& graph = plan_->editor.graph();
  const bool hasHalves = std::ranges::any_of(graph.initializer(), isHalf) ||
                         std::ranges::any_of(graph.node(), holdsHalf);
  plan_->editor.raiseOpset(format == WeightFormat::Int4                  ? 21
                           : format == WeightFormat::Float8 || hasHalves ? 19
                                                                         : 13);
  plan_->findSites(spared);
  if (plan_->activations.empty()) {
    unsupported(
        "outside its subgraphs it has no {} by a float32 or float16 weight left to quantize",
        format == WeightFormat::Int4 ? "MatMul or Gemm" : "MatMul, Gemm or dense Conv");
  }
}

Quantiser::~Quantiser() = default;

const std::vector<std::string>& Quantiser::quantisedNodes() const { return plan_->quantised; }
const std::vector<std::string>& Quantiser::keptNodes() const { return plan_->kept; }

OnnxModel Quantiser::probe() const {
  ModelEditor editor = plan_->editor;
  editor.graph().clear_output();
  const auto integers = [&](const Integers& values) {
    return editor.addConstant("probe", tensorOf(Int64, {std::ssize(values)}, values));
  };
  const std::string firstAxis = integers({0});
  for (const Activation& x : plan_->activations) {
    const std::string reals = editor.addNode(x.name + "_reals", "Cast", {x.name},
                                             {onnx::MakeAttribute("to", int64_t{Proto::FLOAT})});
    const std::string rows =
        editor.addNode(x.name + "_rows", "Reshape", {reals, integers({-1, std::ssize(x.low)})});
    for (const char* reduction : {"ReduceMin", "ReduceMax", "ReduceSumSquare"}) {
      const std::string name = x.name + "_" + reduction;
      onnx::ValueInfoProto& output = *editor.graph().add_output();
      output.set_name(editor.opset() >= 18
                          ? editor.addNode(name, reduction, {rows, firstAxis})
                          : editor.addNode(name, reduction, {rows},
                                           {onnx::MakeAttribute("axes", Integers{0})}));
      output.mutable_type()->mutable_tensor_type()->set_elem_type(Proto::FLOAT);
    }
  }
  editor.prune();
  return editor.model();
}

void Quantiser::observe(const std::vector<Tensor>& statistics) {
  auto next = statistics.begin();
  for (Activation& x : plan_->activations) {
    const auto low = next++->as<float>(), high = next++->as<float>(), energy = next++->as<float>();
    for (size_t k = 0; k < x.low.size(); ++k) {
      if (!std::isfinite(energy[k])) invalidInput("\"{}\" is huge or not finite", x.name);
      x.low[k] = std::min(x.low[k], low[k]);
      x.high[k] = std::max(x.high[k], high[k]);
      x.energy[k] += energy[k];
    }
  }
}

void Quantiser::write(const std::filesystem::path& path,
                      const std::function<void(int done, int total)>& progress) const {
  const ModelEditor& original = plan_->editor;
  const std::map<int, Site>& sites = plan_->sites;
  ModelEditor editor = original;
  editor.graph().clear_node();
  Writer writer(editor, plan_->format);
  struct Replacement {
    std::string name;
    std::vector<float> factors;
  };
  std::map<int, Replacement> replacements;    // By activation
  std::map<std::string, std::string> images;  // The new names of Convs' inputs

  const auto replacementOf = [&](int activation) -> const Replacement& {
    const Activation& x = plan_->activations[activation];
    const auto [entry, isNew] = replacements.try_emplace(activation, Replacement{x.name});
    auto& [name, factors] = entry->second;
    if (!isNew || plan_->format == WeightFormat::Int4) return entry->second;
    if (plan_->format == WeightFormat::Int8 && !x.isImage) factors = smoothingOf(x, sites);
    name = plan_->format == WeightFormat::Int8 ? writer.int8Activation(x, factors)
                                               : writer.float8Activation(x);
    if (x.isImage) images[x.name] = name;
    return entry->second;
  };
  const auto quantise = [&](onnx::NodeProto& node, const Site& site) {
    if (site.activation < 0) return writer.lookUp(node, site);
    const auto& [name, factors] = replacementOf(site.activation);
    Matrix<float> matrix = site.matrix();
    for (size_t i = 0; i < matrix.elements.size() && !factors.empty(); ++i)
      matrix.elements[i] /= factors[i % factors.size()];
    // No channel counts for nothing, whatever the samples say.
    std::vector<float> importance = plan_->activations[site.activation].energy;
    const double mean =
        std::accumulate(importance.begin(), importance.end(), 0.0) / importance.size();
    for (float& energy : importance)
      energy = mean > 0 ? static_cast<float>(energy / mean + 0.1) : 1;
    node.set_input(0, name);
    node.set_input(1, writer.weight(node.input(1), site,
                                    roundWeights(matrix, plan_->format, site.weight.stored.type(),
                                                 importance)));
  };

  int done = 0;
  for (int position = 0; position < original.graph().node_size(); ++position) {
    onnx::NodeProto node = original.graph().node(position);
    if (const auto site = sites.find(position); site != sites.end()) {
      inContext(describe(node), [&] { quantise(node, site->second); });
      progress(++done, static_cast<int>(sites.size()));
    } else if (node.op_type() == "Add") {
      // A residual connection reads the codes too, so that the floats need never be stored.
      for (std::string& input : *node.mutable_input()) {
        if (images.contains(input)) input = images.at(input);
      }
    }
    *editor.graph().add_node() = std::move(node);
  }
  editor.prune();
  editor.write(path);
}

}  // namespace smalti::internal::importers
