#include "importers/onnx/model/model.h"

#include <onnx/checker.h>
#include <onnx/defs/attr_proto_util.h>
#include <onnx/defs/schema.h>
#include <onnx/version_converter/convert.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "importers/onnx/model/model_files.h"
#include "importers/onnx/model/plain_caches.h"

namespace smalti::internal::importers {
namespace {

/// Opset 7 introduced NumPy's broadcasting. ONNX's version converter brings older models up to it.
constexpr int oldestOpset = 7;
/// The last one against which the operator table was checked.
constexpr int newestOpset = 29;
/// The ONNX library that we link has no schemas of that opset, which redefines these operators.
constexpr std::string_view redefinedInNewest[] = {
    "CausalConvWithState",       "GatherND",        "Gemm",     "HammingWindow", "LinearAttention",
    "MeanVarianceNormalization", "ScatterElements", "ScatterND"};

bool isSuperseded(const std::string& name, int64_t opset) {
  using Registry = onnx::OpSchemaRegistry;
  return opset > 0 && opset < oldestOpset &&
         Registry::Schema(name, static_cast<int>(opset)) != Registry::Schema(name, oldestOpset);
}

std::shared_ptr<onnx::ModelProto> modernised(std::shared_ptr<onnx::ModelProto> model) {
  const int64_t opset = opsetsOf(model->opset_import())[""];
  const auto isOld = [&](const auto& node) { return isSuperseded(node.op_type(), opset); };
  if (std::ranges::none_of(model->graph().node(), isOld)) return model;
  try {
    onnx::checker::check_model(*model);  // The converter assumes a valid model.
    auto modern = std::make_shared<onnx::ModelProto>(
        onnx::version_conversion::ConvertVersion(*model, oldestOpset));
    // The converter forgets that a list of slopes used to run over the channels. Schemas let
    // attributes that begin with two underscores pass.
    for (auto& node : *modern->mutable_graph()->mutable_node()) {
      if (node.op_type() == "PRelu")
        *node.add_attribute() = onnx::MakeAttribute("__per_channel", int64_t{1});
    }
    return modern;
  } catch (const std::exception& error) {
    const std::string_view reason = error.what();
    unsupported("opset {} could not be converted to {}: {}", opset, oldestOpset,
                reason.substr(0, reason.find('\n')));
  }
}

onnx::OpSchema schemaOf(const ContribRow& contrib) {
  using Schema = onnx::OpSchema;
  Schema schema;
  schema.SetName(std::string(contrib.row.name)).SinceVersion(1).AllowUncheckedAttributes();
  const std::pair<std::string_view, std::vector<std::string>> constraints[] = {
      {"FG", {"tensor(float)", "tensor(float16)", "tensor(bfloat16)", "tensor(double)"}},
      {"ABY", {"tensor(int8)", "tensor(uint8)"}},
      {"I", {"tensor(int32)"}},
      {"J", {"tensor(int32)", "tensor(int64)"}},
      {"QXZO", Schema::all_tensor_types_ir10()}};
  for (const auto& [letters, types] : constraints) {
    for (char letter : letters) schema.TypeConstraint(std::string(1, letter), types, "");
  }
  std::istringstream inputs{std::string(contrib.inputs)};
  int position = 0;
  for (std::string input; inputs >> input;) {
    const size_t colon = input.find(':');
    schema.Input(position++, input.substr(0, colon), "", input.substr(colon + 1, 1),
                 input.back() == '?' ? Schema::Optional : Schema::Single);
  }
  for (const std::string_view flag : contrib.refusedFlags)
    schema.Attr(std::string(flag), "", onnx::AttributeProto::INT, int64_t{0});
  schema.Output(0, "outputs", "", "O", Schema::Variadic, false).Finalize();
  return schema;
}

/// Of the one operator that we have and the ONNX library lacks, or else from that library.
const onnx::OpSchema* standardSchema(const Row& row, int opset) {
  static const onnx::OpSchema grouped = [] {
    onnx::OpSchema schema =
        schemaOf({*findRow("GroupedMatMul"), "input:F weights:F group_indices:J bias:F?"});
    return schema.SinceVersion(newestOpset);
  }();
  if (row.name == grouped.Name()) return opset >= grouped.SinceVersion() ? &grouped : nullptr;
  if (opset == newestOpset && std::ranges::count(redefinedInNewest, row.name) > 0)
    unsupported("its form in opset {} is not supported; that of opset {} is", opset, opset - 1);
  return onnx::OpSchemaRegistry::Schema(std::string(row.name), opset);
}

std::optional<Callee> contribCalleeOf(const onnx::NodeProto& node) {
  static const auto known = [] {
    std::map<std::string_view, std::pair<const ContribRow*, onnx::OpSchema>> byName;
    for (const auto rows : {contribRows(), contribAttentionRows()}) {
      for (const ContribRow& row : rows)
        byName.emplace(row.row.name, std::pair(&row, schemaOf(row)));
    }
    return byName;
  }();
  const auto found = known.find(node.op_type());
  if (found == known.end()) return std::nullopt;
  const auto& [contrib, schema] = found->second;
  if (managesItsCache(node) &&
      std::ranges::count(node.attribute(), plainCacheMark, &onnx::AttributeProto::name) == 0) {
    unsupported("{} is supported only by a generator, and only in the main graph",
                node.op_type() == "PagedAttention" ? "this operator" : "sliding_window_cache");
  }
  for (const auto& attribute : node.attribute()) {
    const auto& refused = contrib->refusedFlags;
    const bool isSet = attribute.i() > 0 || !attribute.ref_attr_name().empty();
    if (isSet && std::count(refused.begin(), refused.end(), attribute.name()))
      unsupported("attribute {} is not supported", attribute.name());
  }
  for (int k = 0; k < node.input_size() && k < schema.inputs().size(); ++k) {
    if (!node.input(k).empty() && schema.inputs()[k].GetTypeStr() == "X")
      unsupported("input {} is not supported", schema.inputs()[k].GetName());
  }
  return Callee{nullptr, &schema, &contrib->row};
}

/// A user's operator checks its own call, so its schema allows any.
Callee customCallee(const CustomRule& rule) {
  static const ContribRow any{{"", ArraysRule()}, "inputs:Z?"};
  static const onnx::OpSchema schema = schemaOf(any);
  return {nullptr, &schema, &any.row, &rule};
}

bool refersTo(const google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes,
              const std::string& name) {
  return std::ranges::any_of(nodes, [&](const auto& node) {
    return std::ranges::any_of(node.attribute(), [&](const auto& attribute) {
      return attribute.ref_attr_name() == name || refersTo(attribute.g().node(), name);
    });
  });
}

/// A misspelt attribute would otherwise leave the function with its default.
Callee functionCallee(const onnx::FunctionProto& function, const onnx::NodeProto& node) {
  for (const auto& attribute : node.attribute()) {
    const std::string& name = attribute.name();
    const auto isNamed = [&](const auto& declared) { return declared.name() == name; };
    if (std::ranges::count(function.attribute(), name) == 0 &&
        std::ranges::none_of(function.attribute_proto(), isNamed) && !isToolsNote(name) &&
        !refersTo(function.node(), name))
      invalidInput("the function has no attribute {}", name);
  }
  return {&function};
}

Expr dimensionOf(const onnx::TensorShapeProto::Dimension& dimension, const std::string& tensor,
                 int position) {
  if (dimension.has_dim_value() && dimension.dim_value() >= 0) return dimension.dim_value();
  const std::string& name = dimension.dim_param();
  const bool isNamed =
      !name.empty() && name != "?" && name != "*" && name != "-1" && name != "None";
  return symbol(isNamed ? name : anonymousDimension(tensor, position));
}

/// People append a bare name to a model's outputs to see an intermediate value. If the model is not
/// one graph, such an output stays as it is, and is refused.
void inferOutputTypes(const Model& model, onnx::GraphProto& graph) {
  if (std::ranges::all_of(graph.output(), hasType)) return;
  Graph imported;
  try {
    imported = importGraph(model, *writeScript(model), {});
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Unsupported) throw;
    return;
  }
  for (int k = 0; k < graph.output_size(); ++k) {
    if (hasType(graph.output(k))) continue;
    const ElementType type = imported[imported.outputs[k].value].type;
    graph.mutable_output(k)->mutable_type()->mutable_tensor_type()->set_elem_type(codeOf(type));
  }
}

}  // namespace

Opsets opsetsOf(const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& imports) {
  Opsets opsets;
  for (const auto& entry : imports) opsets[canonicalDomain(entry.domain())] = entry.version();
  return opsets;
}

Model::Model(std::shared_ptr<onnx::ModelProto> parsed,
             const std::optional<std::filesystem::path>& file, ModelFiles files)
    : proto(parsed = modernised(parsed)),
      tensors(file, detachWeights(*parsed, std::move(files))),
      opsets(opsetsOf(proto->opset_import())) {
  if (!proto->has_graph() || opsets.empty()) {
    invalidInput("the model has no {}: it is truncated, or is not ONNX",
                 proto->has_graph() ? "opset" : "graph");
  }
  for (const auto& input : proto->graph().input()) {
    if (input.name().empty()) invalidInput("an input of the graph has no name");
  }
  for (const auto& output : proto->graph().output()) {
    if (output.name().empty()) invalidInput("an output of the graph has no name");
  }
  if (drawsRandomNumbers(*proto)) generator = Declaration{"", ElementType::UInt64, {2}};
  for (const auto& function : proto->functions()) {
    functions[{canonicalDomain(function.domain()), function.name(), function.overload()}] =
        &function;
  }
  // Now, since a node's or a subgraph's tensors may not be wanted until some later run.
  forEachTensor(*parsed, [&](const onnx::TensorProto& tensor) {
    if (tensor.data_location() == onnx::TensorProto::EXTERNAL) tensors.externalData(tensor);
  });
  inferOutputTypes(*this, *parsed->mutable_graph());
}

Callee Model::calleeOf(const onnx::NodeProto& node, const Opsets& imported) const {
  const std::string domain = canonicalDomain(node.domain());
  if (const auto* rule = findCustomOperator(domain, node.op_type())) return customCallee(*rule);
  const auto local = functions.find({domain, node.op_type(), node.overload()});
  const Row* row = domain.empty() ? findRow(node.op_type()) : nullptr;
  if (local != functions.end() && !row) return functionCallee(*local->second, node);
  // ONNX Runtime put one of its operators in the default domain.
  if (domain == "com.microsoft" ||
      (domain.empty() && node.op_type() == "SimplifiedLayerNormalization")) {
    if (const auto callee = contribCalleeOf(node)) return *callee;
    unsupported("this operator of the domain {} is not supported", domain);
  }
  if (domain == "ai.onnx.preview" && findRow(node.op_type())) {
    if (const auto* schema = onnx::OpSchemaRegistry::Schema(node.op_type(), domain))
      return {nullptr, schema, findRow(node.op_type())};
  }
  if (domain.starts_with("ai.onnx."))
    unsupported("operators of the domain {} are not supported", domain);
  if (!domain.empty())
    unsupported("no plugin has registered this operator of the domain {}", domain);
  if (!row) unsupported("the operator is not supported");

  if (!imported.contains("")) invalidInput("the model imports no opset for the default domain");
  if (imported.at("") > newestOpset)
    unsupported("opset {} is not supported; the newest is {}", imported.at(""), newestOpset);
  const int opset = static_cast<int>(std::max<int64_t>(imported.at(""), 0));
  const onnx::OpSchema* schema = standardSchema(*row, opset);
  if (!schema && local != functions.end()) return functionCallee(*local->second, node);
  if (!schema) invalidInput("opset {} does not have this operator", opset);
  if (isSuperseded(node.op_type(), opset)) {
    unsupported("its form in opset {} is not supported; convert the model to opset {} or later",
                opset, oldestOpset);
  }
  return {nullptr, schema, row};
}

Opsets Model::opsetsIn(const onnx::FunctionProto& function) const {
  Opsets imported = opsetsOf(function.opset_import());
  imported.insert(opsets.begin(), opsets.end());
  return imported;
}

std::vector<const onnx::ValueInfoProto*> Model::inputs() const {
  std::set<std::string_view> initialized;
  for (const auto& tensor : proto->graph().initializer()) initialized.insert(tensor.name());
  for (const auto& sparse : proto->graph().sparse_initializer())
    initialized.insert(sparse.values().name());
  std::vector<const onnx::ValueInfoProto*> found;
  for (const auto& input : proto->graph().input()) {
    if (!initialized.contains(input.name())) found.push_back(&input);
  }
  return found;
}

Declarations Model::declaredInputs() const {
  Declarations declared;
  for (const auto* input : inputs()) declared.push_back(declarationOf(*input, "input"));
  return declared;
}

const std::string& nodeName(const onnx::NodeProto& node) {
  return node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name();
}

std::string describe(const onnx::NodeProto& node) {
  return fmt::format("{} \"{}\"", node.op_type(), nodeName(node));
}

bool hasType(const onnx::ValueInfoProto& info) {
  return info.type().value_case() != onnx::TypeProto::VALUE_NOT_SET;
}

Declaration declarationOf(const onnx::ValueInfoProto& info, std::string_view role) {
  return inContext(fmt::format("{} \"{}\"", role, info.name()), [&] {
    if (!hasType(info)) invalidInput("it declares no type");
    Declaration declaration{.name = info.name(), .optional = info.type().has_optional_type()};
    const auto& held = declaration.optional ? info.type().optional_type().elem_type() : info.type();
    declaration.sequence = held.has_sequence_type();
    const auto& element = declaration.sequence ? held.sequence_type().elem_type() : held;
    if (!element.has_tensor_type())
      unsupported("maps, sparse tensors and sequences of anything but tensors are not supported");
    const auto& tensor = element.tensor_type();
    declaration.ranked = tensor.has_shape();
    declaration.format = formatOf(tensor.elem_type());
    declaration.text = tensor.elem_type() == onnx::TensorProto::STRING;
    declaration.type = declaration.text ? ElementType::Int64 : elementTypeOf(tensor.elem_type());
    for (int k = 0; k < tensor.shape().dim_size(); ++k)
      declaration.shape.push_back(dimensionOf(tensor.shape().dim(k), info.name(), k));
    return declaration;
  });
}

}  // namespace smalti::internal::importers
