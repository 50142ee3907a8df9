#include "engine/compiler/service/outline_kernel.h"

#include "codegen/templates/common/decode_attention.h"
#include "ops/expr/expr_queries.h"
#include "ops/graph/routine.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

Expr mostReads(const Stage& stage) {
  if (const auto* reductions = std::get_if<Reductions>(&stage.anchor))
    return countOf(stage.axes) * countOf(reductions->inner);
  return stage.is<Pointwise>() ? countOf(stage.axes) : Expr(Bounds::unbounded);
}

void summarise(const Stage& stage, KernelOutline& outline) {
  const auto add = [&](const std::string& text, const Exprs& sizes) {
    outline.summary += text;
    outline.sizes.insert(outline.sizes.end(), sizes.begin(), sizes.end());
  };
  const auto addList = [&](const std::string& name, const Exprs& sizes) {
    add(name + "=[" + listed(sizes, ",", [](const Expr&) { return "#"; }) + "]", sizes);
  };
  const std::string type(nameOf(stage.operandType));
  std::visit(
      Overloaded{
          [&](const Pointwise&) { addList("Pointwise axes", extentsOf(stage.axes)); },
          [&](const Reductions& it) {
            add("Reductions rows=# length=# steps=#",
                {countOf(stage.axes), countOf(it.inner), it.steps.size()});
          },
          [&](const Contract& it) {
            add("Contract " + type + " batch=# M=# N=# K=#",
                {countOf(it.batch), countOf(it.m), countOf(it.n), countOf(it.k)});
          },
          [&](const Conv& it) {
            add("Conv " + type + " batch=# channels=# features=# groups=#",
                {it.batch.extent(), it.channel.extent(), it.feature.extent(), it.groups});
            addList(" pixels", extentsOf(mapped(it.windows, &Window::output)));
            addList(" taps", extentsOf(mapped(it.windows, &Window::tap)));
            addList(" strides", mapped(it.windows, [](const Window& w) { return Expr(w.stride); }));
          },
          [&](const RoutineCall& it) { add("Routine tasks=#", {countOf(it.routine().tasks)}); },
          [&](const Attention& it) {
            add("Attention " + type + " batch=# queries=# keys=# depth=# features=#",
                {countOf(it.batch), it.query.extent(), it.key.extent(), it.depth.extent(),
                 it.feature.extent()});
            if (const Expr cached = cachedKeysOf(it); cached != it.key.extent())
              add(" cached=#", {cached});
          }},
      stage.anchor);
}

}  // namespace

bool multiplies(const Stage& stage) { return !stage.is<Pointwise>() && !stage.is<Reductions>(); }

KernelOutline outlineOf(const Kernel& kernel) {
  const Stage& main = kernel.mainStage();
  const auto* call = std::get_if<RoutineCall>(&main.anchor);
  KernelOutline outline{.mostReads = mostReads(main),
                        .operations = arithmeticOf(kernel),
                        .localBytes = 0,
                        .operandType = main.operandType,
                        .multiplies = multiplies(main),
                        .overwrites = call != nullptr && call->callee->leavesGaps,
                        .origins = kernel.origins};
  for (size_t i = 0; call != nullptr && i < call->routine().locals.size(); ++i) {
    const auto& [type, shape] = call->routine().locals[i];
    outline.localBytes = outline.localBytes + product(shape) * bytesOf(type);
  }
  for (int i = 0; i < std::ssize(kernel.buffers()); ++i) {
    const Buffer& it = kernel.buffers()[i];
    if (!it.onChip)
      outline.buffers.push_back({it.value, it.type, it.elements, it.constant, kernel.stores(i)});
  }
  for (const Stage& stage : kernel.stages) {
    if (!outline.summary.empty()) outline.summary += " + ";
    summarise(stage, outline);
  }
  outline.summary += fmt::format(" buffers={}", kernel.buffers().size());
  return outline;
}

Fusion outlineOf(const FusedModel& model) {
  Fusion fusion{.values = model.graph.values.size(), .refusals = model.refusals};
  for (const auto* ports : {&model.graph.inputs, &model.graph.outputs}) {
    for (const Port& port : *ports) fusion.ports.push_back(port.value);
  }
  for (const Kernel& kernel : model.kernels) fusion.kernels.push_back(outlineOf(kernel));
  return fusion;
}

}  // namespace smalti::internal::engine
