#include "codegen/backends/nvidia/nvidia_vendor.h"

#include "codegen/backends/nvidia/ptx.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// Each of a processor's four schedulers has this many registers for every lane.
constexpr int registersPerLane = 512;
/// What a consumer's thread needs besides its accumulators, going by the built-in templates.
constexpr int workingRegisters = 40;

class NvidiaVendor : public Vendor {
 public:
  NvidiaVendor(ir::Function& f, const BlockPlan& plan) : Vendor(f, plan), ptx_(f) {}

  void declareLimits() override {
    const Target& target = f_.module().target();
    f_.addAttribute("nvvm.maxntid", std::to_string(plan_.warps * target.warpThreads));
    if (plan_.movesRegisters) {
      f_.addAttribute("nvvm.maxnreg", std::to_string(registerBudgetOf(plan_).atLaunch));
      return;
    }
    // A block that leaves room for another lets the next kernel start, and prefetch, beside it.
    const int halved = registersPerLane / ((2 * plan_.warps + 3) / 4);
    const bool pairs = 2 * plan_.sharedBytes <= target.sharedBytes &&
                       plan_.accumulators * 3 / 2 + workingRegisters <= halved;
    if (plan_.accumulators > 0) f_.addAttribute("nvvm.minctasm", pairs ? "2" : "1");
    // Told nothing, the assembler saves registers by issuing loads late. A small grid has them all.
    if (plan_.accumulators == 0 && plan_.fewBlocks) f_.addAttribute("nvvm.minctasm", "1");
  }

  std::string emit(CodeForm form) override {
    // Hoisting out of loops is left to the assembler, which knows how many registers are spare. But
    // it does not regroup the sums in a pipeline's addresses, most of which are the same at each
    // step.
    return f_.module().emit(
        form,
        fmt::format("sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,{}early-cse,adce",
                    plan_.prefetches() ? "reassociate,loop-mssa(licm)," : ""));
  }

  Value threadIndex() override { return f_.intrinsic("llvm.nvvm.read.ptx.sreg.tid.x"); }
  Value blockIndex() override { return f_.intrinsic("llvm.nvvm.read.ptx.sreg.ctaid.x"); }
  Value blockCount() override { return f_.intrinsic("llvm.nvvm.read.ptx.sreg.nctaid.x"); }
  Value uniform(Value word) override { return ptx_.uniform(word); }
  void barrier(Value group, int threads) override {
    if (plan_.prefetches() && threads == f_.module().target().warpThreads) return ptx_.syncWarp();
    ptx_.barrier(group, threads);
  }

  Value sharedBase() override {
    ir::Module& module = f_.module();
    if (plan_.sharedBytes == 0) return ir::constant(module.integer(32), 0);
    const Value base =
        f_.castPointer(module.externalBytes("shared", sharedSpace, 1024), module.integer(32));
    // The assembler would otherwise read this address from a special register at every use.
    return plan_.copiers > 0 ? uniform(base) : base;
  }

  Value sharedPointer(Value address) override {
    return f_.castPointer(address, f_.module().pointer(sharedSpace));
  }

  Value loadGlobal(ir::Type type, Value pointer, int64_t offset, Value predicate,
                   bool constant) override {
    return ptx_.loadGlobal(type, pointer, offset, predicate, constant);
  }

  void storeGlobal(Value value, Value pointer, int64_t offset, Value predicate) override {
    ptx_.storeGlobal(value, pointer, offset, predicate);
  }

  void prefetchGlobal(Value pointer) override { ptx_.prefetchGlobal(pointer); }

  Value approximate(Approximation function, Value operand) override {
    constexpr const char* names[] = {"ex2", "rcp", "rsqrt", "tanh"};
    return ptx_.approximate(names[static_cast<int>(function)], operand);
  }

  Values multiplyMatrices(const MmaInstruction& instruction, const Values& left,
                          const Values& right, const Values& sums, bool unsignedLeft) override {
    const auto inRegisters = [&](Values pieces) {
      if (instruction.operand == ElementType::Float64) return pieces;
      for (Value& piece : pieces) {
        piece = instruction.rounds ? ptx_.roundToTensorFloat(piece)
                                   : f_.bitcast(piece, f_.module().integer(32));
      }
      return pieces;
    };
    std::string name = instruction.name;
    if (unsignedLeft) name.replace(name.find(".s8"), 3, ".u8");
    return ptx_.multiplyInWarp(name, inRegisters(left), inRegisters(right), sums);
  }

  Values loadMatrices(Value address, int64_t offset, int count, bool transposed) override {
    return ptx_.loadMatrices(address, offset, count, transposed);
  }

  bool loadsMatrices() const override { return true; }

  Value packBytes(ByteKind kind, const Values& reals) override {
    const MmaUnit unit = f_.module().target().mmaUnit;
    const ir::Type word = f_.module().integer(32);
    if (kind == ByteKind::Float8) {
      if (unit != MmaUnit::Warpgroup) return {};
      const Value low = ptx_.packFloat8(reals[0], reals[1]);
      return f_.bitcast(
          f_.gather({low, reals.size() > 2 ? ptx_.packFloat8(reals[2], reals[3]) : low}), word);
    }
    if (unit == MmaUnit::None) return {};
    const ElementType type = kind == ByteKind::Signed ? ElementType::Int8 : ElementType::UInt8;
    const bool hasUpper = reals.size() > 2;
    return ptx_.packIntegers(
        type, reals[0], reals[1],
        hasUpper ? ptx_.packIntegers(type, reals[2], reals[3], ir::zero(word)) : ir::zero(word));
  }

 protected:
  Value exchangeWord(Value word, int bits) override { return ptx_.exchange(word, bits); }

 private:
  Ptx ptx_;
};

}  // namespace

RegisterBudget registerBudgetOf(const BlockPlan& plan) {
  const int groups = plan.warps / 4;
  const int atLaunch = registersPerLane / groups / 8 * 8;
  const int producer = groups == 3 ? 40 : 32;
  return {atLaunch, producer, (atLaunch * groups - producer) / (groups - 1) / 8 * 8};
}

std::unique_ptr<Vendor> createNvidiaVendor(ir::Function& f, const BlockPlan& plan) {
  return std::make_unique<NvidiaVendor>(f, plan);
}

}  // namespace smalti::internal::codegen
