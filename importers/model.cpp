#include "importers/model.h"

#include <onnx/defs/schema.h>

#include <algorithm>
#include <set>

#include "importers/input_shapes.h"

namespace smalti::importers {
namespace {

/// Opset 7 introduced NumPy's broadcasting. Older models load if their operators did not change.
constexpr int oldestOpset = 7;
/// The last one against which the operator table was checked.
constexpr int newestOpset = 28;

std::string canonicalDomain(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

Expr dimensionOf(const onnx::TensorShapeProto::Dimension& dimension, const std::string& tensor,
                 int position) {
  if (dimension.has_dim_value() && dimension.dim_value() >= 0) return dimension.dim_value();
  const std::string& name = dimension.dim_param();
  const bool isNamed =
      !name.empty() && name != "?" && name != "*" && name != "-1" && name != "None";
  return symbol(isNamed ? name : anonymousDimension(tensor, position));
}

}  // namespace

Opsets opsetsOf(const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& imports) {
  Opsets opsets;
  for (const auto& entry : imports) opsets[canonicalDomain(entry.domain())] = entry.version();
  return opsets;
}

Model::Model(std::shared_ptr<const onnx::ModelProto> parsed,
             const std::optional<std::filesystem::path>& file, ModelFiles files)
    : proto(std::move(parsed)),
      tensors(file, std::move(files)),
      opsets(opsetsOf(proto->opset_import())) {
  if (!proto->has_graph() || opsets.empty()) {
    invalidInput("the model has no {}: it is truncated, or is not ONNX",
                 proto->has_graph() ? "opset" : "graph");
  }
  for (const auto& function : proto->functions()) {
    functions[{canonicalDomain(function.domain()), function.name(), function.overload()}] =
        &function;
  }
  for (const auto& tensor : proto->graph().initializer()) {
    if (tensor.data_location() == onnx::TensorProto::EXTERNAL) tensors.externalData(tensor);
  }
}

Callee Model::calleeOf(const onnx::NodeProto& node, const Opsets& imported) const {
  const std::string domain = canonicalDomain(node.domain());
  const auto local = functions.find({domain, node.op_type(), node.overload()});
  const Row* row = domain.empty() ? findRow(node.op_type()) : nullptr;
  if (local != functions.end() && !row) return {local->second};
  if (!domain.empty()) unsupported("operators of the domain {} are not supported", domain);
  if (!row) unsupported("the operator is not supported");

  if (!imported.contains("")) invalidInput("the model imports no opset for the default domain");
  if (imported.at("") > newestOpset)
    unsupported("opset {} is not supported; the newest is {}", imported.at(""), newestOpset);
  const int opset = static_cast<int>(std::max<int64_t>(imported.at(""), 0));
  const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op_type(), opset);
  if (!schema && local != functions.end()) return {local->second};
  if (!schema) invalidInput("opset {} does not have this operator", opset);
  if (opset < oldestOpset &&
      schema != onnx::OpSchemaRegistry::Schema(node.op_type(), oldestOpset)) {
    unsupported("its form in opset {} is not supported; convert the model to opset {} or later",
                opset, oldestOpset);
  }
  return {nullptr, schema, row};
}

std::vector<const onnx::ValueInfoProto*> Model::inputs() const {
  std::set<std::string_view> initialized;
  for (const auto& tensor : proto->graph().initializer()) initialized.insert(tensor.name());
  std::vector<const onnx::ValueInfoProto*> found;
  for (const auto& input : proto->graph().input()) {
    if (!initialized.contains(input.name())) found.push_back(&input);
  }
  return found;
}

std::string describe(const onnx::NodeProto& node) {
  return fmt::format("{} \"{}\"", node.op_type(),
                     node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name());
}

const std::string& inputName(const onnx::OpSchema& schema, int position) {
  static const std::string none;
  const auto& formals = schema.inputs();
  return formals.empty() ? none : formals[std::min<size_t>(position, formals.size() - 1)].GetName();
}

Declaration declarationOf(const onnx::ValueInfoProto& info, std::string_view role) {
  return inContext(fmt::format("{} \"{}\"", role, info.name()), [&] {
    if (info.type().value_case() == onnx::TypeProto::VALUE_NOT_SET)
      invalidInput("it declares no type");
    if (!info.type().has_tensor_type())
      unsupported("sequences, maps, optionals and sparse tensors are not supported");
    const auto& tensor = info.type().tensor_type();
    Declaration declaration{info.name(), elementTypeOf(tensor.elem_type())};
    for (int k = 0; k < tensor.shape().dim_size(); ++k)
      declaration.shape.push_back(dimensionOf(tensor.shape().dim(k), info.name(), k));
    return declaration;
  });
}

}  // namespace smalti::importers
