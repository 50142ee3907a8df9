#pragma once

#include "codegen/backends/gpu/ring.h"

namespace smalti::internal::codegen {

/// The consumer computes each tile when it advances, while a warpgroup MMA may be reading the last.
class OnDemandCopies : public CopyLowering {
 public:
  OnDemandCopies(Thread& thread, ir::Value ordinal);
  void advance(const std::vector<int>& pipelines) override;

 private:
  struct Ring {
    RingCursor cursor;
    ir::Value step;  ///< A slot
  };

  Thread& thread_;
  std::map<int, Ring> rings_;
};

}  // namespace smalti::internal::codegen
