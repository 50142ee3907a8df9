#pragma once

#include "codegen/templates/product.h"

namespace smalti::codegen {

struct Tiling {
  int64_t rows;
  int64_t columns;
  int warps = 4;
  int teams = 1;
  bool persistent = false;
  int split = 1;  ///< Blocks of a cluster that each take a part of the depth
  int stack = 1;  ///< Blocks of a cluster that take neighbouring rows and share the right operand
  int stages = 1;
  /// Whether the copy engine fetches the epilogue's largest load, into a stage for each team.
  bool streamsEpilogue = false;
};

/// Best first, by a model of the time that each takes.
std::vector<Tiling> tilingsOf(const Problem& problem, const Product& product);

}  // namespace smalti::codegen
