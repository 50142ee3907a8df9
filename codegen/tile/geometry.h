#pragma once

#include <algorithm>
#include <vector>

#include "codegen/tile/program.h"

namespace smalti::internal::codegen {

/// A descriptor that a launch passes by value, for TMA. The device encodes it from the
/// buffer's address and the symbols' values; what lies outside the view reads as zero.
struct TensorMap {
  View view;
  ElementType type;
  int swizzleBytes;  ///< 32, 64 or 128
  /// Tiled mode: the size of one copy along each dimension. Im2col mode: {pixels, channels}.
  std::vector<int> box;
  /// Im2col mode only, per spatial dimension, outermost first: the corners of the box in which
  /// the filter's first tap moves, and its stride.
  Exprs lowerCorner;
  Exprs upperCorner;
  std::vector<int> windowStrides;
  bool rounds = false;  ///< Whether a copy rounds Float32s to tf32
};

/// How to launch a program. Its arguments are in its Signature.
struct Geometry {
  Expr blocks;  ///< A GPU's grid, in one dimension, or a CPU's tasks; zero means no launch
  int threads = 1;
  int cluster = 1;
  int64_t localBytes = 0;  ///< Dynamic shared memory for a block, or scratch for a CPU thread
  std::vector<TensorMap> tensorMaps;
  bool startsEarly = true;  ///< Whether it is worth a dependent launch
  /// If its blocks are persistent: how many an SM has, and the tasks that they share. Else zero.
  int residents = 0;
  Expr tasks;

  /// Persistent blocks step by the size of their grid, so one program suits any number of SMs.
  void fitTo(int smCount) {
    if (residents > 0)
      blocks = minimum(tasks, std::max(smCount / cluster, 1) * residents) * cluster;
  }
};

}  // namespace smalti::internal::codegen
