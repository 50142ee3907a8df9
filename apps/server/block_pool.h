#pragma once

#include <smalti/smalti.h>

#include <mutex>

#include "memory_budget.h"

namespace smalti::server {

/// Host memory that a model's device copies at full speed. Pinning takes milliseconds, so blocks
/// are kept for later runs. Any thread may take and drop them.
class BlockPool : public std::enable_shared_from_this<BlockPool> {
 public:
  /// Tensors that lie in one block, which is counted in the budget until `owner` goes.
  struct Tensors {
    std::vector<Tensor> tensors;
    std::shared_ptr<const void> owner;
  };

  BlockPool(Model model, MemoryBudget& budget) : model_(std::move(model)), budget_(budget) {}

  /// One for each port, with no defined contents.
  Tensors take(const std::vector<Port>& ports, std::vector<Shape> shapes);

 private:
  struct Loan;

  Model model_;
  MemoryBudget& budget_;
  std::mutex mutex_;
  std::multimap<int64_t, Tensor> idle_;  ///< By size
  int64_t idleBytes_ = 0;
};

}  // namespace smalti::server
