#pragma once

#include "codegen/backends/gpu/thread.h"

namespace smalti::internal::codegen {

/// Dots on the target's MmaInstruction, which are done as soon as they are started.
class WarpMma : public MmaLowering {
 public:
  explicit WarpMma(Thread& thread) : thread_(thread) {}
  void start(std::span<const Dot> dots, const std::function<void()>& meanwhile) override;

 private:
  Thread& thread_;
};

}  // namespace smalti::internal::codegen
