#pragma once

// The matmul that widens a depthwise convolution's input. Each task computes its own
// band of lines and few channels of it, straight into its Patch.

#include "codegen/templates/cpu/conv/patch.h"

namespace smalti::internal::codegen::cpu {

class Expansion {
 public:
  /// Whether it is a Float32 Contract of a row-major matrix, by weights.
  static bool suits(const Stage& producer);
  Expansion(const Problem& problem, const Stage& producer);

  /// A task's channels start on a multiple of this.
  int64_t panelChannels() const { return tile_.columns; }
  /// For one panel of one line of the input.
  double cyclesPerLine() const;
  /// For fetching the weights of a panel, and the left operand of a line.
  double cyclesPerPanel() const;
  double cyclesPerFetchedLine() const;

  /// Computes what the output `lines` read of the `panels`.
  void fill(Builder& b, Patch& patch, const Expr& image, const Share& lines,
            const Share& panels) const;

 private:
  const Problem& problem_;
  const Conv& conv_;
  const Stage& producer_;
  const Contract& contract_;
  Expr depth_;
  RegisterTile tile_;
  bool byLines_;  ///< Tiles do not run on from line to line, so their rows are evenly spaced
};

}  // namespace smalti::internal::codegen::cpu
