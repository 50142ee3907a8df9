#include "engine/compiler/service/specialiser.h"

#include <algorithm>

#include "engine/support/text.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using importers::Declaration;
using importers::Specialisation;

/// An input that declares no rank looks like a scalar.
bool mayLackRank(const Declaration& input) { return input.shape.empty(); }

void applyLimits(Declarations& inputs, const std::string& name, const std::vector<Bounds>& limits) {
  const auto input = std::find_if(inputs.begin(), inputs.end(), [&](const Declaration& declared) {
    return declared.name == name;
  });
  if (input == inputs.end()) {
    std::vector<std::string> names;
    for (const Declaration& declared : inputs) names.push_back('"' + declared.name + '"');
    invalidInput("a shape is given for \"{}\", and the model's inputs are {}", name, join(names));
  }
  for (size_t i = 0, rank = mayLackRank(*input) ? limits.size() : 0; i < rank; ++i) {
    input->shape.push_back(symbol(fmt::format("{}[{}]", name, i)));
  }
  if (limits.size() != input->shape.size()) {
    invalidInput("a shape of rank {} is given for input \"{}\", which is {}", limits.size(), name,
                 toString(input->shape));
  }
  for (size_t i = 0; i < limits.size(); ++i) {
    const Expr size = input->shape[i];
    if (size.op() != Op::Symbol) continue;
    const Expr limited =
        limits[i].low == limits[i].high ? Expr(limits[i].low) : symbol(size.name(), limits[i]);
    for (Declaration& other : inputs)
      std::replace(other.shape.begin(), other.shape.end(), size, limited);
  }
}

/// A dimension that nobody limited may also be empty.
bool admits(const Expr& declared, int64_t size) {
  const Bounds bounds = declared.bounds();
  return (size >= bounds.low && size <= bounds.high) ||
         (size == 0 && bounds.high >= Bounds::unbounded);
}

}  // namespace

Declarations declarationsOf(const Graph& graph, const std::vector<Port>& ports) {
  Declarations declarations;
  for (const Port& port : ports) {
    declarations.push_back({port.name, graph[port.value].type, graph[port.value].shape});
  }
  return declarations;
}

Specialiser::Specialiser(importers::OnnxModel model, Specialisation limits)
    : model_(std::move(model)), limits_(std::move(limits)), inputs_(model_.inputs()) {
  for (const auto& [name, shape] : limits_.shapes) applyLimits(inputs_, name, shape);
  const std::vector<std::string> names = model_.inputsNeededByValue();
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (std::count(names.begin(), names.end(), inputs_[i].name) > 0) byValue_.push_back(i);
  }
}

bool Specialiser::hasFreeDimensions() const {
  return std::any_of(inputs_.begin(), inputs_.end(), [](const Declaration& input) {
    return mayLackRank(input) || std::any_of(input.shape.begin(), input.shape.end(),
                                             [](const Expr& size) { return !size.integer(); });
  });
}

std::shared_ptr<const importers::Script> Specialiser::script() const try {
  return model_.toScript();
} catch (const Error& error) {
  const std::vector<std::string> nodes = model_.unsupportedNodes();
  if (error.kind() != ErrorKind::Unsupported || nodes.empty()) throw;
  unsupported("{}", join(nodes, "\n"));
}

std::optional<Graph> Specialiser::generalGraph() const {
  if (!needsValues()) {
    try {
      return model_.toGraph(limits_);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Unsupported || !hasFreeDimensions()) throw;
    }
  }
  if (const std::vector<std::string> nodes = model_.unsupportedNodes(); !nodes.empty()) {
    unsupported("{}", join(nodes, "\n"));
  }
  return std::nullopt;
}

Specialisation Specialiser::withValues(TensorViews inputs, const Device& device) const {
  Specialisation specialisation = limits_;
  for (const size_t position : byValue_) {
    const TensorView& input = inputs[position];
    const Declaration& declared = inputs_[position];
    if (input.type != declared.type) {
      invalidInput("input \"{}\" is {}, and the model's is {}", declared.name, nameOf(input.type),
                   nameOf(declared.type));
    }
    const Tensor value(input.type, {input.shape.begin(), input.shape.end()});
    device.copy(value.data(), input.data, value.bytes());
    specialisation.values[declared.name] = value;
  }
  return specialisation;
}

bool Specialiser::fitsDeclarations(TensorViews inputs) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (mayLackRank(inputs_[i])) continue;
    const Shape& declared = inputs_[i].shape;
    const std::span<const int64_t> shape = inputs[i].shape;
    if (!std::equal(declared.begin(), declared.end(), shape.begin(), shape.end(), admits))
      return false;
  }
  return true;
}

void Specialiser::specialise(TensorViews inputs, const Device& device,
                             const std::function<const Graph&(const Specialisation&)>& make) const {
  if (inputs.size() != inputs_.size()) {
    invalidInput("the model has {} inputs, and {} were given", inputs_.size(), inputs.size());
  }
  Shapes shapes;
  for (const TensorView& input : inputs)
    shapes.emplace_back(input.shape.begin(), input.shape.end());
  Specialisation specialisation = withValues(inputs, device);
  try {
    bindSymbols(make(specialisation), shapes);
  } catch (const Error& first) {
    if (first.kind() == ErrorKind::Internal || !hasFreeDimensions() || !fitsDeclarations(inputs))
      throw;
    for (size_t i = 0; i < shapes.size(); ++i) {
      if (inputs_[i].isGenerator()) continue;
      std::vector<Bounds>& pinned = specialisation.shapes[inputs_[i].name] = {};
      for (const int64_t size : shapes[i]) pinned.push_back({size, size});
    }
    try {
      bindSymbols(make(specialisation), shapes);
    } catch (const Error& second) {
      // Of two complaints about the sizes, the first names the input. Of an empty one, it says only
      // that a symbol is never zero.
      const bool clearer =
          first.kind() == ErrorKind::InvalidInput && second.kind() == first.kind() &&
          std::ranges::none_of(shapes, [](auto& it) { return std::ranges::count(it, 0) > 0; });
      throw Error(clearer ? first : second);
    }
  }
}

}  // namespace smalti::internal::engine
