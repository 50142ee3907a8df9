#include "engine/runtime/state/pin_decode.h"

#include <algorithm>
#include <unordered_map>

namespace smalti::internal::engine {

bool pinDecode(ShapeLimits& shapes, const importers::Declarations& declared,
               const StateBindings& bindings, TensorViews inputs) {
  enum class Role : uint8_t { Ordinary, OfState, Batch, Growing };
  std::unordered_map<Expr, Role> roles;
  for (const StateBinding& binding : bindings) {
    for (const Expr& size : declared[binding.input].shape) roles[size] = Role::OfState;
  }
  for (const importers::Declaration& input : declared) {
    if (!input.shape.empty() && roles[input.shape[0]] == Role::OfState)
      roles[input.shape[0]] = Role::Batch;
  }
  bool empty = false, single = false;
  for (const StateBinding& binding : bindings) {
    if (!binding.grows) continue;
    roles[declared[binding.input].shape[*binding.grows]] = Role::Growing;
    empty |= inputs[binding.input].shape[*binding.grows] == 0;
    single |= binding.growsByOne;
  }

  const auto forEachFreeSize = [&](const auto& visit) {
    for (size_t input = 0; input < inputs.size(); ++input) {
      const Shape& shape = declared[input].shape;
      if (shape.size() != inputs[input].shape.size()) continue;
      for (size_t k = 0; k < shape.size(); ++k) {
        if (!shape[k].integer()) visit(declared[input], k, roles[shape[k]], inputs[input].shape[k]);
      }
    }
  };
  forEachFreeSize([&](const importers::Declaration&, size_t, Role role, int64_t size) {
    single |= role == Role::Ordinary && size == 1;
  });
  const bool decodes = single && !empty;
  forEachFreeSize([&](const importers::Declaration& input, size_t k, Role role, int64_t size) {
    const bool stays = role == Role::Ordinary ? size == 1 : role != Role::Growing;
    if (size != 0 && !(decodes && stays)) return;
    std::vector<Bounds>& limits = shapes[input.name];
    while (limits.size() < input.shape.size())
      limits.push_back(input.shape[limits.size()].bounds());
    Bounds& limit = limits[k];
    // A size outside the caller's limits is left for the graph to refuse.
    if (size != 0 && (size < limit.low || size > limit.high)) return;
    limit = role == Role::Batch && size > 1 ? Bounds{std::max<int64_t>(limit.low, 2), limit.high}
                                            : Bounds{size, size};
  });
  return decodes;
}

}  // namespace smalti::internal::engine
