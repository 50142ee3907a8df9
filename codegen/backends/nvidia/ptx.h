#pragma once

// The PTX instructions that we use, one function each. Shared-memory addresses are 32-bit
// integers. A `predicate` that is not defined means always.

#include <string>

#include "codegen/llvm/function.h"

namespace smalti::internal::codegen {

class Ptx {
 public:
  using Value = ir::Value;
  using Values = ir::Values;

  explicit Ptx(ir::Function& f) : f_(f) {}

  /// Lane 0's value, which the assembler then knows to be the same across the warp.
  Value uniform(Value value);
  /// The word of the lane whose index differs in `bits`.
  Value exchange(Value word, int bits);
  /// True in one lane of the warp.
  Value elect();
  void syncWarp();
  void barrier(Value id, int threads);
  void arriveAtBarrier(Value id, int threads);

  /// "ex2", "rcp", "rsqrt" or "tanh".
  Value approximate(std::string_view function, Value operand);

  /// Two Float32s as the low half of a word, rounded and saturated to bytes; `above` moves up.
  Value packIntegers(ElementType type, Value low, Value high, Value above);
  /// The same as e4m3 codes, in 16 bits.
  Value packFloat8(Value low, Value high);

  /// Up to 16 bytes. A load gives zero where `predicate` is false.
  Value loadGlobal(ir::Type type, Value pointer, int64_t offset, Value predicate, bool constant);
  void storeGlobal(Value value, Value pointer, int64_t offset, Value predicate);
  void prefetchGlobal(Value pointer);

  /// cp.async: 16 bytes to shared memory, of which those after the first `bytes` are zeros.
  void startCopy(Value address, int64_t offset, Value pointer, int64_t pointerOffset, Value bytes,
                 Value predicate);
  /// Ends a group of those, and waits until only the latest `pending` groups may be unfinished.
  void commitCopies();
  void waitForCopies(int pending);

  Values loadMatrices(Value address, int64_t offset, int count, bool transposed);
  /// One mma.sync, whose shape and types are `name`.
  Values multiplyInWarp(std::string_view name, const Values& left, const Values& right,
                        const Values& sums);
  Value roundToTensorFloat(Value word);

  /// Waits for the kernel before this one, and lets the one after it start.
  void waitForPredecessor();
  void releaseSuccessor();
  void setRegisterCount(int registers, bool increase);

  void initialiseBarrier(Value barrier, int arrivals);
  void publishBarriers();
  void arrive(Value barrier, Value predicate);
  void arriveInCluster(Value remoteBarrier, Value predicate);
  void arriveExpecting(Value barrier, int64_t bytes, Value predicate = {});
  void waitForPhase(Value barrier, Value parity, bool acrossCluster = false);
  /// Makes ordinary stores to shared memory visible to the MMA unit.
  void fenceAsyncProxy();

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
  /// `text` spells the outputs and then the operands as $0, $1 and so on. The outputs start as
  /// `tied`, if that is given.
  Values issue(const std::string& text, const Values& operands = {}, Value predicate = {},
               const ir::Types& outputs = {}, const Values& tied = {});
  /// The registers that move a value of `type`: how many, and of what type.
  std::pair<int, ir::Type> registersFor(ir::Type type) const;

  ir::Function& f_;
};

}  // namespace smalti::internal::codegen
