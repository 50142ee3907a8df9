#include "codegen/kernel/kernel.h"

#include <algorithm>

#include "ops/expr/expr_walk.h"
#include "ops/expr/index_algebra.h"
#include "ops/graph/custom.h"
#include "ops/graph/recurrence.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::codegen {
namespace {

std::string rangesOf(const Exprs& axes) {
  std::string text;
  for (const Expr& position : axes) {
    text += fmt::format("{}{}<{}", text.empty() ? "" : " ", toString(position),
                        toString(position.extent()));
  }
  return "{" + text + "}";
}

/// An anchor's kind with its axes, and its expressions by name.
struct Description {
  std::string heading;
  std::vector<std::pair<std::string, Expr>> parts;
};

Description describe(const Pointwise&) { return {"pointwise"}; }

Description describe(const Reductions& reductions) {
  constexpr const char* names[] = {"sum", "product", "minimum", "maximum"};
  Description description{"reductions over " + rangesOf(reductions.inner)};
  for (const auto& step : reductions.steps) {
    description.parts.emplace_back(
        fmt::format("{} = {}", toString(step.result), names[static_cast<int>(step.combiner)]),
        step.body);
  }
  return description;
}

Description describe(const Contract& contract) {
  return {
      fmt::format("contract batch {} rows {} columns {} depth {}", rangesOf(contract.batch),
                  rangesOf(contract.rows), rangesOf(contract.columns), rangesOf(contract.depth)),
      {{"left", contract.left}, {"right", contract.right}, {"bias", contract.bias}}};
}

Description describe(const Conv& conv) {
  std::string heading = fmt::format("conv groups {} channels {}", conv.groups,
                                    rangesOf({conv.channel, conv.groupChannel}));
  for (const Window& window : conv.windows) {
    heading += fmt::format(" window {} stride {} dilation {} padding {}",
                           rangesOf({window.input, window.tap}), window.stride, window.dilation,
                           toString(window.padding));
  }
  return {heading, {{"input", conv.input}, {"weight", conv.weight}, {"bias", conv.bias}}};
}

Description describe(const Attention& attention) {
  Description description{
      fmt::format("attention query {} key {} depth {}{}", rangesOf({attention.query}),
                  rangesOf({attention.key}), rangesOf({attention.depth}),
                  attention.zeroUndefinedRows ? " zeroing undefined rows" : ""),
      {{"queries", attention.queries},
       {"keys", attention.keys},
       {"values", attention.values},
       {"score", attention.score}}};
  if (!isTrue(!attention.hidden)) description.parts.emplace_back("hidden", attention.hidden);
  return description;
}

Description describe(const Recurrence& recurrence) {
  return {"recurrence" + toString(recurrence) + "\n "};
}

Description describe(const Custom& custom) {
  Description description{"custom" + toString(custom.call->routines[0]) + "\n "};
  for (size_t k = 0; k < custom.operands.size(); ++k)
    description.parts.emplace_back(fmt::format("operand{}", k), custom.operands[k]);
  return description;
}

/// The work of one task, leaving out what depends on data: a bound on that says little.
Expr arithmeticOf(const std::vector<Recurrence::Step>& steps) {
  const auto sizeOf = [](const Recurrence::Range& range) {
    return collect(range.count, Op::Variable).empty() ? range.axis.extent() : Expr(1);
  };
  Expr sum = 0;
  for (const Recurrence::Step& step : steps) {
    const Expr terms = step.total ? sizeOf(step.total->terms) : Expr(0);
    sum = sum + sizeOf(step.range) * (arithmeticOf(step.body) + terms * 2 + step.writes.size());
  }
  return sum;
}

Description describeAnchor(const Kernel& kernel) {
  Description description =
      std::visit([](const auto& anchor) { return describe(anchor); }, kernel.anchor);
  if (const auto& sequel = kernel.sequel) {
    description.parts.emplace_back(
        fmt::format("then {} at {} = sum over {} of", toString(sequel->result),
                    rangesOf({sequel->column}), rangesOf(sequel->summed)),
        sequel->element);
    description.parts.emplace_back("times", sequel->weight);
    description.parts.emplace_back("plus", sequel->bias);
  }
  if (kernel.sparse) description.heading += " sparse";
  if (kernel.numerics.exact) description.heading += " exact";
  for (const auto& step : kernel.rowSums) {
    description.parts.emplace_back(fmt::format("{} = row sum of", toString(step.result)),
                                   step.body);
  }
  if (const auto& prequel = kernel.prequel) {
    const Description first = describeAnchor(prequelOf(kernel));
    description.heading += fmt::format(" after {} at {},", first.heading, rangesOf(prequel->axes));
    for (const auto& [name, expr] : first.parts)
      description.parts.emplace_back("first " + name, expr);
    description.parts.emplace_back(
        fmt::format("keep %{}[{}] =", prequel->output.buffer, toString(prequel->output.offset)),
        prequel->output.value);
  }
  return description;
}

void forEachExpression(Anchor& anchor, const std::function<void(Expr&)>& visitor) {
  std::visit(Overloaded{[](Pointwise&) {},
                        [&](Reductions& reductions) {
                          for (auto& step : reductions.steps) visitor(step.body);
                        },
                        [&]<class Primitive>(Primitive& primitive) {
                          Definition definition = primitive;
                          forEachBody(definition, visitor);
                          primitive = std::get<Primitive>(definition);
                        }},
             anchor);
}

}  // namespace

void forEachExpression(Kernel& kernel, const std::function<void(Expr&)>& visitor) {
  forEachExpression(kernel.anchor, visitor);
  if (auto& prequel = kernel.prequel) {
    forEachExpression(prequel->anchor, visitor);
    visitor(prequel->output.value);
  }
  for (auto& step : kernel.rowSums) visitor(step.body);
  if (auto& sequel = kernel.sequel) {
    for (Expr* part : {&sequel->element, &sequel->weight, &sequel->bias}) visitor(*part);
  }
  for (Output& output : kernel.outputs) {
    visitor(output.offset);
    visitor(output.value);
  }
}

bool isOfSequel(const Kernel& kernel, const Output& output) {
  return kernel.sequel && contains(output.value, kernel.sequel->result);
}

bool isOnChip(const Kernel& kernel, int buffer) {
  return kernel.prequel && kernel.prequel->output.buffer == buffer;
}

Kernel prequelOf(const Kernel& kernel) {
  const auto& [axes, anchor, result, output] = kernel.prequel.value();
  return {kernel.origins, kernel.buffers, axes, anchor, result, kernel.operandType, {output}};
}

void verify(const Kernel& kernel) {
  const auto require = [&](bool holds, const char* rule) {
    if (!holds) internalError("{}, in\n{}", rule, toString(kernel));
  };
  const auto isBuffer = [&](int buffer) { return buffer >= 0 && buffer < kernel.buffers.size(); };
  require(!kernel.outputs.empty(), "nothing is stored");
  Exprs roots;
  for (const auto& part : describeAnchor(kernel).parts) roots.push_back(part.second);
  for (const Output& output : kernel.outputs) {
    require(isBuffer(output.buffer) && !kernel.buffers[output.buffer].constant,
            "a store has no writable buffer");
    require(output.value.type() == computeType(kernel.buffers[output.buffer].type),
            "a stored value has the wrong type");
    roots.insert(roots.end(), {output.offset, output.value});
  }
  forEachNode(roots, [&](const Expr& node) {
    if (node.op() != Op::Load) return;
    require(isBuffer(node.id()) && node.indices().size() == 1, "a load is not at a buffer offset");
    require(node.type() == computeType(kernel.buffers[node.id()].type),
            "a load has the wrong type");
    require(std::none_of(kernel.outputs.begin(), kernel.outputs.end(),
                         [&](const Output& output) { return output.buffer == node.id(); }),
            "a buffer is both loaded and stored");
  });
}

std::string toString(const Kernel& kernel) {
  const Description description = describeAnchor(kernel);
  std::string text = fmt::format("{} at {}\n", description.heading, rangesOf(kernel.axes));
  for (int position = 0; position < kernel.buffers.size(); ++position) {
    const Buffer& buffer = kernel.buffers[position];
    text += fmt::format("  %{}: {} {}[{}], value {}\n", position,
                        buffer.constant ? "constant" : "buffer", nameOf(buffer.type),
                        toString(buffer.elements), buffer.value);
  }
  for (const auto& [name, expr] : description.parts) {
    text += fmt::format("  {} {}\n", name, toString(expr));
  }
  for (const Output& output : kernel.outputs) {
    text += fmt::format("  store %{}[{}] = {}\n", output.buffer, toString(output.offset),
                        toString(output.value));
  }
  return text;
}

Expr arithmeticOf(const Kernel& kernel) {
  const Expr points = product(extentsOf(kernel.axes));
  const Expr following = kernel.sequel ? points * kernel.sequel->column.extent() * 2 : 0;
  return following + (kernel.prequel ? arithmeticOf(prequelOf(kernel)) : 0) +
         std::visit(
             Overloaded{
                 [&](const Pointwise&) { return Expr(0); },
                 [&](const Reductions& anchor) {
                   return points * product(extentsOf(anchor.inner)) * anchor.steps.size();
                 },
                 [&](const Contract& anchor) {
                   return points * product(extentsOf(anchor.depth)) * 2;
                 },
                 [&](const Conv& anchor) {
                   Expr count = points * anchor.groupChannel.extent() * 2;
                   for (const Window& window : anchor.windows) count = count * window.tap.extent();
                   return count;
                 },
                 [&](const Recurrence& anchor) { return points * arithmeticOf(anchor.steps); },
                 [&](const Custom& anchor) { return ops::arithmeticOf(anchor.call->routines[0]); },
                 [&](const Attention& anchor) {
                   return product(extentsOf(anchor.batch)) * anchor.query.extent() *
                          anchor.key.extent() * (anchor.depth.extent() + anchor.feature.extent()) *
                          2;
                 }},
             kernel.anchor);
}

}  // namespace smalti::internal::codegen
