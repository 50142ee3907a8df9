#pragma once

// What differs between makers of GPUs in the code of one thread. The defaults are plain LLVM IR,
// or else an internal error: the lowering asks only for what the Target says that there is.
// An address in shared memory is a 32-bit integer, which only sharedPointer() makes a pointer.

#include <memory>

#include "codegen/backends/gpu/block_plan.h"
#include "codegen/backends/gpu/fast_math.h"
#include "codegen/backends/gpu/lowerings.h"
#include "codegen/llvm/function.h"

namespace smalti::internal::codegen {

/// LLVM numbers these alike for every GPU.
constexpr int globalSpace = 1;
constexpr int sharedSpace = 3;

/// A global pointer or a shared address, and a displacement in bytes that fits in an instruction.
struct Address {
  ir::Value base;
  int64_t offset;
};

class Vendor {
 public:
  using Value = ir::Value;
  using Values = ir::Values;

  /// Gives the parameters that follow the Signature's, of which `addresses` are addresses.
  using OwnParameters = std::function<ir::Types(const ir::Module& module, int addresses)>;

  /// Starts a module, and in it the program's function.
  Vendor(const Program& program, const Target& target, const BlockPlan& plan,
         const OwnParameters& ownParameters = {});
  Vendor(const Vendor&) = delete;
  virtual ~Vendor() = default;

  ir::Function& function() { return f_; }
  const Signature& signature() const { return signature_; }
  /// The address that is the Signature's argument at `position`.
  virtual Value address(int position) { return f_.parameter(position); }

  /// Gives the function the attributes that the plan's block calls for.
  virtual void declareLimits() = 0;
  /// Emits the function's body, which is `consumer` for every warp that is no producer.
  virtual void specialiseWarps(Thread& /*thread*/, const std::function<void()>& consumer) {
    consumer();
  }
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
  /// Counts as one of the `threads` without waiting. Only blocks with several consumers need it.
  virtual void arriveAtBarrier(Value /*group*/, int /*threads*/) { lacks("named barriers"); }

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

  /// One instruction. The operands are in pieces of its `kRun`, along K and then by line, and
  /// the sums are by line and then by column.
  virtual Values multiplyMatrices(const MmaInstruction& instruction, const Values& /*left*/,
                                  const Values& /*right*/, const Values& /*sums*/,
                                  bool /*unsignedLeft*/) {
    lacks(instruction.name);
  }
  /// Loads `count` matrices of 8 rows of 16 bytes from shared memory, a word of each into every
  /// lane, as an instruction's operands lie. Each eight lanes give the addresses of one's rows.
  virtual Values loadMatrices(Value /*address*/, int64_t /*offset*/, int /*count*/,
                              bool /*transposed*/) {
    lacks("loads of matrices");
  }
  virtual bool loadsMatrices() const { return false; }

  /// A word of two or four Float32s as bytes, the first lowest; nothing if no instruction makes
  /// one.
  virtual Value packBytes(ByteKind /*kind*/, const Values& /*reals*/) { return {}; }

  /// `high` with its lowest byte from that place in `word`; nothing unless that is one instruction.
  virtual Value insertByte(Value /*word*/, int /*place*/, Value /*high*/) { return {}; }
  /// The `mask` of a word, and the bits of `set`.
  virtual Value maskAndSet(Value word, Value mask, Value set) {
    return f_.bitOr(f_.bitAnd(word, mask), set);
  }
  /// Two Float16s from the float8 codes in 16 bits; nothing if no instruction makes them.
  virtual Value widenFloat8(Value /*pair*/) { return {}; }

  // Target::warpgroupMma
  virtual std::unique_ptr<MmaLowering> warpgroupMma(Thread& /*thread*/) { lacks("warpgroup MMA"); }
  /// Lets such an MMA read what this thread has stored to shared memory.
  virtual void publishStores() {}

  // Target::tma
  virtual std::unique_ptr<CopyLowering> tmaCopies(Thread& /*thread*/,
                                                  std::span<PipelineState> /*states*/) {
    lacks("TMA");
  }

  // Target::asynchronousCopies
  /// 16 bytes to shared memory, of which those after the first `bytes` are zeros.
  virtual void startCopy(Address /*to*/, Address /*from*/, Value /*bytes*/, Value /*predicate*/) {
    lacks("asynchronous copies");
  }
  /// Ends a group of those, and waits until only the latest `pending` groups may be unfinished.
  virtual void commitCopies() {}
  virtual void waitForCopies(int /*pending*/) {}

  // Target::largestCluster
  virtual void sumAcrossCluster(Thread& /*thread*/, const SumAcrossCluster& /*sum*/) {
    lacks("clusters");
  }

  /// `barrier` counts among BlockPlan::gatherBarriers, and `parity` is that of its earlier uses.
  virtual void gatherAcrossCluster(Thread& /*thread*/, const GatherAcrossCluster& /*gather*/,
                                   Value /*barrier*/, Value /*parity*/) {
    lacks("clusters");
  }

  // Target::dependentLaunch
  /// Waits for the kernel before this one, and lets the one after it start.
  virtual void waitForPredecessor() { lacks("dependent launch"); }
  virtual void releaseSuccessor() {}

 protected:
  virtual Value exchangeWord(Value word, int bits) = 0;
  [[noreturn]] void lacks(std::string_view capability) const;

  const Signature signature_;
  ir::Module module_;
  ir::Function f_;
  const BlockPlan& plan_;
  /// The array that the default sharedBase() declares.
  Value shared_;
};

using CreateVendor = std::unique_ptr<Vendor>(const Program& program, const Target& target,
                                             const BlockPlan& plan);

}  // namespace smalti::internal::codegen
