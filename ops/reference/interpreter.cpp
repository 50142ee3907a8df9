#include "ops/reference/interpreter.h"

#include "ops/expr/expr_walk.h"
#include "ops/reference/primitives.h"
#include "ops/support/error.h"
#include "ops/support/overloaded.h"

namespace smalti::internal::inline ops {
namespace {

/// Binds the symbols of one input. `binders` holds the input that first gave each its value.
void bindInput(const std::string& name, const Shape& declared, const std::vector<int64_t>& actual,
               SymbolValues& symbols, std::map<std::string, std::string>& binders) {
  const auto refuse = [&](const std::string& reason) {
    invalidInput("input \"{}\" has shape {}, but the model takes {}{}", name,
                 toString(Shape(actual.begin(), actual.end())), toString(declared), reason);
  };
  if (actual.size() != declared.size()) refuse("");
  for (size_t i = 0; i < declared.size(); ++i) {
    if (declared[i].op() != Op::Symbol) {
      if (declared[i].integer() != actual[i]) refuse("");
      continue;
    }
    const std::string& symbolName = declared[i].name();
    const Bounds bounds = declared[i].bounds();
    if (actual[i] < bounds.low) refuse(fmt::format(" with {} at least {}", symbolName, bounds.low));
    if (actual[i] > bounds.high)
      refuse(fmt::format(" with {} at most {}", symbolName, bounds.high));
    const int64_t bound = symbols.emplace(symbolName, actual[i]).first->second;
    const std::string& binder = binders.emplace(symbolName, name).first->second;
    if (bound != actual[i]) {
      refuse(fmt::format(", and {} is {} in input \"{}\"", symbolName, bound, binder));
    }
  }
}

void checkInputCount(const Graph& graph, size_t count) {
  if (count != graph.inputs.size()) {
    invalidInput("the model takes {} inputs, not {}", graph.inputs.size(), count);
  }
}

/// After which value each value can be freed; never, for an output.
std::vector<ValueId> lastUses(const Graph& graph) {
  std::vector<ValueId> last(graph.values.size(), -1);
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    for (ValueId operand : operandsOf(graph[id].definition)) last[operand] = id;
  }
  for (const Port& port : graph.outputs) last[port.value] = -1;
  return last;
}

}  // namespace

SymbolValues bindSymbols(const Graph& graph, const std::vector<std::vector<int64_t>>& inputShapes) {
  checkInputCount(graph, inputShapes.size());
  SymbolValues symbols;
  std::map<std::string, std::string> binders;
  for (size_t i = 0; i < inputShapes.size(); ++i) {
    const Port& port = graph.inputs[i];
    bindInput(port.name, graph[port.value].shape, inputShapes[i], symbols, binders);
  }
  for (const Requirement& requirement : graph.requirements) {
    if (evaluate(requirement.condition, symbols)) continue;
    std::string values;
    for (const Expr& used : collect(requirement.condition, Op::Symbol)) {
      values += fmt::format("; {} is {} in input \"{}\"", used.name(), symbols.at(used.name()),
                            binders.at(used.name()));
    }
    invalidInput("{}{}", requirement.message, values);
  }
  return symbols;
}

Tensor compute(const Value& value, const TensorSource& source, const SymbolValues& symbols) {
  return std::visit(
      Overloaded{
          [](const Input&) -> Tensor { internalError("an Input cannot be computed"); },
          [](const Constant& constant) { return constant.tensor; },
          [&](const Map& map) {
            return tabulate(value.type, axesOf(value.shape), map.body, source, symbols);
          },
          [&](const auto& primitive) { return compute(value, primitive, source, symbols); },
      },
      value.definition);
}

std::vector<Tensor> interpret(const Graph& graph, const std::vector<Tensor>& inputs,
                              const ValueObserver& observer) {
  checkInputCount(graph, inputs.size());
  std::vector<Tensor> tensors(graph.values.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Port& port = graph.inputs[i];
    if (inputs[i].type() != graph[port.value].type) {
      invalidInput("input \"{}\" is {}, but the model takes {}", port.name,
                   nameOf(inputs[i].type()), nameOf(graph[port.value].type));
    }
    tensors[port.value] = inputs[i];
  }
  const SymbolValues symbols = bindSymbols(graph, mapped(inputs, &Tensor::shape));

  const TensorSource source = [&](int id) { return tensors.at(id); };
  const std::vector<ValueId> lastUse = lastUses(graph);
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    const Value& value = graph[id];
    if (std::holds_alternative<Input>(value.definition)) continue;
    tensors[id] = inContext(value.origins.empty() ? "" : value.origins.back(),
                            [&] { return compute(value, source, symbols); });
    if (observer) observer(id, source, symbols);
    for (ValueId operand : operandsOf(value.definition)) {
      if (lastUse[operand] == id) tensors[operand] = {};
    }
  }

  return mapped(graph.outputs, [&](const Port& port) { return tensors[port.value]; });
}

}  // namespace smalti::internal::inline ops
