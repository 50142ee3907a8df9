#include "codegen/templates/cpu/matmul/code_panels.h"

#include <algorithm>

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;

constexpr int64_t longestBlock = 64;

/// A 16-bit float if `value` only picks elements of that type, and otherwise Float32.
ElementType narrowestTypeOf(const Stage& stage, const Expr& value) {
  if (value.op() == Op::Load) return stage.buffers[value.id()].type;
  if (value.op() != Op::Select) return Float32;
  const ElementType first = narrowestTypeOf(stage, value.operand(1));
  return first == narrowestTypeOf(stage, value.operand(2)) ? first : Float32;
}

}  // namespace

CodePanels::CodePanels(Builder& b, const Problem& problem)
    : width(codePanelColumns(problem.target)),
      b_(b),
      stage_(problem.stage),
      anchor_(std::get<Contract>(stage_.anchor)) {
  weights = *asQuantised(anchor_.right, anchor_.k[0]);
  weights.block = std::min(weights.block, longestBlock);
  count = divideUp(*countOf(anchor_.n).integer(), width);
  blocks = divideUp(*countOf(anchor_.k).integer(), weights.block);
  wordsPerBlock = weights.block / weights.perWord();

  const Exprs axes = b.newAxes({count, blocks * wordsPerBlock, width});
  const Point top = Point().at(anchor_.n, axes[0] * width + axes[2]);
  Expr codes = integerConstant(UInt32, 0);
  for (int element = 0; element < weights.perWord(); ++element) {
    const Expr code = top.at(anchor_.k, axes[1] * weights.perWord() + element).orZero(weights.code);
    codes = codes | apply(Op::ShiftLeft, {code, element * weights.bits});
  }
  words = b.pack(UInt32, axes, codes);
  zeros_ = packTable(weights.zero);
  scales_ = packTable(weights.scale);
}

int CodePanels::packTable(const Expr& value) const {
  if (value.op() == Op::Constant) return -1;
  const Exprs axes = b_.newAxes({count, blocks, width});
  const Point point =
      Point().at(anchor_.n, axes[0] * width + axes[2]).at(anchor_.k, axes[1] * weights.block);
  return b_.pack(narrowestTypeOf(stage_, value), axes, point.orZero(value));
}

Expr CodePanels::offsetOf(const Expr& panel, const Expr& word) const {
  return (panel * blocks * wordsPerBlock + word) * width;
}

Expr CodePanels::entryOf(int table, const Expr& same, const Expr& panel, const Expr& block,
                         const Expr& column) const {
  return table < 0 ? same : b_.load(table, (panel * blocks + block) * width + column);
}

Expr CodePanels::zeroAt(const Expr& panel, const Expr& block, const Expr& column) const {
  return entryOf(zeros_, weights.zero, panel, block, column);
}

Expr CodePanels::scaleAt(const Expr& panel, const Expr& block, const Expr& column) const {
  return entryOf(scales_, weights.scale, panel, block, column);
}

void CodePanels::store(const Expr& sums, const Point& row, const Expr& panel,
                       const Expr& column) const {
  unlessFinite(b_, sums, [&] {
    b_.assign(sums, 0);
    b_.loop(countOf(anchor_.k), [&](const Expr& at) {
      const Expr block = at / weights.block;
      const Expr word = b_.load(words, offsetOf(panel, at / weights.perWord()) + column);
      const Expr place = cast(at % weights.perWord() * weights.bits, UInt32);
      const Expr code = apply(Op::ShiftRight, {word, place}) & ((1 << weights.bits) - 1);
      const Expr weight =
          (cast(code, Float32) - zeroAt(panel, block, column)) * scaleAt(panel, block, column);
      b_.assign(sums, multiplyAdd(row.within(anchor_.k, at).orZero(anchor_.left), weight, sums));
    });
  });
  const Point point = row.at(anchor_.n, panel * width + column);
  storeOutputs(b_, stage_, point, b_.keep(sums + point(anchor_.bias)));
}

}  // namespace smalti::internal::codegen::cpu
