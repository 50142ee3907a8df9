#include "engine/compiler/service/weight_store.h"

#include <malloc.h>

#include <mutex>
#include <unordered_set>

#include "engine/compiler/cache/archive.h"
#include "engine/support/digest.h"
#include "ops/expr/expr_queries.h"
#include "ops/expr/expr_walk.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

std::string_view bytesIn(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())};
}

/// The CPU reads what is this large where the model or the archive has it.
constexpr int64_t leastBorrowed = 1 << 20;

}  // namespace

size_t WeightStore::Source::hash() const {
  constexpr size_t sample = 256;
  if (tensor.data() == nullptr) return value;
  return std::hash<std::string_view>()(bytesIn(tensor).substr(0, sample));
}

bool WeightStore::Source::operator==(const Source& other) const {
  if (tensor.type() != other.tensor.type() || tensor.shape() != other.tensor.shape()) return false;
  if (tensor.data() == nullptr || other.tensor.data() == nullptr)
    return tensor.data() == other.tensor.data() && value == other.value;
  return tensor.data() == other.tensor.data() || bytesIn(tensor) == bytesIn(other.tensor);
}

size_t WeightStore::RecipeHash::operator()(const Recipe& recipe) const {
  size_t hash = recipe.body.defined() ? recipe.body.hash() : 0;
  for (const auto& [id, source] : recipe.sources) hash = hash * 31 + source.hash();
  return hash;
}

std::optional<WeightStore::Recipe> WeightStore::recipeOf(const CompiledKernel& kernel,
                                                         size_t argument) {
  const FusedModel& model = *kernel.model;
  const std::vector<codegen::Buffer>& buffers = model.kernels[kernel.kernel].buffers();
  const auto sourceIn = [&](int buffer) {
    const ValueId id = buffers.at(buffer).value;
    const Value& value = model.graph[id];
    SMALTI_CHECK(std::holds_alternative<Constant>(value.definition) && value.layout.empty());
    return Source{std::get<Constant>(value.definition).tensor, id};
  };
  const int buffer = kernel.signature.buffers[argument];
  const codegen::ProgramBuffer& wanted = kernel.program.buffers[buffer];
  Recipe recipe{wanted.type};
  if (const auto* packed = std::get_if<codegen::Packed>(&wanted.kind)) {
    recipe.type = packed->type;
    recipe.axes = packed->axes;
    // Kernels number their buffers differently, so the sources are numbered as they come.
    std::map<int, int> ids;
    recipe.body = replaceLoads(packed->body, [&](const Expr& read) {
      const auto [entry, isNew] = ids.try_emplace(read.id(), ids.size());
      if (isNew) recipe.sources[entry->second] = sourceIn(read.id());
      const Exprs indices(read.indices().begin(), read.indices().end());
      return load(entry->second, read.type(), indices, read.mask());
    });
  } else if (buffers.at(buffer).constant) {
    recipe.sources[0] = sourceIn(buffer);
  } else {
    return std::nullopt;
  }
  recipe.bytes = evaluate(kernel.arguments[argument].bytes, {});
  return recipe;
}

std::string WeightStore::archiveKeyOf(const Recipe& recipe) const {
  if (archive_ == nullptr || !recipe.body.defined()) return {};
  std::string key =
      fmt::format("weights {} {} {} {} {}", nameOf(recipe.type), toString(recipe.axes),
                  toString(extentsOf(recipe.axes)), recipe.body.hash(), toString(recipe.body));
  for (const auto& [id, source] : recipe.sources)
    key += digestOf({nameOf(source.tensor.type()), bytesIn(source.tensor)});
  return key;
}

bool WeightStore::repeatsSource(const Recipe& recipe) const {
  if (!device_.usesHostMemory() || recipe.sources.size() != 1 || recipe.bytes < leastBorrowed)
    return false;
  const Tensor& source = recipe.sources.begin()->second.tensor;
  const auto startsSource = [&](const Exprs& axes, const Expr& body) {
    const Tensor packed = tabulate(recipe.type, axes, body, [&](int) { return source; });
    return bytesIn(source).starts_with(bytesIn(packed));
  };
  // The first slice rules out nearly all the others cheaply.
  return source.bytes() == recipe.bytes &&
         startsSource({recipe.axes.begin() + 1, recipe.axes.end()},
                      substitute(recipe.body, {recipe.axes[0]}, {0})) &&
         startsSource(recipe.axes, recipe.body);
}

Memory WeightStore::findMade(const Recipe& recipe, const std::string& key) const {
  if (!recipe.body.defined() || (key.empty() && repeatsSource(recipe))) {
    const auto owner = std::make_shared<Tensor>(recipe.sources.begin()->second.tensor);
    SMALTI_CHECK((recipe.body.defined() || owner->type() == recipe.type) &&
                 owner->bytes() == recipe.bytes);
    return {owner, owner->data()};
  }
  const auto saved = key.empty() ? std::nullopt : archive_->find(key);
  return saved && saved->size == recipe.bytes ? saved->data : nullptr;
}

void WeightStore::pack(const Recipe& recipe, const std::string& key,
                       const Memory& destination) const {
  const std::vector<int64_t> shape = evaluate(extentsOf(recipe.axes), {});
  const bool inPlace = device_.usesHostMemory();
  const Tensor packed =
      inPlace ? Tensor(recipe.type, shape, destination) : Tensor(recipe.type, shape);
  SMALTI_CHECK(packed.bytes() == recipe.bytes);
  tabulateInto(packed, recipe.axes, recipe.body,
               [&](int id) { return recipe.sources.at(id).tensor; });
  if (!inPlace) device_.copy(destination.get(), packed.data(), recipe.bytes);
  if (!key.empty()) archive_->keep(Archive::Kind::Weights, key, bytesIn(packed));
}

std::vector<Memory> WeightStore::place(std::vector<Recipe>& recipes, bool spends) const {
  std::vector<std::string> keys(recipes.size());
  std::vector<Memory> memories(recipes.size());
  parallelFor(recipes.size(), [&](size_t i) {
    keys[i] = archiveKeyOf(recipes[i]);
    memories[i] = findMade(recipes[i], keys[i]);
  });

  struct Copy {
    size_t recipe, allocation;
    int64_t offset;
  };
  std::vector<Copy> copies;
  std::vector<int64_t> sizes;  // One allocation, unless the device limits their size
  const int64_t largest = device_.largestAllocation();
  for (size_t i = 0; i < recipes.size(); ++i) {
    if (device_.usesHostMemory() && memories[i] && recipes[i].bytes >= leastBorrowed &&
        reinterpret_cast<uintptr_t>(memories[i].get()) % codegen::bufferAlignment == 0) {
      continue;
    }
    const int64_t bytes = alignUp(std::max<int64_t>(recipes[i].bytes, 1));
    if (sizes.empty() || bytes > largest - sizes.back()) sizes.push_back(0);
    copies.push_back({i, sizes.size() - 1, std::exchange(sizes.back(), sizes.back() + bytes)});
  }

  const auto allocations = mapped(
      sizes, [&](const int64_t bytes) { return device_.allocate(bytes, MemoryKind::Device); });
  const auto make = [&](size_t position) {
    const size_t i = copies[position].recipe;
    const Memory& allocation = allocations[copies[position].allocation];
    Recipe& recipe = recipes[i];
    const Memory destination(allocation, allocation.get() + copies[position].offset);
    if (const Memory made = std::exchange(memories[i], destination); made || recipe.bytes == 0) {
      device_.copy(destination.get(), made.get(), recipe.bytes);
    } else {
      pack(recipe, keys[i], destination);
    }
    if (spends) recipe.sources.clear();
  };
  // On a CPU each is in memory twice while it is made, so few are made at a time. A large one has
  // several threads to itself.
  const int64_t mostAtOnce = device_.usesHostMemory() ? 4 << 20 : INT64_MAX;
  for (size_t first = 0, end = 0; first < copies.size(); first = end) {
    while (end < copies.size() && copies[end].offset - copies[first].offset < mostAtOnce) ++end;
    parallelFor(end - first, [&](size_t position) { make(first + position); });
    // Small originals are freed into the heap. To trim that is slow in some processes.
    constexpr size_t mostTrims = 8;
    if (spends && end * mostTrims / copies.size() > first * mostTrims / copies.size())
      malloc_trim(0);
  }
  return memories;
}

void WeightStore::bind(std::span<CompiledKernel* const> kernels,
                       const std::function<void()>& release) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(placed_, [](const auto& entry) { return entry.second.expired(); });
  std::vector<Recipe> missing;
  std::unordered_map<Recipe, size_t, RecipeHash> positions;  // Among those
  std::vector<std::pair<Memory*, size_t>> waiting;
  for (CompiledKernel* kernel : kernels) {
    for (size_t i = 0; i < kernel->arguments.size(); ++i) {
      const std::optional<Recipe> recipe = recipeOf(*kernel, i);
      if (!recipe) continue;
      Memory& constant = kernel->arguments[i].constant;
      const auto known = placed_.find(*recipe);
      constant = known != placed_.end() ? known->second.lock() : nullptr;
      if (constant) continue;
      const auto [entry, isNew] = positions.try_emplace(*recipe, missing.size());
      if (isNew) missing.push_back(*recipe);
      waiting.emplace_back(&constant, entry->second);
    }
  }
  positions.clear();
  if (release) release();
  const std::vector<Memory> memories = place(missing, release != nullptr);
  for (const auto& [constant, position] : waiting) *constant = memories[position];
  for (size_t i = 0; i < missing.size() && !release; ++i)
    placed_[std::move(missing[i])] = memories[i];
}

void WeightStore::forget() {
  const std::scoped_lock lock(mutex_);
  placed_.clear();
}

int64_t WeightStore::bytesOf(const Bucket& bucket) {
  std::unordered_set<Recipe, RecipeHash> seen;
  int64_t bytes = 0;
  for (const CompiledKernel& kernel : bucket.kernels) {
    for (size_t i = 0; i < kernel.arguments.size(); ++i) {
      const std::optional<Recipe> recipe = recipeOf(kernel, i);
      if (recipe && seen.insert(*recipe).second) bytes += recipe->bytes;
    }
  }
  return bytes;
}

}  // namespace smalti::internal::engine
