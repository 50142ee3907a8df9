#include "codegen/templates/gpu/common/splitting.h"

#include <utility>

#include "codegen/target/mma_instruction.h"

namespace smalti::internal::codegen {

std::optional<Problem> forSplitProducts(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  if (stage.operandType != ElementType::Float32 || stage.numerics.exact ||
      usesMma(target, ElementType::Float32) || !target.warpgroupMma || !target.tma) {
    return std::nullopt;
  }
  Problem split = problem;
  split.target.tensorFloat32 = true;
  return split;
}

std::string suffixOf(Split split) {
  return split == Split::None ? "" : std::string("_") + formatOf(split).name;
}

PieceTiles::PieceTiles(Builder& b, const Stage& stage, Split split, const Operand& operand,
                       const Placement& place, const Expr& rows, const Expr& columns,
                       const Expr& step, int depth, int stages) {
  if (depth > 0 && isCopyable(stage, operand)) {
    whole_ = pipelineTiles(b, stage, operand, place, rows, columns, step, depth);
  } else if (depth > 0 && isCopyable(stage, operand.transposed())) {
    const Expr &down = columns, &across = rows;
    whole_ =
        pipelineTiles(b, stage, operand.transposed(),
                      {place.batch, place.firstColumn, place.firstRow}, down, across, step, depth);
  }
  const Expr element = whole_.defined() ? whole_ : elementOfTile(operand, place, rows, columns);
  for (const Expr& piece : piecesOf(element, split))
    pieces_.push_back(b.pipeline(formatOf(split).type, rows, columns, step, stages, piece));
}

void PieceTiles::advance(Builder& b) const {
  if (whole_.defined()) b.advance(whole_);
  for (const Expr& piece : pieces_) b.advance(piece);
  if (whole_.defined()) b.release(whole_);
}

Exprs keepPieces(Builder& b, Split split, const Expr& value) {
  return mapped(piecesOf(b.keep(value), split), [&](const Expr& it) { return b.keep(it); });
}

void dotPieces(Builder& b, Split split, const Expr& sums, const Exprs& left, const Exprs& right,
               const Expr& k) {
  bool accumulates = false;
  for (const auto& [ofLeft, ofRight] : formatOf(split).products)
    b.dot(sums, left[ofLeft], right[ofRight], k, boolean(std::exchange(accumulates, true)));
}

}  // namespace smalti::internal::codegen
