#pragma once

#include <fmt/core.h>

#include <string>
#include <vector>

#include "ops/graph/graph.h"

namespace smalti::internal::inline ops {
struct SmallFormat;
}

namespace smalti::internal::importers {

/// An input or output as the model declares it.
struct Declaration {
  std::string name;
  ops::ElementType type;
  ops::Shape shape;
  bool ranked = true;
  /// The format whose values `type` carries, if any.
  const ops::SmallFormat* format = nullptr;
  /// Strings are numbered, and `type` is that of their numbers: see script.h.
  bool text = false;
  /// A sequence of such tensors, and one that may be absent.
  bool sequence = false;
  bool optional = false;

  bool isTensor() const { return !sequence && !optional; }
  bool isPlain() const { return isTensor() && !text; }
  /// A model that draws random numbers has one more input and output, the last of each, for their
  /// generator: see ops/library/tensors/random.h. No other port lacks a name.
  bool isGenerator() const { return name.empty(); }
};

using Declarations = std::vector<Declaration>;

/// The name of a dimension that has none: "pixels[0]".
inline std::string anonymousDimension(const std::string& tensor, int position) {
  return fmt::format("{}[{}]", tensor, position);
}

}  // namespace smalti::internal::importers
