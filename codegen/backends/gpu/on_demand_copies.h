#pragma once

#include "codegen/backends/gpu/ring.h"

namespace smalti::internal::codegen {

/// The consumer computes each tile when it advances, while a warpgroup MMA may be reading the last.
class OnDemandCopies : public CopyLowering {
 public:
  OnDemandCopies(Thread& thread, std::span<PipelineState> states)
      : thread_(thread), states_(states) {}
  void advance(const std::vector<int>& pipelines) override;

 private:
  Thread& thread_;
  std::span<PipelineState> states_;
};

}  // namespace smalti::internal::codegen
