#include "importers/onnx_writer/quantiser.h"

#include <onnx/defs/attr_proto_util.h>

#include <algorithm>
#include <cmath>

#include "importers/onnx_writer/calibration.h"
#include "importers/onnx_writer/switches.h"
#include "ops/expr/float8.h"

namespace smalti::internal::importers {
namespace {

using enum ElementType;
using Proto = onnx::TensorProto;

/// Smoothing brings many channels to the ends of the range, where new inputs would often be
/// clipped.
constexpr float headroom = 1.1F;

template <class Number>
Tensor tensorOf(ElementType type, const Integers& shape, const std::vector<Number>& elements) {
  Tensor tensor(type, shape);
  for (size_t i = 0; i < elements.size(); ++i) tensor.set(i, static_cast<double>(elements[i]));
  return tensor;
}

/// Appends the nodes and constants that stand for quantised tensors, each when it is first read.
class Writer {
 public:
  Writer(ModelEditor& editor, WeightFormat format, ActivationScales scales, const Sites& sites)
      : editor_(editor), format_(format), scales_(scales), sites_(sites) {}

  void quantise(onnx::NodeProto& node, const Site& site) {
    if (site.activation < 0) return lookUp(node, site);
    node.set_input(0, activation(site.activation));
    auto& [name, isDepthFirst] = weights_[site.weight];
    if (name.empty()) {
      name = weight(node.input(1), site);
      isDepthFirst = site.isDepthFirst;
    }
    node.set_input(1, isDepthFirst == site.isDepthFirst
                          ? name
                          : editor_.addNode(name + "_transposed", "Transpose", {name}));
    if (peaks_.contains(site.activation)) restoreRows(node, site.activation);
  }

  /// Whether the node now reads any codes.
  bool handOver(onnx::NodeProto& node, int position) {
    const auto found = sites_.handovers.find(position);
    if (found == sites_.handovers.end()) return false;
    if (const Handover& first = found->second[0]; first.heads > 0) {
      // Queries and keys have a fixed scale, which would clip the inputs that PerRow is for.
      const int64_t depth = sites_.activations[first.activation].width / first.heads;
      if (scales_ == ActivationScales::PerRow || !suitsFloat8Heads(depth)) return false;
    }
    for (const Handover& it : found->second) node.set_input(it.input, activation(it.activation));
    return true;
  }

 private:
  /// What is to be rounded, and the range that its codes cover.
  struct Operand {
    std::string name;
    float low = 0, high = 0;
  };

  /// Empty if `x` is not smoothed.
  const std::vector<float>& factorsOf(const Activation& x) {
    const auto [entry, isNew] = factors_.try_emplace(x.family);
    if (isNew && format_ == WeightFormat::Int8 && !x.isImage)
      entry->second = smoothingOf(x, sites_);
    return entry->second;
  }

  std::string activation(int number) {
    const Activation& x = sites_.activations[number];
    if (format_ == WeightFormat::Int4) return x.name;
    std::string& name = activations_[number];
    if (name.empty()) {
      Operand operand = smoothed(x);
      if (scales_ == ActivationScales::PerRow && !x.isImage)
        operand = withUnitRows(operand.name, number);
      name =
          format_ == WeightFormat::Int8 ? int8Activation(x, operand) : float8Activation(x, operand);
    }
    return name;
  }

  Operand smoothed(const Activation& x) {
    const std::vector<float>& factors = factorsOf(x);
    Operand operand{x.name};
    if (!factors.empty()) {
      operand.name = editor_.addNode(
          x.name + "_smooth", "Mul",
          {x.name, reals(x.name + "_smoothing", x.type, {std::ssize(factors)}, factors)});
    }
    for (size_t k = 0; k < x.low.size(); ++k) {
      const float factor = factors.empty() ? 1 : factors[k] * headroom;
      operand.low = std::min(operand.low, x.low[k] * factor);
      operand.high = std::max(operand.high, x.high[k] * factor);
    }
    return operand;
  }

  /// `source` is that activation, perhaps smoothed.
  Operand withUnitRows(const std::string& source, int number) {
    const Activation& x = sites_.activations[number];
    const std::string sizes = editor_.addNode(x.name + "_sizes", "Abs", {source});
    const std::string largest = editor_.addReduction(x.name + "_largest", "ReduceMax", sizes, -1);
    // For a row of zeros.
    const float least = x.type == Float16 ? leastNormalHalf : representable(0, x.type);
    peaks_[number] = editor_.addNode(x.name + "_peaks", "Max",
                                     {largest, reals(x.name + "_least", x.type, {}, {least})});
    return {editor_.addNode(x.name + "_unit_rows", "Div", {source, peaks_[number]}), -1, 1};
  }

  /// Appends the matmul, and makes `node` what undoes withUnitRows and adds any bias.
  void restoreRows(onnx::NodeProto& node, int activation) {
    const std::string result = node.output(0);
    const std::string product =
        editor_.addNode(result + "_unit_rows", node.op_type(), {node.input(0), node.input(1)},
                        {node.attribute().begin(), node.attribute().end()});
    // So that messages and lists of wide nodes still mean it.
    editor_.graph().mutable_node()->rbegin()->set_name(node.name().empty() ? result : node.name());
    std::string operation = "Mul";
    std::vector operands{product, peaks_.at(activation)};
    if (node.input_size() > 2 && !node.input(2).empty()) {
      std::string bias = node.input(2);
      for (const auto& attribute : node.attribute()) {
        if (attribute.name() != "beta" || attribute.f() == 1) continue;
        const ElementType type = sites_.activations[activation].type;
        bias = editor_.addNode(result + "_bias", "Mul",
                               {bias, reals(result + "_beta", type, {}, {attribute.f()})});
      }
      operands = {editor_.addNode(result + "_unbiased", operation, operands), bias};
      operation = "Add";
    }
    node.Clear();
    node.set_op_type(operation);
    node.mutable_input()->Add(operands.begin(), operands.end());
    node.add_output(result);
  }

  std::string int8Activation(const Activation& x, const Operand& operand) {
    const auto& [source, low, high] = operand;
    // An even zero point can be added before the rounding, in the multiply-add that scales.
    const int steps = low < 0 && high > 0 ? 253 : 255;
    const float step = representable((high - low) / steps, x.type);
    const auto zero =
        static_cast<char>(std::min(std::lround(std::ceil(-low / step / 2)) * 2, 255L));
    const std::string scale = reals(x.name + "_scale", x.type, {}, {step});
    const std::string zeroPoint =
        editor_.addConstant(x.name + "_zero_point", Proto::UINT8, {}, {zero});
    return roundTrip(x.name, source, scale, zeroPoint);
  }

  /// ONNX Runtime 1.30 takes float8 for int8 when it fuses: it drops a Relu before a
  /// QuantizeLinear, and fails on a matmul of two DequantizeLinears, or a pooling of one. So here
  /// and for weights, Muls do the scaling.
  std::string float8Activation(const Activation& x, const Operand& operand) {
    const float peak = std::max(-operand.low, operand.high);
    // A power of two costs a float no digits. ONNX Runtime would drop a Mul by one.
    const float least = x.type == Float16 ? leastNormalHalf : 0;  // Or it would have no reciprocal
    float step = representable(std::max(peak / largestFloat8, least), x.type);
    step = std::exp2(std::ceil(std::log2(step)));
    if (step == 1) step = 2;
    const std::string scaled =
        editor_.addNode(x.name + "_scaled", "Mul",
                        {operand.name, reals(x.name + "_factor", x.type, {}, {1 / step})});
    const std::string rounded =
        roundTrip(x.name, scaled, reals(x.name + "_unit", x.type, {}, {1}),
                  editor_.addConstant(x.name + "_zero_point", Proto::FLOAT8E4M3FN, {}, {0}));
    return editor_.addNode(x.name + "_rescaled", "Mul",
                           {rounded, reals(x.name + "_scale", x.type, {}, {step})});
  }

  std::string weight(const std::string& name, const Site& site) {
    const SharedWeight& shared = sites_.weights[site.weight];
    const ElementType type = shared.stored.type();
    const std::vector<float>& factors = factorsOf(sites_.activations[site.activation]);
    Matrix<float> matrix = shared.matrix();
    for (size_t i = 0; i < matrix.elements.size() && !factors.empty(); ++i)
      matrix.elements[i] /= factors[i % factors.size()];
    RoundedWeights rounded = roundWeights(matrix, format_, type, importanceOf(shared, sites_));
    if (site.isDepthFirst) {
      rounded = {rounded.codes.transposed(shared.taps()), rounded.scales.transposed(),
                 rounded.zeroPoints.transposed()};
    }
    int codeType = format_ == WeightFormat::Int8     ? Proto::INT8
                   : format_ == WeightFormat::Float8 ? Proto::FLOAT8E4M3FN
                                                     : Proto::UINT4;
    // Under x64quantprecision ONNX Runtime 1.30 makes this change for each reader, and then fails.
    if (codeType == Proto::INT8 && shared.activations.size() > 1) {
      codeType = Proto::UINT8;
      for (Matrix<uint8_t>* part : {&rounded.codes, &rounded.zeroPoints}) {
        for (uint8_t& code : part->elements) code += 128;
      }
    }
    const std::vector<float>& scales = rounded.scales.elements;
    const std::string all = codes(name + "_quantized", site.shape, rounded.codes, codeType);
    Integers shape{rounded.scales.rows, rounded.scales.columns};
    if (format_ == WeightFormat::Float8) {
      shape.resize(site.shape.size(), 1);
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
                            codes(name + "_zero_point", shape, rounded.zeroPoints, codeType)},
                           attributes);
  }

  /// Turns a Gather into one of Int8 rows and one of their scales, so that no runtime dequantises
  /// the whole table.
  void lookUp(onnx::NodeProto& node, const Site& site) {
    const SharedWeight& shared = sites_.weights[site.weight];
    const ElementType type = shared.stored.type();
    const std::string &table = node.input(0), &indices = node.input(1), &result = node.output(0);
    auto& [allCodes, allScales] = tables_[site.weight];
    if (allCodes.empty()) {
      const RoundedWeights rounded = roundWeights(shared.matrix(), WeightFormat::Int8, type);
      allCodes = codes(table + "_quantized", site.shape, rounded.codes, Proto::INT8);
      allScales = reals(table + "_scale", type, {rounded.scales.rows, 1}, rounded.scales.elements);
    }
    const std::string rows = editor_.addNode(result + "_quantized", "Gather", {allCodes, indices});
    const std::string scales = editor_.addNode(result + "_scale", "Gather", {allScales, indices});
    const std::string unscaled = editor_.addNode(
        result + "_unscaled", "Cast", {rows}, {onnx::MakeAttribute("to", int64_t{codeOf(type)})});
    node.set_op_type("Mul");
    node.clear_attribute();
    node.set_input(0, unscaled);
    node.set_input(1, scales);
  }

  std::string roundTrip(const std::string& name, const std::string& source,
                        const std::string& scale, const std::string& zeroPoint) {
    const std::string rounded =
        editor_.addNode(name + "_quantized", "QuantizeLinear", {source, scale, zeroPoint});
    return editor_.addNode(name + "_dequantized", "DequantizeLinear", {rounded, scale, zeroPoint});
  }

  std::string reals(const std::string& name, ElementType type, const Integers& shape,
                    const std::vector<float>& elements) {
    return editor_.addConstant(name, tensorOf(type, shape, elements));
  }

  std::string codes(const std::string& name, const Integers& shape, const Matrix<uint8_t>& matrix,
                    int type) {
    const std::vector<uint8_t>& all = matrix.elements;
    if (type != Proto::UINT4)
      return editor_.addConstant(name, type, shape, {all.begin(), all.end()});
    std::string pairs((all.size() + 1) / 2, 0);
    for (size_t i = 0; i < all.size(); ++i)
      pairs[i / 2] = static_cast<char>(pairs[i / 2] | all[i] << i % 2 * 4);
    return editor_.addConstant(name, type, shape, std::move(pairs));
  }

  ModelEditor& editor_;
  WeightFormat format_;
  ActivationScales scales_;
  const Sites& sites_;
  std::map<int, std::vector<float>> factors_;  ///< By family
  // The names of what has been written.
  std::map<int, std::string> activations_;
  std::map<int, std::string> peaks_;                           ///< Of the rows of an activation
  std::map<int, std::pair<std::string, bool>> weights_;        ///< With Site::isDepthFirst
  std::map<int, std::pair<std::string, std::string>> tables_;  ///< Codes and scales
};

}  // namespace

struct Quantiser::Plan {
  ModelEditor editor;
  WeightFormat format;
  ActivationScales scales;
  std::set<std::string> spared;
  Sites sites;
  Calibration calibration;

  ModelEditor rewritten(const std::function<void(int done, int total)>& progress) const;
};

Quantiser::Quantiser(std::unique_ptr<Plan> plan) : plan_(std::move(plan)) {}

Quantiser::Quantiser(const OnnxModel& model, WeightFormat format, ActivationScales scales,
                     const std::set<std::string>& spared)
    : plan_(new Plan{ModelEditor(model), format, scales, spared}) {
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
  plan_->sites = findSites(plan_->editor, format, spared);
  if (plan_->sites.activations.empty()) {
    unsupported(
        "outside its subgraphs it has no {} by a float32 or float16 weight left to quantize",
        format == WeightFormat::Int4 ? "MatMul or Gemm" : "MatMul, Gemm or convolution");
  }
  // A search that tries both int8 and fp8 then runs the samples only once.
  const std::vector formats = format == WeightFormat::Int4
                                  ? std::vector{format}
                                  : std::vector{WeightFormat::Float8, WeightFormat::Int8};
  for (const WeightFormat each : formats)
    plan_->calibration.watch(findSites(plan_->editor, each, spared));
}

Quantiser::Quantiser(Quantiser&&) noexcept = default;
Quantiser::~Quantiser() = default;

const std::vector<std::string>& Quantiser::quantisedNodes() const { return plan_->sites.quantised; }
const std::vector<std::string>& Quantiser::keptNodes() const { return plan_->sites.kept; }

OnnxModel Quantiser::probe() const { return plan_->calibration.probe(plan_->editor); }

void Quantiser::observe(const std::vector<Tensor>& statistics) {
  plan_->calibration.observe(statistics);
  plan_->calibration.describe(plan_->sites);
}

Quantiser Quantiser::sparing(const std::set<std::string>& nodes) const {
  auto plan = std::make_unique<Plan>(*plan_);
  plan->spared.insert(nodes.begin(), nodes.end());
  // This quantises no tensor that was not quantised before.
  plan->sites = findSites(plan->editor, plan->format, plan->spared);
  plan->calibration.describe(plan->sites);
  return Quantiser(std::move(plan));
}

SwitchedModel Quantiser::switched() const {
  const std::map<int, Site>& sites = plan_->sites.byPosition;
  ModelEditor editor = plan_->editor;
  editor.graph().clear_node();
  Writer writer(editor, plan_->format, plan_->scales, plan_->sites);
  Switches switches(editor);
  for (int position = 0; position < plan_->editor.graph().node_size(); ++position) {
    const onnx::NodeProto& node = plan_->editor.graph().node(position);
    onnx::NodeProto rounded = node;
    std::string input;
    if (const auto site = sites.find(position); site != sites.end()) {
      inContext(describe(node), [&] { writer.quantise(rounded, site->second); });
      input = switches.inputFor(node);
    } else if (writer.handOver(rounded, position)) {
      const int owner = plan_->sites.handovers.at(position)[0].site;
      input = switches.inputFor(plan_->editor.graph().node(owner));
    }
    if (input.empty()) {
      *editor.graph().add_node() = node;
    } else {
      switches.addBoth(node, rounded, input);
    }
  }
  return switches.finish();
}

ModelEditor Quantiser::Plan::rewritten(
    const std::function<void(int done, int total)>& progress) const {
  ModelEditor result = editor;
  result.graph().clear_node();
  Writer writer(result, format, scales, sites);
  int done = 0;
  for (int position = 0; position < editor.graph().node_size(); ++position) {
    onnx::NodeProto node = editor.graph().node(position);
    if (const auto site = sites.byPosition.find(position); site != sites.byPosition.end()) {
      inContext(describe(node), [&] { writer.quantise(node, site->second); });
      progress(++done, static_cast<int>(sites.byPosition.size()));
    }
    writer.handOver(node, position);
    *result.graph().add_node() = std::move(node);
  }
  result.prune();
  return result;
}

OnnxModel Quantiser::model() const {
  return plan_->rewritten([](int, int) {}).model();
}

void Quantiser::write(const std::filesystem::path& path,
                      const std::function<void(int done, int total)>& progress) const {
  plan_->rewritten(progress).write(path);
}

}  // namespace smalti::internal::importers
