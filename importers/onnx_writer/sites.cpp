#include "importers/onnx_writer/sites.h"

#include <algorithm>
#include <cmath>

#include "importers/onnx_writer/handovers.h"

namespace smalti::internal::importers {
namespace {

using Weight = ModelEditor::Weight;

/// A filter over fewer, such as an image's, gains nothing from narrow operands.
constexpr int64_t fewestChannels = 8;
/// Smaller tables, such as those of positions, cost more accuracy than they save bytes.
constexpr int64_t smallestTable = 1 << 18;

Integers shapeOf(const Weight& weight) {
  const Integers& stored = weight.stored.shape();
  return weight.isTransposed ? Integers{stored[1], stored[0]} : stored;
}

bool convolves(const onnx::NodeProto& node) {
  return node.op_type() == "Conv" || node.op_type() == "ConvTranspose";
}

/// The weight by which a node multiplies, or the large table in which it looks up.
const Weight* weightOf(const onnx::NodeProto& node, const std::map<std::string, Weight>& weights) {
  const std::string& kind = node.op_type();
  const bool isLookUp = kind == "Gather";
  if (!isLookUp && !convolves(node) && kind != "MatMul" && kind != "Gemm") return nullptr;
  if (node.input_size() < 2 || node.output_size() != 1 || !node.domain().empty()) return nullptr;
  const auto found = weights.find(node.input(isLookUp ? 0 : 1));
  if (found == weights.end()) return nullptr;
  return isLookUp && found->second.stored.elements() < smallestTable ? nullptr : &found->second;
}

bool gains(const onnx::NodeProto& node, const Integers& shape, WeightFormat format) {
  if (std::ranges::count(shape, 0) > 0) return false;
  if (convolves(node)) {
    const int64_t groups = integerOf(node, "group", 1);
    if (format == WeightFormat::Int4 || shape.size() < 3) return false;
    if (node.op_type() == "ConvTranspose") return groups == 1 && shape[0] >= fewestChannels;
    // A depthwise filter is faster in floats, between the codes of the layers around it.
    if (groups > 1) return format == WeightFormat::Int8 && shape[1] > 1;
    return shape[1] >= fewestChannels ||
           std::all_of(shape.begin() + 2, shape.end(), [](int64_t taps) { return taps == 1; });
  }
  return shape.size() == 2 && integerOf(node, "axis") == 0 && integerOf(node, "transA") == 0;
}

/// By constant, the reads that are not those of the Identities and Transposes which rename it.
std::map<std::string, int> usesOf(const ModelEditor& editor,
                                  const std::map<std::string, Weight>& weights) {
  std::map<std::string, int> reads = editor.readCounts(), uses;
  for (const auto& [name, weight] : weights)
    uses[weight.name] += reads[name] - (name != weight.name);
  return uses;
}

class SiteList {
 public:
  void add(int position, const onnx::NodeProto& node, const Weight& weight) {
    const bool isLookUp = node.op_type() == "Gather", isConv = convolves(node);
    const bool isDepthFirst =
        !isLookUp && node.op_type() != "Conv" && integerOf(node, "transB") == 0;
    const bool isTransposed = weight.isTransposed != isDepthFirst;
    // A matmul's codes would make a poor table: they are smoothed, or have fewer bits.
    const auto [entry, isNew] =
        weights_.try_emplace({weight.name, isTransposed, isLookUp}, sites.weights.size());
    if (isNew) sites.weights.push_back({weight.stored, isTransposed});
    Site& site = sites.byPosition[position] = {entry->second, -1, isDepthFirst, shapeOf(weight)};
    if (isLookUp) return;
    site.activation = activationOf(node.input(0), weight.stored.type(),
                                   isConv ? 0 : site.shape[isDepthFirst ? 0 : 1]);
    std::vector<int>& multipliers = sites.weights[site.weight].activations;
    multipliers.push_back(site.activation);
    relate(multipliers.front(), site.activation);
  }

  void add(Handover handover, const onnx::NodeProto& node) {
    const int ofSite = sites.byPosition.at(handover.site).activation;
    handover.activation =
        activationOf(node.input(handover.input), sites.activations[ofSite].type, 0);
    sites.activations[handover.activation].isQueries |= handover.heads > 0 && handover.input == 0;
    sites.handovers[handover.position].push_back(handover);
  }

  Sites sites;

 private:
  /// An image has no depth.
  int activationOf(const std::string& name, ElementType type, int64_t depth) {
    const auto [entry, isNew] = activations_.try_emplace({name, depth}, sites.activations.size());
    if (isNew) {
      const std::vector<float> zeros(std::max<int64_t>(depth, 1));
      sites.activations.push_back({name, type, depth == 0, entry->second, zeros, zeros, zeros});
    }
    return entry->second;
  }

  void relate(int first, int second) {
    const int family = sites.activations[first].family, other = sites.activations[second].family;
    for (Activation& x : sites.activations) {
      if (x.family == other) x.family = family;
    }
  }

  std::map<std::tuple<std::string, bool, bool>, int> weights_;
  std::map<std::pair<std::string, int64_t>, int> activations_;
};

}  // namespace

int64_t integerOf(const onnx::NodeProto& node, std::string_view name, int64_t fallback) {
  for (const auto& attribute : node.attribute()) {
    if (attribute.name() == name) return attribute.i();
  }
  return fallback;
}

Matrix<float> SharedWeight::matrix() const {
  Matrix<float> values(stored.shape()[0], stored.elements() / stored.shape()[0]);
  for (int64_t i = 0; i < std::ssize(values.elements); ++i) {
    values.elements[i] = static_cast<float>(stored.realAt(i));
    if (!std::isfinite(values.elements[i])) invalidInput("a weight is not finite");
  }
  return isTransposed ? values.transposed(taps()) : values;
}

Sites findSites(const ModelEditor& editor, WeightFormat format,
                const std::set<std::string>& spared) {
  const std::map<std::string, Weight> weights = editor.weights();
  const auto suits = [&](const onnx::NodeProto& node, const Weight& weight) {
    return !spared.contains(describe(node)) && gains(node, shapeOf(weight), format);
  };
  std::map<std::string, int> floatUses = usesOf(editor, weights);
  for (const onnx::NodeProto& node : editor.graph().node()) {
    const Weight* weight = weightOf(node, weights);
    if (weight != nullptr && suits(node, *weight)) --floatUses[weight->name];
  }

  SiteList list;
  for (int position = 0; position < editor.graph().node_size(); ++position) {
    const onnx::NodeProto& node = editor.graph().node(position);
    const Weight* weight = weightOf(node, weights);
    if (weight == nullptr) continue;
    // A lookup gains only if the floats then leave the file.
    const bool chosen =
        suits(node, *weight) && (node.op_type() != "Gather" || floatUses[weight->name] == 0);
    (chosen ? list.sites.quantised : list.sites.kept).push_back(describe(node));
    if (chosen) list.add(position, node, *weight);
  }
  std::vector<Handover> handovers = findHandovers(editor.graph(), list.sites);
  if (format == WeightFormat::Float8)
    std::ranges::copy(findQueriesAndKeys(editor.graph(), list.sites), back_inserter(handovers));
  for (const Handover& handover : handovers) {
    const onnx::NodeProto& node = editor.graph().node(handover.position);
    if (!spared.contains(describe(node))) list.add(handover, node);
  }
  return std::move(list.sites);
}

}  // namespace smalti::internal::importers
