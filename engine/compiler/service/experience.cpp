#include "engine/compiler/service/experience.h"

namespace smalti::internal::engine {

using enum ElementType;

void Experience::beginAttempt(Generality generality) {
  generality_ = generality;
  symbols_.clear();
  values_.clear();
}

Assumption Experience::describe(Operands& operands, SlotId slot, bool byValue) {
  const Provenance provenance = operands.provenanceOf(slot);
  const TensorView view = *operands.viewOf(slot);
  const ElementType type = view.type;
  Assumption operand{slot, type, static_cast<int>(view.shape.size()), byValue};
  spell(operands, slot, byValue, operand.example);
  const int64_t elements = std::ssize(operand.example) - operand.rank;
  const bool isWidest = generality_ == Generality::Widest;
  const bool holdsSizes = elements <= GraphBuilder::symbolicLimit &&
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
    const uint64_t hints = isElement ? provenance.varyingElements >> (i - operand.rank)
                                     : provenance.varyingSizes >> std::min(i, 63);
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
