#pragma once

// Writing a built-in Routine. This one finds the running maximum of each row's partial sums:
//
//   RoutineBuilder r(Float32, {rows});
//   FlatArray state = r.local(Float32, 2);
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

#include "ops/graph/routine.h"

namespace smalti::internal::inline ops {

/// One of a Routine's arrays, whose elements are at row-major offsets.
struct FlatArray {
  int id;
  ElementType type;
  Expr operator[](const Expr& offset) const { return variable(id, type, {offset}); }
};

class RoutineBuilder {
 public:
  /// A number of positions, and a bound on it over symbols alone.
  struct Count {
    Expr actual, most;
    Count(Expr actual, Expr most) : actual(std::move(actual)), most(std::move(most)) {}
    template <std::convertible_to<Expr> Size>
    Count(const Size& size) : actual(size), most(size) {}
  };
  using Body = std::function<void(const Expr& position)>;

  RoutineBuilder(ElementType type, const Shape& tasks);

  const Exprs& tasks() const { return routine_.tasks; }
  const Expr& task(int dimension) const { return routine_.tasks[dimension]; }
  FlatArray result() const { return {0, type_}; }
  FlatArray local(ElementType type, const Expr& elements);

  void loop(const Count& count, const Body& body);
  void when(const Expr& condition, const std::function<void()>& body);
  /// `body` calls total() for each of its sums, and then write().
  void phase(const Count& count, const Body& body);
  /// A phase of one point.
  void once(const std::function<void()>& body);

  Expr total(Combiner combiner, const Count& count, const std::function<Expr(const Expr&)>& term);
  /// `value` is cast to the type of `element`.
  void write(const Expr& element, const Expr& value, const Expr& mask = boolean(true));

  /// See Routine::storesOnce.
  void promiseToStoreOnce() { routine_.storesOnce = true; }

  RoutineCall finish();

 private:
  Routine::Range newRange(const Count& count);
  /// The steps that `body` adds.
  Routine::Steps record(const std::function<void()>& body);

  ElementType type_;
  Routine routine_;
  int nextAxis_;
};

}  // namespace smalti::internal::inline ops
