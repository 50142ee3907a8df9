#include "ops/graph/routine_builder.h"

#include <utility>

#include "ops/expr/index_algebra.h"

namespace smalti::internal::inline ops {

RoutineBuilder::RoutineBuilder(ElementType type, const Shape& tasks)
    : type_(type), routine_{axesOf(tasks)}, nextAxis_(static_cast<int>(tasks.size())) {}

FlatArray RoutineBuilder::local(ElementType type, const Expr& elements) {
  routine_.locals.push_back({computeType(type), {elements}});
  return {static_cast<int>(routine_.locals.size()), type};
}

Routine::Range RoutineBuilder::newRange(const Count& count) {
  return {axis(nextAxis_++, count.most), count.actual};
}

Routine::Steps RoutineBuilder::record(const std::function<void()>& body) {
  Routine::Steps outer = std::exchange(routine_.body, {});
  body();
  return std::exchange(routine_.body, std::move(outer));
}

void RoutineBuilder::loop(const Count& count, const Body& body) {
  const Routine::Range range = newRange(count);
  routine_.body.emplace_back(Routine::Loop{range, record([&] { body(range.axis); })});
}

void RoutineBuilder::when(const Expr& condition, const std::function<void()>& body) {
  routine_.body.emplace_back(Routine::When{condition, record(body)});
}

void RoutineBuilder::phase(const Count& count, const Body& body) {
  const Routine::Range range = newRange(count);
  routine_.body.emplace_back(Routine::Phase{range, record([&] { body(range.axis); })});
}

void RoutineBuilder::once(const std::function<void()>& body) {
  phase(1, [&](const Expr&) { body(); });
}

Expr RoutineBuilder::total(Combiner combiner, const Count& count,
                           const std::function<Expr(const Expr&)>& term) {
  const Routine::Range range = newRange(count);
  const Expr value = term(range.axis);
  Expr tile = variable(Routine::firstId + range.axis.id(), value.type());
  routine_.body.emplace_back(Routine::Fold{tile, combiner, value, range});
  return tile;
}

void RoutineBuilder::write(const Expr& element, const Expr& value, const Expr& mask) {
  routine_.body.emplace_back(Routine::Store{element, cast(value, element.type()), mask});
}

RoutineCall RoutineBuilder::finish() {
  return {std::make_shared<Callee>(Callee{{std::move(routine_)}})};
}

}  // namespace smalti::internal::inline ops
