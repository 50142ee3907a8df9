#pragma once

// How a kernel's expressions walk memory, and how a template places them on its own tiles.

#include <optional>

#include "codegen/tile/analysis.h"
#include "codegen/tile/builder.h"
#include "ops/expr/expr_queries.h"

namespace smalti::internal::codegen {

/// Where a template stands in a kernel's axes. Outside `valid` it reads and writes nothing.
struct Point {
  Exprs from;
  Exprs to;
  Expr valid = boolean(true);

  /// This point, with `axes` taken as one row-major axis at `position`.
  Point at(const Exprs& axes, const Expr& position) const;
  /// The same where the caller knows that the position is in range.
  Point within(const Exprs& axes, const Expr& position) const;
  Point with(const Expr& variable, const Expr& value) const;
  /// This point, valid only where `mask` is true too.
  Point onlyIf(const Expr& mask) const { return {from, to, valid & mask}; }

  /// `expr` here, with its loads masked.
  Expr operator()(const Expr& expr) const;
  /// The same, and zero where the point is not valid.
  Expr orZero(const Expr& expr) const;
};

/// The input position that is under `tap` for `output`; it may lie in the padding.
Expr inputOf(const Window& window, const Expr& output, const Expr& tap);
/// The input positions that `outputs` positions of a window read.
Expr spanOf(const Window& window, const Expr& outputs);
/// `point` with a window's input placed under `tap` for `output`; not valid in the padding.
Point underTap(const Point& point, const Window& window, const Expr& output, const Expr& tap);

/// Reads now each load of `roots` that depends on no Variable, and gives a point at which those
/// loads are the kept tiles. Constants come first, since they need not wait for the kernel before.
Point keepLoads(Builder& b, const Stage& stage, const Exprs& roots, const Point& point);

void storeOutput(Builder& b, const Output& output, const Point& point);

/// The offsets at which `roots` load from buffers that are not constant.
Exprs loadOffsets(const Stage& stage, const Exprs& roots);

/// How far `offset` moves at the first step along `position`: a guide for choosing loop orders,
/// which exists even where there is no single stride.
int64_t firstStep(const Expr& offset, const Expr& position, const SymbolValues& sizes);

/// `axes` without those of extent one, ordered so that `offset` moves least along the last.
Exprs inMemoryOrder(Exprs axes, const Expr& offset, const SymbolValues& sizes);

/// Whether an expression reads only constants and contains no symbol, so that it can be packed.
bool isPackable(const Stage& stage, const Expr& expr);

/// A bare load as a strided view, with one dimension for each list of axes.
std::optional<View> asView(const Expr& operand, const std::vector<Exprs>& dimensions);

/// An operand's batch axes, as its own memory counts them: where four query heads share each KV
/// head, the operand has an axis of KV heads, at `head / 4`. Where each matrix of the batch picks
/// an expert, it has an axis of experts, at a position that is loaded.
struct OwnBatch {
  OwnBatch(const Expr& operand, const Exprs& batch);

  Expr operand;  ///< Over `axes`
  Exprs axes;    ///< Only those that it uses
  Exprs positions;
};

/// Whether a view holds `type`, with contiguous rows that all start on an aligned address.
bool isCopyable(const Stage& stage, const View& view, ElementType type);

/// The most that a size can be while no symbol exceeds `sizes`, and at least one. That need not be
/// its value there: a size such as `200 - n` shrinks as its symbol grows.
int64_t mostOf(const Expr& size, const SymbolValues& sizes);
/// The same, for the points along `axes`.
int64_t sizeOf(const Exprs& axes, const SymbolValues& sizes);

}  // namespace smalti::internal::codegen
