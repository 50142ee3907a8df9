#include "engine/runtime/segments/segment.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// Larger numbers are sentinels, such as the open end of a slice, or the bits of a float.
constexpr int64_t largestSize = int64_t{1} << 29;

int64_t spellElement(const Tensor& tensor, int64_t position) {
  if (!isFloat(tensor.type())) return tensor.integerAt(position);
  const double real = tensor.realAt(position);
  const bool isSize =
      tensor.type() == Float32 && real >= 1 && real < largestSize && real == std::floor(real);
  return isSize ? static_cast<int64_t>(real) : std::bit_cast<int64_t>(real);
}

}  // namespace

bool Segment::admits(const std::function<const Integers*(const Assumption&)>& numbersOf,
                     SymbolValues& symbols) const {
  symbols.clear();
  for (const Assumption& operand : operands) {
    const Integers* numbers = numbersOf(operand);
    if (numbers == nullptr || numbers->size() != operand.pattern.size()) return false;
    for (size_t i = 0; i < numbers->size(); ++i) {
      const Expr& term = operand.pattern[i];
      const int64_t number = (*numbers)[i];
      if (term.integer()) {
        if (*term.integer() != number) return false;
        continue;
      }
      const bool isNegated = term.op() != Op::Symbol;
      const bool isSize = i < operand.rank || (number > -largestSize && number < largestSize);
      if (!isSize || (isNegated ? number > -2 : number < 1)) return false;
      const std::string& name = (isNegated ? term.operand(0) : term).name();
      if (symbols.emplace(name, std::abs(number)).first->second != std::abs(number)) return false;
    }
  }
  const std::vector<Requirement>& requirements = source.requirements;
  return std::all_of(requirements.begin(), requirements.end(), [&](const Requirement& requirement) {
    return evaluate(requirement.condition, symbols) != 0;
  });
}

bool Segment::supersedes(const Segment& other) const {
  const auto exampleOf = [&](const Assumption& own) -> const Integers* {
    for (const Assumption& theirs : other.operands) {
      if (theirs.slot == own.slot && theirs.type == own.type && theirs.rank == own.rank &&
          theirs.byValue == own.byValue)
        return &theirs.example;
    }
    return nullptr;
  };
  SymbolValues symbols;
  return admits(exampleOf, symbols);
}

void spell(const Datum& datum, bool byValue, const Workspace& workspace, Integers& numbers) {
  numbers = datum.tensor.shape();
  if (!byValue) return;
  const Tensor tensor = workspace.onHost(datum);
  for (int64_t i = 0; i < tensor.elements(); ++i) numbers.push_back(spellElement(tensor, i));
}

void Experience::beginAttempt(Generality generality) {
  generality_ = generality;
  symbols_.clear();
  values_.clear();
}

Assumption Experience::describe(SlotId slot, const Datum& datum, bool byValue,
                                const Workspace& workspace) {
  const ElementType type = datum.tensor.type();
  Assumption operand{slot, type, static_cast<int>(datum.tensor.shape().size()), byValue};
  spell(datum, byValue, workspace, operand.example);
  const bool isWidest = generality_ == Generality::Widest;
  const bool holdsSizes = datum.tensor.elements() <= GraphBuilder::symbolicLimit &&
                          (type == Int32 || type == Int64 || (type == Float32 && isWidest));
  for (int i = 0; i < std::ssize(operand.example); ++i) {
    const int64_t number = operand.example[i];
    const bool isElement = i >= operand.rank;
    const bool mayBeSymbol =
        generality_ != Generality::Exact &&
        (isElement ? holdsSizes && number > -largestSize && number < largestSize : !byValue);
    Expr& term = operand.pattern.emplace_back(number);
    if (!mayBeSymbol) continue;

    Record& record = records_[{slot, operand.rank, i}];
    if (record.run != run_) {
      record = {number, record.history * 0x9e3779b97f4a7c15 + std::abs(number), run_,
                record.changed || (record.run != 0 && record.latest != number)};
    }
    const uint64_t hints = isElement ? datum.provenance.varyingElements >> (i - operand.rank)
                                     : datum.provenance.varyingSizes >> std::min(i, 63);
    // Zero and minus one have meanings of their own, and a size of one may broadcast.
    const bool varies = std::abs(number) > 1 ? record.changed || (hints & 1) != 0
                                             : number == 1 && record.changed && isWidest;
    if (!varies) continue;
    const Expr fresh = symbol(fmt::format("size{}", symbols_.size()));
    const Expr& size =
        symbols_.emplace(std::pair(record.history, std::abs(number)), fresh).first->second;
    values_[size.name()] = std::abs(number);
    term = number < 0 ? -size : size;
  }
  return operand;
}

}  // namespace smalti::internal::engine
