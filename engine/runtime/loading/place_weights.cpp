#include "engine/runtime/loading/place_weights.h"

#include <malloc.h>

#include "engine/runtime/loading/upload.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

using Kind = Store::Kind;

/// A process may have only so many mappings, so smaller weights are copied.
constexpr int64_t leastBorrowed = 256 << 10;

class Placement {
 public:
  Placement(std::span<const Weight> weights, const Device& device, std::span<Store* const> stores,
            WeightMaker* maker)
      : device_(device), stores_(stores), maker_(maker) {
    for (const Weight& weight : weights) {
      const auto holds = [&](Store* it) { return it->holds(Kind::Weights, weight.name); };
      const auto holder = std::ranges::find_if(stores, holds);
      items_.push_back({weight, holder != stores.end() ? *holder : nullptr});
    }
  }

  std::optional<std::vector<Memory>> run(bool keeps) {
    int64_t newBytes = 0;
    for (const Item& item : items_) {
      if (item.holder == nullptr && maker_ == nullptr) return std::nullopt;
      if (item.holder == nullptr) newBytes += item.weight.bytes;
    }
    for (Store* store : stores_) {
      if (!keeps || maker_ == nullptr) continue;
      if (store->makeRoom(newBytes)) keepers_.push_back(store);
      for (const Item& item : items_) {
        if (store->wantsRecipe(item.weight.name))
          keepRecipe(*store, item.weight.name, maker_->recipeOf(item.weight));
      }
    }
    if (device_.usesHostMemory()) parallelFor(items_.size(), [&](size_t i) { borrow(items_[i]); });
    const std::vector<Item*> copies = allocate();
    device_.usesHostMemory() ? fillOnHost(copies) : fillOnGpu(copies);
    if (hasFailed_) return std::nullopt;
    return mapped(items_, &Item::place);
  }

 private:
  struct Item {
    const Weight& weight;
    Store* holder;
    Memory place;
  };

  /// Null unless the bytes are ready in host memory.
  Memory find(Item& item) const {
    if (Memory own = maker_ != nullptr ? maker_->recipeOf(item.weight).find() : nullptr) return own;
    const auto found =
        item.holder ? item.holder->find(Kind::Weights, item.weight.name) : std::nullopt;
    if (found && found->size == item.weight.bytes) return found->data;
    item.holder = nullptr;
    return nullptr;
  }

  void finish(const Item& item, const std::byte* bytes) const {
    const std::string_view text(reinterpret_cast<const char*>(bytes), item.weight.bytes);
    for (Store* store : keepers_) {
      if (item.holder == nullptr) store->keep(Kind::Weights, item.weight.name, text);
    }
    if (maker_ != nullptr) maker_->finish(item.weight);
  }

  void borrow(Item& item) const {
    Memory found = item.weight.bytes >= leastBorrowed ? find(item) : nullptr;
    if (!found || reinterpret_cast<uintptr_t>(found.get()) % codegen::bufferAlignment != 0) return;
    item.place = std::move(found);
    finish(item, item.place.get());
  }

  /// For those that have no place yet, which it returns. There is one allocation, unless the device
  /// limits their size.
  std::vector<Item*> allocate() {
    std::vector<Item*> copies;
    std::vector<std::pair<size_t, int64_t>> places;
    std::vector<int64_t> sizes;
    const int64_t largest = device_.largestAllocation();
    for (Item& item : items_) {
      if (item.place) continue;
      const int64_t bytes = alignUp(std::max<int64_t>(item.weight.bytes, 1));
      if (sizes.empty() || bytes > largest - sizes.back()) sizes.push_back(0);
      places.emplace_back(sizes.size() - 1, std::exchange(sizes.back(), sizes.back() + bytes));
      copies.push_back(&item);
    }
    const auto allocations = mapped(
        sizes, [&](const int64_t bytes) { return device_.allocate(bytes, MemoryKind::Device); });
    for (size_t i = 0; i < copies.size(); ++i) {
      const Memory& allocation = allocations[places[i].first];
      copies[i]->place = Memory(allocation, allocation.get() + places[i].second);
    }
    return copies;
  }

  void fill(Item& item) {
    const int64_t bytes = item.weight.bytes;
    if (const Memory found = find(item)) {
      device_.copy(item.place.get(), found.get(), bytes);
      finish(item, found.get());
    } else if (maker_ == nullptr) {
      hasFailed_ = true;
    } else if (device_.usesHostMemory()) {
      maker_->recipeOf(item.weight).packInto(item.place.get());
      finish(item, item.place.get());
    } else {
      const Tensor packed(ElementType::UInt8, {bytes});
      maker_->recipeOf(item.weight).packInto(packed.data());
      device_.copy(item.place.get(), packed.data(), bytes);
      finish(item, packed.data());
    }
  }

  /// Each is in memory twice while it is made, so few are made at a time. A large one has several
  /// threads to itself.
  void fillOnHost(std::span<Item* const> copies) {
    constexpr int64_t mostAtOnce = 4 << 20;
    const int64_t room = maker_ != nullptr ? mostAtOnce : INT64_MAX;
    int64_t untrimmed = 0;
    for (size_t first = 0, end = 0; first < copies.size(); first = end) {
      int64_t bytes = 0;
      while (end < copies.size() && bytes < room) bytes += copies[end++]->weight.bytes;
      parallelFor(end - first, [&](size_t position) { fill(*copies[first + position]); });
      // Small originals are freed into the heap. To trim that is slow in some processes.
      constexpr size_t mostTrims = 8;
      untrimmed += bytes;
      if (maker_ != nullptr && untrimmed >= mostAtOnce &&
          end * mostTrims / copies.size() > first * mostTrims / copies.size()) {
        malloc_trim(0);
        untrimmed = 0;
      }
    }
  }

  void fillOnGpu(std::span<Item* const> copies) {
    std::vector<Item*> rest;
    // A few at a time, since each may be a mapping.
    constexpr size_t mostOpen = 1024;
    for (size_t first = 0; first < copies.size(); first += mostOpen) {
      std::vector<Item*> opened;
      std::vector<Upload> uploads;
      for (Item* item : copies.subspan(first, std::min(mostOpen, copies.size() - first))) {
        auto source =
            item->holder != nullptr ? item->holder->open(item->weight.name) : std::nullopt;
        const bool isStored = source && source->bytes == item->weight.bytes;
        (isStored ? opened : rest).push_back(item);
        if (isStored) uploads.push_back({std::move(*source), item->place.get()});
      }
      const std::vector<bool> arrived = upload(uploads, device_);
      for (size_t i = 0; i < opened.size(); ++i) {
        if (!arrived[i]) opened[i]->holder = nullptr;
        arrived[i] ? finish(*opened[i], nullptr) : rest.push_back(opened[i]);
      }
    }
    parallelFor(rest.size(), [&](size_t position) { fill(*rest[position]); });
  }

  const Device& device_;
  std::span<Store* const> stores_;
  WeightMaker* maker_;
  std::vector<Item> items_;
  std::vector<Store*> keepers_;
  std::atomic<bool> hasFailed_ = false;
};

}  // namespace

std::optional<std::vector<Memory>> placeOnDevice(std::span<const Weight> weights,
                                                 const Device& device,
                                                 std::span<Store* const> stores, WeightMaker* maker,
                                                 bool keeps) {
  if (weights.empty()) return std::vector<Memory>();
  return Placement(weights, device, stores, maker).run(keeps);
}

}  // namespace smalti::internal::engine
