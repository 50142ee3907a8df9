#pragma once

// The parts of the importer that see ONNX's messages.

#include <onnx/onnx_pb.h>

#include <algorithm>
#include <map>
#include <memory>
#include <string>

#include "importers/onnx/model/tensor_reader.h"
#include "importers/onnx/onnx_import.h"
#include "importers/onnx/operators/operator_table.h"
#include "ops/support/error.h"

namespace onnx {
class OpSchema;
}

namespace smalti::internal::importers {

/// Subgraphs and function calls may nest this deep.
constexpr int nestingLimit = 64;
/// Counted after functions are expanded.
constexpr int nodeLimit = 1'000'000;

inline std::string canonicalDomain(const std::string& domain) {
  return domain == "ai.onnx" ? "" : domain;
}

/// The version of each domain; the default domain is "".
using Opsets = std::map<std::string, int64_t>;
Opsets opsetsOf(const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& imports);

/// What a node calls: a function of the model's own, or a standard operator.
struct Callee {
  const onnx::FunctionProto* function = nullptr;
  const onnx::OpSchema* schema = nullptr;
  const Row* row = nullptr;
  /// For a user's operator, which has a schema that allows anything and a row without a name.
  const CustomRule* custom = nullptr;
};

struct Model {
  Model(std::shared_ptr<onnx::ModelProto> parsed, const std::optional<std::filesystem::path>& file,
        ModelFiles files = {});

  /// An Unsupported error if we cannot import the operator.
  Callee calleeOf(const onnx::NodeProto& node, const Opsets& imported) const;
  /// Those that it imports, and the model's for any other domain.
  Opsets opsetsIn(const onnx::FunctionProto& function) const;
  /// Without those that are initializers.
  std::vector<const onnx::ValueInfoProto*> inputs() const;
  Declarations declaredInputs() const;

  std::shared_ptr<const onnx::ModelProto> proto;
  TensorReader tensors;
  Opsets opsets;
  /// By domain, name and overload.
  std::map<std::array<std::string, 3>, const onnx::FunctionProto*> functions;
  /// The last input and output, if the model draws random numbers.
  std::optional<Declaration> generator;
};

/// The name of the node, or else of its first output.
const std::string& nodeName(const onnx::NodeProto& node);
/// `Conv "stem"`: the operator, and that name.
std::string describe(const onnx::NodeProto& node);
/// ONNX reserves attributes whose names start with two underscores for tools' own use.
inline bool isToolsNote(std::string_view attribute) { return attribute.starts_with("__"); }
bool hasType(const onnx::ValueInfoProto& info);
/// `role` is "input" or "output".
Declaration declarationOf(const onnx::ValueInfoProto& info, std::string_view role);

template <class Messages, class Predicate>
void eraseIf(Messages& messages, const Predicate& predicate) {
  messages.erase(std::remove_if(messages.begin(), messages.end(), predicate), messages.end());
}

// graph_import.cpp
Graph importGraph(const Model& model, const Script& script, const Specialisation& specialisation);

// script_writer.cpp
std::shared_ptr<Script> writeScript(const Model& model);

// model_survey.cpp
/// Whether the operator is one that can draw random numbers.
bool mayDraw(const onnx::NodeProto& node);
bool drawsRandomNumbers(const onnx::ModelProto& model);
bool callsCustomOperator(const onnx::ModelProto& model);
/// The ports that we cannot import and, if it is to look `inside`, the nodes.
std::vector<std::string> findUnsupported(const Model& model, bool inside);
std::set<std::string> findNodesNamed(const Model& model, const std::vector<std::string>& patterns);

}  // namespace smalti::internal::importers
