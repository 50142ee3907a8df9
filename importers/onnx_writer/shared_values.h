#pragma once

// The intermediate values that two forms of a model have in common, made visible. To tell the error
// that a node adds from that which it inherits, the changed model can be given the original's
// values in place of its own:
//
//   x -> Conv -> a -> Relu -> r          x -> Conv -> (a)     a, given -> Relu -> (r)

#include "importers/onnx/onnx_import.h"

namespace smalti::internal::importers {

/// A value of the original that depends on the elements of its inputs.
struct DataValue {
  std::string name;
  std::string node;             ///< That computes it, as messages spell it
  std::vector<size_t> sources;  ///< The earlier ones that the node reads
  bool isShared = false;        ///< Whether a node of the other model gives a value of that name
};

/// In the order of the nodes, outside subgraphs. An Unsupported error if none is shared.
std::vector<DataValue> dataValuesOf(const OnnxModel& original, const OnnxModel& changed);

/// The model with the shared ones as its outputs, in order, as Float32. It has a further Float32
/// input for each of `given`, in order, which the nodes read in place of the value of that name.
OnnxModel exposing(const OnnxModel& model, const std::vector<DataValue>& values,
                   const std::map<std::string, ops::Tensor>& given = {});

}  // namespace smalti::internal::importers
