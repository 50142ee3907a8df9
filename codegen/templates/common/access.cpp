#include "codegen/templates/common/access.h"

#include <algorithm>

namespace smalti::internal::codegen {

Point Point::within(const Exprs& axes, const Expr& position) const {
  return {joined({from, axes}), joined({to, unflatten(position, extentsOf(axes))}), valid};
}

Point Point::at(const Exprs& axes, const Expr& position) const {
  return within(axes, position).onlyIf(position < countOf(axes));
}

Point Point::with(const Expr& variable, const Expr& value) const {
  return {joined({from, {variable}}), joined({to, {value}}), valid};
}

Expr Point::operator()(const Expr& expr) const { return guard(substitute(expr, from, to), valid); }

Expr Point::orZero(const Expr& expr) const {
  const Expr value = (*this)(expr);
  // The mask of a load includes `valid`.
  return value.op() == Op::Load ? value : where(valid, value, 0);
}

Expr inputOf(const Window& window, const Expr& output, const Expr& tap) {
  return output * window.stride + tap * window.dilation - window.padding;
}

Expr spanOf(const Window& window, const Expr& outputs) {
  return (outputs - 1) * window.stride + (window.tap.extent() - 1) * window.dilation + 1;
}

Point underTap(const Point& point, const Window& window, const Expr& output, const Expr& tap) {
  const Expr position = inputOf(window, output, tap);
  return point.at({window.input}, position).onlyIf(position >= 0);
}

Point keepLoads(Builder& b, const Stage& stage, const Exprs& roots, const Point& point) {
  Point kept = point;
  for (const bool constant : {true, false}) {
    for (const Expr& read : nodesOf(roots, Op::Load)) {
      if (stage.buffers[read.id()].constant == constant && !has(read, Op::Variable))
        kept = kept.with(read, b.keep(point(read)));
    }
  }
  return kept;
}

void storeOutput(Builder& b, const Output& output, const Point& point) {
  b.store(output.buffer, point(output.offset), point(output.value), point.valid);
}

Exprs loadOffsets(const Stage& stage, const Exprs& roots) {
  Exprs offsets;
  for (const Expr& read : nodesOf(roots, Op::Load)) {
    if (!stage.buffers[read.id()].constant) offsets.push_back(read.operand(0));
  }
  return offsets;
}

int64_t firstStep(const Expr& offset, const Expr& position, const SymbolValues& sizes) {
  const auto offsetAt = [&](int step) {
    const Expr placed = rewrite(offset, [&](const Expr& node) {
      if (node.op() == Op::Axis) return Expr(node == position ? step : 0);
      const bool fromData =
          node.op() == Op::Load || node.op() == Op::Variable || node.op() == Op::CheckedIndex;
      return fromData ? integerConstant(node.type(), 0) : node;
    });
    const Expr sized = rewrite(placed, [&](const Expr& node) {
      return node.op() == Op::Symbol ? Expr(evaluate(node, sizes)) : node;
    });
    return sized.integer().value_or(0);
  };
  return std::abs(offsetAt(1) - offsetAt(0));
}

Exprs inMemoryOrder(Exprs axes, const Expr& offset, const SymbolValues& sizes) {
  axes = varying(axes);
  const auto stepOf = [&](const Expr& position) {
    const int64_t step = firstStep(offset, position, sizes);
    return step == 0 ? INT64_MAX : step;
  };
  std::ranges::stable_sort(axes, std::greater(), stepOf);
  return axes;
}

bool isPackable(const Stage& stage, const Expr& expr) {
  return !anyNode(expr, [&](const Expr& node) {
    if (node.op() == Op::Load) return !stage.buffers[node.id()].constant;
    if (node.op() == Op::Axis) return !node.extent().integer();
    return node.op() == Op::Symbol || node.op() == Op::Variable;
  });
}

std::optional<View> asView(const Expr& operand, const std::vector<Exprs>& dimensions) {
  if (operand.op() != Op::Load || !isTrue(operand.mask())) return std::nullopt;
  View view{operand.id(), operand.operand(0)};
  for (const Exprs& axes : dimensions) {
    view.extents.push_back(countOf(axes));
    const Expr position = axis(-1, view.extents.back());
    view.offset = substitute(view.offset, axes, unflatten(position, extentsOf(axes)));
    const auto stride = strideOf(view.offset, position);
    if (!stride) return std::nullopt;
    view.strides.push_back(*stride);
    view.offset = view.offset - *stride * position;
  }
  const Exprs parts = joined({view.strides, {view.offset}});
  const bool fixed = nodesOf(parts, Op::Axis).empty() && nodesOf(parts, Op::Load).empty();
  return fixed ? std::optional(view) : std::nullopt;
}

OwnBatch::OwnBatch(const Expr& operand, const Exprs& batch)
    : operand(operand), axes(axesIn({operand}, batch)), positions(axes) {
  const auto share = [&](const Expr& position, const Expr& original, const Expr& count) {
    const auto found = std::ranges::find(axes, original);
    if (found == axes.end()) return;
    const Expr shared = axis(found->id(), count);
    if (contains(substitute(this->operand, {position}, {0}), original)) return;
    this->operand = substitute(this->operand, {position}, {shared});
    positions[found - axes.begin()] = position;
    *found = shared;
  };
  for (const Expr& quotient : collect(operand, Op::FloorDivide)) {
    const Expr &dividend = quotient.operand(0), &divisor = quotient.operand(1);
    if (dividend.op() == Op::Axis && divisor.integer())
      share(quotient, dividend, ceilDivide(dividend.extent(), divisor));
  }
  for (const Expr& pick : collect(operand, Op::CheckedIndex)) {
    if (const Exprs used = collect(pick, Op::Axis); used.size() == 1)
      share(pick, used[0], pick.operand(1));
  }
}

bool isCopyable(const Stage& stage, const View& view, ElementType type) {
  const auto aligned = [&](const Expr& elements) {
    return knownMultiple(elements) * bytesOf(type) % bufferAlignment == 0;
  };
  if (stage.buffers[view.buffer].type != type || view.strides.back().integer() != 1) return false;
  for (int dimension = 0; dimension + 1 < view.strides.size(); ++dimension) {
    const Expr& stride = view.strides[dimension];
    if (view.extents[dimension].integer() == 1) continue;
    if (!aligned(stride) || !isTrue(stride > 0)) return false;
  }
  return aligned(view.offset);
}

int64_t mostOf(const Expr& size, const SymbolValues& sizes) {
  // More than any memory holds. A tile as large as two wide ranges allow would overflow its
  // offsets.
  constexpr int64_t beyondMemory = int64_t{1} << 42;
  return std::clamp<int64_t>(boundsWithin(size, sizes).high, 1, beyondMemory);
}

int64_t sizeOf(const Exprs& axes, const SymbolValues& sizes) {
  return mostOf(countOf(axes), sizes);
}

}  // namespace smalti::internal::codegen
