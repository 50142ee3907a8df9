#pragma once

// A depthwise convolution's prequel, the matmul that widens its input. Each task computes its own
// band of lines and few channels of it, straight into its Patch.

#include "codegen/templates/cpu/conv/patch.h"

namespace smalti::internal::codegen::cpu {

class Expansion {
 public:
  /// Whether the prequel is a Float32 Contract of a row-major matrix, by weights.
  static bool suits(const Kernel& kernel);
  explicit Expansion(const Problem& problem);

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
  Kernel product_;
  const Contract& contract_;
  Expr depth_;
  RegisterTile tile_;
  bool byLines_;  ///< Tiles do not run on from line to line, so their rows are evenly spaced
};

}  // namespace smalti::internal::codegen::cpu
