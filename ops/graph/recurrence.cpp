#include "ops/graph/recurrence.h"

#include <utility>

#include "ops/expr/index_algebra.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

using Step = Recurrence::Step;

void addBodies(std::vector<Step>& steps, std::vector<Expr*>& bodies) {
  for (Step& step : steps) {
    bodies.push_back(&step.range.count);
    if (step.total) bodies.insert(bodies.end(), {&step.total->terms.count, &step.total->term});
    for (Recurrence::Write& write : step.writes)
      bodies.insert(bodies.end(), {&write.element, &write.value, &write.mask});
    addBodies(step.body, bodies);
  }
}

std::string describe(const Recurrence::Range& range) {
  return fmt::format("{}<{}", toString(range.axis), toString(range.count));
}

std::string describe(const std::vector<Step>& steps, const std::string& margin) {
  constexpr const char* names[] = {"sum", "product", "minimum", "maximum"};
  std::string text;
  for (const Step& step : steps) {
    text += margin + (step.body.empty() ? "phase " : "loop ") + describe(step.range);
    if (const auto& total = step.total) {
      text +=
          fmt::format("{}  v0 = {} over {} of {}", margin, names[static_cast<int>(total->combiner)],
                      describe(total->terms), toString(total->term));
    }
    for (const auto& [element, value, mask] : step.writes) {
      text += fmt::format("{}  {} = {}{}", margin, toString(element), toString(value),
                          isTrue(mask) ? "" : " if " + toString(mask));
    }
    text += describe(step.body, margin + "  ");
  }
  return text;
}

}  // namespace

RecurrenceBuilder::RecurrenceBuilder(ElementType type, const Shape& tasks)
    : type_(type), recurrence_{axesOf(tasks)}, nextAxis_(static_cast<int>(tasks.size())) {}

RecurrenceArray RecurrenceBuilder::local(ElementType type, const Expr& elements) {
  recurrence_.locals.push_back({computeType(type), elements});
  return {static_cast<int>(recurrence_.locals.size()), type};
}

Recurrence::Range RecurrenceBuilder::rangeOf(const Count& count) {
  return {axis(nextAxis_++, count.most), count.actual};
}

void RecurrenceBuilder::loop(const Count& count, const Body& body) {
  Step step{rangeOf(count)};
  std::vector<Step> outer = std::exchange(recurrence_.steps, {});
  body(step.range.axis);
  step.body = std::exchange(recurrence_.steps, std::move(outer));
  recurrence_.steps.push_back(std::move(step));
}

void RecurrenceBuilder::when(const Expr& condition, const std::function<void()>& body) {
  loop({where(condition, 1, 0), 1}, [&](const Expr&) { body(); });
}

void RecurrenceBuilder::phase(const Count& count, const Body& body) {
  const Recurrence::Range range = rangeOf(count);
  phase_ = {range};
  body(range.axis);
  recurrence_.steps.push_back(std::move(phase_));
}

void RecurrenceBuilder::once(const std::function<void()>& body) {
  phase(1, [&](const Expr&) { body(); });
}

Expr RecurrenceBuilder::total(Combiner combiner, const Count& count,
                              const std::function<Expr(const Expr&)>& term) {
  SMALTI_CHECK(!phase_.total);
  const Recurrence::Range terms = rangeOf(count);
  const Expr body = term(terms.axis);
  phase_.total = {combiner, terms, body};
  return variable(0, body.type());
}

void RecurrenceBuilder::write(const Expr& element, const Expr& value, const Expr& mask) {
  phase_.writes.push_back({element, cast(value, element.type()), mask});
}

std::vector<Expr*> bodiesOf(Recurrence& recurrence) {
  std::vector<Expr*> bodies;
  addBodies(recurrence.steps, bodies);
  return bodies;
}

std::string toString(const Recurrence& recurrence) {
  const std::string margin = "\n    ";
  std::string text = margin + "tasks " + toString(extentsOf(recurrence.tasks));
  int id = 0;
  for (const auto& [type, elements] : recurrence.locals)
    text += fmt::format("{}local v{}: {}[{}]", margin, ++id, nameOf(type), toString(elements));
  return text + describe(recurrence.steps, margin);
}

}  // namespace smalti::internal::inline ops
