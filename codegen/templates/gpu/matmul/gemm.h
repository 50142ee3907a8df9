#pragma once

// GEMMs and convolutions on a GPU are one template: a convolution is a matmul whose
// rows are output pixels and whose depth is run through once for each tap of the filter.

#include "codegen/templates/common/templates.h"
#include "codegen/templates/gpu/common/operand.h"

namespace smalti::internal::codegen {

struct Gemm : Contract {
  /// Further axes of the sum, outside `depth`.
  Exprs taps;
  std::vector<Output> outputs;
  /// For a convolution that TMA can unfold: its input and its windows.
  std::optional<View> image;
  std::vector<Window> windows;
};

/// For a kernel whose anchor is a Contract or a Conv.
Gemm gemmOf(const Problem& problem);

/// How a matmul's left operand reaches the MMA unit.
enum class Feed : uint8_t {
  Copied,
  Scaled,    ///< One load in it is copied, and the rest is computed in registers
  Computed,  ///< The consumer fills the stages; this also covers a right operand that is computed
};

Feed feedOf(const Kernel& kernel, const Gemm& gemm);

/// Whether both operands are copied with their depth along the rows of a tile.
bool isCopiedAlongK(const Kernel& kernel, const Gemm& gemm);

/// The depth of one step. It depends on no run-time size, since weights are packed by it.
int64_t tileKOf(const Problem& problem, const Gemm& gemm);

/// Whether each step's sums leave the tensor cores, which doubles a tile's registers. Hopper's cut
/// a running sum of float8 matmuls to about 14 bits, which loses 1.5% of 1,024 positive terms.
bool promotesSums(const Problem& problem, const Gemm& gemm);

/// A load of the outputs' values, such as a residual, that TMA could fetch by tiles.
Expr pipelinableEpilogueLoad(const Kernel& kernel, const Gemm& gemm, const Exprs& values);
Exprs valuesOf(const std::vector<Output>& outputs);

/// The MMA unit gives a thread two neighbouring columns in every eight. Weights are packed with
/// their columns shuffled in each group of 32, so that those are eight neighbours: one 16-byte
/// store. This is the column at a place in the packed order.
Expr interleaved(const Expr& place);
constexpr int64_t interleavedColumns = 32;

/// The tiles of one band of a matmul's rows, as a task pipelines and multiplies them.
class GemmBand {
 public:
  /// `i` is the tile axis of the rows.
  GemmBand(Builder& b, const Problem& problem, const Gemm& gemm, Expr matrix, Expr firstRow,
           Expr i);

  /// The columns as the MMA unit sees them, padding included, and the steps of the whole sum.
  static Expr placesOf(const Problem& problem, const Gemm& gemm);
  static Expr stepsOf(const Problem& problem, const Gemm& gemm);

  /// For a task that takes several bands in turn: its pipelines have declared them all.
  void moveTo(Expr firstRow) { firstRow_ = std::move(firstRow); }

  Expr columnAt(const Expr& place) const;
  Point atColumn(const Expr& place) const;
  Point atResult(const Expr& place) const;

  /// Declares the pipelines of both operands. At each `step` they give the tiles at `position` in
  /// the sum, for the columns from `firstPlace` along `j`.
  void pipelineOperands(const Expr& step, const Expr& position, const Expr& firstPlace,
                        const Expr& j, int stages);
  /// Declares a pipeline of `load`, and gives its tile.
  Expr pipelineEpilogue(const Expr& load, const Expr& step, const Expr& firstPlace, const Expr& j,
                        int stages);

  /// Adds the next `count` steps, from position `first`, to `sums`. Gives the kernel's row sums
  /// over those steps.
  Exprs multiply(const Expr& sums, const Expr& first, const Expr& count);

 private:
  Point tapAt(const Expr& position) const;
  Expr firstKAt(const Expr& position) const;
  View packWeights();
  void addRowTerms(const Exprs& partial, const Expr& part);

  Builder& b_;
  const Problem& problem_;
  const Kernel& kernel_;
  const Gemm& gemm_;
  Expr matrix_, firstRow_, i_, k_;
  Expr chunks_;  ///< The steps of one tap
  Expr copiedLoad_;
  Expr left_, right_;
};

Candidates gemmCandidates(const Problem& problem, const Gemm& gemm);

/// Two warpgroups take 128 each.
constexpr int64_t sparseTileColumns = 256;
/// For a kernel whose weights are sparse, and whether to prefer them.
Candidates sparseCandidates(const Problem& problem, const Gemm& gemm);
bool isSparseFaster(const Problem& problem, const Gemm& gemm);

/// For a kernel whose sequel is a second matmul.
Candidates backToBackCandidates(const Problem& problem, const Gemm& gemm, const Sequel& sequel);

}  // namespace smalti::internal::codegen
