#pragma once

#include "importers/onnx/onnx_import.h"

namespace smalti::internal::importers {

struct InlinedModel {
  OnnxModel model;
  std::set<std::string> named;  ///< As messages spell them
};

/// The model with a copy of a function's nodes in place of each call, so that every copy has a name
/// of its own. `patterns` are for OnnxModel::nodesNamed, and mean the original's nodes: one in a
/// function stands for all its copies, and a call for all that replaces it.
InlinedModel inlineFunctions(const OnnxModel& model, const std::vector<std::string>& patterns);

}  // namespace smalti::internal::importers
