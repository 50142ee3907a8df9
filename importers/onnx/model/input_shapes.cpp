#include "importers/onnx/model/input_shapes.h"

#include <algorithm>

#include "ops/support/error.h"

namespace smalti::internal::importers {
namespace {

std::string describe(const std::vector<Bounds>& limits) {
  const auto spell = [](Bounds it) {
    return it.low == it.high ? std::to_string(it.low) : fmt::format("{}..{}", it.low, it.high);
  };
  return "[" + listed(limits, ",", spell) + "]";
}

Bounds intersection(Bounds first, Bounds second) {
  return {std::max(first.low, second.low), std::min(first.high, second.high)};
}

}  // namespace

InputShapes::InputShapes(Declarations inputs, const Specialisation& specialisation)
    : inputs_(std::move(inputs)) {
  std::vector<std::pair<std::string, std::vector<Bounds>>> limits(specialisation.shapes.begin(),
                                                                  specialisation.shapes.end());
  for (const auto& [name, tensor] : specialisation.values) {
    limits.emplace_back(name, std::vector<Bounds>());
    for (int64_t size : tensor.shape()) limits.back().second.push_back({size, size});
  }
  for (const auto& [name, bounds] : limits) {
    const auto input = std::ranges::find(inputs_, name, &Declaration::name);
    if (input == inputs_.end()) invalidInput("the model has no input \"{}\"", name);
    for (int k = 0; k < bounds.size() && !input->ranked; ++k)
      input->shape.push_back(symbol(anonymousDimension(name, k)));
    input->ranked = true;
    limit(*input, bounds);
  }
  for (const Declaration& input : inputs_) {
    if (!input.ranked)
      unsupported("input \"{}\" declares no rank, so its shape must be given", input.name);
  }
}

void InputShapes::limit(Declaration& input, const std::vector<Bounds>& limits) {
  const std::string complaint = fmt::format("input \"{}\" has shape {}, but the model takes {}",
                                            input.name, describe(limits), toString(input.shape));
  if (limits.size() != input.shape.size()) invalidInput("{}", complaint);
  for (size_t k = 0; k < limits.size(); ++k) {
    const Expr size = input.shape[k];
    // A dimension is never empty, unless its limits start at zero.
    if (!size.integer() && limits[k].low == 0) {
      replace(size, symbol(size.name(), limits[k]));
    } else if (!narrow(size, limits[k])) {
      invalidInput("{}", complaint);
    }
  }
}

void InputShapes::replace(const Expr& from, const Expr& to) {
  for (Declaration& input : inputs_) std::replace(input.shape.begin(), input.shape.end(), from, to);
}

bool InputShapes::narrow(const Expr& size, Bounds limits) {
  const Bounds bounds = intersection(size.bounds(), limits);
  if (bounds.low > bounds.high) return false;
  if (!size.integer()) replace(size, symbol(size.name(), bounds));
  return true;
}

std::vector<InputShapes> InputShapes::edgeCases() const {
  constexpr size_t mostSymbols = 8;
  Exprs symbols;
  for (const Declaration& input : inputs_) {
    for (const Expr& size : input.shape) {
      if (!size.integer() && size.bounds().low <= 1 && std::ranges::count(symbols, size) == 0)
        symbols.push_back(size);
    }
  }
  std::vector<InputShapes> cases;
  if (symbols.size() > 1) {
    cases.push_back(*this);
    for (const Expr& size : symbols) cases.back().replace(size, 1);
  }
  for (size_t k = 0; k < std::min(symbols.size(), mostSymbols); ++k) {
    for (const int edge : {1, 0}) cases.emplace_back(*this).replace(symbols[k], edge);
  }
  return cases;
}

bool InputShapes::absorb(const Expr& condition) {
  if (condition.op() != Op::Less && condition.op() != Op::Equal) return false;
  const Expr &left = condition.operand(0), &right = condition.operand(1);
  const auto isBare = [](const Expr& size) { return size.op() == Op::Symbol || size.integer(); };
  if (left.type() != ElementType::Index || !isBare(left) || !isBare(right)) return false;
  if (condition.op() == Op::Less) {
    if (right.integer()) return narrow(left, {0, *right.integer() - 1});
    return left.integer() && narrow(right, {*left.integer() + 1, Bounds::unbounded});
  }
  const Bounds bounds = intersection(left.bounds(), right.bounds());
  if (bounds.low > bounds.high) return false;
  // The name that the model chose, if there is one, survives.
  const bool keepsRight = left.integer() || (!right.integer() && left.name().ends_with(']'));
  const Expr merged = symbol((keepsRight ? right : left).name(), bounds);
  for (const Expr& size : condition.operands()) {
    if (!size.integer()) replace(size, merged);
  }
  return true;
}

}  // namespace smalti::internal::importers
