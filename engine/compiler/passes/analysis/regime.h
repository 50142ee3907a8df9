#pragma once

// Some rewrites depend on sizes that are symbolic: one sum of two million elements needs two
// kernels, and two million sums of ten need one. A graph is therefore lowered for the limits of a
// bucket. Passes learn those limits only by asking a Regime, which remembers its answers:
//
//   at rows = 1 and length = 2,097,152:    length reaches 65,536, and rows does not reach 132
//
// Any bucket that gives the same answers would get the same kernels, and so shares the lowering.
// Most graphs are never asked about, and are lowered once.

#include "ops/expr/index_algebra.h"

namespace smalti::internal::engine {

class Regime {
 public:
  /// A graph that is lowered without limits is right at every size, and suits typical ones.
  explicit Regime(SymbolValues limits = {}) : limits_(std::move(limits)) {}

  // These two may decide what is profitable, never what is legal.

  bool reaches(const Expr& size, int64_t threshold);
  /// A constant itself, and otherwise the next power of two.
  int64_t magnitudeOf(const Expr& size);

  /// A number that `size` exceeds nowhere in the regime: a constant itself, and otherwise 32, 256,
  /// 2,048 and so on, or the size's own bound.
  int64_t boundOf(const Expr& size);

  /// Whether the bucket with these limits gives all the same answers.
  bool includes(const SymbolValues& limits) const;
  bool includesAllSizes() const { return answers_.empty(); }

 private:
  /// The range in which the largest value of `size` in a bucket must lie.
  struct Answer {
    Expr size;
    Bounds most;
  };

  int64_t likelyMostOf(const Expr& size) const;
  void remember(const Expr& size, Bounds most);

  SymbolValues limits_;
  std::vector<Answer> answers_;
};

}  // namespace smalti::internal::engine
