#pragma once

// The code of one GPU thread: its parameters, its registers and the memories that it reaches.

#include <map>

#include "codegen/backends/gpu/block_plan.h"
#include "codegen/backends/gpu/vendor.h"

namespace smalti::internal::codegen {

/// What a Load's id refers to: one of the program's buffers, or a stage of shared memory.
struct Memory {
  ElementType type;
  ir::Value base;  ///< A global pointer, or a slot that holds a shared address
  bool shared = false;
  bool constant = false;
  int swizzleBytes = 0;
  bool mayOverflow = false;
};

/// An element to be written.
struct Write {
  int memory;
  Expr offset;
  Expr value;
  Expr mask;
};

class Thread {
 public:
  Thread(const Program& program, const Target& target, const BlockPlan& plan,
         CreateVendor* createVendor);

  const Program& program;
  const Target& target;
  const BlockPlan& plan;
  const Accuracy accuracy;
  const std::unique_ptr<Vendor> vendor;
  ir::Function& f;

  /// The values of symbols, and of the axes in scope.
  std::unordered_map<Expr, ir::Value> bindings;
  /// The program's buffers, then its pipelines' current stages, then the exchange area.
  std::vector<Memory> memories;
  ir::Value faultWord;
  /// 32-bit integers. All but `lane` are known to be the same across a warp.
  ir::Value sharedBase, warp, lane, consumer, warpInConsumer, rank;

  ir::Value word(int64_t value) const { return f.module().word(value); }
  ir::Value sharedAddress(int64_t offset) { return f.add(sharedBase, word(offset)); }
  ir::Value sharedPointer(ir::Value address) const { return vendor->sharedPointer(address); }
  int memoryOfPipeline(int pipeline) const {
    return static_cast<int>(program.buffers.size()) + pipeline;
  }
  int exchangeMemory() const { return static_cast<int>(memories.size()) - 1; }
  ir::Value stageAddress(int pipeline, ir::Value stage);
  /// Makes `stage` the one from which a pipeline's tile is loaded.
  void pointAt(int pipeline, ir::Value stage);
  /// The value of Distribution::thread, in 32 bits.
  ir::Value indexInConsumer();
  void bind(const Expr& position, ir::Value value);
  void syncConsumer();
  /// Makes the run fail if `happened` is true.
  void report(Fault fault, ir::Value happened);

  /// The slot of an element that this thread holds.
  ir::Value registerAt(const Expr& element);
  /// All that it holds of a tile.
  ir::Values read(const Expr& tile);
  void write(const Expr& tile, const ir::Values& values);

  /// `value` with its functions lowered and its pipelines' tiles as loads from shared memory.
  Expr lowered(const Expr& value) const;
  /// That, at each element along `axes` that this thread holds.
  Exprs atElements(const Expr& value, const Exprs& axes, const Distribution& distribution) const;
  Exprs atElements(const Expr& value, const Exprs& axes) const {
    return atElements(value, axes, plan.distribution);
  }

 private:
  struct Tile {
    Exprs axes;
    ir::Values slots;
  };
  std::map<int, Tile> tiles_;
};

}  // namespace smalti::internal::codegen
