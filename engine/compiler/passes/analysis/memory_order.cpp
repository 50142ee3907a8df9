#include "engine/compiler/passes/analysis/memory_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {
namespace {

int dimensionAt(const Value& value, int place) {
  return value.layout.empty() ? place : value.layout[place];
}

/// The positions of `keys`, stably sorted from the largest key to the smallest.
std::vector<int> descending(const std::vector<double>& keys) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return keys[a] > keys[b]; });
  return order;
}

/// Roughly how many iterations of a loop nest over `axes` pass between changes of `index`.
double periodOf(const Expr& index, const Exprs& axes) {
  if (index.op() == Op::Axis) {
    const auto found = std::ranges::find(axes, index);
    if (found == axes.end()) return INFINITY;
    return typicalCount({found + 1, axes.end()});
  }
  if (index.op() == Op::FloorDivide) {
    return periodOf(index.operand(0), axes) * std::max(1.0, typicalSize(index.operand(1)));
  }
  double period = INFINITY;
  for (const Expr& operand : index.operands()) period = std::min(period, periodOf(operand, axes));
  return period;
}

}  // namespace

Expr offsetOf(const Value& value, const Exprs& indices) {
  Exprs permuted;
  Shape extents;
  for (int place = 0; place < indices.size(); ++place) {
    permuted.push_back(indices[dimensionAt(value, place)]);
    extents.push_back(value.shape[dimensionAt(value, place)]);
  }
  return flatten(permuted, extents);
}

Exprs inMemoryOrder(const Exprs& axes, const Value& value, const Exprs& indices) {
  // An axis goes with the innermost dimension that it moves, or else with the axis before it.
  std::vector<double> heights;
  for (const Expr& position : axes) {
    double height = heights.empty() ? 0 : heights.back();
    for (int place = 0; place < indices.size(); ++place) {
      if (contains(indices[dimensionAt(value, place)], position)) height = -place;
    }
    heights.push_back(height);
  }
  return mapped(descending(heights), [&](const int which) { return axes[which]; });
}

std::vector<int> layoutFollowing(const Exprs& axes, const Exprs& indices) {
  return descending(mapped(indices, [&](const Expr& index) { return periodOf(index, axes); }));
}

Exprs Operand::axes() const {
  Exprs all = batch;
  for (const Exprs& dimension : dimensions)
    all.insert(all.end(), dimension.begin(), dimension.end());
  return all;
}

std::vector<Operand> streamedOperandsOf(const Graph& graph, Definition& definition) {
  std::vector<Operand> operands;
  const auto add = [&](Expr& body, const Exprs& batch, std::vector<Exprs> dimensions,
                       bool transposable = false) {
    if (overConstants(graph, body)) return;
    operands.push_back({&body, batch, std::move(dimensions), transposable});
  };
  if (auto* contract = std::get_if<Contract>(&definition)) {
    add(contract->left, contract->batch, {contract->m, contract->k});
    add(contract->right, contract->batch, {contract->n, contract->k}, true);
  } else if (auto* conv = std::get_if<Conv>(&definition)) {
    std::vector<Exprs> image{{conv->batch}};
    Exprs filter;
    for (const Window& window : conv->windows) {
      image.push_back({window.input});
      filter.push_back(window.tap);
    }
    image.push_back({conv->channel});
    filter.push_back(conv->groupChannel);
    add(conv->input, {}, image);
    add(conv->weight, {}, {{conv->feature}, filter});
  } else if (auto* it = std::get_if<Attention>(&definition)) {
    add(it->queries, it->batch, {{it->query}, {it->depth}});
    add(it->keys, it->batch, {{it->key}, {it->depth}});
    add(it->values, it->batch, {{it->key}, {it->feature}});
  }
  return operands;
}

}  // namespace smalti::internal::engine
