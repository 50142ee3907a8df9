#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "importers/files/file_bytes.h"
#include "importers/script/declaration.h"
#include "importers/script/specialisation.h"
#include "ops/graph/graph.h"

namespace smalti::internal::importers {

class StringTable;
struct Script;

enum class ExternalData {
  Copied,  ///< The model owes nothing to its files once it is made
  Mapped,  ///< For a look at a model of any size: see InputFile::map
};

/// A parsed ONNX model. Copies share it, and it is safe to use from several threads.
class OnnxModel {
 public:
  /// Reads an .onnx or an .onnxtxt file.
  static OnnxModel fromFile(const std::filesystem::path& path,
                            ExternalData external = ExternalData::Copied);
  /// Parses ONNX's text syntax.
  static OnnxModel fromText(std::string_view text);
  /// Reads what `toFiles` gave. `name` is for messages.
  static OnnxModel fromFiles(const ModelFiles& files, const std::string& name);
  /// The same, but `read` is called and its files are parsed only when the model is first used.
  static OnnxModel fromLaterFiles(std::function<ModelFiles()> read, const std::string& name);
  /// The whole model, with each large tensor as external data in a file of its own.
  ModelFiles toFiles() const;

  /// This model, in which each paged or windowed KV cache is the whole past of one sequence, as
  /// [batch, heads, past, depth]. It shares the weights.
  OnnxModel withPlainCaches() const;

  /// Without the initializers that are also listed as inputs.
  std::vector<Declaration> inputs() const;
  std::vector<Declaration> outputs() const;
  Metadata metadata() const;

  /// Every node that we cannot import, with the reason.
  std::vector<std::string> unsupportedNodes() const;
  /// Whether that list starts with a port that `inputs` or `outputs` cannot describe.
  bool hasUnsupportedPorts() const;
  /// Whether a plugin says what any of its nodes computes.
  bool hasCustomOperators() const;
  /// As messages spell them, the nodes whose name, or else first output, is one of these, in which
  /// `*` and `?` are a shell's wildcards. One that names no node is an InvalidInput error.
  std::set<std::string> nodesNamed(const std::vector<std::string>& patterns) const;

  std::shared_ptr<const Script> toScript() const;
  /// The model's script, traced from end to end. Script::inputsByValue must be among
  /// Specialisation::values, and remain ports of the graph.
  ops::Graph toGraph(const Script& script, const Specialisation& specialisation) const;
  ops::Graph toGraph(const Specialisation& specialisation = {}) const {
    return toGraph(*toScript(), specialisation);
  }

  /// Stands for its contents, if it lies in a file and they alone say what it computes. Only then
  /// may what is made of it be cached. Whoever opens the file sets this.
  std::string digest;

 private:
  struct Parsed;
  const std::shared_ptr<const Parsed>& parsed() const { return later_ ? later_() : parsed_; }

  std::shared_ptr<const Parsed> parsed_;
  std::function<const std::shared_ptr<const Parsed>&()> later_;
};

struct StoredValue {
  bool isSequence = false;
  /// Each with whether it holds the numbers of strings. None, for an empty optional.
  std::vector<std::pair<ops::Tensor, bool>> tensors;
};

/// Reads an OptionalProto, a SequenceProto or else a TensorProto, of numbers or strings: a .pb file
/// of ONNX's test folders.
StoredValue readValueProto(const std::filesystem::path& path, bool sequence, bool optional,
                           StringTable& strings);

}  // namespace smalti::internal::importers
