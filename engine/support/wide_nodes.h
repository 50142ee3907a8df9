#pragma once

#include <set>
#include <string>

namespace smalti::internal::engine {

/// The nodes that a narrow precision spares, as Value::origins spells them.
struct WideNodes {
  /// Their results are stored as Float32.
  std::set<std::string> results;
  /// So are these nodes', and their matmuls do not round their operands either.
  std::set<std::string> whole;
};

}  // namespace smalti::internal::engine
