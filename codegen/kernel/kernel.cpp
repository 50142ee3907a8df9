#include "codegen/kernel/kernel.h"

#include <algorithm>

#include "ops/expr/expr_queries.h"
#include "ops/graph/routine.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::codegen {
namespace {

std::string rangesOf(const Exprs& axes) {
  const auto rangeOf = [](const Expr& it) { return toString(it) + "<" + toString(it.extent()); };
  return "{" + listed(axes, " ", rangeOf) + "}";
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
  return {fmt::format("contract batch {} m {} n {} k {}", rangesOf(contract.batch),
                      rangesOf(contract.m), rangesOf(contract.n), rangesOf(contract.k)),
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
  if (const auto& keys = attention.ranges) {
    description.parts.insert(description.parts.end(), {{"first key", keys->first},
                                                       {"end of keys", keys->end},
                                                       {"first plain key", keys->plainFirst},
                                                       {"end of plain keys", keys->plainEnd}});
  }
  return description;
}

Description describe(const RoutineCall& call) {
  Description description{"routine" + toString(call.routine()) + "\n "};
  for (size_t k = 0; k < call.operands.size(); ++k)
    description.parts.emplace_back(fmt::format("operand{}", k), call.operands[k]);
  return description;
}

Description describe(const Stage& stage) {
  return std::visit([](const auto& anchor) { return describe(anchor); }, stage.anchor);
}

Expr arithmeticOf(const Stage& stage) {
  const Expr points = countOf(stage.axes);
  return std::visit(
      Overloaded{[&](const Pointwise&) { return Expr(0); },
                 [&](const Reductions& it) { return points * countOf(it.inner) * it.steps.size(); },
                 [&](const Contract& it) { return points * countOf(it.k) * 2; },
                 [&](const Conv& it) { return points * countOf(it.depth()) * 2; },
                 [&](const RoutineCall& it) { return ops::arithmeticOf(it.routine()); },
                 [&](const Attention& it) {
                   return countOf(it.batch) * countOf({it.query, it.key}) *
                          (it.depth.extent() + it.feature.extent()) * 2;
                 }},
      stage.anchor);
}

}  // namespace

bool Stage::stores(int buffer) const {
  return std::ranges::count(outputs, buffer, &Output::buffer) > 0;
}

bool Kernel::stores(int buffer) const {
  return std::ranges::any_of(stages, [&](const Stage& stage) { return stage.stores(buffer); });
}

const Stage& Kernel::mainStage() const {
  const auto found = std::ranges::find_if(stages, [](const Stage& stage) {
    return stage.is<Contract>() || stage.is<Conv>() || stage.is<Attention>();
  });
  return found == stages.end() ? stages.front() : *found;
}

Kernel kernelOf(std::vector<Stage> stages, std::vector<std::string> origins) {
  std::vector<Buffer> buffers;
  for (Stage& stage : stages) {
    const auto renumbered = [&](int position) {
      const Buffer& buffer = stage.buffers[position];
      const auto found = std::ranges::find(buffers, buffer.value, &Buffer::value) - buffers.begin();
      if (found == std::ssize(buffers)) buffers.push_back(buffer);
      return static_cast<int>(found);
    };
    forEachExpression(stage, [&](Expr& expr) {
      expr = replaceLoads(expr, [&](const Expr& read) {
        return load(renumbered(read.id()), read.type(), indicesOf(read), read.mask());
      });
    });
    for (Output& output : stage.outputs) output.buffer = renumbered(output.buffer);
  }
  for (Stage& stage : stages) stage.buffers = buffers;
  return {std::move(stages), std::move(origins)};
}

void forEachExpression(Stage& stage, const std::function<void(Expr&)>& visitor) {
  std::visit(Overloaded{[](Pointwise&) {},
                        [&](Reductions& reductions) {
                          for (auto& step : reductions.steps) visitor(step.body);
                        },
                        [&]<class Primitive>(Primitive& primitive) {
                          Definition definition = primitive;
                          forEachBody(definition, visitor);
                          primitive = std::get<Primitive>(definition);
                        }},
             stage.anchor);
  for (Output& output : stage.outputs) {
    visitor(output.offset);
    visitor(output.value);
  }
}

Expr asStored(ElementType type, bool mayOverflow, const Expr& element) {
  constexpr double largestFloat16 = 0x1.ffcp15;
  if (type == computeType(type)) return element;
  Expr rounded = cast(element, type);
  if (mayOverflow || type != ElementType::Float16) return rounded;
  return where(apply(Op::Abs, {element}) > largestFloat16, element, rounded);
}

Sparsity sparsityOf(const Stage& stage, const Expr& weights) {
  for (const Expr& read : collect(weights, Op::Load)) {
    if (const Sparsity it = stage.buffers[read.id()].sparsity; it != Sparsity::Dense) return it;
  }
  return Sparsity::Dense;
}

void verify(const Kernel& kernel) {
  SMALTI_CHECK(!kernel.stages.empty());
  const auto require = [&](bool holds, const char* rule) {
    if (!holds) internalError("{}, in\n{}", rule, toString(kernel));
  };
  const std::vector<Buffer>& buffers = kernel.buffers();
  const auto isBuffer = [&](int buffer) { return buffer >= 0 && buffer < buffers.size(); };
  for (auto stage = kernel.stages.begin(); stage != kernel.stages.end(); ++stage) {
    require(std::ranges::equal(stage->buffers, buffers, {}, &Buffer::value, &Buffer::value),
            "the stages have different buffers");
    require(!stage->outputs.empty(), "nothing is stored");
    Exprs roots = mapped(describe(*stage).parts, [&](const auto& part) { return part.second; });
    for (const Output& output : stage->outputs) {
      require(isBuffer(output.buffer) && !buffers[output.buffer].constant,
              "a store has no writable buffer");
      require(output.value.type() == computeType(buffers[output.buffer].type),
              "a stored value has the wrong type");
      roots.insert(roots.end(), {output.offset, output.value});
    }
    forEachNode(roots, [&](const Expr& node) {
      if (node.op() != Op::Load) return;
      require(isBuffer(node.id()) && node.indices().size() == 1,
              "a load is not at a buffer offset");
      require(node.type() == computeType(buffers[node.id()].type), "a load has the wrong type");
      require(std::none_of(stage, kernel.stages.end(),
                           [&](const Stage& it) { return it.stores(node.id()); }),
              "a buffer is loaded before it is stored");
    });
  }
}

std::string_view nameOf(const Anchor& anchor) {
  constexpr std::string_view names[] = {"Pointwise", "Reductions", "Contract",
                                        "Conv",      "Attention",  "Routine"};
  return names[anchor.index()];
}

std::string toString(const Kernel& kernel) {
  constexpr const char* sparsities[] = {"", ", pruned", ", 2:4 sparse"};
  std::string text;
  for (const Stage& stage : kernel.stages) {
    const Description description = describe(stage);
    const bool isFirst = text.empty();
    text += fmt::format("{}{}{} at {}\n", isFirst ? "" : " then ", description.heading,
                        stage.numerics.exact ? " exact" : "", rangesOf(stage.axes));
    for (int position = 0; isFirst && position < stage.buffers.size(); ++position) {
      const Buffer& buffer = stage.buffers[position];
      text += fmt::format("  %{}: {} {}[{}], value {}{}{}\n", position,
                          buffer.constant ? "constant" : "buffer", ops::nameOf(buffer.type),
                          toString(buffer.elements), buffer.value, buffer.onChip ? ", on chip" : "",
                          sparsities[static_cast<int>(buffer.sparsity)]);
    }
    for (const auto& [name, expr] : description.parts)
      text += fmt::format("  {} {}\n", name, toString(expr));
    for (const Output& output : stage.outputs) {
      text += fmt::format("  store %{}[{}] = {}\n", output.buffer, toString(output.offset),
                          toString(output.value));
    }
  }
  return text;
}

Expr arithmeticOf(const Kernel& kernel) {
  Expr sum = 0;
  for (const Stage& stage : kernel.stages) sum = sum + arithmeticOf(stage);
  return sum;
}

}  // namespace smalti::internal::codegen
