#pragma once

// What the operators share.

#include <algorithm>

#include "ops/library/operators.h"

namespace smalti::internal::inline ops {

/// `axis` counted from the front; a negative one counts from the back.
int checkedAxis(int64_t axis, int rank);
/// The same for a list, in which none may occur twice.
std::vector<int> checkedAxes(const Integers& axes, int rank);
/// The axes from `first` to the last.
Integers axesFrom(int first, int rank);
void checkRank(const Array& array, std::string_view role, int lowest,
               int highest = GraphBuilder::rankLimit);

/// Requires two sizes to be equal, and returns the simpler. `complaint` is called only if needed.
Expr sameSize(GraphBuilder& builder, const Expr& first, const Expr& second,
              const std::function<std::string()>& complaint);
void requireShape(const Array& array, std::string_view role, const Shape& shape);

/// NumPy's broadcasting. A symbolic size is taken not to be 1, which is a Requirement.
Shape broadcastShapes(GraphBuilder& builder, const Shape& first, const Shape& second);
/// Requires that `array` broadcasts to `shape` without enlarging it.
void requireBroadcast(const Array& array, std::string_view role, const Shape& shape);
/// The element of `array` that broadcasting puts at `indices`.
Expr broadcastAt(const Array& array, const Exprs& indices);
/// The element of an array that has exactly one.
Expr onlyElement(const Array& array, std::string_view role);

/// Sorts and scatters number positions with an Int32.
void requireCountable(GraphBuilder& builder, const Expr& size);

Exprs join(Exprs first, const Exprs& second);
/// The items from `begin` up to `end`, or up to the last.
Exprs part(const Exprs& items, size_t begin, size_t end = SIZE_MAX);
Exprs replaced(Exprs items, int position, const Expr& item);
Exprs inserted(Exprs items, int position, const Expr& item);
Exprs without(Exprs items, int position);

Expr within(const Expr& index, const Expr& extent);
Expr clamp(const Expr& value, const Expr& low, const Expr& high);

}  // namespace smalti::internal::inline ops
