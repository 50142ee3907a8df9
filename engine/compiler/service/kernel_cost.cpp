#include "engine/compiler/service/kernel_cost.h"

#include <algorithm>

#include "engine/support/text.h"
#include "ops/graph/custom.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

int64_t pointsOf(const Exprs& axes, const SymbolValues& symbols) {
  return evaluate(product(extentsOf(axes)), symbols);
}

/// The most elements that a kernel can read from one buffer: a gather reads little of its table.
int64_t mostReads(const Kernel& kernel, const SymbolValues& symbols) {
  if (const auto* reductions = std::get_if<Reductions>(&kernel.anchor)) {
    return pointsOf(kernel.axes, symbols) * pointsOf(reductions->inner, symbols);
  }
  return std::holds_alternative<Pointwise>(kernel.anchor) ? pointsOf(kernel.axes, symbols)
                                                          : Bounds::unbounded;
}

std::string summaryOf(const Conv& conv, const SymbolValues& symbols) {
  const auto size = [&](const Expr& axis) { return evaluate(axis.extent(), symbols); };
  std::vector<int64_t> outputs, taps, strides;
  for (const Window& window : conv.windows) {
    outputs.push_back(size(window.output));
    taps.push_back(size(window.tap));
    strides.push_back(window.stride);
  }
  return fmt::format("batch={} channels={} features={} groups={} pixels={} taps={} strides={}",
                     size(conv.batch), size(conv.channel), size(conv.feature), conv.groups,
                     listOf(outputs), listOf(taps), listOf(strides));
}

}  // namespace

KernelCost costOf(const Kernel& kernel, const SymbolValues& symbols) {
  const int64_t most = mostReads(kernel, symbols);
  int64_t bytes = 0;
  for (int position = 0; position < kernel.buffers.size(); ++position) {
    const Buffer& buffer = kernel.buffers[position];
    if (isOnChip(kernel, position)) continue;
    bytes += std::min(evaluate(buffer.elements, symbols), most) * bytesOf(buffer.type);
  }
  return {evaluate(arithmeticOf(kernel), symbols), bytes};
}

std::string summaryOf(const Kernel& kernel, const SymbolValues& symbols) {
  const auto points = [&](const Exprs& axes) { return pointsOf(axes, symbols); };
  const std::string_view type = nameOf(kernel.operandType);
  const std::string anchor = std::visit(
      Overloaded{[&](const Pointwise&) {
                   return "Pointwise axes=" + listOf(evaluate(extentsOf(kernel.axes), symbols));
                 },
                 [&](const Reductions& reductions) {
                   return fmt::format("Reductions rows={} length={} steps={}", points(kernel.axes),
                                      points(reductions.inner), reductions.steps.size());
                 },
                 [&](const Contract& contract) {
                   return fmt::format("Contract {} batch={} rows={} columns={} depth={}", type,
                                      points(contract.batch), points(contract.rows),
                                      points(contract.columns), points(contract.depth));
                 },
                 [&](const Conv& conv) {
                   return fmt::format("Conv {} {}", type, summaryOf(conv, symbols));
                 },
                 [&](const Recurrence& recurrence) {
                   return fmt::format("Recurrence tasks={}", points(recurrence.tasks));
                 },
                 [&](const Custom& custom) {
                   return fmt::format("Custom tasks={}", points(custom.call->routines[0].tasks));
                 },
                 [&](const Attention& attention) {
                   return fmt::format(
                       "Attention {} batch={} queries={} keys={} depth={} features={}", type,
                       points(attention.batch), points({attention.query}), points({attention.key}),
                       points({attention.depth}), points({attention.feature}));
                 }},
      kernel.anchor);
  const std::string sequel =
      kernel.sequel ? fmt::format(" then={}", points({kernel.sequel->column})) : "";
  return fmt::format("{}{} buffers={} outputs={}", anchor, sequel, kernel.buffers.size(),
                     kernel.outputs.size());
}

std::string originsOf(const Kernel& kernel) {
  constexpr size_t mostNamed = 8;
  const std::span<const std::string> origins = kernel.origins;
  if (origins.size() <= mostNamed) return join(origins);
  return fmt::format("{} and {} more", join(origins.first(mostNamed)), origins.size() - mostNamed);
}

bool stores(const Kernel& kernel, int position) {
  return std::any_of(kernel.outputs.begin(), kernel.outputs.end(),
                     [&](const Output& output) { return output.buffer == position; });
}

}  // namespace smalti::internal::engine
