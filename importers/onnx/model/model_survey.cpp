// What can be told about a model without importing it.

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "importers/onnx/model/model.h"

namespace smalti::internal::importers {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

void checkType(int64_t code) {
  if (code != onnx::TensorProto::STRING) elementTypeOf(code);
}

class UnsupportedNodes {
 public:
  UnsupportedNodes(const Model& model, bool inside) : model_(model) {
    for (const auto* input : model.inputs()) note("", [&] { declarationOf(*input, "input"); });
    for (const auto& output : model.proto->graph().output())
      note("", [&] { declarationOf(output, "output"); });
    if (inside) visit(model.proto->graph(), model.opsets);
    for (size_t i = 0; i < called_.size(); ++i)
      visit(called_[i]->node(), model.opsetsIn(*called_[i]));
  }

  std::vector<std::string> found;

 private:
  void note(const std::string& context, const std::function<void()>& check) {
    try {
      inContext(context, check);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::Unsupported) found.emplace_back(error.what());
    }
  }

  void visit(const onnx::GraphProto& graph, const Opsets& opsets) {
    for (const auto& tensor : graph.initializer()) {
      note(fmt::format("initializer \"{}\"", tensor.name()),
           [&] { checkType(tensor.data_type()); });
    }
    visit(graph.node(), opsets);
  }

  void visit(const Nodes& nodes, const Opsets& opsets) {
    for (const auto& node : nodes) {
      note(describe(node), [&] {
        const Callee callee = model_.calleeOf(node, opsets);
        if (callee.function && seen_.insert(callee.function).second)
          called_.push_back(callee.function);
        for (const auto& attribute : node.attribute()) {
          if (attribute.has_t()) checkType(attribute.t().data_type());
          if (callee.row && attribute.name() == "to") checkType(attribute.i());
        }
      });
      for (const auto& attribute : node.attribute()) {
        if (attribute.has_g()) visit(attribute.g(), opsets);
      }
    }
  }

  const Model& model_;
  std::set<const onnx::FunctionProto*> seen_;
  std::vector<const onnx::FunctionProto*> called_;
};

bool isFalse(const onnx::TensorProto& tensor) {
  return tensor.data_type() == onnx::TensorProto::BOOL &&
         tensor.data_location() == onnx::TensorProto::DEFAULT &&
         (tensor.has_raw_data() ? tensor.raw_data() == std::string(1, '\0')
                                : tensor.int32_data_size() == 1 && tensor.int32_data(0) == 0);
}

bool draws(const onnx::GraphProto& graph);

/// Exporters leave Dropouts in with a constant training_mode, whose name is then among
/// `falsehoods`.
bool draws(const Nodes& nodes, std::set<std::string_view> falsehoods = {}) {
  for (const auto& node : nodes) {
    if (mayDraw(node) && !(node.op_type() == "Dropout" && falsehoods.contains(node.input(2))))
      return true;
    for (const auto& attribute : node.attribute()) {
      if (node.op_type() == "Constant" && node.output_size() == 1 && isFalse(attribute.t()))
        falsehoods.insert(node.output(0));
      if (attribute.has_g() && draws(attribute.g())) return true;
    }
  }
  return false;
}

bool draws(const onnx::GraphProto& graph) {
  std::set<std::string_view> falsehoods;
  for (const auto& tensor : graph.initializer()) {
    if (isFalse(tensor)) falsehoods.insert(tensor.name());
  }
  return draws(graph.node(), std::move(falsehoods));
}

bool isCustom(const onnx::NodeProto& node);

bool holdsCustom(const onnx::AttributeProto& attribute) {
  return std::ranges::any_of(attribute.g().node(), isCustom);
}

bool isCustom(const onnx::NodeProto& node) {
  return findCustomOperator(canonicalDomain(node.domain()), node.op_type()) != nullptr ||
         std::ranges::any_of(node.attribute(), holdsCustom);
}

void addNodesNamed(const Nodes& nodes, const std::string& pattern, std::set<std::string>& found) {
  for (const auto& node : nodes) {
    const std::string& name = nodeName(node);
    if (name == pattern || fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0)
      found.insert(describe(node));
    for (const auto& attribute : node.attribute())
      addNodesNamed(attribute.g().node(), pattern, found);
  }
}

}  // namespace

std::set<std::string> findNodesNamed(const Model& model, const std::vector<std::string>& patterns) {
  std::set<std::string> all;
  for (const std::string& pattern : patterns) {
    std::set<std::string> found;
    addNodesNamed(model.proto->graph().node(), pattern, found);
    for (const auto& function : model.proto->functions())
      addNodesNamed(function.node(), pattern, found);
    if (found.empty()) invalidInput("it has no node named \"{}\"", pattern);
    all.merge(found);
  }
  return all;
}

bool mayDraw(const onnx::NodeProto& node) {
  const std::string& name = node.op_type();
  return name.starts_with("Random") || name == "Bernoulli" || name == "Multinomial" ||
         (name == "Dropout" && node.input_size() > 2 && !node.input(2).empty());
}

bool drawsRandomNumbers(const onnx::ModelProto& model) {
  const auto drawsByDefault = [](const auto& attribute) { return draws(attribute.g()); };
  return draws(model.graph()) || std::ranges::any_of(model.functions(), [&](const auto& function) {
           return draws(function.node()) ||
                  std::ranges::any_of(function.attribute_proto(), drawsByDefault);
         });
}

bool callsCustomOperator(const onnx::ModelProto& model) {
  return std::ranges::any_of(model.graph().node(), isCustom) ||
         std::ranges::any_of(model.functions(), [](const auto& function) {
           return std::ranges::any_of(function.node(), isCustom) ||
                  std::ranges::any_of(function.attribute_proto(), holdsCustom);
         });
}

std::vector<std::string> findUnsupported(const Model& model, bool inside) {
  return UnsupportedNodes(model, inside).found;
}

}  // namespace smalti::internal::importers
