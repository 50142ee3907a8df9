#include "codegen/templates/common/tiled_routine.h"

#include <algorithm>
#include <cctype>

#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::codegen {
namespace {

/// An identifier, whatever the operator is called.
std::string nameOf(const Callee& callee, const Routine& routine, std::string_view schedule) {
  constexpr size_t longest = 64;
  std::string name = "custom_" + callee.name.substr(0, longest);
  for (const int64_t choice : routine.choices) name += fmt::format("_{}", choice);
  std::replace_if(
      name.begin(), name.end(), [](unsigned char c) { return c > 'z' || !std::isalnum(c); }, '_');
  return name.append(schedule);
}

/// `expr` with `from` replaced by `to`. Its own loads are masked by `valid`; those that come in
/// with `to` are left as they are, so that an index loaded once for a row stays that.
Expr placed(const Expr& expr, Exprs from, Exprs to, const Expr& valid) {
  from.push_back(variable(Routine::firstId - 1, ElementType::Bool));
  to.push_back(valid);
  return substitute(guard(expr, from.back()), from, to);
}

/// The routine's tile axes, with those along which its arrays are contiguous last.
Exprs axesByLocality(const Routine& routine) {
  std::unordered_map<Expr, int> votes;
  const auto vote = [&](std::span<const Expr> indices) {
    if (indices.empty()) return;
    for (const Expr& position : axesIn({indices.back()}, routine.axes)) {
      votes[position] += strideOf(indices.back(), position) == Expr(1);
    }
  };
  forEachStep(routine.body, [&](const Routine::Step& step) {
    if (const auto* store = std::get_if<Routine::Store>(&step.kind()))
      vote(store->element.indices());
    for (const Expr& read : nodesOf(readsOf(step), Op::Load)) vote(read.indices());
  });
  Exprs axes = routine.axes;
  std::ranges::stable_sort(axes, {}, [&](const Expr& position) { return votes[position]; });
  return axes;
}

}  // namespace

RoutineWriter::RoutineWriter(const Problem& problem, const Routine& routine,
                             std::string_view schedule, BlockConfig config)
    : problem_(problem),
      call_(std::get<RoutineCall>(problem.stage.anchor)),
      routine_(routine),
      axes_(axesByLocality(routine)),
      b_(problem.stage, nameOf(*call_.callee, routine, schedule), config) {
  const Exprs task = b_.tasks(extentsOf(routine.tasks));
  for (size_t dimension = 0; dimension < task.size(); ++dimension) {
    bindings_[routine.tasks[dimension]] = task[dimension];
  }
}

Program RoutineWriter::finish() {
  write(routine_.body);
  return b_.finish(problem_.sizes);
}

Expr RoutineWriter::here(const Expr& expr) {
  return rewrite(expr, [&](const Expr& node) {
    const bool hasId = node.op() == Op::Axis || node.op() == Op::Variable || node.op() == Op::Load;
    if (!hasId || node.id() < Routine::firstId) return node;
    if (node.op() == Op::Axis) return bindings_.at(node);
    if (node.op() == Op::Variable) return read(node);
    const int operand = node.id() - Routine::firstId;
    const Expr& source = call_.operands[operand];
    const Expr element = placed(source, ops::axesOf(call_.callee->operands[operand].shape),
                                indicesOf(node), node.mask());
    return source.op() == Op::Load ? element
                                   : where(node.mask(), element, integerConstant(node.type(), 0));
  });
}

void RoutineWriter::write(const Routine::Steps& steps) {
  const Overloaded writeStep{
      [](const Routine::Phase&) { internalError("a phase among tile steps"); },
      [&](const auto& kind) { write(kind); }};
  for (const auto& step : steps) std::visit(writeStep, step.kind());
}

void RoutineWriter::write(const Routine::Store& store) {
  const auto& outputs = call_.callee->outputs;
  const Expr result = variable(1 + store.element.id(), outputs[store.element.id()].type);
  Exprs from = ops::axesOf(outputs[store.element.id()].shape), to;
  for (const Expr& index : store.element.indices()) to.push_back(here(index));
  from.push_back(result);
  to.push_back(here(store.value));
  const Expr valid = here(store.mask);
  for (const Output& output : problem_.stage.outputs) {
    if (outputs.size() > 1 && output.value != result) continue;
    b_.store(output.buffer, placed(output.offset, from, to, valid),
             placed(output.value, from, to, valid), valid);
  }
}

void RoutineWriter::write(const Routine::Loop& loop) {
  b_.loop(here(loop.range.count), [&](const Expr& counter) {
    bindings_[loop.range.axis] = counter;
    write(loop.body);
  });
}

void RoutineWriter::write(const Routine::When& when) {
  b_.when(here(when.condition), [&] { write(when.body); });
}

/// One for each of the user's choices that fits the target.
Candidates tiledRoutineCandidates(const Problem& problem) {
  Candidates found;
  std::string refusal;
  for (const Routine& routine : std::get<RoutineCall>(problem.stage.anchor).callee->routines) {
    auto written =
        problem.target.isGpu() ? writeForGpu(problem, routine) : writeForCpu(problem, routine);
    if (auto* program = std::get_if<Program>(&written)) {
      found.push_back([program = std::move(*program)] { return program; });
    } else {
      refusal = std::get<Refusal>(written).reason;
    }
  }
  if (found.empty())
    unsupported("its tiles are too large for {}: {}", problem.target.processor, refusal);
  return found;
}

}  // namespace smalti::internal::codegen
