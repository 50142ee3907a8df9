#pragma once

// The parts of the lowering of a GPU program. Two of them have several forms, of which a Vendor
// supplies the starred ones.
//
//   MmaLowering    MultiplyAdds, WarpMma (over the table of MmaInstructions), warpgroup MMA*
//   CopyLowering   Prefetcher (through registers, or asynchronous copies), OnDemandCopies, TMA*

#include <functional>
#include <memory>
#include <span>
#include <unordered_set>

#include "codegen/llvm/module.h"
#include "codegen/tile/program.h"

namespace smalti::internal::codegen {

class Thread;
struct PipelineState;

/// Emits the life of a consumer's thread: the program's body, for each of its consumer's tasks.
void lowerConsumer(Thread& thread);

/// Calls `body` with each task of this block bound, from the one at `first` in steps of `stride`.
/// `body` is given the task's position among the block's.
void forEachTask(Thread& thread, ir::Value first, int stride,
                 const std::function<void(ir::Value ordinal)>& body);

/// If the task that is bound works, computes Program::taskValues and emits `body`. The kernel
/// before must have ended.
void withTaskValues(Thread& thread, bool wholeWarp, const std::function<void()>& body);

using Barriers = std::unordered_set<const Statement*>;

/// The statements that need a barrier before them: those that touch an ordered buffer which has
/// been stored to since the last barrier, or that store to one which has been loaded from. Buffers
/// are told apart, and their elements are not.
Barriers placeBarriers(const Program& program);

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

std::unique_ptr<MmaLowering> createMultiplyAdds(Thread& thread);
std::unique_ptr<MmaLowering> createWarpMma(Thread& thread);
/// Starts the first tiles of the task that is bound.
std::unique_ptr<CopyLowering> createPrefetcher(Thread& thread);
std::unique_ptr<CopyLowering> createOnDemandCopies(Thread& thread, std::span<PipelineState> states);

/// Combines in registers, then across lanes by shuffles, then across warps through shared memory.
/// Every thread that holds an element of the result computes the same bits for it.
void lowerReduce(Thread& thread, const ReduceTile& reduce);

/// For a cluster whose ranks share one block. Each thread leaves its sums in shared memory, and
/// adds up its own share of its twins', in the order of their ranks.
void lowerSumInBlock(Thread& thread, const SumAcrossCluster& sum);

}  // namespace smalti::internal::codegen
