#include "engine/compilation/weight_store.h"

#include <unordered_set>

#include "engine/support/parallel.h"
#include "ops/error.h"
#include "ops/expr_walk.h"
#include "ops/interpreter.h"

namespace smalti::engine {

size_t WeightStore::RecipeHash::operator()(const Recipe& recipe) const {
  size_t hash = recipe.body.defined() ? recipe.body.hash() : 0;
  for (const auto& [id, value] : recipe.sources) hash = hash * 31 + value;
  return hash;
}

std::optional<WeightStore::Recipe> WeightStore::recipeOf(const FusedModel& model,
                                                         const CompiledKernel& kernel, int buffer) {
  const std::vector<codegen::Buffer>& buffers = model.kernels[kernel.kernel].buffers;
  const codegen::ProgramBuffer& wanted = kernel.program.buffers[buffer];
  Recipe recipe{wanted.type};
  if (const auto* packed = std::get_if<codegen::Packed>(&wanted.kind)) {
    recipe.axes = packed->axes;
    recipe.body = packed->body;
    for (const Expr& read : collect(packed->body, Op::Load)) {
      recipe.sources[read.id()] = buffers.at(read.id()).value;
    }
  } else if (buffers.at(buffer).constant) {
    recipe.sources[0] = buffers[buffer].value;
  } else {
    return std::nullopt;
  }
  recipe.bytes = evaluate(bufferBytesOf(model, kernel, buffer), {});
  return recipe;
}

Tensor WeightStore::make(const Graph& graph, const Recipe& recipe) {
  const auto source = [&](int id) {
    const Value& value = graph[recipe.sources.at(id)];
    SMALTI_CHECK(std::holds_alternative<Constant>(value.definition) && value.layout.empty());
    return std::get<Constant>(value.definition).tensor;
  };
  Tensor tensor =
      recipe.body.defined() ? tabulate(recipe.type, recipe.axes, recipe.body, source) : source(0);
  SMALTI_CHECK(tensor.type() == recipe.type && tensor.bytes() == recipe.bytes);
  return tensor;
}

std::vector<Memory> WeightStore::place(const Graph& graph,
                                       const std::vector<const Recipe*>& recipes) const {
  std::vector<Memory> memories(recipes.size());
  std::vector<std::pair<size_t, int64_t>> copies;  // A recipe and its offset
  int64_t bytes = 0;
  for (size_t i = 0; i < recipes.size(); ++i) {
    // The CPU reads a large table, such as an embedding, where the model has it.
    constexpr int64_t leastBorrowed = 1 << 20;
    if (device_.usesHostMemory() && !recipes[i]->body.defined() &&
        recipes[i]->bytes >= leastBorrowed) {
      const auto owner = std::make_shared<Tensor>(make(graph, *recipes[i]));
      if (reinterpret_cast<uintptr_t>(owner->data()) % codegen::bufferAlignment == 0) {
        memories[i] = Memory(owner, owner->data());
        continue;
      }
    }
    copies.emplace_back(i, bytes);
    bytes += alignUp(std::max<int64_t>(recipes[i]->bytes, 1));
  }
  if (copies.empty()) return memories;

  const Memory allocation = device_.allocate(bytes, MemoryKind::Device);
  parallelFor(copies.size(), [&](size_t position) {
    const auto [i, offset] = copies[position];
    const Tensor tensor = make(graph, *recipes[i]);
    memories[i] = Memory(allocation, allocation.get() + offset);
    device_.copy(memories[i].get(), tensor.data(), tensor.bytes());
  });
  return memories;
}

void WeightStore::bind(const FusedModel& model, std::span<CompiledKernel* const> kernels) {
  std::erase_if(placed_, [](const auto& entry) { return entry.second.expired(); });
  std::unordered_map<Recipe, std::vector<Memory*>, RecipeHash> waiting;
  std::vector<const Recipe*> missing;
  for (CompiledKernel* kernel : kernels) {
    kernel->constants.assign(kernel->signature.buffers.size(), nullptr);
    for (size_t i = 0; i < kernel->constants.size(); ++i) {
      const std::optional<Recipe> recipe = recipeOf(model, *kernel, kernel->signature.buffers[i]);
      if (!recipe) continue;
      kernel->constants[i] = placed_[*recipe].lock();
      if (kernel->constants[i]) continue;
      const auto [entry, isNew] = waiting.try_emplace(*recipe);
      if (isNew) missing.push_back(&entry->first);
      entry->second.push_back(&kernel->constants[i]);
    }
  }
  const std::vector<Memory> memories = place(model.graph, missing);
  for (size_t i = 0; i < missing.size(); ++i) {
    placed_[*missing[i]] = memories[i];
    for (Memory* user : waiting.at(*missing[i])) *user = memories[i];
  }
}

int64_t WeightStore::bytesOf(const FusedModel& model, const Bucket& bucket) {
  std::unordered_set<Recipe, RecipeHash> seen;
  int64_t bytes = 0;
  for (const CompiledKernel& kernel : bucket.kernels) {
    for (const int buffer : kernel.signature.buffers) {
      const std::optional<Recipe> recipe = recipeOf(model, kernel, buffer);
      if (recipe && seen.insert(*recipe).second) bytes += recipe->bytes;
    }
  }
  return bytes;
}

}  // namespace smalti::engine
