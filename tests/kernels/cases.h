#pragma once

#include <string>
#include <vector>

#include "ops/graph.h"
#include "ops/index_algebra.h"

namespace smalti::tests {

struct Case {
  std::string name;
  std::string model;  ///< As modelOf takes it
  /// The symbols' values in each run.
  std::vector<ops::SymbolValues> sizes = {{}};
  /// In place of `model`, for what is only part of an ONNX operator.
  ops::Graph (*build)() = nullptr;

  ops::Graph graph() const;
};

/// Those of the small cases that multiply bytes.
std::vector<Case> quantisedCases();

/// Small enough to emulate, with sizes that leave partial tiles.
const std::vector<Case>& smallCases();

/// The main templates at the sizes of real networks; these are only compiled.
const std::vector<Case>& largeCases();

}  // namespace smalti::tests
