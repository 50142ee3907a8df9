#include "engine/compiler/paging/place_positions.h"

#include "ops/expr/expr_queries.h"
#include "ops/graph/routine_builder.h"
#include "ops/library/common/support.h"

namespace smalti::internal::engine {

void addPlacement(Graph& placer, const Append& append, const StateBinding& binding, ValueId fresh,
                  const Expr& start, const Expr& length) {
  const int along = append.dimension;
  const Exprs axes = axesOf(append.shape);
  const Expr& count = append.count();
  const Shape stored = inLayout(
      replaced(append.shape, along, append.hasFixedSize ? length : length + count), binding);

  // A task takes one row of one new position, and its share of the same row's zeros.
  const int innermost = binding.layout.back();
  const bool hasRows = innermost != along && !contains(start, axes[innermost]);
  const Expr width = hasRows ? append.shape[innermost] : 1;
  RoutineBuilder r(binding.type, hasRows ? replaced(append.shape, innermost, 1) : append.shape);
  const Exprs task = asIndices(r.tasks());
  const Expr first = substitute(start, axes, task);
  const Expr& step = task[along];
  const auto indicesAt = [&](const Expr& position, const Expr& column) {
    return inLayout(replaced(hasRows ? replaced(task, innermost, column) : task, along, position),
                    binding);
  };
  const auto element = [&](const Expr& position, const Expr& column) {
    return r.result()[flatten(indicesAt(position, column), stored)];
  };
  r.promiseToStoreOnce();
  r.phase(width, [&](const Expr& column) {
    r.write(element(first + step, column), placer.at(fresh, indicesAt(step, column)));
  });
  if (!append.hasFixedSize) {
    const Expr zeros = maximum(ceilDivide(length - first - step, count), 0);
    r.phase({zeros * width, length * width}, [&](const Expr& at) {
      r.write(element(first + step + (at / width + 1) * count, at % width), zeroOf(binding.type));
    });
  }
  const std::string name = fmt::format("the new positions of state {}", binding.input);
  placer.outputs.push_back({name, placer.add({binding.type, stored, r.finish(), {name}})});
}

}  // namespace smalti::internal::engine
