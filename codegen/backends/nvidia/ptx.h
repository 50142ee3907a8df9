#pragma once

// PTX instructions as inline assembly; those that a Vendor's function stands for are spelt there.
// Shared-memory addresses are 32-bit integers. A `predicate` that is not defined means always.

#include <string>

#include "codegen/llvm/function.h"

namespace smalti::internal::codegen {

/// "{$3, $4}"
std::string registerList(size_t first, size_t count);
ir::Types typesOf(const ir::Values& values);

class Ptx {
 public:
  using Value = ir::Value;
  using Values = ir::Values;

  explicit Ptx(ir::Function& f) : f_(f) {}

  /// `text` spells the outputs and then the operands as $0, $1 and so on. The outputs start as
  /// `tied`, if that is given.
  Values issue(const std::string& text, const Values& operands = {}, Value predicate = {},
               const ir::Types& outputs = {}, const Values& tied = {});

  /// True in one lane of the warp.
  Value elect();
  void syncWarp();
  void barrier(Value id, int threads);

  /// Two Float32s as the low half of a word, rounded and saturated to bytes; `above` moves up.
  Value packIntegers(ElementType type, Value low, Value high, Value above);
  /// The same as e4m3 codes, in 16 bits.
  Value packFloat8(Value low, Value high);

  /// Waits for the kernel before this one.
  void waitForPredecessor();
  void setRegisterCount(int registers, bool increase);

  void initialiseBarrier(Value barrier, int arrivals);
  void publishBarriers();
  void arrive(Value barrier, Value predicate);
  void arriveInCluster(Value remoteBarrier, Value predicate);
  void arriveExpecting(Value barrier, int64_t bytes, Value predicate = {});
  void waitForPhase(Value barrier, Value parity, bool acrossCluster = false);

  void arriveAtClusterBarrier();
  void waitAtClusterBarrier();
  Value addressInBlock(Value address, Value rank);
  /// Four words into another block's shared memory, counted on its barrier.
  void sendToBlock(Value remoteAddress, const Values& words, Value remoteBarrier, Value predicate);

  void prefetchTensorMap(Value map);
  /// Brings a box into the L2 cache.
  void prefetchTensor(Value map, const Values& coordinates);
  /// Coordinates and im2col offsets go innermost first. `blocks` is a multicast mask, or zero.
  void copyTensor(Value destination, Value map, const Values& coordinates, const Values& offsets,
                  Value barrier, int blocks);

  void fenceMatrixRegisters();
  void commitMatrixGroup();
  void waitForMatrixGroups(int pending);
  struct Sparsity {
    Value selections;  ///< None for a dense left operand
    int pair;          ///< Which two threads of four supply them
  };
  /// One wgmma. `left` is a descriptor, or four registers. Bytes with float sums are e4m3 codes.
  Values multiplyMatrices(ElementType leftType, ElementType rightType, const Values& sums,
                          const Values& left, Value right, Value accumulate, bool transposeRight,
                          const Sparsity& sparsity);
  /// The same values, which LLVM can no longer move across this point.
  Values pin(const Values& values);

 private:
  ir::Function& f_;
};

}  // namespace smalti::internal::codegen
