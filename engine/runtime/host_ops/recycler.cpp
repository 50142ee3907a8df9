#include "engine/runtime/host_ops/recycler.h"

#include <algorithm>
#include <bit>
#include <new>

namespace smalti::internal::engine {
namespace {

int sizeClassOf(size_t bytes) {
  return static_cast<int>(std::bit_width(std::max(bytes, sizeof(std::max_align_t)) - 1));
}

}  // namespace

void* Recycler::take(size_t bytes) {
  if (bytes > largest) return operator new(bytes);
  const int sizeClass = sizeClassOf(bytes);
  Block* block = current != nullptr ? current->kept_[sizeClass] : nullptr;
  if (block == nullptr) return operator new(size_t{1} << sizeClass);
  current->kept_[sizeClass] = block->next;
  return block;
}

void Recycler::give(void* block, size_t bytes) {
  if (bytes > largest || current == nullptr) {
    operator delete(block);
    return;
  }
  Block*& first = current->kept_[sizeClassOf(bytes)];
  first = new (block) Block{first};
}

void Recycler::clear() {
  for (Block*& first : kept_) {
    while (first != nullptr) operator delete(std::exchange(first, first->next));
  }
}

}  // namespace smalti::internal::engine
