// Most changes to a model's bytes only stop it parsing. This mutator mostly edits the parsed model,
// so that its results reach the operators: edge values, other ranks, other operators, other wiring.

#include <onnx/defs/schema.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "importers/onnx/operators/operator_table.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

namespace smalti::internal::fuzz {
namespace {

int newestOpset() {
  return onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  int below(size_t count) { return static_cast<int>(random_() % count); }

  void mutate(onnx::ModelProto& model) {
    if (below(5) == 0) {
      model.Clear();
      model.add_opset_import()->set_version(newestOpset());
      return startAfresh(*model.mutable_graph());
    }
    if (below(20) == 0) any(*model.mutable_opset_import()).set_version(1 + below(newestOpset()));
    mutate(*model.mutable_graph());
  }

 private:
  template <class Message>
  Message& any(google::protobuf::RepeatedPtrField<Message>& list) {
    return list.empty() ? *list.Add() : list[below(list.size())];
  }

  int64_t integer() {
    constexpr int64_t edges[] = {INT64_MIN, INT64_MIN + 1, INT64_MAX, INT32_MIN, INT32_MAX,
                                 1LL << 32, 1LL << 40,     1LL << 62, 65536,     100};
    return below(4) == 0 ? edges[below(std::size(edges))] : below(9) - 3;
  }

  float real() {
    constexpr float edges[] = {NAN, INFINITY, -INFINITY, 1e30F, -1e30F, 1e-30F, 0.5F};
    return below(2) == 0 ? edges[below(std::size(edges))] : static_cast<float>(integer());
  }

  /// Changes, adds or removes an element.
  template <class Number>
  void edit(google::protobuf::RepeatedField<Number>& list, Number value) {
    if (list.empty() || below(4) == 0) {
      list.Add(value);
    } else if (below(4) == 0) {
      list.RemoveLast();
    } else {
      list[below(list.size())] = value;
    }
  }

  void mutate(onnx::TensorProto& tensor) {
    if (below(8) == 0) return edit(*tensor.mutable_dims(), integer());
    if (below(16) == 0) return tensor.set_data_type(below(28));
    const bool isReal = tensor.data_type() == onnx::TensorProto::FLOAT;
    isReal ? edit(*tensor.mutable_float_data(), real())
           : edit(*tensor.mutable_int64_data(), integer());
    const int count = isReal ? tensor.float_data_size() : tensor.int64_data_size();
    if (tensor.dims_size() == 0 && count != 1) tensor.add_dims(count);
    if (tensor.dims_size() == 1) tensor.set_dims(0, count);
  }

  void mutate(onnx::AttributeProto& attribute) {
    using Proto = onnx::AttributeProto;
    switch (attribute.type()) {
      case Proto::INT: return attribute.set_i(integer());
      case Proto::FLOAT: return attribute.set_f(real());
      case Proto::INTS: return edit(*attribute.mutable_ints(), integer());
      case Proto::FLOATS: return edit(*attribute.mutable_floats(), real());
      case Proto::TENSOR: return mutate(*attribute.mutable_t());
      case Proto::GRAPH: return mutate(*attribute.mutable_g());
      default: return;
    }
  }

  void mutate(onnx::TypeProto::Tensor& type) {
    auto& dimensions = *type.mutable_shape()->mutable_dim();
    switch (below(8)) {
      case 0: return type.set_elem_type(below(28));
      case 1: return dimensions.Add()->set_dim_value(below(4));
      case 2: return dimensions.empty() ? void() : dimensions.RemoveLast();
      case 3: return any(dimensions).set_dim_param("n");
      default: return any(dimensions).set_dim_value(integer());
    }
  }

  /// The name of something in the graph, of a new input or constant, or of nothing.
  std::string operand(onnx::GraphProto& graph) {
    const std::string fresh = fmt::format("v{}", below(1000));
    switch (below(8)) {
      case 0: return "";
      case 1: return any(*any(*graph.mutable_node()).mutable_output());
      case 2: {
        onnx::ValueInfoProto input = any(*graph.mutable_input());
        input.set_name(fresh);
        mutate(*input.mutable_type()->mutable_tensor_type());
        return (*graph.add_input() = std::move(input)).name();
      }
      case 3:
      case 4: {
        onnx::TensorProto& tensor = *graph.add_initializer();
        tensor.set_name(fresh);
        tensor.set_data_type(below(3) == 0 ? onnx::TensorProto::FLOAT : onnx::TensorProto::INT64);
        for (int k = below(3); k >= 0; --k) mutate(tensor);
        return tensor.name();
      }
      default: return any(*graph.mutable_input()).name();
    }
  }

  void addAttribute(onnx::NodeProto& node, const onnx::OpSchema::Attribute& declared) {
    onnx::AttributeProto& attribute = *node.add_attribute() = declared.default_value;
    attribute.set_name(declared.name);
    attribute.set_type(declared.type);
    for (int k = below(3); k >= 0; --k) mutate(attribute);
  }

  /// A new input of the graph, or a constant, of a type that `formal` allows.
  std::string operandFor(const onnx::OpSchema::FormalParameter& formal, int rank, bool isConstant,
                         onnx::GraphProto& graph) {
    using Proto = onnx::TensorProto;
    onnx::ValueInfoProto input;
    input.set_name(fmt::format("x{}", graph.input_size() + graph.initializer_size()));
    auto& type = *input.mutable_type()->mutable_tensor_type();
    for (const auto code : {Proto::BOOL, Proto::UINT8, Proto::INT32, Proto::INT64, Proto::FLOAT}) {
      const int last = type.elem_type();
      type.set_elem_type(code);
      if (!formal.GetTypes().contains(onnx::Utils::DataTypeUtils::ToType(input.type())))
        type.set_elem_type(last);
    }
    if (!isConstant) {
      for (auto& shape = *type.mutable_shape(); shape.dim_size() < rank;)
        shape.add_dim()->set_dim_value(2);
      return (*graph.add_input() = std::move(input)).name();
    }
    Proto& tensor = *graph.add_initializer();
    tensor.set_name(input.name());
    tensor.set_data_type(type.elem_type());
    const int count = below(2) == 0 ? 1 : rank;
    if (count != 1 || below(2) == 0) tensor.add_dims(count);
    for (int k = 0; k < count; ++k) {
      tensor.add_float_data(below(2) == 0 ? 2 : real());
      tensor.add_int64_data(below(2) == 0 ? 2 : integer());
    }
    return tensor.name();
  }

  /// One call of any operator, which has a fair chance of being valid.
  void startAfresh(onnx::GraphProto& graph) {
    using namespace importers;
    const std::span<const Row> tables[] = {elementwiseRows(), tensorRows(), tensorRows(),
                                           networkRows(), networkRows()};
    const std::span<const Row> rows =
        below(30) == 0 ? recurrentRows() : tables[below(std::size(tables))];
    const Row& row = rows[below(rows.size())];
    const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(std::string(row.name));
    if (schema == nullptr) return;
    graph.Clear();
    onnx::NodeProto& node = *graph.add_node();
    node.set_op_type(schema->Name());
    node.add_output("y");
    const int rank = 1 + below(4);
    for (const auto& formal : schema->inputs()) {
      const bool isKnown =
          std::count(row.knownInputs.begin(), row.knownInputs.end(), formal.GetName()) > 0;
      const bool isOmitted = formal.GetOption() == onnx::OpSchema::Optional && below(2) == 0;
      node.add_input(isOmitted ? ""
                               : operandFor(formal, below(5) == 0 ? below(4) : rank,
                                            isKnown || below(8) == 0, graph));
    }
    for (const auto& [name, declared] : schema->attributes()) {
      if (declared.required || below(6) == 0) addAttribute(node, declared);
    }
  }

  void mutate(onnx::GraphProto& graph) {
    onnx::NodeProto& node = any(*graph.mutable_node());
    const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op_type());
    switch (below(8)) {
      case 0: return node.set_op_type(any(*graph.mutable_node()).op_type());
      case 1:
        (below(2) == 0 ? *node.add_input() : any(*node.mutable_input())) = operand(graph);
        return;
      case 2:
        if (schema == nullptr) return;
        for (const auto& [name, declared] : schema->attributes()) {
          if (below(schema->attributes().size()) == 0) addAttribute(node, declared);
        }
        return;
      case 3:
      case 4: return node.attribute().empty() ? void() : mutate(any(*node.mutable_attribute()));
      case 5:
        return graph.initializer().empty() ? void() : mutate(any(*graph.mutable_initializer()));
      default: return mutate(*any(*graph.mutable_input()).mutable_type()->mutable_tensor_type());
    }
  }

  std::mt19937 random_;
};

}  // namespace
}  // namespace smalti::internal::fuzz

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity,
                                          unsigned seed) {
  smalti::internal::fuzz::Mutator mutator(seed);
  onnx::ModelProto model;
  if (mutator.below(5) > 0 && model.ParseFromArray(data, static_cast<int>(size))) {
    mutator.mutate(model);
    if (model.SerializeToArray(data, static_cast<int>(capacity))) return model.ByteSizeLong();
  }
  return LLVMFuzzerMutate(data, size, capacity);
}
