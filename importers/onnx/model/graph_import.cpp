// A model that is one graph: its script, traced from the declared inputs to the end.

#include <algorithm>

#include "importers/onnx/control_flow/tracer.h"
#include "importers/onnx/model/input_shapes.h"
#include "importers/onnx/model/model.h"
#include "ops/library/operators.h"

namespace smalti::internal::importers {
namespace {

/// After this many restarts, what is learnt about the symbols stays as Requirements.
constexpr int restartLimit = 32;

using Values = std::map<std::string, Tensor>;

Arrays addInputs(GraphBuilder& builder, const Declarations& inputs, const Values& values) {
  Arrays arrays;
  for (const Declaration& input : inputs) {
    if (!input.isPlain()) unsupported("input \"{}\" is not a tensor of numbers", input.name);
    const Array port = inContext(fmt::format("input \"{}\"", input.name), [&] {
      return builder.input(input.name, input.type, input.shape);
    });
    const auto value = values.find(input.name);
    if (value != values.end() && value->second.type() != input.type) {
      invalidInput("input \"{}\" is {}, but the model takes {}", input.name,
                   nameOf(value->second.type()), nameOf(input.type));
    }
    arrays.push_back(value == values.end() ? port : builder.constant(value->second));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    // The caller gives the carrier, which may hold other values. A power of two may be subnormal,
    // which a device is free to read as zero.
    if (const SmallFormat* format = inputs[i].format) {
      arrays[i] =
          convert(arrays[i], *format, {.saturate = format->kind == SmallFormat::Kind::PowerOfTwo});
    }
  }
  return arrays;
}

/// The graph; or nothing, if `mayRestart` and a requirement has changed `shapes`.
std::optional<Graph> traceAt(const Model& model, const Script& script, InputShapes& shapes,
                             const Values& values, bool mayRestart) {
  GraphBuilder builder;
  Tracer tracer(script, script.instructions, builder);
  Arrays inputs = addInputs(builder, shapes.inputs(), values);
  if (const auto& port = model.generator)
    inputs.push_back(builder.input(port->name, port->type, port->shape));
  for (SlotId slot = 0; slot < std::ssize(inputs); ++slot) tracer.set(slot, inputs[slot]);
  for (size_t considered = 0; tracer.step();) {
    const std::vector<Requirement>& requirements = builder.graph().requirements;
    while (mayRestart && considered < requirements.size()) {
      if (shapes.absorb(requirements[considered++].condition)) return std::nullopt;
    }
  }
  tracer.checkEnded();
  auto slot = script.outputs.begin();
  for (const auto& output : model.proto->graph().output()) {
    const Array array = tracer.arrayOf(*slot++);
    const ElementType declared =
        hasType(output) ? declarationOf(output, "output").type : array.type;
    if (array.type != declared) {
      invalidInput("output \"{}\" is declared as {}, but is {}", output.name(), nameOf(declared),
                   nameOf(array.type));
    }
    builder.output(output.name(), array);
  }
  if (model.generator) builder.output(model.generator->name, tracer.arrayOf(*slot));
  return builder.finish();
}

Graph importAt(const Model& model, const Script& script, InputShapes shapes, const Values& values) {
  // What an operator requires of the symbols, such as length <= 512, simplifies everything before
  // and after it. So start again whenever that is learnt; it is mostly in a model's first nodes.
  for (int restarts = 0;; ++restarts) {
    if (auto graph = traceAt(model, script, shapes, values, restarts < restartLimit)) {
      verify(*graph);
      return std::move(*graph);
    }
  }
}

/// Whether the model imports, with an output that is not empty: an empty batch hides many faults.
bool computesSomething(const Model& model, const Script& script, const InputShapes& shapes,
                       const Values& values) try {
  const Graph graph = importAt(model, script, shapes, values);
  return std::ranges::any_of(
      graph.outputs, [&](const Port& port) { return product(graph[port.value].shape) != 0; });
} catch (const Error&) {
  return false;
}

}  // namespace

Graph importGraph(const Model& model, const Script& script, const Specialisation& specialisation) {
  const InputShapes shapes(model.declaredInputs(), specialisation);
  try {
    return importAt(model, script, shapes, specialisation.values);
  } catch (const Error& error) {
    // What is assumed of a symbol for one node may contradict another, in a model that is valid.
    const auto works = [&](const InputShapes& edge) {
      return computesSomething(model, script, edge, specialisation.values);
    };
    if (error.kind() != ErrorKind::InvalidInput || std::ranges::none_of(shapes.edgeCases(), works))
      throw;
    unsupported("{}, unless the inputs' shapes are pinned", error.what());
  }
}

}  // namespace smalti::internal::importers
