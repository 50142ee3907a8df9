#include "engine/compiler/service/weight_store.h"

#include <malloc.h>

#include <atomic>
#include <mutex>
#include <unordered_set>

#include "engine/compiler/cache/archive.h"
#include "engine/compiler/cache/disk_cache.h"
#include "ops/expr/expr_walk.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "ops/support/fork.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

std::string_view bytesIn(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())};
}

}  // namespace

/// Graphs number their values differently, but their constants lie at the same addresses.
class WeightStore::Commons {
 public:
  Memory find(const Graph& graph, const Recipe& recipe) {
    const std::scoped_lock lock(mutex_);
    const Entry wanted = entryOf(graph, recipe);
    const auto [first, last] = entries_.equal_range(wanted.address());
    for (auto entry = first; entry != last; ++entry) {
      const Entry& held = entry->second;
      if (held.recipe == wanted.recipe &&
          std::ranges::equal(held.sources, wanted.sources, {}, &Tensor::data, &Tensor::data)) {
        return held.memory.lock();
      }
    }
    return nullptr;
  }

  void add(const Graph& graph, const Recipe& recipe, const Memory& memory) {
    const std::scoped_lock lock(mutex_);
    Entry entry = entryOf(graph, recipe);
    entry.memory = memory;
    entries_.emplace(entry.address(), std::move(entry));
  }

  void dropExpired() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [](const auto& entry) { return entry.second.memory.expired(); });
  }

 private:
  struct Entry {
    Recipe recipe;
    std::vector<Tensor> sources;  ///< Held, so that no other tensor takes their addresses
    std::weak_ptr<std::byte> memory;

    const std::byte* address() const { return sources.empty() ? nullptr : sources[0].data(); }
  };

  static Entry entryOf(const Graph& graph, const Recipe& recipe) {
    Entry entry{recipe};
    for (auto& [id, value] : entry.recipe.sources) {
      entry.sources.push_back(sourceOf(graph, recipe, id));
      value = static_cast<int>(entry.sources.back().type());
    }
    return entry;
  }

  ops::ForkSafeMutex mutex_;
  std::unordered_multimap<const std::byte*, Entry> entries_;
};

std::shared_ptr<WeightStore::Commons> WeightStore::makeCommons() {
  return std::make_shared<Commons>();
}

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

Tensor WeightStore::sourceOf(const Graph& graph, const Recipe& recipe, int id) {
  const Value& value = graph[recipe.sources.at(id)];
  SMALTI_CHECK(std::holds_alternative<Constant>(value.definition) && value.layout.empty());
  return std::get<Constant>(value.definition).tensor;
}

std::string WeightStore::archiveKeyOf(const Graph& graph, const Recipe& recipe) const {
  if (archive_ == nullptr || !recipe.body.defined()) return {};
  std::string key =
      fmt::format("weights {} {} {} {} {}", nameOf(recipe.type), toString(recipe.axes),
                  toString(extentsOf(recipe.axes)), recipe.body.hash(), toString(recipe.body));
  for (const auto& [id, value] : recipe.sources) {
    const Tensor source = sourceOf(graph, recipe, id);
    key += digestOf({nameOf(source.type()), bytesIn(source)});
  }
  return key;
}

Memory WeightStore::findMade(const Graph& graph, const Recipe& recipe,
                             const std::string& key) const {
  if (!recipe.body.defined()) {
    const auto owner = std::make_shared<Tensor>(sourceOf(graph, recipe, 0));
    SMALTI_CHECK(owner->type() == recipe.type && owner->bytes() == recipe.bytes);
    return {owner, owner->data()};
  }
  const auto saved = key.empty() ? std::nullopt : archive_->find(key);
  return saved && saved->size == recipe.bytes ? saved->data : nullptr;
}

void WeightStore::pack(const Graph& graph, const Recipe& recipe, const std::string& key,
                       const Memory& destination) const {
  const std::vector<int64_t> shape = evaluate(extentsOf(recipe.axes), {});
  const bool inPlace = device_.usesHostMemory();
  const Tensor packed =
      inPlace ? Tensor(recipe.type, shape, destination) : Tensor(recipe.type, shape);
  SMALTI_CHECK(packed.bytes() == recipe.bytes);
  tabulateInto(packed, recipe.axes, recipe.body,
               [&](int id) { return sourceOf(graph, recipe, id); });
  if (!inPlace) device_.copy(destination.get(), packed.data(), recipe.bytes);
  if (!key.empty()) archive_->keep(key, bytesIn(packed));
}

std::vector<Memory> WeightStore::place(const Graph& graph,
                                       const std::vector<const Recipe*>& recipes,
                                       const OnSpent& onSpent) const {
  std::vector<std::string> keys(recipes.size());
  std::vector<Memory> memories(recipes.size());
  parallelFor(recipes.size(), [&](size_t i) {
    keys[i] = archiveKeyOf(graph, *recipes[i]);
    memories[i] = findMade(graph, *recipes[i], keys[i]);
  });

  struct Copy {
    size_t recipe, allocation;
    int64_t offset;
  };
  std::vector<Copy> copies;
  std::vector<int64_t> sizes;  // One allocation, unless the device limits their size
  std::vector<std::atomic<int>> readers(graph.values.size());
  const int64_t largest = device_.largestAllocation();
  for (size_t i = 0; i < recipes.size(); ++i) {
    // The CPU reads what is large where the model or the archive has it.
    constexpr int64_t leastBorrowed = 1 << 20;
    if (device_.usesHostMemory() && memories[i] && recipes[i]->bytes >= leastBorrowed &&
        reinterpret_cast<uintptr_t>(memories[i].get()) % codegen::bufferAlignment == 0) {
      continue;
    }
    const int64_t bytes = alignUp(std::max<int64_t>(recipes[i]->bytes, 1));
    if (sizes.empty() || bytes > largest - sizes.back()) sizes.push_back(0);
    copies.push_back({i, sizes.size() - 1, std::exchange(sizes.back(), sizes.back() + bytes)});
    for (const auto& [id, value] : recipes[i]->sources) ++readers[value];
  }

  std::vector<Memory> allocations;
  for (const int64_t bytes : sizes)
    allocations.push_back(device_.allocate(bytes, MemoryKind::Device));
  const auto make = [&](size_t position) {
    const size_t i = copies[position].recipe;
    const Memory& allocation = allocations[copies[position].allocation];
    const Recipe& recipe = *recipes[i];
    const Memory destination(allocation, allocation.get() + copies[position].offset);
    if (const Memory made = std::exchange(memories[i], destination); made || recipe.bytes == 0) {
      device_.copy(destination.get(), made.get(), recipe.bytes);
    } else {
      pack(graph, recipe, keys[i], destination);
    }
    for (const auto& [id, value] : recipe.sources) {
      if (--readers[value] == 0 && onSpent) onSpent(value);
    }
  };
  // On a CPU each is in memory twice while it is made, so few are made at a time. A large one has
  // several threads to itself.
  const int64_t mostAtOnce = device_.usesHostMemory() ? 4 << 20 : INT64_MAX;
  for (size_t first = 0, end = 0; first < copies.size(); first = end) {
    while (end < copies.size() && copies[end].offset - copies[first].offset < mostAtOnce) ++end;
    parallelFor(end - first, [&](size_t position) { make(first + position); });
    // Small originals are freed into the heap. To trim that is slow in some processes.
    constexpr size_t mostTrims = 8;
    if (onSpent && end * mostTrims / copies.size() > first * mostTrims / copies.size())
      malloc_trim(0);
  }
  return memories;
}

void WeightStore::bind(const FusedModel& model, std::span<CompiledKernel* const> kernels,
                       const OnSpent& onSpent) {
  std::erase_if(placed_, [](const auto& entry) { return entry.second.expired(); });
  if (commons_) commons_->dropExpired();
  std::unordered_map<Recipe, std::vector<Memory*>, RecipeHash> waiting;
  std::vector<const Recipe*> missing;
  for (CompiledKernel* kernel : kernels) {
    kernel->constants.assign(kernel->signature.buffers.size(), nullptr);
    for (size_t i = 0; i < kernel->constants.size(); ++i) {
      const std::optional<Recipe> recipe = recipeOf(model, *kernel, kernel->signature.buffers[i]);
      if (!recipe) continue;
      kernel->constants[i] = placed_[*recipe].lock();
      if (!kernel->constants[i] && commons_)
        kernel->constants[i] = commons_->find(model.graph, *recipe);
      if (kernel->constants[i]) continue;
      const auto [entry, isNew] = waiting.try_emplace(*recipe);
      if (isNew) missing.push_back(&entry->first);
      entry->second.push_back(&kernel->constants[i]);
    }
  }
  const std::vector<Memory> memories = place(model.graph, missing, onSpent);
  for (size_t i = 0; i < missing.size(); ++i) {
    placed_[*missing[i]] = memories[i];
    if (commons_) commons_->add(model.graph, *missing[i], memories[i]);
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

}  // namespace smalti::internal::engine
