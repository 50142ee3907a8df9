#include "importers/onnx_writer/model_editor.h"

#include <onnx/defs/attr_proto_util.h>
#include <onnx/inliner/inliner.h>
#include <onnx/version_converter/convert.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "importers/files/draft_file.h"
#include "importers/onnx/model/model_files.h"

namespace smalti::internal::importers {
namespace {

namespace fs = std::filesystem;
using Proto = onnx::TensorProto;

void collectNames(const onnx::GraphProto& graph, std::set<std::string>& names) {
  for (const auto& input : graph.input()) names.insert(input.name());
  for (const auto& tensor : graph.initializer()) names.insert(tensor.name());
  for (const auto& node : graph.node()) {
    names.insert(node.name());
    names.insert(node.output().begin(), node.output().end());
    for (const auto& attribute : node.attribute()) collectNames(attribute.g(), names);
  }
}

/// ONNX's converter knows nothing of the operator that ONNX Runtime put in the default domain.
void moveStrayOperator(onnx::GraphProto& graph, const std::string& domain) {
  for (auto& node : *graph.mutable_node()) {
    if (node.op_type() == "SimplifiedLayerNormalization") node.set_domain(domain);
    for (auto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) moveStrayOperator(*attribute.mutable_g(), domain);
    }
  }
}

/// The value of an initializer or a Constant of `graph` itself.
const Proto* constantNamed(const onnx::GraphProto& graph, const std::string& name) {
  for (const auto& tensor : graph.initializer()) {
    if (tensor.name() == name) return &tensor;
  }
  for (const auto& node : graph.node()) {
    if (node.op_type() != "Constant" || node.output_size() != 1 || node.output(0) != name) continue;
    if (node.attribute_size() == 1 && node.attribute(0).has_t()) return &node.attribute(0).t();
  }
  return nullptr;
}

/// Opset 10 takes the pixel below where it enlarges, and the one above where it shrinks.
std::string oldNearestMode(const onnx::GraphProto& graph, const onnx::NodeProto& resize,
                           const TensorReader& reader) {
  if (const Proto* constant = constantNamed(graph, resize.input(2))) {
    const Tensor scales = reader.read(*constant, nullptr);
    bool enlarges = false, shrinks = false;
    for (int64_t k = 0; k < scales.elements(); ++k) {
      enlarges |= scales.realAt(k) > 1;
      shrinks |= scales.realAt(k) < 1;
    }
    if (!enlarges || !shrinks) return shrinks ? "ceil" : "floor";
  }
  unsupported(
      "{}: no later opset rounds as opset 10 does, unless the scales are constant and go one way; "
      "export the model at opset 11 or later",
      describe(resize));
}

/// ONNX's converter changes what Upsample, Resize, Hardmax and GroupNormalization compute. `graph`
/// is its result for a model of opset `from`.
void keepMeanings(onnx::GraphProto& graph, int from, const TensorReader& reader) {
  for (auto& node : *graph.mutable_node()) {
    bool isNearest = true, isAlongLastAxis = false;
    for (auto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) keepMeanings(*attribute.mutable_g(), from, reader);
      if (attribute.name() == "mode") isNearest = attribute.s() == "nearest";
      if (attribute.name() == "axis") isAlongLastAxis = attribute.i() == -1;
    }
    if (node.op_type() == "Hardmax" && from < 13 && !isAlongLastAxis) {
      unsupported(
          "{}: ONNX's converter would change its axes; export the model at opset 13 or later",
          describe(node));
    }
    if (node.op_type() == "GroupNormalization")
      unsupported("{}: its form before opset 21 cannot be converted", describe(node));
    if (node.op_type() != "Resize" || from > 10 || node.input_size() < 3) continue;
    *node.add_attribute() =
        onnx::MakeAttribute("coordinate_transformation_mode", std::string("asymmetric"));
    if (!isNearest) continue;
    *node.add_attribute() = onnx::MakeAttribute(
        "nearest_mode", from < 10 ? std::string("floor") : oldNearestMode(graph, node, reader));
  }
}

void serialise(const onnx::ModelProto& model, const DraftFile& file, const fs::path& path) {
  if (!model.SerializeToFileDescriptor(file.descriptor()))
    internalError("cannot write {}: {}", path.string(), std::strerror(errno));
}

}  // namespace

void forEachRead(const onnx::NodeProto& node,
                 const std::function<void(const std::string&)>& visit) {
  std::ranges::for_each(node.input(), visit);
  for (const auto& attribute : node.attribute()) {
    for (const auto& inner : attribute.g().node()) forEachRead(inner, visit);
    for (const auto& output : attribute.g().output()) visit(output.name());
  }
}

ModelEditor::ModelEditor(const OnnxModel& model) : files_(model.toFiles()) {
  const FileBytes& file = files_.at("");
  SMALTI_CHECK(proto_.ParseFromArray(file.data.get(), static_cast<int>(file.size)));
  try {
    if (proto_.functions_size() > 0) onnx::inliner::InlineLocalFunctions(proto_);
  } catch (const std::exception& error) {
    unsupported("its functions could not be inlined: {}", error.what());
  }
  // An initializer that is also an input could be replaced by the caller, and so is no weight.
  std::set<std::string_view> initialized;
  for (const auto& tensor : graph().initializer()) initialized.insert(tensor.name());
  eraseIf(*graph().mutable_input(),
          [&](const auto& input) { return initialized.contains(input.name()); });
  proto_.set_ir_version(std::max<int64_t>(proto_.ir_version(), onnx::IR_VERSION_2019_1_22));
  graph().clear_value_info();
  collectNames(graph(), names_);
}

void ModelEditor::raiseOpset(int wanted) {
  if (opset() >= wanted) return;
  if (graph().sparse_initializer_size() > 0 || proto_.functions_size() > 0) {
    unsupported("it needs opset {}, and ONNX's converter would lose its {}", wanted,
                proto_.functions_size() > 0 ? "functions" : "sparse initializers");
  }
  onnx::ModelProto source = proto_;
  constexpr const char* asideDomain = "aside";
  moveStrayOperator(*source.mutable_graph(), asideDomain);
  onnx::OperatorSetIdProto& aside = *source.add_opset_import();
  aside.set_domain(asideDomain);
  aside.set_version(1);
  onnx::ModelProto converted;
  try {
    converted = onnx::version_conversion::ConvertVersion(source, wanted);
  } catch (const std::exception& error) {
    const std::string_view reason = error.what();
    unsupported("opset {} could not be converted to {}: {}", opset(), wanted,
                reason.substr(0, reason.find('\n')));
  }
  eraseIf(*converted.mutable_opset_import(),
          [&](const auto& entry) { return entry.domain() == asideDomain; });
  onnx::GraphProto& result = *converted.mutable_graph();
  moveStrayOperator(result, "");
  keepMeanings(result, opset(), TensorReader(std::nullopt, files_));
  // The converter writes down the shapes that it has inferred.
  *result.mutable_input() = graph().input();
  *result.mutable_output() = graph().output();
  result.clear_value_info();
  // The first formats to have int4, float8 and opset 13.
  const int64_t format = wanted >= 21   ? onnx::IR_VERSION_2024_3_25
                         : wanted >= 19 ? onnx::IR_VERSION_2023_5_5
                                        : onnx::IR_VERSION_2020_5_8;
  converted.set_ir_version(std::max(proto_.ir_version(), format));
  proto_ = std::move(converted);
  collectNames(graph(), names_);
}

std::map<std::string, ModelEditor::Weight> ModelEditor::weights() const {
  const TensorReader reader(std::nullopt, files_);
  std::map<std::string, Weight> weights;
  const auto add = [&](const std::string& name, const Proto& tensor) {
    const bool isReal = tensor.data_type() == Proto::FLOAT || tensor.data_type() == Proto::FLOAT16;
    if (!isReal || tensor.dims_size() < 2) return;
    weights[name] = {name, inContext(fmt::format("initializer \"{}\"", name),
                                     [&] { return reader.read(tensor, nullptr); })};
  };
  for (const auto& tensor : graph().initializer()) add(tensor.name(), tensor);
  for (const auto& node : graph().node()) {
    if (node.output_size() != 1 || !node.domain().empty()) continue;
    const onnx::AttributeProto& first =
        node.attribute_size() > 0 ? node.attribute(0) : onnx::AttributeProto::default_instance();
    if (node.op_type() == "Constant") add(node.output(0), first.t());
    const auto source = node.input_size() == 1 ? weights.find(node.input(0)) : weights.end();
    if (source == weights.end()) continue;
    const auto& [name, stored, isTransposed] = source->second;
    if (node.op_type() == "Identity") weights[node.output(0)] = source->second;
    if (node.op_type() == "Transpose" && stored.shape().size() == 2) {
      const bool swaps = first.ints_size() == 0 || first.ints(0) == 1;
      weights[node.output(0)] = {name, stored, isTransposed != swaps};
    }
  }
  return weights;
}

std::map<std::string, int> ModelEditor::readCounts() const {
  std::map<std::string, int> counts;
  for (const auto& node : graph().node())
    forEachRead(node, [&](const std::string& name) { ++counts[name]; });
  for (const auto& output : graph().output()) ++counts[output.name()];
  return counts;
}

std::string ModelEditor::newName(const std::string& hint) {
  std::string name = hint;
  for (int number = 2; !names_.insert(name).second; ++number)
    name = fmt::format("{}_{}", hint, number);
  return name;
}

std::string ModelEditor::addConstant(const std::string& hint, const Tensor& tensor) {
  return addConstant(hint, codeOf(tensor.type()), tensor.shape(),
                     std::string(reinterpret_cast<const char*>(tensor.data()), tensor.bytes()));
}

std::string ModelEditor::addConstant(const std::string& hint, int type, const Integers& shape,
                                     std::string bytes) {
  Proto& tensor = *graph().add_initializer();
  tensor.set_name(newName(hint));
  tensor.set_data_type(type);
  tensor.mutable_dims()->Add(shape.begin(), shape.end());
  tensor.set_raw_data(std::move(bytes));
  return tensor.name();
}

std::string ModelEditor::addInput(const std::string& hint, int type, const Integers& shape) {
  onnx::ValueInfoProto& input = *graph().add_input();
  input.set_name(newName(hint));
  onnx::TypeProto::Tensor& declared = *input.mutable_type()->mutable_tensor_type();
  declared.set_elem_type(type);
  onnx::TensorShapeProto& sizes = *declared.mutable_shape();
  for (const int64_t size : shape) sizes.add_dim()->set_dim_value(size);
  return input.name();
}

void ModelEditor::addOutput(const std::string& value, int type) {
  onnx::ValueInfoProto& output = *graph().add_output();
  output.set_name(value);
  output.mutable_type()->mutable_tensor_type()->set_elem_type(type);
}

std::string ModelEditor::addNode(const std::string& hint, const std::string& operation,
                                 const std::vector<std::string>& inputs,
                                 const std::vector<onnx::AttributeProto>& attributes) {
  onnx::NodeProto& node = *graph().add_node();
  node.set_op_type(operation);
  node.mutable_input()->Add(inputs.begin(), inputs.end());
  node.mutable_attribute()->Add(attributes.begin(), attributes.end());
  node.add_output(newName(hint));
  return node.output(0);
}

std::string ModelEditor::addReduction(const std::string& hint, const std::string& operation,
                                      const std::string& input, int64_t axis) {
  if (opset() < 18)
    return addNode(hint, operation, {input}, {onnx::MakeAttribute("axes", Integers{axis})});
  const std::string bytes(reinterpret_cast<const char*>(&axis), sizeof(axis));
  return addNode(hint, operation, {input, addConstant(hint + "_axes", Proto::INT64, {1}, bytes)});
}

void ModelEditor::prune() {
  std::set<std::string> needed;
  for (const auto& output : graph().output()) needed.insert(output.name());
  const auto isIdle = [&](const onnx::NodeProto& node) {
    return std::ranges::none_of(
        node.output(), [&](const auto& name) { return !name.empty() && needed.contains(name); });
  };
  for (auto node = graph().node().rbegin(); node != graph().node().rend(); ++node) {
    if (!isIdle(*node)) forEachRead(*node, [&](const std::string& name) { needed.insert(name); });
  }
  eraseIf(*graph().mutable_node(), isIdle);
  eraseIf(*graph().mutable_initializer(),
          [&](const Proto& tensor) { return !needed.contains(tensor.name()); });
}

OnnxModel ModelEditor::model() const {
  ModelFiles files = files_;
  files[""] = fileOf(proto_.SerializeAsString());
  return OnnxModel::fromFiles(files, "");
}

void ModelEditor::write(const fs::path& path) const {
  const TensorReader reader(std::nullopt, files_);
  onnx::ModelProto whole = proto_;
  forEachTensor(whole, [&](Proto& tensor) {
    if (tensor.data_location() != Proto::EXTERNAL) return;
    tensor.set_raw_data(std::string(reader.externalData(tensor).text()));
    tensor.clear_external_data();
    tensor.clear_data_location();
  });
  DraftFile draft(path);
  if (whole.ByteSizeLong() <= INT_MAX) {
    serialise(whole, draft, path);
    DraftFile::publish({&draft});
    return;
  }
  constexpr int64_t page = 4096;
  const std::string location = path.filename().string() + ".data";
  DraftFile data(path.parent_path() / location);
  int64_t offset = 0;
  forEachTensor(whole, [&](Proto& tensor) {
    const int64_t length = std::ssize(tensor.raw_data());
    if (length < page) return;
    data.write(offset, tensor.raw_data());
    referTo(location, tensor);
    for (const auto& [key, number] : {std::pair("offset", offset), {"length", length}}) {
      onnx::StringStringEntryProto& entry = *tensor.add_external_data();
      entry.set_key(key);
      entry.set_value(std::to_string(number));
    }
    offset += (length + page - 1) / page * page;
  });
  serialise(whole, draft, path);
  DraftFile::publish({&data, &draft});
}

}  // namespace smalti::internal::importers
