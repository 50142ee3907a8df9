#pragma once

// A run that follows a script makes and drops many small things: shapes, lists, counters. The next
// run makes the same ones, so a session keeps their memory, and a steady run allocates nothing.

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

namespace smalti::internal::engine {

/// Keeps freed blocks by size. Each came from `operator new`, so a block may be freed on any
/// thread, with any recycler in use or with none.
class Recycler {
 public:
  /// Larger blocks are not kept.
  static constexpr size_t largest = 1 << 20;

  Recycler() = default;
  ~Recycler() { clear(); }
  Recycler(const Recycler&) = delete;

  /// While one lives, its thread takes from the recycler and gives to it.
  class InUse {
   public:
    explicit InUse(Recycler& recycler) : outer_(std::exchange(place_, &recycler)) {}
    ~InUse() { place_ = outer_; }
    InUse(const InUse&) = delete;

   private:
    Recycler*& place_ = current;
    Recycler* outer_;
  };

  static void* take(size_t bytes);
  static void give(void* block, size_t bytes);
  void clear();

 private:
  struct Block {
    Block* next;
  };

  static constinit inline thread_local Recycler* current = nullptr;

  std::array<Block*, 21> kept_{};  ///< By the logarithm of their size
};

/// An allocator for the standard library's containers and shared pointers.
template <class Item>
struct Recycled {
  using value_type = Item;  // NOLINT(readability-identifier-naming)

  Recycled() = default;
  template <class Other>
  Recycled(const Recycled<Other>&) {}
  bool operator==(const Recycled&) const = default;

  Item* allocate(size_t count) { return static_cast<Item*>(Recycler::take(count * sizeof(Item))); }
  void deallocate(Item* items, size_t count) {
    Recycler::give(static_cast<void*>(items), count * sizeof(Item));
  }
};

template <class Item>
using RecycledList = std::vector<Item, Recycled<Item>>;

}  // namespace smalti::internal::engine
