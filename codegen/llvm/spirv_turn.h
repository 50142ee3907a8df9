#pragma once

#include <mutex>

namespace smalti::internal::codegen::ir {

/// Must be held while LLVM emits SPIR-V. That back end keeps its tables in one static object, and
/// leaves some of them filled: a later module whose function gets an earlier one's address then
/// gets its labels too, and is silently wrong. So threads take turns, and each leaves it as new.
class SpirvTurn {
 public:
  SpirvTurn();
  ~SpirvTurn();
  SpirvTurn(const SpirvTurn&) = delete;

 private:
  std::scoped_lock<std::mutex> lock_;
};

}  // namespace smalti::internal::codegen::ir
