#pragma once

// The softmax of the GPU's main loop, for a tile of queries in registers. The formulas that it
// shares with the other attention templates are in common/online_softmax.h.

#include "codegen/templates/common/access.h"
#include "codegen/templates/common/online_softmax.h"
#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

/// Whether a score is more than a constant times q * k.
bool isMasked(const Attention& anchor);
/// The loads in it that are the same for every query, such as a padding mask's.
Exprs keyMasksOf(const Attention& anchor);

class RunningSoftmax {
 public:
  /// `head` picks the batch and the head, and `row` also the query at the tile axis `i`.
  RunningSoftmax(Builder& b, const Problem& problem, Point head, Point row, const Expr& i);

  /// Where the scores of a tile of keys are, of which only those that are `inside` exist.
  struct Keys {
    Point point;
    Expr inside;
    Expr core;  ///< Their score, less a constant factor
  };
  /// Starts to fetch their mask, if there are registers for it, so call it ahead of the MMA.
  Keys place(const Expr& key, const Expr& inside);
  /// For a whole tile that is in the plain range of every query.
  Keys placePlain() const;

  /// Where the scores of those keys depend on their q * k.
  Expr readsProducts(const Keys& keys) const;

  /// Turns the tile of q * k into its weights, in place.
  void update(const Expr& scores, const Keys& keys);
  /// What that update multiplies the earlier sum of weighted values by.
  const Expr& rescale() const { return rescale_; }

  /// The results, from that sum over all the keys. Its features run along the tile axis `f`.
  Expr finish(const Expr& mixed, const Expr& f);
  /// The same where the keys were only a share, which softmax::merge will join to the others.
  softmax::Sums finishShare(const Expr& mixed, const Expr& f);

 private:
  Expr boostFor(const Expr& shift) const;
  /// Returns whether each row is one that the model zeroes.
  Expr mendZeroedRows(const Expr& mixed, const Expr& f);

  Builder& b_;
  const Problem& problem_;
  const Attention& anchor_;
  Point head_, row_;
  Expr zero_;
  Expr core_;          ///< The score, less a constant factor
  double toExponent_;  ///< That factor, times log2(e)
  /// Whether weights and values have Float32's range. Float16s can overflow no sum, and weights of
  /// theirs are zero long before the exponential flushes.
  bool fullRange_;
  Expr largest_, total_, rescale_, lost_;  // For each query
};

}  // namespace smalti::internal::codegen
