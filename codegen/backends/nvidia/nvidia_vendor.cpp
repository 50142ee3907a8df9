#include "codegen/backends/nvidia/nvidia_vendor.h"

#include <algorithm>

#include "codegen/backends/nvidia/cluster_sum.h"
#include "codegen/backends/nvidia/ptx.h"
#include "codegen/backends/nvidia/tma.h"
#include "codegen/backends/nvidia/wgmma.h"
#include "codegen/tile/analysis.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// Each of an SM's four schedulers has this many registers for every lane.
constexpr int registersPerLane = 512;
/// What a consumer's thread needs besides its accumulators, going by the built-in templates.
constexpr int workingRegisters = 40;
constexpr int tensorMapBytes = 128;

/// Each thread's registers, in a block whose producers hand theirs to the consumers.
struct RegisterBudget {
  int atLaunch;
  int producer;
  int consumer;
};

RegisterBudget registerBudgetOf(const BlockPlan& plan) {
  const int groups = plan.warps / 4;
  const int atLaunch = registersPerLane / groups / 8 * 8;
  const int producer = groups == 3 ? 40 : 32;
  return {atLaunch, producer, (atLaunch * groups - producer) / (groups - 1) / 8 * 8};
}

/// Only sparse wgmma, and that of integers whose signs may differ, ask for a newer driver.
Target withPtxVersionFor(const Program& program, Target target) {
  const auto isSparse = [](const Dot* dot) { return dot->selection.defined(); };
  if (target.warpgroupMma &&
      (std::ranges::count(program.pipelines, ElementType::Int8, &Pipeline::type) > 0 ||
       std::ranges::any_of(statementsOf<Dot>(program), isSparse))) {
    target.features = "+ptx84";
  }
  return target;
}

class NvidiaVendor : public Vendor {
 public:
  NvidiaVendor(const Program& program, const Target& target, const BlockPlan& plan)
      : Vendor(program, withPtxVersionFor(program, target), plan,
               [&](const ir::Module& module, int) {
                 return ir::Types(plan.producers, module.pointer());
               }),
        ptx_(f_) {
    for (int map = f_.parameterCount() - plan.producers; map < f_.parameterCount(); ++map) {
      f_.passByValue(map, tensorMapBytes, 64);
      f_.addParameterAttribute(map, "nvvm.grid_constant");
    }
  }

  void declareLimits() override {
    const Target& target = module_.target();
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

  void specialiseWarps(Thread& thread, const std::function<void()>& consumer) override {
    initialiseBarriers(thread);
    if (plan_.producers == 0) return consumer();
    f_.ifThen(
        f_.less(thread.warp, thread.word(plan_.consumerWarps)),
        [&] {
          if (plan_.movesRegisters) ptx_.setRegisterCount(registerBudgetOf(plan_).consumer, true);
          consumer();
        },
        [&] {
          if (plan_.movesRegisters) ptx_.setRegisterCount(registerBudgetOf(plan_).producer, false);
          lowerProducers(thread);
        });
  }

  std::string emit(CodeForm form) override {
    // Hoisting out of loops is left to the assembler, which knows how many registers are spare. But
    // it does not regroup the sums in a pipeline's addresses, most of which are the same at each
    // step.
    return module_.emit(
        form,
        fmt::format("sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,{}early-cse,adce",
                    plan_.uses(Fetch::Prefetch) ? "reassociate,loop-mssa(licm)," : ""));
  }

  Value threadIndex() override { return f_.intrinsic("llvm.nvvm.read.ptx.sreg.tid.x"); }
  Value blockIndex() override { return f_.intrinsic("llvm.nvvm.read.ptx.sreg.ctaid.x"); }
  Value blockCount() override { return f_.intrinsic("llvm.nvvm.read.ptx.sreg.nctaid.x"); }
  Value uniform(Value word) override { return ptx_.uniform(word); }
  void barrier(Value group, int threads) override {
    if (plan_.uses(Fetch::Prefetch) && threads == module_.target().warpThreads)
      return ptx_.syncWarp();
    ptx_.barrier(group, threads);
  }
  void arriveAtBarrier(Value group, int threads) override { ptx_.arriveAtBarrier(group, threads); }

  Value sharedBase() override {
    if (plan_.sharedBytes == 0) return ir::constant(module_.integer(32), 0);
    const Value base =
        f_.castPointer(module_.externalBytes("shared", sharedSpace, 1024), module_.integer(32));
    // The assembler would otherwise read this address from a special register at every use.
    return plan_.producers > 0 ? uniform(base) : base;
  }

  Value sharedPointer(Value address) override {
    return f_.castPointer(address, module_.pointer(sharedSpace));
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
                                   : f_.bitcast(piece, module_.integer(32));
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
    const Target& target = module_.target();
    const ir::Type word = module_.integer(32);
    if (kind == ByteKind::Float8) {
      if (!target.hasFloat8Mma()) return {};
      const Value low = ptx_.packFloat8(reals[0], reals[1]);
      return f_.bitcast(
          f_.gather({low, reals.size() > 2 ? ptx_.packFloat8(reals[2], reals[3]) : low}), word);
    }
    if (target.mmaUnit == MmaUnit::None) return {};
    const ElementType type = kind == ByteKind::Signed ? ElementType::Int8 : ElementType::UInt8;
    const bool hasUpper = reals.size() > 2;
    return ptx_.packIntegers(
        type, reals[0], reals[1],
        hasUpper ? ptx_.packIntegers(type, reals[2], reals[3], ir::zero(word)) : ir::zero(word));
  }

  std::unique_ptr<MmaLowering> warpgroupMma(Thread& thread) override { return createWgmma(thread); }
  void publishStores() override { ptx_.fenceAsyncProxy(); }

  std::unique_ptr<CopyLowering> tmaCopies(Thread& thread,
                                          std::span<PipelineState> states) override {
    return createTmaCopies(thread, states);
  }

  void startCopy(Address to, Address from, Value bytes, Value predicate) override {
    ptx_.startCopy(to.base, to.offset, from.base, from.offset, bytes, predicate);
  }
  void commitCopies() override { ptx_.commitCopies(); }
  void waitForCopies(int pending) override { ptx_.waitForCopies(pending); }

  void sumAcrossCluster(Thread& thread, const SumAcrossCluster& sum) override {
    lowerClusterSum(thread, sum);
  }

  void waitForPredecessor() override { ptx_.waitForPredecessor(); }
  void releaseSuccessor() override { ptx_.releaseSuccessor(); }

 protected:
  Value exchangeWord(Value word, int bits) override { return ptx_.exchange(word, bits); }

 private:
  Ptx ptx_;
};

}  // namespace

std::unique_ptr<Vendor> createNvidiaVendor(const Program& program, const Target& target,
                                           const BlockPlan& plan) {
  return std::make_unique<NvidiaVendor>(program, target, plan);
}

}  // namespace smalti::internal::codegen
