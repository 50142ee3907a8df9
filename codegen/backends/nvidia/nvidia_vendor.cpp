#include "codegen/backends/nvidia/nvidia_vendor.h"

#include <algorithm>

#include "codegen/backends/nvidia/hopper.h"
#include "codegen/backends/nvidia/ptx.h"
#include "codegen/llvm/storage.h"
#include "codegen/tile/analysis.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// Each of an SM's four schedulers has this many registers for every lane.
constexpr int registersPerLane = 512;
/// What a consumer's thread needs besides its accumulators, going by the built-in templates.
constexpr int workingRegisters = 40;
constexpr int tensorMapBytes = 128;

/// ".v4.b32"
std::string shapeOf(ir::Type type, int registers) {
  return fmt::format("{}.b{}", registers > 1 ? fmt::format(".v{}", registers) : "",
                     type.bits() * type.lanes() / registers);
}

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
        ptx_(f_),
        residents_(program.config.residents) {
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
    if (plan_.accumulators > 0)
      f_.addAttribute("nvvm.minctasm", std::to_string(std::max(residents_, pairs ? 2 : 1)));
    // Told nothing, the assembler saves registers by issuing loads late. A small grid has them all.
    if (plan_.accumulators == 0 && plan_.fewBlocks) f_.addAttribute("nvvm.minctasm", "1");
  }

  void specialiseWarps(Thread& thread, const std::function<void()>& consumer) override {
    initialiseBarriers(thread);
    if (plan_.producers == 0) return consumer();
    const auto setRegisters = [&](const char* direction, int RegisterBudget::* role) {
      if (!plan_.movesRegisters) return;
      ptx_.issue(fmt::format("setmaxnreg.{}.sync.aligned.u32 {}", direction,
                             registerBudgetOf(plan_).*role));
    };
    f_.ifThen(
        f_.less(thread.warp, thread.word(plan_.consumerWarps)),
        [&] {
          setRegisters("inc", &RegisterBudget::consumer);
          consumer();
        },
        [&] {
          setRegisters("dec", &RegisterBudget::producer);
          lowerProducers(thread);
        });
  }

  std::string emit(CodeForm form) override {
    // Hoisting out of loops is left to the assembler, which knows how many registers are spare. But
    // it does not regroup the sums in a pipeline's addresses, most of which are the same at each
    // step.
    const std::string code = module_.emit(
        form,
        fmt::format("sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,{}early-cse,adce",
                    plan_.uses(Fetch::Prefetch) ? "reassociate,loop-mssa(licm)," : ""));
    return form == CodeForm::LlvmIr ? code : avoidAssemblerFaults(code);
  }

  Value threadIndex() override { return f_.intrinsic("llvm.nvvm.read.ptx.sreg.tid.x"); }
  Value blockIndex() override { return f_.intrinsic("llvm.nvvm.read.ptx.sreg.ctaid.x"); }
  Value blockCount() override { return f_.intrinsic("llvm.nvvm.read.ptx.sreg.nctaid.x"); }
  Value uniform(Value word) override {
    return ptx_.issue("shfl.sync.idx.b32 $0, $1, 0, 31, -1", {word}, {}, {word.type()})[0];
  }
  void barrier(Value group, int threads) override {
    if (plan_.uses(Fetch::Prefetch) && threads == module_.target().warpThreads)
      return ptx_.syncWarp();
    ptx_.barrier(group, threads);
  }
  void arriveAtBarrier(Value group, int threads) override {
    ptx_.issue(fmt::format("bar.arrive $0, {}", threads), {group});
  }

  Value sharedBase() override {
    if (plan_.sharedBytes == 0) return module_.word(0);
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
    const auto [count, unit] = registersFor(type);
    // Only constants may use the non-coherent path, which can run ahead of waitForPredecessor.
    const std::string text =
        fmt::format("ld.global{}{} {}, [${}+{}]", constant ? ".nc" : "", shapeOf(type, count),
                    registerList(0, count), count, offset);
    const bool always = !predicate.defined() || predicate.integer().value_or(0) != 0;
    Value bits = f_.gather(ptx_.issue(text, {pointer}, predicate, ir::Types(count, unit),
                                      always ? Values() : Values(count, ir::zero(unit))));
    if (type.bits() * type.lanes() == 8) bits = f_.convert(bits, module_.integer(8));
    return f_.bitcast(bits, type);
  }

  void storeGlobal(Value value, Value pointer, int64_t offset, Value predicate) override {
    const ir::Type type = value.type();
    const auto [count, unit] = registersFor(type);
    const Value bits = type.bits() * type.lanes() == 8 ? f_.convert(value, unit)
                                                       : f_.bitcast(value, unit.withLanes(count));
    Values operands = f_.lanesOf(bits);
    operands.insert(operands.begin(), pointer);
    ptx_.issue(fmt::format("st.global{} [$0+{}], {}", shapeOf(type, count), offset,
                           registerList(1, count)),
               operands, predicate);
  }

  void prefetchGlobal(Value pointer) override { ptx_.issue("prefetch.global.L2 [$0]", {pointer}); }

  Value approximate(Approximation function, Value operand) override {
    constexpr const char* names[] = {"ex2.approx.ftz", "rcp.approx.ftz", "rsqrt.approx",
                                     "tanh.approx"};
    const std::string text = fmt::format("{}.f32 $0, $1;", names[static_cast<int>(function)]);
    return f_.assembly(operand.type(), text, "=f,f", {operand});
  }

  Values multiplyMatrices(const MmaInstruction& instruction, const Values& left,
                          const Values& right, const Values& sums, bool unsignedLeft) override {
    const Values b = inRegisters(instruction, right);
    Values operands = inRegisters(instruction, left);
    operands.insert(operands.end(), b.begin(), b.end());
    std::string name = instruction.name;
    if (unsignedLeft) name.replace(name.find(".s8"), 3, ".u8");
    const size_t count = sums.size();
    return ptx_.issue(fmt::format("mma.sync.aligned.{0} {1}, {2}, {3}, {1}", name,
                                  registerList(0, count), registerList(count, left.size()),
                                  registerList(count + left.size(), right.size())),
                      operands, {}, typesOf(sums), sums);
  }

  Values loadMatrices(Value address, int64_t offset, int count, bool transposed) override {
    return ptx_.issue(
        fmt::format("ldmatrix.sync.aligned.m8n8.x{}{}.shared.b16 {}, [${}+{}]", count,
                    transposed ? ".trans" : "", registerList(0, count), count, offset),
        {address}, {}, ir::Types(count, address.type()));
  }

  bool loadsMatrices() const override { return true; }

  Value packBytes(ByteKind kind, const Values& reals) override {
    const Target& target = module_.target();
    const ir::Type word = module_.integer(32);
    if (kind == ByteKind::Float8) {
      if (!target.hasFloat8Mma()) return {};
      const Value low = packFloat8(reals[0], reals[1]);
      return f_.bitcast(f_.gather({low, reals.size() > 2 ? packFloat8(reals[2], reals[3]) : low}),
                        word);
    }
    if (target.mmaUnit == MmaUnit::None) return {};
    const ElementType type = kind == ByteKind::Signed ? ElementType::Int8 : ElementType::UInt8;
    const bool hasUpper = reals.size() > 2;
    return packIntegers(
        type, reals[0], reals[1],
        hasUpper ? packIntegers(type, reals[2], reals[3], ir::zero(word)) : ir::zero(word));
  }

  Value insertByte(Value word, int place, Value high) override {
    return f_.assembly(word.type(), "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r",
                       {word, high, module_.word(0x7650 + place)});
  }

  /// Written as two operations, each with a literal, it would stay two instructions.
  Value maskAndSet(Value word, Value mask, Value set) override {
    return f_.assembly(word.type(), "lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r",
                       {word, mask, set});
  }

  Value widenFloat8(Value pair) override {
    if (!module_.target().hasFloat8Mma()) return {};
    return f_.bitcast(
        f_.assembly(module_.integer(32), "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", {pair}),
        ir::storageTypeOf(module_, ElementType::Float16).withLanes(2));
  }

  std::unique_ptr<MmaLowering> warpgroupMma(Thread& thread) override { return createWgmma(thread); }
  void publishStores() override { ptx_.issue("fence.proxy.async.shared::cta"); }

  std::unique_ptr<CopyLowering> tmaCopies(Thread& thread,
                                          std::span<PipelineState> states) override {
    return createTmaCopies(thread, states);
  }

  void startCopy(Address to, Address from, Value bytes, Value predicate) override {
    const std::string text =
        fmt::format("cp.async.cg.shared.global [$0+{}], [$1+{}], 16", to.offset, from.offset);
    if (bytes.integer() == 16) {
      ptx_.issue(text, {to.base, from.base}, predicate);
    } else {
      ptx_.issue(text + ", $2", {to.base, from.base, bytes}, predicate);
    }
  }
  void commitCopies() override { ptx_.issue("cp.async.commit_group"); }
  void waitForCopies(int pending) override {
    ptx_.issue(fmt::format("cp.async.wait_group {}", pending));
  }

  void sumAcrossCluster(Thread& thread, const SumAcrossCluster& sum) override {
    lowerClusterSum(thread, sum);
  }

  void gatherAcrossCluster(Thread& thread, const GatherAcrossCluster& gather, Value barrier,
                           Value parity) override {
    lowerClusterGather(thread, gather, barrier, parity);
  }

  void waitForPredecessor() override { ptx_.waitForPredecessor(); }
  void releaseSuccessor() override { ptx_.issue("griddepcontrol.launch_dependents"); }

 protected:
  Value exchangeWord(Value word, int bits) override {
    return ptx_.issue(fmt::format("shfl.sync.bfly.b32 $0, $1, {}, 31, -1", bits), {word}, {},
                      {word.type()})[0];
  }

 private:
  /// The registers that move a value of `type`: how many, and of what type.
  std::pair<int, ir::Type> registersFor(ir::Type type) const {
    const int bits = type.bits() * type.lanes();
    return {std::max(bits / 32, 1), module_.integer(bits >= 32 ? 32 : 16)};
  }

  /// Two Float32s as the low half of a word, rounded and saturated to bytes; `above` moves up.
  Value packIntegers(ElementType type, Value low, Value high, Value above) {
    // The assembler makes one instruction of these three.
    const auto rounded = [&](Value real) {
      return ptx_.issue("cvt.rni.s32.f32 $0, $1", {real}, {}, {above.type()})[0];
    };
    return ptx_.issue(
        fmt::format("cvt.pack.sat.{}8.s32.b32 $0, $1, $2, $3", isSigned(type) ? 's' : 'u'),
        {rounded(high), rounded(low), above}, {}, {above.type()})[0];
  }

  /// The same as e4m3 codes, in 16 bits.
  Value packFloat8(Value low, Value high) {
    return ptx_.issue("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2", {high, low}, {},
                      {module_.integer(16)})[0];
  }

  Values inRegisters(const MmaInstruction& instruction, Values pieces) {
    if (instruction.operand == ElementType::Float64) return pieces;
    for (Value& piece : pieces)
      piece = instruction.rounds ? ptx_.roundToTensorFloat(piece)
                                 : f_.bitcast(piece, module_.integer(32));
    return pieces;
  }

  Ptx ptx_;
  int residents_;
};

}  // namespace

std::unique_ptr<Vendor> createNvidiaVendor(const Program& program, const Target& target,
                                           const BlockPlan& plan) {
  return std::make_unique<NvidiaVendor>(program, target, plan);
}

std::optional<ToolResult> runNvidiaAssembler(const std::string& ptx, const Target& target) {
  return runTool({"ptxas", "-arch", target.processor}, ptx, ".ptx");
}

}  // namespace smalti::internal::codegen
