#pragma once

// 4- or 8-bit weights as a CPU's matmuls read them. A word holds codes that are neighbours along K,
// the first lowest, and a vector holds the words of neighbouring columns.

#include "codegen/templates/common/quantised.h"
#include "codegen/templates/common/templates.h"
#include "codegen/templates/cpu/common/parts.h"

namespace smalti::internal::codegen::cpu {

constexpr int64_t codePanelVectors = 4;

inline int64_t codePanelColumns(const Target& target) {
  return lanesOf(target, ElementType::UInt32) * codePanelVectors;
}

class CodePanels {
 public:
  /// Packs the right operand of the problem's Contract.
  CodePanels(Builder& b, const Problem& problem);

  /// In `words`, of word number `word` along K in the first column of `panel`.
  Expr offsetOf(const Expr& panel, const Expr& word) const;
  Expr zeroAt(const Expr& panel, const Expr& block, const Expr& column) const;
  Expr scaleAt(const Expr& panel, const Expr& block, const Expr& column) const;

  /// Stores the tile `sums`, which is at `row` and `column` of a panel. If it is not finite, it is
  /// first computed again as the model spells it, so that infinities and NaNs go where they should.
  void store(const Expr& sums, const Point& row, const Expr& panel, const Expr& column) const;

  Quantised weights;
  int64_t width;  ///< The columns of a panel
  int64_t count;
  int64_t blocks;
  int64_t wordsPerBlock;
  int words;  ///< [panel][word][column]

 private:
  int packTable(const Expr& value) const;
  Expr entryOf(int table, const Expr& same, const Expr& panel, const Expr& block,
               const Expr& column) const;

  Builder& b_;
  const Stage& stage_;
  const Contract& anchor_;
  /// [panel][block][column], or negative if they are the same throughout.
  int zeros_, scales_;
};

}  // namespace smalti::internal::codegen::cpu
