#pragma once

#include <set>

#include "importers/onnx/model/model.h"

namespace smalti::internal::importers {

/// The names that a node and its subgraphs read.
void forEachRead(const onnx::NodeProto& node, const std::function<void(const std::string&)>& visit);

/// A copy of a model to be changed and written. Its large tensors stay where they are, so copying
/// the editor is cheap.
class ModelEditor {
 public:
  /// A constant that a node reads, perhaps through Identities and a Transpose.
  struct Weight {
    std::string name;  ///< Of the constant
    Tensor stored;
    bool isTransposed = false;
  };

  /// Inlines the model's own functions.
  explicit ModelEditor(const OnnxModel& model);

  onnx::GraphProto& graph() { return *proto_.mutable_graph(); }
  const onnx::GraphProto& graph() const { return proto_.graph(); }
  int64_t opset() const { return opsetsOf(proto_.opset_import())[""]; }
  /// Converts the nodes, unless the default domain's opset is that new already.
  void raiseOpset(int opset);

  /// The graph's Float32 and Float16 constants of two or more dimensions, by name.
  std::map<std::string, Weight> weights() const;
  /// How often the nodes, their subgraphs and the outputs read each name.
  std::map<std::string, int> readCounts() const;

  // These return the new value's name, which is `hint` unless that is taken.

  /// Only reserves the name.
  std::string newName(const std::string& hint);
  std::string addConstant(const std::string& hint, const Tensor& tensor);
  /// `type` is ONNX's code.
  std::string addConstant(const std::string& hint, int type, const Integers& shape,
                          std::string bytes);
  /// After the last input.
  std::string addInput(const std::string& hint, int type, const Integers& shape = {});
  /// After the last node.
  std::string addNode(const std::string& hint, const std::string& operation,
                      const std::vector<std::string>& inputs,
                      const std::vector<onnx::AttributeProto>& attributes = {});
  /// The same for a ReduceMax or the like, but no ReduceSum. It keeps the axis.
  std::string addReduction(const std::string& hint, const std::string& operation,
                           const std::string& input, int64_t axis);

  /// After the last output, with no shape. `type` is ONNX's code.
  void addOutput(const std::string& value, int type);
  /// Drops the nodes and initializers that no output needs.
  void prune();

  OnnxModel model() const;
  /// The file appears whole or not at all.
  void write(const std::filesystem::path& path) const;

 private:
  ModelFiles files_;
  onnx::ModelProto proto_;
  std::set<std::string> names_;
};

}  // namespace smalti::internal::importers
