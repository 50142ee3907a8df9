#include "importers/onnx/onnx_import.h"

#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <onnx/defs/parser.h>
#include <onnx/onnx-data.pb.h>
#include <strings.h>

#include <algorithm>
#include <climits>

#include "importers/onnx/model/model.h"
#include "importers/onnx/model/model_files.h"
#include "importers/onnx/model/plain_caches.h"
#include "ops/support/lazy.h"

namespace smalti::internal::importers {
namespace {

/// Protocol Buffers' own limit, applied to text too.
constexpr int bracketLimit = 100;

/// Throws, with the likeliest reason, unless `size` bytes that begin with `start` were `parsed`.
/// `what` is "model" or "tensor".
void checkParsed(bool parsed, std::string_view start, size_t size, std::string_view what) {
  const std::string_view impostor = describeImpostor(start);
  if (!impostor.empty()) invalidInput("not an ONNX {}: the file is {}", what, impostor);
  if (parsed) return;
  if (size > INT_MAX)
    invalidInput(
        "an ONNX file holds at most 2 GB; larger models keep their weights as external data");
  if (start.starts_with('\x08')) invalidInput("the {} is truncated or damaged", what);
  start = start.substr(0, 60);
  if (std::ranges::all_of(start, [](uint8_t it) { return std::isprint(it) || std::isspace(it); })) {
    invalidInput("not an ONNX {}: the file is text, which starts \"{}\"", what,
                 start.substr(0, start.find_first_of("\r\n")));
  }
  invalidInput("not an ONNX {}", what);
}

template <class Message>
std::shared_ptr<Message> parseBinary(const FileBytes& file, std::string_view what) {
  auto message = std::make_shared<Message>();
  const bool parsed =
      file.size <= INT_MAX && message->ParseFromArray(file.data.get(), static_cast<int>(file.size));
  checkParsed(parsed, file.text(), file.size, what);
  return message;
}

/// This reads in pieces, so that the file is never in memory beside the message.
template <class Message>
std::shared_ptr<Message> parseBinary(const InputFile& file, std::string_view what) {
  constexpr int piece = 256 << 10;
  google::protobuf::io::FileInputStream pieces(file.descriptor(), piece);
  auto message = std::make_shared<Message>();
  const bool parsed =
      file.size() <= INT_MAX && message->ParseFromZeroCopyStream(&pieces) && pieces.GetErrno() == 0;
  const std::string start = file.start();
  file.checkUnchanged();
  checkParsed(parsed, start, file.size(), what);
  return message;
}

/// ONNX's parser recurses without a limit.
void checkNesting(std::string_view text) {
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '#') i = std::min(text.find('\n', i), text.size() - 1);
    if (text[i] == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\';
      continue;
    }
    if (text[i] == '(' || text[i] == '{' || text[i] == '<') ++depth;
    if (text[i] == ')' || text[i] == '}' || (text[i] == '>' && i > 0 && text[i - 1] != '='))
      --depth;
    if (depth > bracketLimit) invalidInput("brackets nest more than {} deep", bracketLimit);
  }
}

/// Without the byte-order mark and the line ends that some editors save.
std::string plainText(std::string_view saved) {
  std::string text(withoutByteOrderMark(saved));
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  return text;
}

std::shared_ptr<onnx::ModelProto> parseText(std::string_view saved) {
  const std::string text = plainText(saved);
  checkNesting(text);
  auto model = std::make_shared<onnx::ModelProto>();
  std::string failure;
  try {
    const onnx::Common::Status status = onnx::OnnxParser::Parse(*model, text);
    if (status.IsOK()) return model;
    failure = status.ErrorMessage();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  std::replace(failure.begin(), failure.end(), '\n', ' ');
  const std::string_view impostor = describeImpostor(text);
  if (!impostor.empty()) invalidInput("not an ONNX model: the text is {}", impostor);
  invalidInput("not in ONNX's text syntax: {:.400}", failure);
}

}  // namespace

struct OnnxModel::Parsed {
  Model model;
  /// The file's name, or empty.
  std::string name;
};

OnnxModel OnnxModel::fromFile(const std::filesystem::path& path, ExternalData external) {
  OnnxModel result;
  inContext(path.string(), [&] {
    const auto proto = strcasecmp(path.extension().c_str(), ".onnxtxt") == 0
                           ? parseText(readFile(path).text())
                           : parseBinary<onnx::ModelProto>(InputFile(path), "model");
    const bool mapped = external == ExternalData::Mapped;
    result.parsed_.reset(new Parsed{
        {proto, path, mapped ? mapExternalData(*proto, path) : ModelFiles()}, path.string()});
  });
  return result;
}

OnnxModel OnnxModel::fromText(std::string_view text) {
  OnnxModel result;
  result.parsed_.reset(new Parsed{{parseText(text), std::nullopt}});
  return result;
}

OnnxModel OnnxModel::fromFiles(const ModelFiles& files, const std::string& name) {
  OnnxModel result;
  inContext(name, [&] {
    const auto proto =
        parseBinary<onnx::ModelProto>(files.contains("") ? files.at("") : FileBytes(), "model");
    result.parsed_.reset(new Parsed{{proto, std::nullopt, files}, name});
  });
  return result;
}

OnnxModel OnnxModel::fromLaterFiles(std::function<ModelFiles()> read, const std::string& name) {
  const auto lazy = std::make_shared<Lazy<std::shared_ptr<const Parsed>>>(
      [read = std::move(read), name] { return fromFiles(inContext(name, read), name).parsed_; });
  OnnxModel result;
  result.later_ = [lazy]() -> const auto& { return lazy->get(); };
  return result;
}

ModelFiles OnnxModel::toFiles() const {
  return inContext(parsed()->name,
                   [&] { return splitIntoFiles(*parsed()->model.proto, parsed()->model.tensors); });
}

OnnxModel OnnxModel::withPlainCaches() const {
  if (std::ranges::none_of(parsed()->model.proto->graph().node(), managesItsCache)) return *this;
  const ModelFiles files = toFiles();
  OnnxModel result;
  inContext(parsed()->name, [&] {
    const auto proto = parseBinary<onnx::ModelProto>(files.at(""), "model");
    makeCachesPlain(*proto->mutable_graph());
    result.parsed_.reset(new Parsed{{proto, std::nullopt, files}, parsed()->name});
  });
  return result;
}

std::vector<Declaration> OnnxModel::inputs() const {
  auto declarations = inContext(parsed()->name, [&] { return parsed()->model.declaredInputs(); });
  if (const auto& generator = parsed()->model.generator) declarations.push_back(*generator);
  return declarations;
}

std::vector<Declaration> OnnxModel::outputs() const {
  std::vector<Declaration> declarations;
  inContext(parsed()->name, [&] {
    for (const auto& output : parsed()->model.proto->graph().output())
      declarations.push_back(declarationOf(output, "output"));
  });
  if (const auto& generator = parsed()->model.generator) declarations.push_back(*generator);
  return declarations;
}

Metadata OnnxModel::metadata() const {
  const onnx::ModelProto& proto = *parsed()->model.proto;
  Metadata metadata{proto.producer_name(), proto.graph().name(), proto.domain(), proto.doc_string(),
                    proto.model_version()};
  for (const auto& entry : proto.metadata_props()) metadata.properties[entry.key()] = entry.value();
  return metadata;
}

std::vector<std::string> OnnxModel::unsupportedNodes() const {
  return findUnsupported(parsed()->model, true);
}

bool OnnxModel::hasUnsupportedPorts() const {
  return !findUnsupported(parsed()->model, false).empty();
}

bool OnnxModel::hasCustomOperators() const { return callsCustomOperator(*parsed()->model.proto); }

std::set<std::string> OnnxModel::nodesNamed(const std::vector<std::string>& patterns) const {
  if (patterns.empty()) return {};
  return inContext(parsed()->name, [&] { return findNodesNamed(parsed()->model, patterns); });
}

Graph OnnxModel::toGraph(const Script& script, const Specialisation& specialisation) const {
  return inContext(parsed()->name,
                   [&] { return importGraph(parsed()->model, script, specialisation); });
}

std::shared_ptr<const Script> OnnxModel::toScript() const {
  const auto script = inContext(parsed()->name, [&] { return writeScript(parsed()->model); });
  script->owner = parsed();
  return script;
}

StoredValue readValueProto(const std::filesystem::path& path, bool sequence, bool optional,
                           StringTable& strings) {
  StoredValue stored;
  const auto addTensor = [&](const onnx::TensorProto& proto,
                             const std::shared_ptr<const void>& owner) {
    if (proto.data_type() != onnx::TensorProto::STRING) {
      stored.tensors.emplace_back(TensorReader(path).read(proto, owner), false);
      return;
    }
    const std::vector<std::string> texts(proto.string_data().begin(), proto.string_data().end());
    stored.tensors.emplace_back(
        numberStrings({proto.dims().begin(), proto.dims().end()}, texts, strings), true);
  };
  const auto addSequence = [&](const onnx::SequenceProto& proto) {
    if (proto.elem_type() > onnx::SequenceProto::TENSOR) invalidInput("not a sequence of tensors");
    stored.isSequence = true;
    for (const auto& tensor : proto.tensor_values()) addTensor(tensor, nullptr);
  };
  inContext(path.string(), [&] {
    const InputFile file(path);
    if (optional) {
      const auto proto = parseBinary<onnx::OptionalProto>(file, "optional");
      if (proto->has_tensor_value()) addTensor(proto->tensor_value(), proto);
      if (proto->has_sequence_value()) addSequence(proto->sequence_value());
    } else if (sequence) {
      addSequence(*parseBinary<onnx::SequenceProto>(file, "sequence"));
    } else {
      const auto proto = parseBinary<onnx::TensorProto>(file, "tensor");
      addTensor(*proto, proto);
    }
  });
  return stored;
}

}  // namespace smalti::internal::importers
