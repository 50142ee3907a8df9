#include "engine/runtime/state/bindings.h"

#include <algorithm>
#include <numeric>

#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using importers::Declaration;
using importers::Declarations;

/// The name of the output for `input`, if that matches `from`.
std::optional<std::string> partnerOf(const std::string& input, const std::string& from,
                                     std::string to) {
  if (input == from) return to;
  const size_t star = from.find('*');
  if (star == std::string::npos || to.find('*') == std::string::npos) return std::nullopt;
  const size_t fixed = from.size() - 1;
  if (input.size() < fixed || !input.starts_with(from.substr(0, star)) ||
      !input.ends_with(from.substr(star + 1))) {
    return std::nullopt;
  }
  return to.replace(to.find('*'), 1, input.substr(star, input.size() - fixed));
}

void checkPair(const Declaration& input, const Declaration& output) {
  if (!input.isPlain() || !output.isPlain() || !input.ranked) {
    unsupported("\"{}\" cannot be a state, which is a tensor of numbers with a declared rank",
                input.name);
  }
  bool fits = input.type == output.type;
  fits &= !output.ranked || input.shape.size() == output.shape.size();
  for (size_t k = 0; fits && output.ranked && k < input.shape.size(); ++k) {
    const Expr &taken = input.shape[k], &given = output.shape[k];
    fits = !taken.integer() || !given.integer() || taken == given;
  }
  if (fits) return;
  invalidInput("state \"{}\" is {}{}, and output \"{}\" is {}{}", input.name, nameOf(input.type),
               toString(input.shape), output.name, nameOf(output.type), toString(output.shape));
}

/// A free dimension that no ordinary input has, and that the output is known not to keep.
std::optional<int> growingDimension(const Declaration& input, const Declaration& output,
                                    const Declarations& ordinary) {
  for (int k = 0; output.ranked && k < std::ssize(input.shape); ++k) {
    const Expr &size = input.shape[k], &next = output.shape[k];
    const auto hasIt = [&](const Declaration& other) {
      return std::ranges::count(other.shape, size) > 0;
    };
    if (size.integer() || size == next) continue;
    if (const auto other = std::ranges::find_if(ordinary, hasIt); other != ordinary.end()) {
      if (next != size * 2) continue;
      invalidInput(
          "state \"{}\" and input \"{}\", which lengthens it, both call their length {}; export "
          "the model with a name for each",
          input.name, other->name, toString(size));
    }
    const bool unnamed = size.name() == importers::anonymousDimension(input.name, k);
    if (!unnamed || (next.op() != Op::Symbol && !next.integer())) return k;
  }
  return std::nullopt;
}

}  // namespace

StateBindings bindStates(const StateNames& names, const Declarations& inputs,
                         const Declarations& outputs) {
  StateBindings bindings;
  for (const auto& [from, to] : names) {
    const size_t before = bindings.size();
    for (size_t input = 0; input < inputs.size(); ++input) {
      const std::optional<std::string> partner = partnerOf(inputs[input].name, from, to);
      const auto found =
          partner ? std::ranges::find(outputs, *partner, &Declaration::name) : outputs.end();
      if (found == outputs.end()) continue;
      const size_t output = found - outputs.begin();
      for (const StateBinding& earlier : bindings) {
        if (earlier.input != input && earlier.output != output) continue;
        invalidInput("input \"{}\" or output \"{}\" is bound twice as a state", inputs[input].name,
                     found->name);
      }
      checkPair(inputs[input], *found);
      std::vector<int> layout(inputs[input].shape.size());
      std::iota(layout.begin(), layout.end(), 0);
      bindings.push_back({input, output, std::nullopt, std::move(layout), inputs[input].type});
    }
    if (bindings.size() == before)
      invalidInput("the model has no input \"{}\" with an output \"{}\" to be a state", from, to);
  }
  std::ranges::sort(bindings, {}, &StateBinding::input);
  const Declarations ordinary = withoutStates(inputs, bindings, &StateBinding::input);
  for (StateBinding& binding : bindings) {
    const Declaration &input = inputs[binding.input], &output = outputs[binding.output];
    binding.grows = growingDimension(input, output, ordinary);
    binding.growsByOne =
        binding.grows && output.shape[*binding.grows] == input.shape[*binding.grows] + 1;
  }
  return bindings;
}

}  // namespace smalti::internal::engine
