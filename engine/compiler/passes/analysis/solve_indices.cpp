#include "engine/compiler/passes/analysis/solve_indices.h"

#include <algorithm>

#include "engine/compiler/passes/analysis/queries.h"

namespace smalti::internal::engine {
namespace {

/// An index as offset + the sum of stride * digit, where only the digits contain axes.
struct Digits {
  Expr offset = 0;
  std::vector<std::pair<Expr, Expr>> stridesAndDigits;
};

std::optional<Digits> digitsOf(const Expr& index) {
  Digits digits;
  for (const Expr& term : termsOf(index)) {
    Expr stride = 1;
    Expr digit;
    for (const Expr& factor : term.op() == Op::Multiply ? term.operands() : Exprs{term}) {
      if (!has(factor, Op::Axis)) {
        stride = stride * factor;
      } else if (digit.defined()) {
        return std::nullopt;
      } else {
        digit = factor;
      }
    }
    if (!digit.defined()) {
      digits.offset = digits.offset + term;
    } else if (stride.bounds().high > 0 && isTrue(stride >= 0)) {
      digits.stridesAndDigits.emplace_back(stride, digit);
    } else {
      return std::nullopt;
    }
  }
  return digits;
}

/// How many values a digit takes.
std::optional<Expr> radixOf(const Expr& digit) {
  if (digit.op() == Op::Axis) return digit.extent();
  if (digit.op() == Op::Modulo) return digit.operand(1);
  if (digit.op() != Op::FloorDivide) return std::nullopt;
  const auto digits = digitsOf(digit.operand(0));
  if (!digits) return std::nullopt;
  Expr largest = digits->offset;
  for (const auto& [stride, inner] : digits->stridesAndDigits) {
    const auto radix = radixOf(inner);
    if (!radix) return std::nullopt;
    largest = largest + stride * (*radix - 1);
  }
  return largest / digit.operand(1) + 1;
}

class Guess {
 public:
  /// Shares out `value` among the digits of `index`.
  bool equate(const Expr& index, const Expr& value) {
    const auto digits = digitsOf(index);
    if (!digits) return false;
    for (const auto& [stride, digit] : digits->stridesAndDigits) {
      const auto radix = radixOf(digit);
      if (!radix || radix->bounds().high <= 0) return false;
      const Expr share = (value - digits->offset) / stride % *radix;
      if (digit.op() == Op::Axis) {
        credit(digit, share);
      } else {
        credit(digit.operand(0), digit.op() == Op::Modulo ? share : share * digit.operand(1));
      }
    }
    return true;
  }

  std::optional<Exprs> finish(const Exprs& unknowns) {
    // An expression has all its digits once every larger one has been taken apart.
    while (true) {
      const auto largest = std::ranges::max_element(parts_, {}, &Part::size);
      if (largest == parts_.end() || largest->index.op() == Op::Axis) break;
      const Part part = std::move(*largest);
      parts_.erase(largest);
      if (!equate(part.index, part.value)) return std::nullopt;
    }
    Exprs solution;
    for (const Expr& unknown : unknowns) {
      const Part* part = find(unknown);
      const bool unit = unknown.extent().integer() == 1;
      solution.push_back(part ? part->value % unknown.extent() : unit ? Expr(0) : Expr());
    }
    return solution;
  }

 private:
  struct Part {
    Expr index;
    Expr value;
    double size;
  };

  Part* find(const Expr& index) {
    const auto found = std::ranges::find(parts_, index, &Part::index);
    return found != parts_.end() ? &*found : nullptr;
  }

  void credit(const Expr& index, const Expr& share) {
    if (Part* part = find(index)) {
      part->value = part->value + share;
    } else {
      parts_.push_back({index, share, treeSize(index)});
    }
  }

  std::vector<Part> parts_;
};

std::optional<Exprs> guess(const Exprs& unknowns, const Exprs& indices, const Exprs& position) {
  Guess state;
  for (size_t dimension = 0; dimension < indices.size(); ++dimension) {
    if (!state.equate(indices[dimension], position[dimension])) return std::nullopt;
  }
  return state.finish(unknowns);
}

bool proves(const Exprs& unknowns, const Exprs& solution, const Exprs& indices, const Shape& shape,
            const Exprs& position) {
  Exprs solved;
  Exprs values;
  Exprs unsolved;
  for (size_t which = 0; which < unknowns.size(); ++which) {
    if (!solution[which].defined()) {
      unsolved.push_back(unknowns[which]);
      continue;
    }
    if (!isManageable(solution[which])) return false;
    solved.push_back(unknowns[which]);
    values.push_back(solution[which]);
  }
  Exprs reached;
  for (const Expr& index : indices) {
    if (containsAny(index, unsolved)) return false;
    reached.push_back(substitute(index, solved, values));
  }
  return sameElement(reached, position, shape);
}

}  // namespace

std::optional<Exprs> solveIndices(const Exprs& unknowns, const Exprs& indices, const Shape& shape,
                                  const Exprs& position) {
  auto solution = guess(unknowns, indices, position);
  if (solution && proves(unknowns, *solution, indices, shape, position)) return solution;
  // A reshape that cuts across dimensions has digits only in the offset.
  solution = guess(unknowns, {flatten(indices, shape)}, {flatten(position, shape)});
  if (solution && proves(unknowns, *solution, indices, shape, position)) return solution;
  return std::nullopt;
}

std::optional<Exprs> invertIndices(const Exprs& unknowns, const Exprs& indices, const Shape& shape,
                                   const Exprs& position) {
  auto solution = solveIndices(unknowns, indices, shape, position);
  if (solution && std::count(solution->begin(), solution->end(), Expr()) > 0) return std::nullopt;
  return solution;
}

bool sameElement(const Exprs& left, const Exprs& right, const Shape& shape) {
  return left == right || flatten(left, shape) == flatten(right, shape);
}

}  // namespace smalti::internal::engine
