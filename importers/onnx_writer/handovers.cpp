#include "importers/onnx_writer/handovers.h"

#include <algorithm>
#include <ranges>

namespace smalti::internal::importers {
namespace {

using Kinds = std::initializer_list<std::string_view>;

bool isAmong(const onnx::NodeProto& node, Kinds kinds) {
  return node.domain().empty() && node.input_size() > 0 && node.output_size() == 1 &&
         std::ranges::count(kinds, node.op_type()) > 0;
}

/// Whether it can be the epilogue of a convolution.
bool isPointwise(const onnx::NodeProto& node) {
  return isAmong(
      node, {"Add", "BatchNormalization", "Clip", "Div", "Erf", "Gelu", "HardSigmoid", "HardSwish",
             "Identity", "LeakyRelu", "Mish", "Mul", "PRelu", "Relu", "Sigmoid", "Sub", "Tanh"});
}

bool hasWindows(const onnx::NodeProto& node) {
  // ONNX Runtime 1.30 fuses an AveragePool of codes into a kernel that refuses any dilations, and
  // that counts what a window overhangs as padding.
  const bool isPlain =
      std::ranges::count(node.attribute(), "dilations", &onnx::AttributeProto::name) == 0 &&
      integerOf(node, "ceil_mode") == 0;
  return isAmong(node, {"MaxPool", "Resize"}) || (isAmong(node, {"AveragePool"}) && isPlain);
}

/// Whether it may come between a projection and its attention.
bool arrangesHeads(const onnx::NodeProto& node) {
  return node.op_type() == "Split" ||
         isAmong(node, {"Concat", "Expand", "Gather", "LayerNormalization", "Neg", "Reshape",
                        "RMSNormalization", "RotaryEmbedding", "Slice", "Squeeze", "Transpose",
                        "Unsqueeze"});
}

/// A node that is not there.
constexpr int none = -1;

class Finder {
 public:
  Finder(const onnx::GraphProto& graph, const Sites& sites) : graph_(graph), sites_(sites) {
    for (int position = 0; position < graph.node_size(); ++position) {
      const onnx::NodeProto& node = graph.node(position);
      Origin origin;
      for (const std::string& input : node.input()) {
        ++reads_[input];
        const Origin& before = origins_[input];
        if (isPointwise(node))
          origin.convolution = std::max(origin.convolution, before.convolution);
        if (before.pooling > origin.pooling && before.distance < longestGate)
          std::tie(origin.pooling, origin.distance) =
              std::pair(before.pooling, before.distance + 1);
      }
      if (isAmong(node, {"Conv", "ConvTranspose"})) origin.convolution = position;
      if (isAmong(node, {"GlobalAveragePool", "ReduceMean"})) origin = {none, position};
      for (const std::string& output : node.output()) origins_[output] = origin;
      if (isConvolution(position)) multipliers_.try_emplace(node.input(0), position);
    }
    destinations_ = multipliers_;
    for (const onnx::NodeProto& node : graph.node() | std::views::reverse) {
      if (!isPointwise(node) && !hasWindows(node) && !isAmong(node, {"Concat"})) continue;
      const auto found = destinations_.find(node.output(0));
      if (found == destinations_.end()) continue;
      for (const std::string& input : node.input()) destinations_.insert({input, found->second});
    }
  }

  std::vector<Handover> find() const {
    std::vector<Handover> found;
    for (int position = 0; position < graph_.node_size(); ++position) {
      const onnx::NodeProto& node = graph_.node(position);
      const bool isBinary = isAmong(node, {"Add", "Mul"}) && node.input_size() == 2;
      for (int input = 0; input < (isBinary ? 2 : hasWindows(node) ? 1 : 0); ++input) {
        const auto multiplier = multipliers_.find(node.input(input));
        const auto destination = destinations_.find(node.output(0));
        const bool isMul = node.op_type() == "Mul";
        if (multiplier != multipliers_.end() && !isMul) {
          found.push_back({position, input, multiplier->second});
        } else if (destination != destinations_.end() &&
                   (isMul      ? isGated(node, input)
                    : isBinary ? isShortcut(node, input)
                               : isConvolution(originOf(node, input).convolution))) {
          found.push_back({position, input, destination->second});
          if (isMul) found.push_back({originOf(node, 1 - input).pooling, 0, destination->second});
        }
      }
    }
    return found;
  }

 private:
  /// Two layers, each with a bias, an activation and a change of shape.
  static constexpr int longestGate = 12;

  struct Origin {
    int convolution = none;  ///< The one whose epilogue computes the tensor
    int pooling = none;      ///< The latest that it follows from
    int distance = 0;        ///< From that, in nodes
  };

  const Origin& originOf(const onnx::NodeProto& node, int input) const {
    return origins_.at(node.input(input));
  }

  /// Whether the node is one that is quantised.
  bool isConvolution(int position) const {
    const auto site = sites_.byPosition.find(position);
    return site != sites_.byPosition.end() && site->second.activation >= 0 &&
           sites_.activations[site->second.activation].isImage;
  }

  /// Whether the other factor is computed from the means of this one.
  bool isGated(const onnx::NodeProto& mul, int input) const {
    const int pooling = originOf(mul, 1 - input).pooling;
    return pooling != none && originOf(mul, input).convolution != none &&
           graph_.node(pooling).input(0) == mul.input(input);
  }

  /// Whether it is stored only to be added to a later convolution's results.
  bool isShortcut(const onnx::NodeProto& add, int input) const {
    const int own = originOf(add, input).convolution;
    return isConvolution(own) && own < originOf(add, 1 - input).convolution &&
           reads_.at(add.input(input)) == 1;
  }

  const onnx::GraphProto& graph_;
  const Sites& sites_;
  // By tensor:
  std::map<std::string, Origin> origins_;
  std::map<std::string, int> reads_;
  std::map<std::string, int> multipliers_;   ///< The first quantised convolution that reads it
  std::map<std::string, int> destinations_;  ///< The same, or one that reads what follows from it
};

}  // namespace

std::vector<Handover> findHandovers(const onnx::GraphProto& graph, const Sites& sites) {
  return Finder(graph, sites).find();
}

std::vector<Handover> findQueriesAndKeys(const onnx::GraphProto& graph, const Sites& sites) {
  std::set<std::string> scores, inputs;
  for (const onnx::NodeProto& node : graph.node() | std::views::reverse) {
    const bool adjusts =
        isAmong(node, {"Add", "Cast", "Div", "Flatten", "Mul", "Reshape", "Sub", "Where"});
    if (isAmong(node, {"Softmax"}) || (adjusts && scores.contains(node.output(0))))
      scores.insert(node.input().begin(), node.input().end());
  }
  for (const onnx::ValueInfoProto& input : graph.input()) inputs.insert(input.name());

  std::map<std::string, int> projections;  // By tensor, the site that it follows from
  std::vector<Handover> found;
  for (int position = 0; position < graph.node_size(); ++position) {
    const onnx::NodeProto& node = graph.node(position);
    const auto projectionOf = [&](const std::string& name) {
      return projections.contains(name) ? projections.at(name) : none;
    };
    const bool multiplies = isAmong(node, {"MatMul"}) && scores.contains(node.output(0));
    const bool attends = isAmong(node, {"Attention"}) && node.input_size() <= 4;  // With no past
    if ((multiplies || attends) && node.input_size() >= 2 && projectionOf(node.input(0)) != none &&
        projectionOf(node.input(1)) != none) {
      const int64_t heads = std::max<int64_t>(integerOf(node, "q_num_heads"), 1);
      for (const int input : {0, 1})
        found.push_back({position, input, projectionOf(node.input(0)), heads});
    }
    int projection =
        sites.byPosition.contains(position) && !isAmong(node, {"Gather"}) ? position : none;
    const auto isFed = [&](const std::string& name) { return inputs.contains(name); };
    const bool appends = isAmong(node, {"Concat"}) && std::ranges::any_of(node.input(), isFed);
    if ((isPointwise(node) || arrangesHeads(node)) && !appends) {
      for (const std::string& input : node.input())
        projection = std::max(projection, projectionOf(input));
    }
    for (const std::string& output : node.output()) projections[output] = projection;
  }
  return found;
}

}  // namespace smalti::internal::importers
