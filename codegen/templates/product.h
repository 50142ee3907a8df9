#pragma once

// Matrix products and convolutions on a GPU are one template: a convolution is a product whose
// rows are output pixels and whose depth is run through once for each tap of the filter.

#include "codegen/templates/operand.h"
#include "codegen/templates/templates.h"

namespace smalti::codegen {

struct Product : Contract {
  /// Further axes of the sum, outside `depth`.
  Exprs taps;
  std::vector<Output> outputs;
  /// For a convolution that the copy engine can unfold: its input and its windows.
  std::optional<View> image;
  std::vector<Window> windows;
};

/// How a product's left operand reaches the matrix unit.
enum class Feed : uint8_t {
  Copied,
  Scaled,    ///< One load in it is copied, and the rest is computed in registers
  Computed,  ///< The crew fills the stages; this also covers a right operand that is computed
};

struct Tiling {
  int64_t rows;
  int64_t columns;
  int warps = 4;
  int teams = 1;
  bool persistent = false;
  int split = 1;  ///< Blocks of a cluster that each take a part of the depth
  int stack = 1;  ///< Blocks of a cluster that take neighbouring rows and share the right operand
  int stages = 1;
};

/// The depth of one step. It depends on no run-time size, since weights are packed by it.
int64_t stepDepthOf(const Problem& problem, const Product& product);

/// Best first, by a model of the time that each takes.
std::vector<Tiling> tilingsOf(const Problem& problem, const Product& product, Feed feed);

Candidates productCandidates(const Problem& problem, const Product& product);

}  // namespace smalti::codegen
