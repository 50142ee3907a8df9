#include "engine/runtime/code/segment.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/reference/interpreter.h"
#include "ops/types/native_type.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

int64_t spellElement(const Tensor& scalar) {
  if (!isFloat(scalar.type())) return scalar.integerAt(0);
  const double real = scalar.realAt(0);
  const bool isSize =
      scalar.type() == Float32 && real >= 1 && real < largestSize && real == std::floor(real);
  return isSize ? static_cast<int64_t>(real) : std::bit_cast<int64_t>(real);
}

/// Whether the slot holds a tensor whose numbers can be held against the pattern.
bool isComparable(const Assumption& operand, const Operands& given) {
  const std::optional<TensorView> view = given.viewOf(operand.slot);
  return view && view->type == operand.type && std::ssize(view->shape) == operand.rank &&
         (!operand.byValue ||
          std::equal(view->shape.begin(), view->shape.end(), operand.example.begin()));
}

bool readsSymbols(const Assumption& operand) {
  return operand.byValue &&
         std::ranges::any_of(operand.pattern, [](const Expr& term) { return !term.integer(); });
}

/// Binds the pattern's symbols, unless the numbers contradict it.
bool fits(const Assumption& operand, const Integers& numbers, SymbolValues& symbols) {
  if (numbers.size() != operand.pattern.size()) return false;
  for (int i = 0; i < std::ssize(numbers); ++i) {
    const Expr& term = operand.pattern[i];
    const int64_t number = numbers[i];
    if (term.integer()) {
      if (*term.integer() != number) return false;
      continue;
    }
    const bool isNegated = term.op() != Op::Symbol;
    const Expr& size = isNegated ? term.operand(0) : term;
    const bool isSize = i < operand.rank || (number > -largestSize && number < largestSize);
    const bool isWithin =
        isNegated ? number <= -2 : number >= size.bounds().low && number <= size.bounds().high;
    if (!isSize || !isWithin ||
        symbols.emplace(size.name(), std::abs(number)).first->second != std::abs(number))
      return false;
  }
  return true;
}

}  // namespace

bool Segment::admits(Operands& given, SymbolValues& symbols) const {
  symbols.clear();
  Integers numbers;
  for (const Assumption& operand : operands) {
    if (!isComparable(operand, given)) return false;
    numbers.clear();
    spell(given, operand.slot, operand.byValue, numbers);
    if (!fits(operand, numbers, symbols)) return false;
  }
  return allHold(requirements, symbols);
}

bool Segment::supersedes(const Segment& other) const {
  SymbolValues symbols;
  for (const Assumption& own : operands) {
    const auto theirs = std::ranges::find_if(other.operands, [&](const Assumption& it) {
      return it.slot == own.slot && it.type == own.type && it.rank == own.rank &&
             it.byValue == own.byValue;
    });
    if (theirs == other.operands.end() || !fits(own, theirs->example, symbols)) return false;
  }
  return allHold(requirements, symbols);
}

bool Segment::spellCase(Operands& given, Integers& numbers) const {
  numbers.clear();
  const bool spellsShapes = !givesOutputs || std::ranges::any_of(operands, readsSymbols);
  for (const Assumption& operand : operands) {
    if (!operand.byValue && !spellsShapes) continue;
    if (!isComparable(operand, given)) return false;
    spell(given, operand.slot, operand.byValue, numbers);
  }
  return true;
}

void spell(Operands& given, SlotId slot, bool byValue, Integers& numbers) {
  const std::span<const int64_t> shape = given.viewOf(slot)->shape;
  numbers.insert(numbers.end(), shape.begin(), shape.end());
  if (!byValue) return;
  const SlotTensor tensor = given.elementsOf(slot);
  for (int64_t i = 0; i < tensor.elements(); ++i)
    numbers.push_back(spellElement(tensor.element(i)));
}

Tensor exampleOf(const Assumption& operand) {
  const auto elements = operand.example.begin() + operand.rank;
  const Integers shape(operand.example.begin(), elements);
  if (!operand.byValue) return {operand.type, shape, nullptr};
  const Tensor tensor(operand.type, shape);
  withNativeType(operand.type, [&]<class T>(T) {
    std::transform(elements, operand.example.end(), tensor.as<T>().begin(), [&](int64_t number) {
      const bool isSize = operand.type == Float32 && number >= 1 && number < largestSize;
      return isFloat(operand.type) && !isSize ? convert<T>(std::bit_cast<double>(number))
                                              : convert<T>(number);
    });
  });
  return tensor;
}

void refuseInputs(const Graph& graph, const Operands& operands) {
  bindSymbols(graph, shapesOf(operands.firstViews(graph.inputs.size())));
  internalError("a segment's guard refuses inputs that its graph takes");
}

}  // namespace smalti::internal::engine
