// Walks a model's nodes in order, through function calls and the branches that are taken.

#include <algorithm>
#include <unordered_map>

#include "importers/onnx/model/input_shapes.h"
#include "importers/onnx/model/schemas.h"
#include "importers/onnx/operators/custom_operators.h"
#include "ops/library/operators.h"

namespace smalti::internal::importers {
namespace {

/// After this many restarts, what is learnt about the symbols stays as Requirements.
constexpr int restartLimit = 32;

/// The names that a graph or a function's body can see.
struct Scope {
  const Opsets& opsets;
  /// The caller's, for references from within a function.
  const Attributes& attributes;
  int depth = 0;
  /// The graph round a subgraph.
  Scope* parent = nullptr;
  const NodeList* nodes = nullptr;
  std::unordered_map<std::string, Array> arrays;
  /// These become arrays when they are first used.
  std::unordered_map<std::string, const onnx::TensorProto*> initializers;

  void define(const std::string& name, const Array& array) {
    if (name.empty()) return;
    if (initializers.contains(name) || !arrays.emplace(name, array).second)
      invalidInput("\"{}\" is defined twice", name);
  }
};

class Importer {
 public:
  Importer(const Model& model, GraphBuilder& builder, Array generator = {})
      : model_(model), builder_(builder), generator_(std::move(generator)) {}

  /// After the draws so far.
  const Array& generator() const { return generator_; }

  /// The graph; or nothing, if `mayRestart` and a requirement has changed `shapes`.
  std::optional<Graph> run(InputShapes& shapes, const std::map<std::string, Tensor>& values,
                           bool mayRestart) {
    const onnx::GraphProto& graph = model_.proto->graph();
    const Attributes none;
    Scope scope{model_.opsets, none};
    scope.nodes = &graph.node();
    addInitializers(graph, scope);
    for (const Declaration& input : shapes.inputs()) {
      if (!input.isPlain()) unsupported("input \"{}\" is not a tensor of numbers", input.name);
      const auto& [name, type, shape] = std::tie(input.name, input.type, input.shape);
      const Array port = inContext(fmt::format("input \"{}\"", name),
                                   [&] { return builder_.input(name, type, shape); });
      const auto value = values.find(name);
      if (value != values.end() && value->second.type() != type) {
        invalidInput("input \"{}\" is {}, but the model takes {}", name,
                     nameOf(value->second.type()), nameOf(type));
      }
      scope.define(name, value == values.end() ? port : builder_.constant(value->second));
    }
    for (const auto* input : model_.inputs()) {
      // The caller gives the carrier, which may hold other values.
      if (const SmallFormat* format = formatOf(input->type().tensor_type().elem_type())) {
        Array& array = scope.arrays.at(input->name());
        // A power of two may be subnormal, which a device is free to read as zero.
        array =
            convert(array, *format, {.saturate = format->kind == SmallFormat::Kind::PowerOfTwo});
      }
    }
    if (const auto& port = model_.generator)
      generator_ = builder_.input(port->name, port->type, port->shape);
    size_t considered = 0;
    for (const auto& node : graph.node()) {
      importNode(node, scope);
      const std::vector<Requirement>& requirements = builder_.graph().requirements;
      while (mayRestart && considered < requirements.size()) {
        if (shapes.absorb(requirements[considered++].condition)) return std::nullopt;
      }
    }
    for (const auto& output : graph.output()) {
      const Array array = find(output.name(), scope);
      const ElementType declared =
          hasType(output) ? declarationOf(output, "output").type : array.type;
      if (array.type != declared) {
        invalidInput("output \"{}\" is declared as {}, but is {}", output.name(), nameOf(declared),
                     nameOf(array.type));
      }
      builder_.output(output.name(), array);
    }
    if (model_.generator) builder_.output(model_.generator->name, generator_);
    return builder_.finish();
  }

  Array find(const std::string& name, Scope& innermost) {
    for (Scope* scope = &innermost; scope; scope = scope->parent) {
      if (const auto found = scope->arrays.find(name); found != scope->arrays.end())
        return found->second;
      if (!scope->initializers.contains(name)) continue;
      const onnx::TensorProto& proto = *scope->initializers.at(name);
      Array array = inContext(fmt::format("initializer \"{}\"", name), [&] {
        return builder_.constant(model_.tensors.read(proto, model_.proto));
      });
      array.format = formatOf(proto.data_type());
      return scope->arrays[name] = array;
    }
    for (const Scope* scope = &innermost; scope; scope = scope->parent)
      checkNotProducedLater(name, scope->nodes);
    invalidInput("\"{}\" is not an input, an initializer or the output of an earlier node", name);
  }

  void importNode(const onnx::NodeProto& node, Scope& scope) {
    if (++nodes_ > nodeLimit) unsupported("the model has more than {} nodes", nodeLimit);
    if (scope.depth > nestingLimit)
      unsupported("functions and subgraphs nest more than {} deep", nestingLimit);
    const std::string origin = describe(node);
    builder_.setOrigin(origin);
    inContext(scope.depth < 4 ? origin : "", [&] {
      const Arrays outputs = call(node, scope);
      for (int k = 0; k < node.output_size(); ++k) {
        if (k < outputs.size() && outputs[k]) {
          scope.define(node.output(k), outputs[k]);
        } else if (!node.output(k).empty()) {
          unsupported("its output \"{}\" cannot be computed", node.output(k));
        }
      }
    });
  }

 private:
  void addInitializers(const onnx::GraphProto& graph, Scope& scope) {
    for (const auto& tensor : graph.initializer()) scope.initializers[tensor.name()] = &tensor;
    for (const auto& sparse : graph.sparse_initializer())
      scope.define(sparse.values().name(), builder_.constant(model_.tensors.read(sparse)));
  }

  Arrays call(const onnx::NodeProto& node, Scope& scope) {
    const Callee callee = model_.calleeOf(node, scope.opsets);
    Arrays inputs;
    for (const auto& name : node.input())
      inputs.push_back(name.empty() ? Array{} : find(name, scope));
    Attributes attributes = attributesOf(node, scope.attributes);
    if (callee.function) return expand(*callee.function, node, inputs, attributes, scope.depth);

    if (const CustomRule* rule = findCustomOperator(node.domain(), node.op_type())) {
      const auto version = scope.opsets.find(node.domain());
      if (version == scope.opsets.end())
        invalidInput("the model imports no opset for the domain {}", node.domain());
      Node use{builder_, static_cast<int>(version->second), inputs, {}, node.output_size()};
      addAttributes(use, node, attributes, scope);
      Arrays outputs = (*rule)(use);
      checkAllRead(attributes, use);
      return outputs;
    }
    if (std::holds_alternative<BySegments>(callee.row->rule))
      unsupported("it needs the host, so the model is not one graph");
    checkCall(*callee.schema, node, inputs);
    addDefaults(*callee.schema, attributes);
    Node use{builder_, versionOf(*callee.schema), inputs, {}, node.output_size(), {}, &generator_};
    for (int k = 0; k < inputs.size(); ++k) use.inputNames.push_back(inputName(*callee.schema, k));
    addAttributes(use, node, attributes, scope);
    if (std::holds_alternative<ByBranch>(callee.row->rule)) return takeBranch(use);
    const Arrays outputs = applyRow(*callee.row, use);
    checkAllRead(*callee.schema, attributes, use);
    return withFormats(outputs, *callee.schema, attributes, inputs);
  }

  void addAttributes(Node& use, const onnx::NodeProto& node, const Attributes& attributes,
                     Scope& scope) {
    for (const auto& [name, attribute] : attributes) {
      if (auto value = valueOf(*attribute, node, scope))
        use.attributes.emplace(name, std::move(*value));
    }
  }

  std::optional<Attribute> valueOf(const onnx::AttributeProto& attribute,
                                   const onnx::NodeProto& node, Scope& scope) {
    using Proto = onnx::AttributeProto;
    switch (attribute.type()) {
      case Proto::INT: return attribute.i();
      case Proto::FLOAT: return double{attribute.f()};
      case Proto::STRING: return attribute.s();
      case Proto::INTS: return Integers(attribute.ints().begin(), attribute.ints().end());
      case Proto::FLOATS: return Reals(attribute.floats().begin(), attribute.floats().end());
      case Proto::STRINGS: return Texts(attribute.strings().begin(), attribute.strings().end());
      case Proto::TENSOR: return model_.tensors.read(attribute.t(), model_.proto);
      case Proto::SPARSE_TENSOR: return model_.tensors.read(attribute.sparse_tensor());
      case Proto::GRAPH:
        return [this, &attribute, &node, &scope](const Arrays& inputs) {
          Arrays outputs = importSubgraph(attribute, inputs, scope);
          builder_.setOrigin(describe(node));
          return outputs;
        };
      default: return std::nullopt;
    }
  }

  Arrays expand(const onnx::FunctionProto& function, const onnx::NodeProto& node,
                const Arrays& inputs, Attributes attributes, int depth) {
    if (inputs.size() > function.input_size() || node.output_size() > function.output_size()) {
      invalidInput("the function has only {} inputs and {} outputs", function.input_size(),
                   function.output_size());
    }
    for (const auto& fallback : function.attribute_proto())
      attributes.emplace(fallback.name(), &fallback);
    Opsets opsets = opsetsOf(function.opset_import());
    opsets.insert(model_.opsets.begin(), model_.opsets.end());
    Scope scope{opsets, attributes, depth + 1, nullptr, &function.node()};
    for (int k = 0; k < function.input_size(); ++k)
      scope.define(function.input(k), k < inputs.size() ? inputs[k] : Array{});
    for (const auto& inner : function.node()) importNode(inner, scope);
    Arrays outputs;
    for (int k = 0; k < node.output_size(); ++k)
      outputs.push_back(node.output(k).empty() ? Array{} : result(function.output(k), scope));
    return outputs;
  }

  static Arrays takeBranch(const Node& node) {
    const Expr condition = node.size("cond");
    if (!condition.integer())
      unsupported("the condition is {}, which needs the inputs' shapes to be pinned",
                  toString(condition));
    Arrays outputs = node.subgraph(condition != 0 ? "then_branch" : "else_branch")({});
    if (std::ssize(outputs) != node.outputCount)
      invalidInput("a branch has {} outputs, and the node {}", outputs.size(), node.outputCount);
    return outputs;
  }

  Arrays importSubgraph(const onnx::AttributeProto& attribute, const Arrays& inputs,
                        Scope& parent) {
    const onnx::GraphProto& graph = attribute.g();
    // Old models list initializers as further inputs.
    if (graph.input_size() < std::ssize(inputs)) {
      invalidInput("{} has {} inputs, and is given {}", attribute.name(), graph.input_size(),
                   inputs.size());
    }
    Scope scope{parent.opsets, parent.attributes, parent.depth + 1, &parent, &graph.node()};
    addInitializers(graph, scope);
    for (int k = 0; k < std::ssize(inputs); ++k) scope.define(graph.input(k).name(), inputs[k]);
    for (const auto& inner : graph.node()) importNode(inner, scope);
    Arrays outputs;
    for (const auto& output : graph.output()) outputs.push_back(result(output.name(), scope));
    return outputs;
  }

  Array result(const std::string& name, Scope& scope) {
    Array array = find(name, scope);
    if (!array) invalidInput("output \"{}\" is an omitted input", name);
    return array;
  }

  const Model& model_;
  GraphBuilder& builder_;
  Array generator_;
  int nodes_ = 0;
};

Graph importAt(const Model& model, InputShapes shapes,
               const std::map<std::string, Tensor>& values) {
  // What an operator requires of the symbols, such as length <= 512, simplifies everything before
  // and after it. So start again whenever that is learnt; it is mostly in a model's first nodes.
  for (int restarts = 0;; ++restarts) {
    GraphBuilder builder;
    if (auto graph = Importer(model, builder).run(shapes, values, restarts < restartLimit)) {
      verify(*graph);
      return std::move(*graph);
    }
  }
}

/// Whether the model imports, with an output that is not empty: an empty batch hides many faults.
bool computesSomething(const Model& model, const InputShapes& shapes,
                       const std::map<std::string, Tensor>& values) try {
  const Graph graph = importAt(model, shapes, values);
  return std::ranges::any_of(
      graph.outputs, [&](const Port& port) { return product(graph[port.value].shape) != 0; });
} catch (const Error&) {
  return false;
}

}  // namespace

void checkNotProducedLater(const std::string& name, const NodeList* nodes) {
  if (nodes == nullptr || name.empty()) return;
  for (const auto& node : *nodes) {
    if (std::count(node.output().begin(), node.output().end(), name) == 0) continue;
    invalidInput(
        "\"{}\" is read before {} produces it: the graph has a cycle, or its nodes are out of "
        "order",
        name, describe(node));
  }
}

Attributes attributesOf(const onnx::NodeProto& node, const Attributes& ofCaller) {
  Attributes attributes;
  for (const auto& attribute : node.attribute()) {
    if (attribute.ref_attr_name().empty()) {
      attributes[attribute.name()] = &attribute;
    } else if (ofCaller.contains(attribute.ref_attr_name())) {
      attributes[attribute.name()] = ofCaller.at(attribute.ref_attr_name());
    }
  }
  return attributes;
}

Arrays importCall(const Model& model, GraphBuilder& builder, const onnx::NodeProto& node,
                  const Opsets& opsets, const Attributes& ofCaller, const Arrays& inputs) {
  Scope outer{opsets, ofCaller};
  for (int k = 0; k < node.input_size(); ++k) outer.arrays[node.input(k)] = inputs[k];
  Scope scope{opsets, ofCaller, 0, &outer};
  const bool draws = std::ssize(inputs) > node.input_size();
  Importer importer(model, builder, draws ? inputs.back() : Array());
  importer.importNode(node, scope);
  Arrays outputs;
  for (const auto& name : node.output()) outputs.push_back(scope.arrays[name]);
  if (draws) outputs.push_back(importer.generator());
  return outputs;
}

Array importInitializer(const Model& model, GraphBuilder& builder,
                        const onnx::TensorProto& tensor) {
  const Attributes none;
  Scope scope{model.opsets, none};
  scope.initializers[tensor.name()] = &tensor;
  return Importer(model, builder).find(tensor.name(), scope);
}

Graph importGraph(const Model& model, const Specialisation& specialisation) {
  std::vector<Declaration> inputs;
  std::vector<bool> ranked;
  for (const auto* input : model.inputs()) {
    inputs.push_back(declarationOf(*input, "input"));
    ranked.push_back(input->type().tensor_type().has_shape());
  }
  const InputShapes shapes(std::move(inputs), ranked, specialisation);
  try {
    return importAt(model, shapes, specialisation.values);
  } catch (const Error& error) {
    // What is assumed of a symbol for one node may contradict another, in a model that is valid.
    const auto works = [&](const InputShapes& edge) {
      return computesSomething(model, edge, specialisation.values);
    };
    if (error.kind() != ErrorKind::InvalidInput || std::ranges::none_of(shapes.edgeCases(), works))
      throw;
    unsupported("{}, unless the inputs' shapes are pinned", error.what());
  }
}

}  // namespace smalti::internal::importers
