#include "engine/compiler/service/kernel_cost.h"

#include <algorithm>

#include "engine/support/text.h"
#include "ops/expr/expr_queries.h"
#include "ops/graph/routine.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// The most elements that a kernel can read from one buffer: a gather reads little of its table.
int64_t mostReads(const Kernel& kernel, const SymbolValues& symbols) {
  const Stage& stage = kernel.mainStage();
  if (const auto* reductions = std::get_if<Reductions>(&stage.anchor))
    return evaluate(countOf(stage.axes) * countOf(reductions->inner), symbols);
  return stage.is<Pointwise>() ? evaluate(countOf(stage.axes), symbols) : Bounds::unbounded;
}

std::string summaryOf(const Conv& conv, const SymbolValues& symbols) {
  const auto size = [&](const Expr& axis) { return evaluate(axis.extent(), symbols); };
  const auto sizes = [&](Expr Window::* axis) {
    return listOf(mapped(mapped(conv.windows, axis), size));
  };
  return fmt::format("batch={} channels={} features={} groups={} pixels={} taps={} strides={}",
                     size(conv.batch), size(conv.channel), size(conv.feature), conv.groups,
                     sizes(&Window::output), sizes(&Window::tap),
                     listOf(mapped(conv.windows, &Window::stride)));
}

std::string summaryOf(const Stage& stage, const SymbolValues& symbols) {
  const auto points = [&](const Exprs& axes) { return evaluate(countOf(axes), symbols); };
  const std::string_view type = nameOf(stage.operandType);
  return std::visit(
      Overloaded{[&](const Pointwise&) {
                   return "Pointwise axes=" + listOf(evaluate(extentsOf(stage.axes), symbols));
                 },
                 [&](const Reductions& reductions) {
                   return fmt::format("Reductions rows={} length={} steps={}", points(stage.axes),
                                      points(reductions.inner), reductions.steps.size());
                 },
                 [&](const Contract& contract) {
                   return fmt::format("Contract {} batch={} M={} N={} K={}", type,
                                      points(contract.batch), points(contract.m),
                                      points(contract.n), points(contract.k));
                 },
                 [&](const Conv& conv) {
                   return fmt::format("Conv {} {}", type, summaryOf(conv, symbols));
                 },
                 [&](const RoutineCall& call) {
                   return fmt::format("Routine tasks={}", points(call.routine().tasks));
                 },
                 [&](const Attention& attention) {
                   return fmt::format(
                       "Attention {} batch={} queries={} keys={} depth={} features={}", type,
                       points(attention.batch), points({attention.query}), points({attention.key}),
                       points({attention.depth}), points({attention.feature}));
                 }},
      stage.anchor);
}

}  // namespace

bool multiplies(const Stage& stage) { return !stage.is<Pointwise>() && !stage.is<Reductions>(); }

KernelCost costOf(const Kernel& kernel, const SymbolValues& symbols) {
  const int64_t most = mostReads(kernel, symbols);
  int64_t bytes = 0;
  for (const Buffer& buffer : kernel.buffers()) {
    if (buffer.onChip) continue;
    bytes += std::min(evaluate(buffer.elements, symbols), most) * bytesOf(buffer.type);
  }
  return {evaluate(arithmeticOf(kernel), symbols), bytes};
}

std::string summaryOf(const Kernel& kernel, const SymbolValues& symbols) {
  std::vector<std::string> stages;
  for (const Stage& stage : kernel.stages) stages.push_back(summaryOf(stage, symbols));
  return fmt::format("{} buffers={}", join(stages, " + "), kernel.buffers().size());
}

std::string originsOf(const Kernel& kernel) {
  constexpr size_t mostNamed = 8;
  const std::span<const std::string> origins = kernel.origins;
  if (origins.size() <= mostNamed) return join(origins);
  return fmt::format("{} and {} more", join(origins.first(mostNamed)), origins.size() - mostNamed);
}

}  // namespace smalti::internal::engine
