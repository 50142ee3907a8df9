#pragma once

// Writing and walking a Recurrence. This one finds the running maximum of each row's partial sums:
//
//   RecurrenceBuilder r(Float32, {rows});
//   RecurrenceArray state = r.local(Float32, 2);
//   r.phase(2, [&](const Expr& k) { r.write(state[k], 0); });
//   r.loop(length, [&](const Expr& step) {
//     r.once([&] {
//       Expr sum = state[0] + x({r.task(0), step}), peak = maximum(state[1], sum);
//       r.write(state[0], sum);
//       r.write(state[1], peak);
//       r.write(r.result()[r.task(0) * length + step], peak);
//     });
//   });
//   builder.add(Float32, {rows, length}, r.finish());

#include <functional>
#include <string>

#include "ops/graph/primitives.h"

namespace smalti::internal::inline ops {

/// One of a Recurrence's arrays.
struct RecurrenceArray {
  int id;
  ElementType type;
  Expr operator[](const Expr& offset) const { return variable(id, type, {offset}); }
};

class RecurrenceBuilder {
 public:
  /// A number of positions, and a bound on it over symbols alone.
  struct Count {
    Expr actual, most;
    Count(Expr actual, Expr most) : actual(std::move(actual)), most(std::move(most)) {}
    template <std::convertible_to<Expr> Size>
    Count(const Size& size) : actual(size), most(size) {}
  };
  using Body = std::function<void(const Expr& position)>;

  RecurrenceBuilder(ElementType type, const Shape& tasks);

  const Exprs& tasks() const { return recurrence_.tasks; }
  const Expr& task(int dimension) const { return recurrence_.tasks[dimension]; }
  RecurrenceArray result() const { return {0, type_}; }
  RecurrenceArray local(ElementType type, const Expr& elements);

  void loop(const Count& count, const Body& body);
  void when(const Expr& condition, const std::function<void()>& body);
  /// `body` calls total() at most once, and write().
  void phase(const Count& count, const Body& body);
  /// A phase of one point.
  void once(const std::function<void()>& body);

  Expr total(Combiner combiner, const Count& count, const std::function<Expr(const Expr&)>& term);
  /// `value` is cast to the type of `element`.
  void write(const Expr& element, const Expr& value, const Expr& mask = boolean(true));

  Recurrence finish() { return std::move(recurrence_); }

 private:
  Recurrence::Range rangeOf(const Count& count);

  ElementType type_;
  Recurrence recurrence_;
  Recurrence::Step phase_;
  int nextAxis_;
};

/// The expressions of all the steps.
std::vector<Expr*> bodiesOf(Recurrence& recurrence);

/// Indented lines, each of which starts with a line break.
std::string toString(const Recurrence& recurrence);

}  // namespace smalti::internal::inline ops
