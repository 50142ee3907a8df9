#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {

int checkedAxis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) invalidInput("axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> checkedAxes(const Integers& axes, int rank) {
  std::vector<int> checked;
  for (int64_t axis : axes) {
    const int position = checkedAxis(axis, rank);
    if (std::count(checked.begin(), checked.end(), position))
      invalidInput("axis {} is given twice", position);
    checked.push_back(position);
  }
  return checked;
}

Integers axesFrom(int first, int rank) {
  Integers axes;
  for (int axis = first; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

void checkRank(const Array& array, std::string_view role, int lowest, int highest) {
  if (array.rank() >= lowest && array.rank() <= highest) return;
  const bool isShort = array.rank() < lowest;
  invalidInput("{} {} has rank {}, but needs {}{}", role, toString(array.shape), array.rank(),
               lowest == highest ? ""
               : isShort         ? "at least "
                                 : "at most ",
               isShort ? lowest : highest);
}

Expr sameSize(GraphBuilder& builder, const Expr& first, const Expr& second,
              const std::function<std::string()>& complaint) {
  if (first == second) return first;
  // A symbol stands for no empty size, which a pinned dimension may have.
  if ((first == 0 || second == 0) && !staticSizes({first, second}) && isTrue(!equal(first, second)))
    unsupported("{}, unless the inputs' shapes are pinned", complaint());
  builder.require(equal(first, second), "{}", complaint());
  const auto complexity = [](const Expr& size) {
    int nodes = 0;
    if (!size.integer()) forEachNode(size, [&](const Expr&) { ++nodes; });
    return nodes;
  };
  return complexity(second) < complexity(first) ? second : first;
}

void requireShape(const Array& array, std::string_view role, const Shape& shape) {
  const auto complaint = [&] {
    return fmt::format("{} has shape {}, but needs {}", role, toString(array.shape),
                       toString(shape));
  };
  if (array.shape.size() != shape.size()) invalidInput("{}", complaint());
  for (size_t i = 0; i < shape.size(); ++i)
    sameSize(*array.builder, array.shape[i], shape[i], complaint);
}

Shape broadcastShapes(GraphBuilder& builder, const Shape& first, const Shape& second) {
  Shape result(std::max(first.size(), second.size()), 1);
  for (size_t back = 1; back <= result.size(); ++back) {
    const Expr left = back <= first.size() ? first[first.size() - back] : 1;
    const Expr right = back <= second.size() ? second[second.size() - back] : 1;
    const auto complaint = [&] {
      return fmt::format("shapes {} and {} do not broadcast", toString(first), toString(second));
    };
    result[result.size() - back] = left == 1    ? right
                                   : right == 1 ? left
                                                : sameSize(builder, left, right, complaint);
  }
  return result;
}

void requireBroadcast(const Array& array, std::string_view role, const Shape& shape) {
  const auto complaint = [&] {
    return fmt::format("{} {} does not broadcast to {}", role, toString(array.shape),
                       toString(shape));
  };
  if (array.shape.size() > shape.size()) invalidInput("{}", complaint());
  for (size_t back = 1; back <= array.shape.size(); ++back) {
    const Expr& size = array.shape[array.shape.size() - back];
    if (size != 1) sameSize(*array.builder, size, shape[shape.size() - back], complaint);
  }
}

Expr broadcastAt(const Array& array, const Exprs& indices) {
  Exprs own = part(indices, indices.size() - array.shape.size());
  for (size_t i = 0; i < own.size(); ++i) {
    if (array.shape[i] == 1) own[i] = 0;
  }
  return array(own);
}

Expr onlyElement(const Array& array, std::string_view role) {
  array.builder->require(equal(product(array.shape), 1), "{} has shape {}, but needs one element",
                         role, toString(array.shape));
  return array(Exprs(array.shape.size(), 0));
}

void requireCountable(GraphBuilder& builder, const Expr& size) {
  const Expr fits = size < INT32_MAX;
  if (isTrue(!fits)) unsupported("it has {} positions, and the limit is 2^31 - 2", toString(size));
  builder.require(fits, "it has {} positions, and the limit is 2^31 - 2", toString(size));
}

Exprs join(Exprs first, const Exprs& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Exprs part(const Exprs& items, size_t begin, size_t end) {
  return {items.begin() + begin, items.begin() + std::min(end, items.size())};
}

Exprs replaced(Exprs items, int position, const Expr& item) {
  items[position] = item;
  return items;
}

Exprs inserted(Exprs items, int position, const Expr& item) {
  items.insert(items.begin() + position, item);
  return items;
}

Exprs without(Exprs items, int position) {
  items.erase(items.begin() + position);
  return items;
}

Expr within(const Expr& index, const Expr& extent) { return (index >= 0) & (index < extent); }

Expr clamp(const Expr& value, const Expr& low, const Expr& high) {
  return minimum(maximum(value, low), high);
}

}  // namespace smalti::internal::inline ops
