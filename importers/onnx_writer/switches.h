#pragma once

// Builds a SwitchedModel, which is compiled only once to learn what rounding each node costs:
//
//   x --+-------------> MatMul ---> Where ---> y
//       +--> rounded -> MatMul ------^ ^
//   switch ----------------------------+

#include "importers/onnx_writer/layers.h"
#include "importers/onnx_writer/model_editor.h"

namespace smalti::internal::importers {

/// Appends nodes to a model that is to be switched.
class Switches {
 public:
  explicit Switches(ModelEditor& editor) : editor_(editor) {}

  /// The input that switches a node. Each is a buffer of its own, so that equal layers still share
  /// their programs.
  std::string inputFor(const onnx::NodeProto& node);
  /// Appends both forms of a node of one output, and the choice between them.
  void addBoth(const onnx::NodeProto& exact, const onnx::NodeProto& rounded,
               const std::string& input);
  SwitchedModel finish();

 private:
  ModelEditor& editor_;
  std::vector<std::string> nodes_;
  std::map<std::string, std::string> inputs_;  ///< By node
};

}  // namespace smalti::internal::importers
