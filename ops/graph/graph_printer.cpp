#include "ops/graph/graph.h"
#include "ops/graph/routine.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

constexpr int64_t printedElements = 8;

/// "[i2<64,i3<3]"
std::string withExtents(const Exprs& axes) {
  const auto withExtent = [](const Expr& position) {
    return toString(position) +
           (position.op() == Op::Axis ? "<" + toString(position.extent()) : "");
  };
  return "[" + listed(axes, ",", withExtent) + "]";
}

std::string part(std::string_view name, const Expr& body) {
  return fmt::format("\n    {} {}", name, toString(body));
}

std::string describe(Combiner combiner) {
  constexpr const char* names[] = {"Sum", "Product", "Minimum", "Maximum"};
  return names[static_cast<int>(combiner)];
}

std::string describe(const Input&) { return "Input"; }

std::string describe(const Constant& constant) {
  std::string text = "Constant";
  if (constant.tensor.elements() > printedElements) return text;
  for (int64_t i = 0; i < constant.tensor.elements(); ++i) {
    text += isFloat(constant.tensor.type()) ? fmt::format(" {:g}", constant.tensor.realAt(i))
                                            : fmt::format(" {}", constant.tensor.integerAt(i));
  }
  return text;
}

std::string describe(const Map& map) { return "Map " + toString(map.body); }

std::string describe(const Reduce& reduce) {
  return fmt::format("Reduce {} over {} of {}", describe(reduce.combiner),
                     withExtents(reduce.inner), toString(reduce.body));
}

std::string describe(const Contract& product) {
  return fmt::format("Contract batch {} m {} n {} k {}", toString(product.batch),
                     toString(product.m), toString(product.n), withExtents(product.k)) +
         part("left", product.left) + part("right", product.right) + part("bias", product.bias);
}

std::string describe(const Conv& conv) {
  std::string text = fmt::format("Conv groups {} channels {}", conv.groups,
                                 withExtents({conv.channel, conv.groupChannel}));
  for (const Window& window : conv.windows) {
    text += fmt::format("\n    window {} {} stride {} dilation {} padding {}",
                        toString(window.output), withExtents({window.input, window.tap}),
                        window.stride, window.dilation, toString(window.padding));
  }
  return text + part("input", conv.input) + part("weight", conv.weight) + part("bias", conv.bias);
}

std::string describe(const Attention& attention) {
  return fmt::format("Attention batch {} query {} feature {} key, depth {}{}",
                     toString(attention.batch), toString(attention.query),
                     toString(attention.feature), withExtents({attention.key, attention.depth}),
                     attention.zeroUndefinedRows ? " zeroing undefined rows" : "") +
         part("queries", attention.queries) + part("keys", attention.keys) +
         part("values", attention.values) + part("score", attention.score) +
         (isTrue(!attention.hidden) ? "" : part("hidden", attention.hidden)) +
         (!attention.ranges ? ""
                            : part("first key", attention.ranges->first) +
                                  part("end of keys", attention.ranges->end));
}

std::string describe(const Scan& scan) {
  return fmt::format("Scan {} along {} of {}", describe(scan.combiner), toString(scan.along),
                     toString(scan.body));
}

std::string describe(const Sort& sort) {
  return fmt::format("Sort {} by {} bits of {}", withExtents({sort.candidate}), sort.bits,
                     toString(sort.key));
}

std::string describe(const Scatter& it) {
  return fmt::format("Scatter {} batch {} slice {} updates {}{}",
                     it.combiner ? describe(*it.combiner) : "Last", toString(it.batch),
                     toString(it.slice), withExtents({it.update}), it.ordered ? " ordered" : "") +
         part("initial", it.initial) + part("place", it.place) + part("element", it.element);
}

std::string describe(const RoutineCall& call) {
  std::string text = fmt::format("Routine output {}", call.output);
  for (size_t k = 0; k < call.operands.size(); ++k)
    text += part(fmt::format("operand{}", k), call.operands[k]);
  return text + toString(call.routine());
}

std::string describe(const Value& value) {
  std::string text = fmt::format("{}{}", nameOf(value.type), toString(value.shape));
  if (!value.layout.empty()) {
    text += " layout " + toString(Exprs(value.layout.begin(), value.layout.end()));
  }
  if (value.numerics.exact) text += " exact";
  if (value.numerics.wide) text += " wide";
  if (value.numerics.roundsToBytes) text += " int8";
  std::string definition =
      std::visit([](const auto& it) { return describe(it); }, value.definition);
  std::string origins;
  for (const std::string& origin : value.origins)
    origins += (origins.empty() ? "  // " : ", ") + origin;
  definition.insert(std::min(definition.find('\n'), definition.size()), origins);
  return text + " = " + definition;
}

}  // namespace

std::string toString(const Graph& graph) {
  std::string text;
  for (const Port& port : graph.inputs)
    text += fmt::format("input \"{}\" %{}\n", port.name, port.value);
  for (const Requirement& requirement : graph.requirements) {
    text +=
        fmt::format("require {}  // {}\n", toString(requirement.condition), requirement.message);
  }
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    text += fmt::format("%{} {}\n", id, describe(graph[id]));
  }
  for (const Port& port : graph.outputs)
    text += fmt::format("output \"{}\" %{}\n", port.name, port.value);
  return text;
}

}  // namespace smalti::internal::inline ops
