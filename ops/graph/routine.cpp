#include "ops/graph/routine.h"

#include <algorithm>
#include <unordered_map>

#include "ops/expr/expr_queries.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::inline ops {
namespace {

using Step = Routine::Step;
using Steps = Routine::Steps;

std::vector<Expr*> partsOf(Step& step) {
  using Parts = std::vector<Expr*>;
  return std::visit(
      Overloaded{[](Routine::Assign& it) { return Parts{&it.value}; },
                 [](Routine::Fold& it) { return Parts{&it.range.count, &it.value}; },
                 [](Routine::Dot& it) { return Parts{&it.left, &it.right}; },
                 [](Routine::Store& it) { return Parts{&it.element, &it.value, &it.mask}; },
                 [](Routine::Phase& it) { return Parts{&it.range.count}; },
                 [](Routine::Loop& it) { return Parts{&it.range.count}; },
                 [](Routine::When& it) { return Parts{&it.condition}; }},
      step.kind());
}

Steps* nestedIn(Step& step) { return const_cast<Steps*>(bodyOf(step)); }

/// When each tile is written and read, with the steps numbered in order.
class Lifetimes {
 public:
  struct Life {
    std::vector<int> writes;
    int reads = 0;
    /// The last step that needs the value of the first write. A read inside a later loop needs it
    /// until that loop has ended.
    int end = 0;
  };

  explicit Lifetimes(const Steps& steps) { visit(steps); }
  const Life& of(const Expr& tile) const { return lives_.at(tile); }

 private:
  struct OpenLoop {
    int start;
    std::vector<Life*> neededThroughout;
  };

  void visit(const Steps& steps) {
    for (const Step& step : steps) {
      ++now_;
      forEachNode(readsOf(step), [&](const Expr& node) {
        if (isTile(node)) read(lives_.at(node));
      });
      if (const Expr tile = tileOf(step); tile.defined()) lives_[tile].writes.push_back(now_);
      const bool repeats = std::holds_alternative<Routine::Loop>(step.kind());
      if (repeats) loops_.push_back({now_});
      if (const Steps* body = bodyOf(step)) visit(*body);
      if (!repeats) continue;
      ++now_;
      for (Life* life : loops_.back().neededThroughout) life->end = now_;
      loops_.pop_back();
    }
  }

  void read(Life& life) {
    ++life.reads;
    life.end = now_;
    for (OpenLoop& loop : loops_) {
      if (loop.start > life.writes[0]) loop.neededThroughout.push_back(&life);
    }
  }

  std::unordered_map<Expr, Life> lives_;
  std::vector<OpenLoop> loops_;
  int now_ = 0;
};

void dropCopies(Steps& steps, const Lifetimes& lifetimes, std::unordered_map<Expr, Expr>& sources) {
  const auto isNeedless = [&](const Step& step) {
    const auto* copy = std::get_if<Routine::Assign>(&step.kind());
    if (!copy || !isTile(copy->value) || copy->value.operands() != copy->tile.operands())
      return false;
    const Lifetimes::Life& life = lifetimes.of(copy->tile);
    const auto intervenes = [&](int write) { return write > life.writes[0] && write < life.end; };
    return life.writes.size() == 1 &&
           std::ranges::none_of(lifetimes.of(copy->value).writes, intervenes);
  };
  Steps kept;
  for (Step& step : steps) {
    for (Expr* part : partsOf(step)) {
      *part = rewrite(*part, [&](const Expr& node) {
        const auto source = sources.find(node);
        return source == sources.end() ? node : source->second;
      });
    }
    if (Steps* body = nestedIn(step)) dropCopies(*body, lifetimes, sources);
    if (isNeedless(step)) {
      sources[tileOf(step)] = readsOf(step)[0];
    } else {
      kept.push_back(std::move(step));
    }
  }
  steps = std::move(kept);
}

void accumulateDots(Steps& steps, const Lifetimes& lifetimes) {
  for (size_t position = 0; position < steps.size(); ++position) {
    if (Steps* body = nestedIn(steps[position])) accumulateDots(*body, lifetimes);
    if (position + 1 == steps.size()) break;
    const auto* first = std::get_if<Routine::Dot>(&steps[position].kind());
    const auto* second = std::get_if<Routine::Assign>(&steps[position + 1].kind());
    if (!first || !second || first->accumulates || second->value.op() != Op::Add) continue;
    Routine::Dot dot = *first;
    const auto [total, sum] = *second;
    const Expr rest = sum.operand(sum.operand(0) == dot.tile ? 1 : 0);
    if (contains(rest, dot.tile) || (sum.operand(0) != dot.tile && sum.operand(1) != dot.tile) ||
        lifetimes.of(dot.tile).reads > 1 || total.operands() != dot.tile.operands() ||
        contains(dot.left, total) || contains(dot.right, total)) {
      continue;
    }
    dot.tile = total;
    dot.accumulates = true;
    steps[position] = Routine::Assign{total, rest};
    steps[position + 1] = dot;
    if (rest == total) steps.erase(steps.begin() + std::ptrdiff_t(position));
  }
}

/// A bound on a count that depends on the state says little, so that is taken as one. A count that
/// depends on a position is taken at the middle one.
Expr typicalCountOf(const Routine::Range& range) {
  if (has(range.count, Op::Variable)) return 1;
  Expr count = range.axis.extent();
  for (Exprs axes; !(axes = collect(count, Op::Axis)).empty();)
    count = substitute(count, {axes[0]}, {axes[0].extent() / 2});
  return count;
}

Expr arithmeticOf(const Routine& routine, const Steps& steps) {
  Expr sum = 0;
  for (const Step& step : steps) {
    const Steps* body = bodyOf(step);
    const Routine::Range* range = rangeOf(step);
    Expr each = body ? arithmeticOf(routine, *body) : countOf(axesIn(readsOf(step), routine.axes));
    if (std::holds_alternative<Routine::Dot>(step.kind())) each = each * 2;
    // The terms of a phase's Fold are usually multiply-adds.
    if (range && std::ranges::count(routine.axes, range->axis) == 0)
      each = each * typicalCountOf(*range) * (body ? 1 : 2);
    sum = sum + each;
  }
  return sum;
}

/// Whether `index` takes every value below `size`, as `task * 64 + lane` does: its axes are the
/// digits of a number, each with a stride no larger than what the lower ones count to.
bool countsUpTo(Expr index, const Expr& size) {
  Expr reach = 1;
  while (index != 0) {
    const Exprs digits = collect(index, Op::Axis);
    const auto next = std::ranges::find_if(digits, [&](const Expr& digit) {
      const auto stride = strideOf(index, digit);
      return stride && collect(*stride, Op::Axis).empty() &&
             isTrue((*stride > 0) & (*stride <= reach));
    });
    if (next == digits.end()) return false;
    const Expr stride = *strideOf(index, *next);
    index = index - *next * stride;
    // The algebra cannot tell that ceilDivide(size, 64) * 64 >= size.
    if (index == 0 && isTrue(next->extent() >= ceilDivide(size, stride))) return true;
    reach = reach + (next->extent() - 1) * stride;
  }
  return isTrue(reach >= size);
}

/// With its ids counted from zero, and its arrays and operands by name.
std::string spell(const Expr& expr) {
  constexpr int firstId = Routine::firstId, firstArray = 2 * firstId;
  const std::function<Expr(const Expr&)> renumber = [&](const Expr& node) {
    if (isTile(node)) return variable(node.id() - firstId, node.type(), node.operands());
    if (node.op() == Op::Variable)
      return load(firstArray + node.id(), node.type(), node.operands());
    if (node.op() != Op::Axis || node.id() < firstId) return node;
    return axis(node.id() - firstId, rewrite(node.extent(), renumber));
  };
  return toString(rewrite(expr, renumber), [](int id) {
    constexpr const char* kinds[] = {"%", "operand", "array"};
    return fmt::format("{}{}", kinds[id / firstId], id % firstId);
  });
}

std::string spell(const Routine::Range& range) {
  return spell(range.axis) + "<" + spell(range.count);
}

std::string spell(const Exprs& axes) {
  const auto asRange = [](const Expr& it) { return spell(Routine::Range{it, it.extent()}); };
  return "[" + listed(axes, ",", asRange) + "]";
}

std::string lineOf(const Step& step) {
  constexpr const char* combiners[] = {"Sum", "Product", "Minimum", "Maximum"};
  return std::visit(
      Overloaded{[](const Routine::Assign& it) { return spell(it.tile) + " = " + spell(it.value); },
                 [&](const Routine::Fold& it) {
                   return fmt::format("{} = {} over {} of {}", spell(it.tile),
                                      combiners[static_cast<int>(it.combiner)], spell(it.range),
                                      spell(it.value));
                 },
                 [](const Routine::Dot& it) {
                   return fmt::format("{} {}= {} dot over {} of {} and {}", spell(it.tile),
                                      it.accumulates ? "+" : "", nameOf(it.operandType),
                                      spell(it.k), spell(it.left), spell(it.right));
                 },
                 [](const Routine::Store& it) {
                   return spell(it.element) + " = " + spell(it.value) +
                          (isTrue(it.mask) ? "" : " if " + spell(it.mask));
                 },
                 [](const Routine::Phase& it) { return "phase " + spell(it.range); },
                 [](const Routine::Loop& it) { return "loop " + spell(it.range); },
                 [](const Routine::When& it) { return "when " + spell(it.condition); }},
      step.kind());
}

std::string linesOf(const Steps& steps, const std::string& indent) {
  std::string text;
  for (const Step& step : steps) {
    text += indent + lineOf(step);
    if (const Steps* body = bodyOf(step)) text += linesOf(*body, indent + "  ");
  }
  return text;
}

}  // namespace

const Routine& RoutineCall::routine() const { return callee->routines.front(); }

bool RoutineCall::isBuiltIn() const { return callee->outputs.empty(); }

bool isTile(const Expr& expr) { return expr.op() == Op::Variable && expr.id() >= Routine::firstId; }

bool reachesEveryElement(const Exprs& indices, const Shape& shape, const Expr& mask) {
  if (product(shape) == 0) return true;
  Exprs used, inside;
  for (size_t dimension = 0; dimension < shape.size(); ++dimension) {
    const Expr& index = indices[dimension];
    if (containsAny(index, used) || !countsUpTo(index, shape[dimension])) return false;
    for (const Expr& digit : collect(index, Op::Axis)) used.push_back(digit);
    inside.push_back(index < shape[dimension]);
  }
  return isTrue(substitute(mask, inside, Exprs(inside.size(), boolean(true))));
}

const Steps* bodyOf(const Step& step) {
  return std::visit(
      [](const auto& kind) -> const Steps* {
        if constexpr (requires { kind.body; }) return &kind.body;
        return nullptr;
      },
      step.kind());
}

const Routine::Range* rangeOf(const Step& step) {
  return std::visit(
      [](const auto& kind) -> const Routine::Range* {
        if constexpr (requires { kind.range; }) return &kind.range;
        return nullptr;
      },
      step.kind());
}

std::vector<const Routine::Fold*> foldsOf(const Routine::Phase& phase) {
  std::vector<const Routine::Fold*> folds;
  for (const Step& step : phase.body) {
    if (const auto* fold = std::get_if<Routine::Fold>(&step.kind())) folds.push_back(fold);
  }
  return folds;
}

void forEachStep(const Steps& steps, const std::function<void(const Step&)>& visitor) {
  for (const Step& step : steps) {
    visitor(step);
    if (const Steps* body = bodyOf(step)) forEachStep(*body, visitor);
  }
}

Exprs readsOf(const Step& step) {
  return mapped(partsOf(const_cast<Step&>(step)), [](const Expr* part) { return *part; });
}

Expr tileOf(const Step& step) {
  return std::visit(
      [](const auto& kind) {
        if constexpr (requires { kind.tile; }) return kind.tile;
        return Expr();
      },
      step.kind());
}

std::vector<Expr*> bodiesOf(Routine& routine) {
  std::vector<Expr*> bodies;
  forEachStep(routine.body, [&](const Step& step) {
    std::ranges::copy(partsOf(const_cast<Step&>(step)), std::back_inserter(bodies));
  });
  return bodies;
}

void simplify(Routine& routine) {
  std::unordered_map<Expr, Expr> sources;
  dropCopies(routine.body, Lifetimes(routine.body), sources);
  accumulateDots(routine.body, Lifetimes(routine.body));
}

Expr arithmeticOf(const Routine& routine) {
  return countOf(routine.tasks) * arithmeticOf(routine, routine.body);
}

std::string toString(const Routine& routine) {
  std::string text = "\n    tasks " + spell(routine.tasks);
  if (!routine.axes.empty()) text += " tiles " + spell(routine.axes);
  for (const auto& [type, shape] : routine.locals)
    text += fmt::format(" local {}{}", nameOf(type), toString(shape));
  return text + linesOf(routine.body, "\n    ");
}

}  // namespace smalti::internal::inline ops
