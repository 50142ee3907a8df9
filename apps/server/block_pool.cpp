#include "block_pool.h"

#include <bit>
#include <optional>

#include "datatypes.h"
#include "settings.h"

namespace smalti::server {
namespace {

constexpr int64_t mostIdleBytes = 512 * mebibyte;
constexpr int64_t alignment = 256;

}  // namespace

struct BlockPool::Loan {
  Loan(std::shared_ptr<BlockPool> from, int64_t bytes)
      : pool(std::move(from)), memory(pool->budget_) {
    memory.hold(bytes);
    std::unique_lock lock(pool->mutex_);
    if (auto idle = pool->idle_.extract(bytes)) {
      pool->idleBytes_ -= bytes;
      block = std::move(idle.mapped());
      return;
    }
    lock.unlock();
    block = pool->model_.allocate(ElementType::UInt8, {bytes}, Location::Pinned);
  }

  Loan(const Loan&) = delete;

  ~Loan() {
    const std::scoped_lock lock(pool->mutex_);
    if (block->bytes() > mostIdleBytes) return;
    pool->idle_.emplace(block->bytes(), *block);
    pool->idleBytes_ += block->bytes();
    while (pool->idleBytes_ > mostIdleBytes)
      pool->idleBytes_ -= pool->idle_.extract(std::prev(pool->idle_.end())).key();
  }

  std::shared_ptr<BlockPool> pool;
  MemoryBudget::Share memory;
  std::optional<Tensor> block;
};

BlockPool::Tensors BlockPool::take(const std::vector<Port>& ports, std::vector<Shape> shapes) {
  std::vector<int64_t> offsets;
  int64_t end = 0;
  for (size_t i = 0; i < ports.size(); ++i) {
    int64_t bytes = bytesOf(ports[i].type);
    for (const int64_t size : shapes[i]) bytes *= size;
    offsets.push_back(end);
    end += (bytes + alignment - 1) / alignment * alignment;
  }
  const auto loan = std::make_shared<Loan>(shared_from_this(),
                                           std::bit_ceil<uint64_t>(std::max<int64_t>(end, 4096)));
  Tensors taken{{}, loan};
  for (size_t i = 0; i < ports.size(); ++i) {
    taken.tensors.push_back(Tensor::borrow(
        ports[i].type, std::move(shapes[i]),
        static_cast<std::byte*>(loan->block->data()) + offsets[i], loan->block->location()));
  }
  return taken;
}

}  // namespace smalti::server
