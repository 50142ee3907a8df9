#include "engine/compiler/paging/decoder_inputs.h"

#include <algorithm>

#include "engine/support/text.h"
#include "importers/script/script.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using importers::Declaration;

std::vector<Bounds> limitsFor(const Declaration& input, Bounds past, int64_t length) {
  const InputRole role = roleOf(input.name);
  if (role != InputRole::Past) {
    // A paged export has a flat list of tokens.
    const bool isFlat = input.shape.size() == 1 && role != InputRole::Mask;
    const bool isBatch = input.shape.size() == 2 && role != InputRole::Wanted;
    if (!(isFlat || isBatch) || (role != InputRole::Mask && !isInteger(input.type))) {
      unsupported("input \"{}\" is {}{}, and not integers of shape [{}length]", input.name,
                  nameOf(input.type), toString(input.shape),
                  role == InputRole::Wanted ? "" : "batch, ");
    }
    if (isFlat) return {{length, length}};
    if (role != InputRole::Mask) past = {0, 0};
    return {{1, 1}, {past.low + length, past.high + length}};
  }
  std::vector<Bounds> limits = mapped(input.shape, &Expr::bounds);
  std::vector<Bounds*> free;
  for (Bounds& limit : limits) {
    if (limit.low != limit.high) free.push_back(&limit);
  }
  if (!input.isPlain() || !isFloat(input.type) || free.empty()) {
    unsupported(
        "input \"{}\" is {}{}: a decoder's inputs are input_ids, attention_mask, position_ids, "
        "logits_indices, and past keys and values of a free length",
        input.name, nameOf(input.type), toString(input.shape));
  }
  // The batch comes before the length. Operators fix any size after those, such as a head's.
  if (free.size() > 1) *free[0] = {1, 1};
  *free[free.size() > 1 ? 1 : 0] = past;
  return limits;
}

}  // namespace

InputRole roleOf(const std::string& name) {
  if (name == "input_ids") return InputRole::Tokens;
  if (name == "attention_mask") return InputRole::Mask;
  if (name == "logits_indices") return InputRole::Wanted;
  return name == "position_ids" ? InputRole::Positions : InputRole::Past;
}

Graph importDecoder(const importers::OnnxModel& model, Bounds past, int64_t length) {
  if (const std::vector<std::string> nodes = model.unsupportedNodes(); !nodes.empty())
    unsupported("{}", join(nodes, "\n"));
  const std::vector<Declaration> inputs = model.inputs();
  const auto hasRole = [&](InputRole role) {
    return std::ranges::any_of(inputs, [&](const auto& it) { return roleOf(it.name) == role; });
  };
  if (!hasRole(InputRole::Tokens)) unsupported("a decoder needs an input \"input_ids\"");
  importers::Specialisation limits;
  for (const Declaration& input : inputs)
    limits.shapes[input.name] = limitsFor(input, past, length);
  if (!hasRole(InputRole::Past))
    unsupported("the model has no inputs for past keys and values; export it with its KV cache");
  const auto script = model.toScript();
  if (!script->isOneGraph || !script->inputsByValue.empty())
    unsupported("the decoder's control flow or shapes depend on data");
  return model.toGraph(*script, limits);
}

}  // namespace smalti::internal::engine
