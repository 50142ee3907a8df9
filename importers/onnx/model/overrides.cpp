#include "importers/onnx/model/overrides.h"

#include <strings.h>

#include <climits>

#include "importers/onnx/model/model.h"
#include "importers/onnx/model/model_files.h"

namespace smalti::internal::importers {
namespace {

namespace fs = std::filesystem;
using Proto = onnx::TensorProto;

void overwrite(Proto& stored, const Tensor& given) {
  const Integers shape(stored.dims().begin(), stored.dims().end());
  if (stored.data_type() != codeOf(given.type()) || shape != given.shape()) {
    const SmallFormat* format = formatOf(stored.data_type());
    invalidInput("it is {}{}, and {}{} is given",
                 format ? format->name : nameOf(elementTypeOf(stored.data_type())),
                 toString(Shape(shape.begin(), shape.end())), nameOf(given.type()),
                 toString(Shape(given.shape().begin(), given.shape().end())));
  }
  Proto replacement;
  replacement.set_name(stored.name());
  replacement.set_data_type(stored.data_type());
  *replacement.mutable_dims() = stored.dims();
  replacement.set_raw_data(given.data(), given.bytes());
  stored = std::move(replacement);
}

/// In subgraphs too. ONNX Runtime counts a Constant node as an initializer, and so does this.
void replaceInitializers(onnx::GraphProto& graph, const Overrides& overrides,
                         std::set<std::string>& absent) {
  const auto replace = [&](const std::string& name, Proto* dense) {
    const auto given = overrides.initializers.find(name);
    if (given == overrides.initializers.end()) return;
    absent.erase(name);
    inContext(fmt::format("initializer \"{}\"", name), [&] {
      if (dense == nullptr)
        unsupported("only one that is stored as a dense tensor can be replaced");
      overwrite(*dense, given->second);
    });
  };
  for (Proto& tensor : *graph.mutable_initializer()) replace(tensor.name(), &tensor);
  for (const auto& sparse : graph.sparse_initializer()) replace(sparse.values().name(), nullptr);
  for (auto& node : *graph.mutable_node()) {
    for (auto& attribute : *node.mutable_attribute()) {
      if (node.op_type() == "Constant" && node.output_size() == 1)
        replace(node.output(0), attribute.has_t() ? attribute.mutable_t() : nullptr);
      if (attribute.has_g()) replaceInitializers(*attribute.mutable_g(), overrides, absent);
    }
  }
}

void pinDimensions(onnx::ValueInfoProto& input, const std::string& denotation, int64_t size) {
  if (size < 0) invalidInput("a dimension denoted {} cannot have size {}", denotation, size);
  if (!input.type().tensor_type().has_shape()) return;
  auto& shape = *input.mutable_type()->mutable_tensor_type()->mutable_shape();
  for (auto& dimension : *shape.mutable_dim()) {
    if (strcasecmp(dimension.denotation().c_str(), denotation.c_str()) != 0) continue;
    if (dimension.has_dim_value() && dimension.dim_value() >= 0 && dimension.dim_value() != size) {
      invalidInput("input \"{}\" has the fixed size {} for {}, and {} is given", input.name(),
                   dimension.dim_value(), denotation, size);
    }
    dimension.set_dim_value(size);
  }
}

void checkPin(const Declarations& inputs, const std::string& name, const Tensor& value) {
  const auto input = std::ranges::find(inputs, name, &Declaration::name);
  if (input == inputs.end() || input->isGenerator()) {
    invalidInput("a value is given for \"{}\", and the model's inputs are {}", name,
                 listed(inputs, ", ", &Declaration::name));
  }
  if (!input->isPlain() || input->format != nullptr)
    unsupported("input \"{}\" cannot be pinned, since it is not a plain tensor of numbers", name);
  const auto admits = [](const Expr& size, int64_t it) {
    return size.integer().value_or(it) == it;
  };
  if (input->type != value.type() ||
      (input->ranked && !std::ranges::equal(input->shape, value.shape(), admits))) {
    invalidInput("input \"{}\" is {}{}, and {}{} is given", name, nameOf(input->type),
                 toString(input->shape), nameOf(value.type()),
                 toString(Shape(value.shape().begin(), value.shape().end())));
  }
}

void pinInput(onnx::GraphProto& graph, const std::string& name, const Tensor& value) {
  auto& inputs = *graph.mutable_input();
  inputs.erase(std::find_if(inputs.begin(), inputs.end(),
                            [&](const auto& it) { return it.name() == name; }));
  Proto& constant = *graph.add_initializer();
  constant.set_name(name);
  constant.set_data_type(codeOf(value.type()));
  constant.mutable_dims()->Add(value.shape().begin(), value.shape().end());
  constant.set_raw_data(value.data(), value.bytes());
}

/// The external data in `stored`, and a copy of each of the caller's files, by the model's names.
ModelFiles withGivenFiles(ModelFiles stored, onnx::ModelProto& proto, const Overrides& overrides) {
  stored.erase("");  // The model itself
  std::map<fs::path, FileBytes> given;
  for (const auto& [name, bytes] : overrides.externalFiles)
    given[fs::path(name).lexically_normal()] = fileOf(std::string(bytes));
  forEachTensor(proto, [&](const Proto& tensor) {
    for (const auto& entry : tensor.external_data()) {
      const auto file = given.find(fs::path(entry.value()).lexically_normal());
      if (entry.key() == "location" && file != given.end()) stored[entry.value()] = file->second;
    }
  });
  return stored;
}

/// `stored` is the model and any of its external data. The rest of that lies beside `path`.
ModelFiles rewrite(const ModelFiles& stored, std::optional<fs::path> path,
                   const Overrides& overrides, std::set<std::string>& absent) {
  const FileBytes& file = stored.at("");
  onnx::ModelProto proto;
  if (file.size > INT_MAX || !proto.ParseFromArray(file.data.get(), static_cast<int>(file.size)) ||
      !proto.has_graph()) {
    return stored;  // Loading it will say what it is
  }
  replaceInitializers(*proto.mutable_graph(), overrides, absent);
  for (const auto& [name, value] : overrides.inputs) pinInput(*proto.mutable_graph(), name, value);
  for (const auto& [denotation, size] : overrides.sizesByDenotation) {
    for (auto& input : *proto.mutable_graph()->mutable_input())
      pinDimensions(input, denotation, size);
  }

  if (!overrides.externalFolder.empty())
    path = overrides.externalFolder / path.value_or("model.onnx").filename();
  const TensorReader reader(path, withGivenFiles(stored, proto, overrides));
  ModelFiles files;
  forEachTensor(proto, [&](Proto& tensor) {
    if (tensor.data_location() != Proto::EXTERNAL) return;
    const std::string location = std::to_string(files.size());
    files[location] = reader.externalData(tensor);
    referTo(location, tensor);
  });
  if (proto.ByteSizeLong() > INT_MAX) files = detachWeights(proto, std::move(files));
  if (proto.ByteSizeLong() > INT_MAX) unsupported("the given weights take the model over 2 GB");
  files[""] = fileOf(proto.SerializeAsString());
  return files;
}

OverriddenModel load(const ModelFiles& stored, const std::optional<fs::path>& path,
                     const Overrides& overrides) {
  std::set<std::string> absent;
  for (const auto& [name, tensor] : overrides.initializers) absent.insert(name);
  const ModelFiles files = rewrite(stored, path, overrides, absent);
  return {OnnxModel::fromFiles(files, path.value_or("")), absent};
}

}  // namespace

OverriddenModel overridden(const fs::path& path, const Overrides& overrides) {
  const bool isText = strcasecmp(path.extension().c_str(), ".onnxtxt") == 0;
  return load(isText ? OnnxModel::fromFile(path).toFiles() : ModelFiles{{"", readFile(path)}}, path,
              overrides);
}

OverriddenModel overridden(const FileBytes& onnx, const Overrides& overrides) {
  return load({{"", onnx}}, std::nullopt, overrides);
}

OverriddenModel overridden(const OnnxModel& model, const Overrides& overrides) {
  const Declarations inputs = model.inputs();
  for (const auto& [name, value] : overrides.inputs) checkPin(inputs, name, value);
  return load(model.toFiles(), std::nullopt, overrides);
}

}  // namespace smalti::internal::importers
