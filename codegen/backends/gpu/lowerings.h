#pragma once

// The two parts of a GPU program that have several lowerings. A Vendor supplies the starred ones.
//
//   MmaLowering    MultiplyAdds, WarpMma (over the table of MmaInstructions), warpgroup MMA*
//   CopyLowering   Prefetcher (through registers, or asynchronous copies), OnDemandCopies, TMA*

#include <functional>
#include <span>

#include "codegen/tile/program.h"

namespace smalti::internal::codegen {

class Thread;
struct PipelineState;

/// Lowers those of one task's Dots that are of one MmaKind.
class MmaLowering {
 public:
  virtual ~MmaLowering() = default;

  /// Starts successive Dots. Their operands in registers may all be prepared first, so none may be
  /// the tile of an earlier one. `meanwhile` is called where it delays them least.
  virtual void start(std::span<const Dot> dots, const std::function<void()>& meanwhile) = 0;
  /// Waits until only the latest `pending` may still be running.
  virtual void wait(int /*pending*/) {}
};

/// Lowers the consumer's side of those of one task's pipelines that have one kind of Fetch.
class CopyLowering {
 public:
  virtual ~CopyLowering() = default;

  /// Takes the next tile of each of `pipelines`, and points the pipeline's Memory at its stage.
  virtual void advance(const std::vector<int>& pipelines) = 0;
  /// Gives back the oldest tile held.
  virtual void release(int /*pipeline*/) {}
  /// Starts the copies for which the last advance() made room. It must come before the next, in the
  /// same branch, and may be called again to no effect.
  virtual void refill() {}
};

}  // namespace smalti::internal::codegen
