#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/graph/graph.h"

namespace smalti::internal::importers {

/// What the caller fixes, by input name, before a model becomes a graph.
struct Specialisation {
  /// The limits of each dimension. Equal limits pin it, and every dimension that shares its name.
  std::map<std::string, std::vector<ops::Bounds>> shapes;
  /// The elements of inputs that decide a rank, an axis or a shape.
  std::map<std::string, ops::Tensor> values;
};

struct Metadata {
  std::string producer;
  std::string graphName;
  std::string domain;
  std::string description;
  int64_t version = 0;
  std::map<std::string, std::string> properties;
};

}  // namespace smalti::internal::importers
