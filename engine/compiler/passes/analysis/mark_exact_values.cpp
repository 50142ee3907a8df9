// Finds the values that could be exact where they reach a discontinuous operator. In
//
//   Floor(MatMul(x, identity) / 41)
//
// a whole x = 82 must give 2, and 82 * (1 / 41) is just under 2. So the quotient and the matmul
// are marked, and are then computed as written. With learned weights in place of the identity the
// sum has a rounding error whatever we do, so nothing is marked and every speed trick stays.
//
// A forward sweep finds what is never exact. A backward one starts at each discontinuous operator,
// and marks what it reads until it meets such a value.

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"
#include "ops/expr/float8.h"

namespace smalti::internal::engine {
namespace {

/// A filter or a table that somebody designed has few distinct magnitudes: a 5x5 binomial has 6.
constexpr size_t mostDesignedMagnitudes = 16;
/// Of a constant's elements other than zero. At most 64 times as many are looked at to find them.
constexpr int64_t sampledElements = 256;
/// Numbers with no more bits than this after the point can have exact products in Float32.
constexpr int mostExactFractionBits = 12;
/// Each matmul by weights of over three magnitudes takes four bits or more of Float32's 24.
constexpr size_t mostPlainMagnitudes = 3;
constexpr int mostExactProducts = 6;

/// What a number depends on.
struct Lineage {
  bool learned = false;      ///< A constant of many distinct magnitudes
  bool fractional = false;   ///< A constant with a long fraction, since it was last made whole
  bool summed = false;       ///< A matmul by learned weights, which may be integers
  bool inexact = false;      ///< It has a rounding error, however it is computed
  bool fed = false;          ///< An input, or a decision
  bool varied = false;       ///< An input, or a constant of more than a few magnitudes
  bool exponential = false;  ///< An exponential, as a softmax's weights do
  int products = 0;          ///< By varied weights, one after another, since it was last made whole
  bool nonnegative = false;
  bool rectified = false;  ///< Inexact, or else a zero or an infinity, which any precision keeps

  Lineage operator|(const Lineage& other) const {
    return {learned || other.learned,
            fractional || other.fractional,
            summed || other.summed,
            inexact || other.inexact,
            fed || other.fed,
            varied || other.varied,
            exponential || other.exponential,
            std::max(products, other.products)};
  }
  Lineage madeWhole() const {
    return {.learned = learned, .summed = summed, .fed = fed, .varied = varied};
  }
  /// Such as a mask: it may be zero, and then so is its product with anything.
  bool mayBeMask() const { return fed && !summed && !inexact; }
};

Lineage lineageOfNumbers(const std::vector<double>& numbers) {
  std::set<double> magnitudes;
  for (const double number : numbers) {
    if (std::isfinite(number) && number != 0) magnitudes.insert(std::abs(number));
  }
  if (magnitudes.empty()) return {};
  const int bits = mostExactFractionBits - std::min(std::ilogb(*magnitudes.rbegin()) + 1, 0);
  const auto isLong = [&](double size) { return std::fmod(std::ldexp(size, bits), 1) != 0; };
  return {.learned = magnitudes.size() > mostDesignedMagnitudes,
          .fractional = std::ranges::any_of(magnitudes, isLong),
          .varied = magnitudes.size() > mostPlainMagnitudes};
}

Lineage lineageOfConstant(const Tensor& tensor) {
  // A large prime, so that the samples follow no row or column.
  constexpr int64_t stride = 1'000'000'007;
  const int64_t elements = tensor.elements();
  std::vector<double> sample;
  for (int64_t next = 0;
       next < std::min(elements, 64 * sampledElements) && std::ssize(sample) < sampledElements;
       ++next) {
    if (const double number = tensor.realAt(next * stride % elements); number != 0)
      sample.push_back(number);
  }
  Lineage lineage = lineageOfNumbers(sample);
  // No fraction is long in 16 bits, but learned ones that need them all were rounded to them.
  const int digits = tensor.type() == ElementType::Float16 ? 11 : 8;
  const auto fillsType = [&](double number) {
    return std::isfinite(number) && number != std::round(number) &&
           std::fmod(std::ldexp(number, digits - 1 - std::ilogb(number)), 2) != 0;
  };
  if (lineage.learned && tensor.type() != computeType(tensor.type()))
    lineage.fractional |= std::ranges::any_of(sample, fillsType);
  return lineage;
}

/// A test for a NaN or an infinity, which no rounding changes.
bool testsForSpecialValue(const Expr& comparison) {
  const Exprs& sides = comparison.operands();
  return sides[0] == sides[1] || std::ranges::any_of(sides, [](const Expr& side) {
           return !std::isfinite(side.real().value_or(0));
         });
}

/// Whether the least change in an operand can change the result by a step.
bool isDiscontinuous(const Expr& node) {
  switch (node.op()) {
    case Op::Less:
    case Op::LessEqual:
    case Op::Equal: return !testsForSpecialValue(node);
    case Op::Cast: return !isFloat(node.type());
    case Op::Bitcast:
    case Op::Remainder:
    case Op::Floor:
    case Op::Ceil:
    case Op::RoundEven: return true;
    default: return false;
  }
}

/// Whether a pass or a lowering might otherwise approximate it, or fuse a product into it.
bool needsFence(const Expr& node) {
  if (node.op() == Op::Add || node.op() == Op::Subtract) {
    // A zero point is added to a whole number, and the quantised passes look for that.
    return std::ranges::count(node.operands(), Op::RoundEven, &Expr::op) == 0;
  }
  return node.op() == Op::Divide || node.op() == Op::Power || node.op() > Op::Sqrt;
}

/// The operands that carry a node's number, without indices and conditions.
std::span<const Expr> numbersIn(const Expr& node) {
  if (node.type() == ElementType::Index || node.op() <= Op::CheckedIndex) return {};
  return std::span(node.operands()).subspan(node.op() == Op::Select ? 1 : 0);
}

class Marker {
 public:
  explicit Marker(Graph& graph) : graph_(graph) {}

  void run() {
    for (Value& value : graph_.values) {
      values_.push_back(lineageOf(value));
      if (values_.back().inexact || !isFloat(value.type)) value.numerics.exact = false;
    }
    for (ValueId id = graph_.values.size(); id-- > 0;) {
      Value& value = graph_[id];
      forEachBody(value.definition, [&](Expr& body) { body = fenced(body, value.numerics.exact); });
      auto* reduce = std::get_if<Reduce>(&value.definition);
      if (reduce && reduce->combiner == Combiner::Sum && value.numerics.exact)
        reduce->body = exact(reduce->body);
    }
  }

 private:
  Lineage lineageOf(const Value& value) {
    if (const auto* constant = std::get_if<Constant>(&value.definition))
      return lineageOfConstant(constant->tensor);
    if (is<Input>(value)) return {.fed = true, .varied = true};
    std::vector<Lineage> bodies;
    forEachBody(value.definition, [&](const Expr& body) {
      forEachNode(body, [&](const Expr& node) {
        Lineage lineage = lineageOf(node);
        lineage.nonnegative = isNonnegative(node);
        lineage.rectified = lineage.inexact || isRectified(node);
        nodes_[node] = lineage;
      });
      bodies.push_back(nodes_.at(body));
    });
    if (is<Map>(value) || is<Reduce>(value)) return bodies[0];
    Lineage all;
    for (const Lineage& body : bodies) all = all | body;
    // A Scatter's result holds some elements of each of its operands.
    if (is<Scatter>(value)) all.inexact = bodies.front().inexact && bodies.back().inexact;
    if (!is<Contract>(value) && !is<Conv>(value)) return all;
    for (const Lineage& factor : {bodies[0], bodies[1]}) {
      all.summed |= factor.learned && (factor.fractional || !isFloat(value.type));
      all.inexact |= (factor.learned && factor.fractional && !factor.summed) || factor.exponential;
    }
    if (bodies[0].varied && bodies[1].varied) ++all.products;
    all.inexact |= all.products > mostExactProducts;
    all.exponential = false;
    return all;
  }

  Lineage lineageOf(const Expr& node) const {
    if (node.op() == Op::Load) return values_[node.id()];
    if (node.real()) return lineageOfNumbers({*node.real()});
    if (node.type() == ElementType::Bool) return {.fed = true};
    const std::span<const Expr> numbers = numbersIn(node);
    Lineage all;
    for (const Expr& number : numbers) all = all | nodes_.at(number);
    switch (node.op()) {
      case Op::Minimum:
      case Op::Maximum:
      case Op::Select:
        all.inexact = std::ranges::all_of(numbers, [&](auto& it) { return nodes_.at(it).inexact; });
        return all;
      case Op::Multiply:
      case Op::MultiplyAdd:
      case Op::Divide:
        for (int side = 0; side < 2 && isFloat(node.type()); ++side) {
          const Lineage &one = nodes_.at(numbers[side]), &other = nodes_.at(numbers[1 - side]);
          if (node.op() == Op::Multiply && other.mayBeMask() && !other.fractional)
            all.inexact = false;
          // Such as a quantised matmul's sums, or a ReLU's results, times a scale.
          all.inexact |= one.summed && other.fractional;
        }
        return all;
      case Op::Exp: all.exponential = true; return all;
      default: return isDiscontinuous(node) ? all.madeWhole() : all;
    }
  }

  /// Such as a ReLU of a matmul, and a max pooling of that.
  bool isRectified(const Expr& node) const {
    const auto holds = [&](const Expr& number) { return nodes_.at(number).rectified; };
    switch (node.op()) {
      case Op::Constant: return node.real() == 0 || std::isinf(node.real().value_or(0));
      case Op::Load: return values_[node.id()].rectified;
      case Op::Minimum:
      case Op::Maximum:
      case Op::Select: return std::ranges::all_of(numbersIn(node), holds);
      default: return false;
    }
  }

  /// Whether its form shows that, as it does for a variance.
  bool isNonnegative(const Expr& node) const {
    const std::span<const Expr> numbers = numbersIn(node);
    const auto holds = [&](const Expr& number) { return nodes_.at(number).nonnegative; };
    if (node.type() == ElementType::Index) return node.bounds().low >= 0;
    switch (node.op()) {
      case Op::Constant: return node.real() >= 0.0;
      case Op::Load: return values_[node.id()].nonnegative;
      case Op::Abs:
      case Op::Exp:
      case Op::Sqrt: return true;
      case Op::Maximum: return std::ranges::any_of(numbers, holds);
      case Op::Multiply: return numbers[0] == numbers[1] || std::ranges::all_of(numbers, holds);
      case Op::Add:
      case Op::Divide:
      case Op::Minimum:
      case Op::Select:
      case Op::Cast:
      case Op::Narrow: return std::ranges::all_of(numbers, holds);
      default: return false;
    }
  }

  /// `body` with its exact operations fenced. Marks the values that those read.
  Expr fenced(const Expr& body, bool isExact) {
    std::unordered_set<Expr> marked;
    const auto mark = [&](const Expr& node) {
      if (isFloat(node.type()) && !nodes_.at(node).inexact) marked.insert(node);
    };
    // A rounding to float8 is one discontinuous step, which the quantised passes look for.
    const Expr real = realOfRounded(body);
    const Expr& root = real.defined() ? real : body;
    // What has been through learned weights was rounded before, and is near a tie only by chance.
    if (real.defined() ? !nodes_.at(real).summed : isExact) mark(root);

    Exprs nodes;
    forEachNode(root, [&](const Expr& node) { nodes.push_back(node); });
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
      if (isDiscontinuous(*node)) {
        std::ranges::for_each(node->operands(), mark);
      } else if (marked.contains(*node)) {
        std::ranges::for_each(numbersIn(*node), mark);
        if (node->op() == Op::Load && !nodes_.at(*node).rectified)
          graph_[node->id()].numerics.exact = true;
      }
      // These turn to NaN just below zero, and a logarithm to infinity at it.
      const bool isRoot = node->op() == Op::Sqrt || node->op() == Op::Power;
      if (node->op() == Op::Log || (isRoot && !nodes_.at(node->operand(0)).nonnegative))
        mark(node->operand(0));
      // A divisor that may cancel to zero is as near to an infinity.
      if (node->op() == Op::Divide && !nodes_.at(node->operand(1)).nonnegative)
        mark(node->operand(1));
    }
    if (marked.empty()) return body;
    return rewrite(body, [&](const Expr& node, const Expr& rebuilt) {
      return marked.contains(node) && needsFence(node) ? exact(rebuilt) : rebuilt;
    });
  }

  Graph& graph_;
  std::vector<Lineage> values_;
  std::unordered_map<Expr, Lineage> nodes_;
};

}  // namespace

void markExactValues(Graph& graph) { Marker(graph).run(); }

}  // namespace smalti::internal::engine
