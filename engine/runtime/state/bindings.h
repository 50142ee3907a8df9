#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "importers/script/declaration.h"

namespace smalti::internal::engine {

/// By the name of an input, the output that it takes from the run before. A `*` in both names
/// stands for the same text.
using StateNames = std::map<std::string, std::string>;

/// An input that is a state, and the output that renews it.
struct StateBinding {
  size_t input;
  size_t output;
  /// The dimension that runs lengthen, as they do a KV cache. It starts empty.
  std::optional<int> grows;
  /// The state as it is stored: its dimensions outermost first, and the type of its elements.
  std::vector<int> layout;
  ops::ElementType type;
  /// Whether the model is known to lengthen it by one in every run.
  bool growsByOne = false;
};

using StateBindings = std::vector<StateBinding>;

/// How a graph renews a state.
enum class Renewal : uint8_t {
  Whole,     ///< Its output is the next value
  Appended,  ///< Its output is only the new positions, which follow the old
  /// The same, unless some sequence does not fill the cache. The placer must then run.
  AppendedOrPlaced,
  Placed,  ///< Its output is empty, and the placer overwrites some positions
};

/// One item for each dimension of a state, in the order in which those are stored.
template <class Item>
std::vector<Item> inLayout(const std::vector<Item>& items, const StateBinding& binding) {
  std::vector<Item> stored;
  for (const int dimension : binding.layout) stored.push_back(items[dimension]);
  return stored;
}

/// In the order of the inputs, each stored as it is declared.
StateBindings bindStates(const StateNames& names, const importers::Declarations& inputs,
                         const importers::Declarations& outputs);

/// `ports` without those at the positions that `side` gives: &StateBinding::input or ::output.
template <class Port>
std::vector<Port> withoutStates(const std::vector<Port>& ports, const StateBindings& bindings,
                                size_t StateBinding::* side) {
  std::vector<bool> bound(ports.size());
  for (const StateBinding& binding : bindings) bound[binding.*side] = true;
  std::vector<Port> rest;
  for (size_t position = 0; position < ports.size(); ++position) {
    if (!bound[position]) rest.push_back(ports[position]);
  }
  return rest;
}

}  // namespace smalti::internal::engine
