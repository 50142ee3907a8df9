#pragma once

// What differs between makers of GPUs in the code of one thread. The defaults are plain LLVM IR.
// An address in shared memory is a 32-bit integer, which only sharedPointer() makes a pointer.

#include <memory>

#include "codegen/backends/gpu/block_plan.h"
#include "codegen/backends/gpu/fast_math.h"
#include "codegen/llvm/function.h"

namespace smalti::internal::codegen {

/// LLVM numbers these alike for every GPU.
constexpr int globalSpace = 1;
constexpr int sharedSpace = 3;

class Vendor {
 public:
  using Value = ir::Value;
  using Values = ir::Values;

  Vendor(ir::Function& f, const BlockPlan& plan) : f_(f), plan_(plan) {}
  Vendor(const Vendor&) = delete;
  virtual ~Vendor() = default;

  /// Gives the function the attributes that the plan's block calls for.
  virtual void declareLimits() = 0;
  /// Optimises the finished module and emits it.
  virtual std::string emit(CodeForm form) = 0;

  /// These three have 32 bits.
  virtual Value threadIndex() = 0;
  virtual Value blockIndex() = 0;
  virtual Value blockCount() = 0;
  /// A word that is the same across the warp, which the compiler then knows.
  virtual Value uniform(Value word) { return word; }
  /// The value of the lane whose index differs in `bits`; any scalar type. Needs Target::shuffles.
  Value exchange(Value value, int bits);
  /// Waits for a `group` of the block's threads, which then see each other's stores. A vendor may
  /// wait for the whole block instead, unless it has consumers or producer warps.
  virtual void barrier(Value group, int threads) = 0;

  /// The address at which the plan's shared memory starts. Asked for once, at the function's start.
  virtual Value sharedBase();
  virtual Value sharedPointer(Value address);

  /// Up to 16 bytes, aligned to their size. A load gives zero where `predicate` is false.
  virtual Value loadGlobal(ir::Type type, Value pointer, int64_t offset, Value predicate,
                           bool constant);
  virtual void storeGlobal(Value value, Value pointer, int64_t offset, Value predicate);
  virtual void prefetchGlobal(Value /*pointer*/) {}

  /// Of a Float32. Tanh needs Target::approximateTanh.
  virtual Value approximate(Approximation function, Value operand) = 0;

  /// One instruction. The operands are in pieces of its `depthRun`, by depth and then by line, and
  /// the sums are by line and then by column.
  virtual Values multiplyMatrices(const MmaInstruction& instruction, const Values& left,
                                  const Values& right, const Values& sums, bool unsignedLeft);
  /// Loads `count` matrices of 8 rows of 16 bytes from shared memory, a word of each into every
  /// lane, as an instruction's operands lie. Each eight lanes give the addresses of one's rows.
  virtual Values loadMatrices(Value address, int64_t offset, int count, bool transposed);
  virtual bool loadsMatrices() const { return false; }

  /// A word of two or four Float32s as bytes, the first lowest; nothing if no instruction makes
  /// one.
  virtual Value packBytes(ByteKind /*kind*/, const Values& /*reals*/) { return {}; }

 protected:
  virtual Value exchangeWord(Value word, int bits) = 0;

  ir::Function& f_;
  const BlockPlan& plan_;
  /// The array that the default sharedBase() declares.
  Value shared_;
};

/// For the target of `f`'s module.
std::unique_ptr<Vendor> createVendor(ir::Function& f, const BlockPlan& plan);

}  // namespace smalti::internal::codegen
