#include "codegen/templates/gpu/common/operand.h"

namespace smalti::internal::codegen {
namespace {

constexpr int highestRank = 5;

/// Bytes keep their type, and so does an operand beside them.
ElementType typeOf(const Stage& stage, const Operand& operand) {
  const Expr& element = operand.element;
  const bool isByte = element.type() == ElementType::Int8 || element.type() == ElementType::UInt8;
  if (isByte && (bytesOf(stage.operandType) == 1 || stage.is<Attention>())) return element.type();
  const bool isNarrowLoad = bytesOf(stage.operandType) == 1 && element.op() == Op::Load &&
                            bytesOf(stage.buffers[element.id()].type) == 2 &&
                            isFloat(element.type());
  return isNarrowLoad ? stage.buffers[element.id()].type : stage.operandType;
}

std::optional<View> copyableView(const Stage& stage, const Operand& operand) {
  std::vector<Exprs> dimensions;
  const OwnBatch batch(operand.element, operand.batch);
  for (const Expr& position : batch.axes) dimensions.push_back({position});
  dimensions.insert(dimensions.end(), {operand.rows, operand.columns});
  auto view = asView(batch.operand, dimensions);
  const bool fits = view && dimensions.size() <= highestRank;
  return fits && isCopyable(stage, *view, typeOf(stage, operand)) ? view : std::nullopt;
}

}  // namespace

bool isCopyable(const Stage& stage, const Operand& operand) {
  return copyableView(stage, operand).has_value();
}

Expr elementOfTile(const Operand& operand, const Placement& place, const Expr& rows,
                   const Expr& columns) {
  return place.batch.at(operand.rows, place.firstRow + rows)
      .at(operand.columns, place.firstColumn + columns)
      .orZero(operand.element);
}

Expr pipelineTiles(Builder& b, const Stage& stage, const Operand& operand, const Placement& place,
                   const Expr& rows, const Expr& columns, const Expr& step, int depth) {
  if (const auto view = copyableView(stage, operand)) {
    Box box{*view};
    for (const Expr& position : OwnBatch(operand.element, operand.batch).positions) {
      const Expr at = place.batch(position);
      box.origin.push_back(has(at, Op::Load) ? b.perTask(at, position.operand(1) - 1) : at);
    }
    box.rowDimension = static_cast<int>(box.origin.size());
    box.origin.insert(box.origin.end(), {place.firstRow, place.firstColumn});
    return b.pipeline(typeOf(stage, operand), rows, columns, step, depth, box);
  }
  return b.pipeline(typeOf(stage, operand), rows, columns, step, depth,
                    elementOfTile(operand, place, rows, columns));
}

}  // namespace smalti::internal::codegen
