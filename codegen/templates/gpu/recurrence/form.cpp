#include "codegen/templates/gpu/recurrence/form.h"

namespace smalti::internal::codegen {
namespace {

using Phase = Routine::Phase;

/// Each pipeline that TMA fills takes a producer warp.
constexpr int64_t mostPipelines = 4;

std::optional<Matmuls> matmulsOf(const Stage& stage, const Routine& routine, const Phase& phase) {
  Matmuls found{foldsOf(phase)[0]->range.axis};
  const Exprs allowed =
      joined({{routine.tasks.begin(), routine.tasks.end() - 1}, {phase.range.axis, found.k}});
  for (const Routine::Fold* fold : foldsOf(phase)) {
    const Expr term = substitute(fold->value, {fold->range.axis}, {found.k});
    if (fold->combiner != Combiner::Sum || term.op() != Op::Multiply) return std::nullopt;
    const int side = isPackable(stage, term.operand(0)) ? 0 : 1;
    const Expr &weight = term.operand(side), &vector = term.operand(1 - side);
    const auto isAllowed = [&](const Expr& position) {
      return std::ranges::count(allowed, position) > 0;
    };
    if (!isPackable(stage, weight) || !std::ranges::all_of(collect(weight, Op::Axis), isAllowed) ||
        vector.op() != Op::Variable || isTile(vector) || vector.id() == 0 ||
        vector.operand(0) != found.k || (found.vector > 0 && found.vector != vector.id())) {
      return std::nullopt;
    }
    found.vector = vector.id();
    found.weights.push_back(weight);
  }
  return found;
}

/// Whether a block needs only its own points' elements of the locals, but for the vectors. Each of
/// those is written whole, in one place, and only one phase's Folds read it.
bool keepsToItsPoints(const Routine& routine, const Recurrence& recurrence) {
  bool keeps = true;
  std::map<int, int> writers, readers;
  for (const auto& [phase, matmuls] : recurrence.matmuls) ++readers[matmuls.vector];
  forEachStep(routine.body, [&](const Routine::Step& step) {
    const auto* phase = std::get_if<Phase>(&step.kind());
    if (!phase) return;
    const auto isOwn = [&](const Expr& it) { return it.operand(0) == phase->range.axis; };
    for (const Routine::Step& inner : std::span(phase->body).subspan(foldsOf(*phase).size())) {
      const auto& [element, value, mask] = std::get<Routine::Store>(inner.kind());
      for (const Expr& it : nodesOf({element.operand(0), value, mask}, Op::Variable))
        keeps &= isTile(it) || (it.id() > 0 && !recurrence.isVector(it.id()) && isOwn(it));
      keeps &= element.id() == 0 || isOwn(element);
      if (recurrence.isVector(element.id())) writers[element.id()] += isTrue(mask) ? 1 : 2;
    }
  });
  return keeps && writers == readers && readers.size() == recurrence.matmuls.size();
}

}  // namespace

Expr weightOfFold(const Matmuls& matmuls, const Point& point, const Expr& fold) {
  Expr weight = point.orZero(matmuls.weights[0]);
  for (size_t next = 1; next < matmuls.weights.size(); ++next)
    weight = where(equal(fold, next), point.orZero(matmuls.weights[next]), weight);
  return weight;
}

std::optional<Recurrence> asRecurrence(const Stage& stage, const Routine& routine) {
  Recurrence found;
  bool fits = !routine.tasks.empty() && routine.storesOnce;
  forEachStep(routine.body, [&](const Routine::Step& step) {
    const Routine::Range* range = rangeOf(step);
    fits &= !std::holds_alternative<Routine::When>(step.kind()) &&
            (!range || range->count == range->axis.extent());
    if (!fits || !range || std::holds_alternative<Routine::Loop>(step.kind())) return;
    if (found.points == 0) found.points = range->count.integer().value_or(0);
    fits = found.points > 0 && range->count == found.points;
    const auto* phase = std::get_if<Phase>(&step.kind());
    if (!fits || !phase || foldsOf(*phase).empty()) return;
    const auto matmuls = matmulsOf(stage, routine, *phase);
    fits = matmuls.has_value();
    if (fits) found.matmuls[range->axis.id()] = *matmuls;
    found.folds += static_cast<int>(foldsOf(*phase).size());
  });
  fits =
      fits && found.folds > 0 && found.folds <= mostPipelines && keepsToItsPoints(routine, found);
  return fits ? std::optional(found) : std::nullopt;
}

}  // namespace smalti::internal::codegen
