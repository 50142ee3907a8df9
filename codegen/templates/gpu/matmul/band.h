#pragma once

// How a GEMM's operands are packed, and reach shared memory.

#include "codegen/templates/gpu/common/splitting.h"
#include "codegen/templates/gpu/matmul/gemm.h"

namespace smalti::internal::codegen {

/// The MMA unit gives a thread two neighbouring columns in every eight. Weights are packed with
/// their columns shuffled in each group of 32, so that those are eight neighbours: one 16-byte
/// store. This is the column at a place in the packed order.
Expr interleaved(const Expr& place);
constexpr int64_t interleavedColumns = 32;

/// The type in which a matmul's weights are packed.
ElementType weightTypeOf(const Stage& stage, const Expr& weights);

/// The order of a matmul's packed weights. It depends on no run-time size and no tiling.
struct Packing {
  int64_t tileK;
  int64_t placeGroup = 1;  ///< The columns are padded to a multiple of this
  bool shuffled = false;   ///< Whether they are interleaved
  bool byDepth = false;

  Expr placesOf(const Gemm& gemm) const;
  Expr columnAt(const Expr& place) const { return shuffled ? interleaved(place) : place; }
  /// As [matrix and step][place][depth], so that every tile is one run of memory, unless by depth.
  View pack(Builder& b, const Gemm& gemm, const Expr& weights, ElementType type) const;
};

Packing packingOf(const Problem& problem, const Gemm& gemm);

/// The stages of the left operand that last as long as `stages` of the right.
inline int leftStagesOf(int stages, int64_t slides) {
  return static_cast<int>(divideUp(stages - 1, slides)) + 1;
}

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

  int64_t slides() const { return gemm_.slides(); }
  /// Takes the operands' tiles for a slide, and gives them back. The left tile serves all the
  /// slides, so it is taken at the first and given back at the last, for which -1 stands too.
  void advance(int64_t slide);
  void release(int64_t slide);
  /// The tiles taken last, over the tile axis `k()`. The left one is for a position in the sum, and
  /// the right ones are the matmul's own and then its twins'.
  Expr leftAt(const Expr& position) const;
  const Exprs& rights() const { return rights_; }
  const Expr& k() const { return k_; }
  /// Whether the left tile is computed in registers, from one that is copied.
  bool scalesLeft() const { return copiedLoad_.defined() && copiedLoad_ != gemm_.left; }
  bool promotesSums() const { return codegen::promotesSums(problem_, gemm_); }
  /// Not None if the right tiles are the pieces of the one right operand.
  Split split() const { return gemm_.split; }
  /// Where `exists`, makes the next of those, unless advance() takes them from packed weights.
  void splitRight(const Expr& exists);
  /// Adds the bias to split `sums` at `place`, and computes again, by multiply-adds, those that are
  /// not finite.
  void finishSplitProducts(const Expr& sums, const Expr& place);

 private:
  /// The packed weights' step for a position in the sum, in which a halo's slides come together.
  Expr packedStepAt(const Expr& position) const;
  Point tapAt(const Expr& position) const;
  Expr firstKAt(const Expr& position) const;

  Builder& b_;
  const Problem& problem_;
  const Stage& stage_;
  const Gemm& gemm_;
  Packing packing_;
  Expr matrix_, firstRow_, i_, k_;
  Expr chunks_;  ///< The steps of one tap
  Expr copiedLoad_;
  Expr left_;
  Exprs rights_;
  std::optional<PieceTiles> rightPieces_;
  std::vector<View> weights_;  ///< Of each right tile, if they are packed
};

/// Adds `count` steps of the sum, from position `first` on, to the accumulators: one for each right
/// operand. `meanwhile` runs at each step, while the MMA unit works.
void mainLoop(Builder& b, GemmBand& band, const Exprs& accumulators, const Expr& first,
              const Expr& count, const std::function<void()>& meanwhile = {});

}  // namespace smalti::internal::codegen
