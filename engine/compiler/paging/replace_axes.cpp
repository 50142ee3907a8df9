#include "engine/compiler/paging/replace_axes.h"

#include "ops/expr/expr_queries.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::engine {
namespace {

/// Calls `visitor` on each axis to which a primitive gives a role.
void forEachRole(Definition& definition, const std::function<void(Expr&)>& visitor) {
  const auto each = [&](std::initializer_list<Exprs*> lists, std::initializer_list<Expr*> axes) {
    for (Exprs* list : lists) {
      for (Expr& position : *list) visitor(position);
    }
    for (Expr* position : axes) visitor(*position);
  };
  std::visit(
      Overloaded{
          [&](Reduce& it) { each({&it.inner}, {}); },
          [&](Contract& it) { each({&it.batch, &it.m, &it.n, &it.k}, {}); },
          [&](Attention& it) { each({&it.batch}, {&it.query, &it.feature, &it.key, &it.depth}); },
          [&](Scan& it) { visitor(it.along); },
          [&](Sort& it) { visitor(it.candidate); },
          [&](Scatter& it) { each({&it.batch, &it.slice}, {&it.update}); },
          [](Conv&) { internalError("the axes of a Conv cannot be replaced"); },
          [](RoutineCall&) { internalError("the axes of a Routine cannot be replaced"); },
          [](auto&) {},
      },
      definition);
}

}  // namespace

void replaceAxes(Value& value, const std::function<Expr(const Expr&)>& rule, Exprs from, Exprs to) {
  const Exprs outer = axesOf(value.shape);
  for (const Expr& position : joined({outer, innerAxesOf(value.definition)})) {
    from.push_back(position);
    to.push_back(rule(position));
  }
  forEachBody(value.definition, [&](Expr& body) { body = substitute(body, from, to); });
  forEachRole(value.definition, [&](Expr& position) { position = rule(position); });
  value.shape = extentsOf(mapped(outer, rule));
}

void replaceSymbols(Value& value, const Exprs& symbols, const Exprs& sizes) {
  const auto resized = [&](const Expr& position) {
    return axis(position.id(), substitute(position.extent(), symbols, sizes));
  };
  replaceAxes(value, resized, symbols, sizes);
}

}  // namespace smalti::internal::engine
