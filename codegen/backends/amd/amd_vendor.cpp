#include "codegen/backends/amd/amd_vendor.h"

#include <cstdlib>

#include "codegen/llvm/run_tool.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// Of grid_size_x, which counts threads, in HSA's hsa_kernel_dispatch_packet_t.
constexpr int gridSizeOffset = 12;

std::string link(const std::string& object) {
  const char* root = std::getenv("ROCM_PATH");
  const std::string rocm = fmt::format("{}/llvm/bin/ld.lld", root ? root : "/opt/rocm");
  for (const char* linker : {rocm.c_str(), "ld.lld-22", "ld.lld"}) {
    const std::optional<ToolResult> result = runTool({linker, "-shared"}, object, ".o");
    if (!result) continue;
    if (!result->succeeded) unsupported("{} cannot link code for AMD: {}", linker, result->log);
    return result->output;
  }
  unsupported("code for AMD is linked by ld.lld, which is neither on the PATH nor at {}", rocm);
}

class AmdVendor : public Vendor {
 public:
  using Vendor::Vendor;

  void declareLimits() override {
    module_.setFlag("amdhsa_code_object_version", 500);
    f_.addAttribute("amdgpu-flat-work-group-size", fmt::format("{0},{0}", threads()));
    f_.addAttribute("uniform-work-group-size", "true");
    // Sums stay in ordinary registers, where the rest of the kernel needs them.
    f_.addAttribute("amdgpu-agpr-alloc", "0");
    for (const char* unused :
         {"implicitarg-ptr", "queue-ptr", "dispatch-id", "workitem-id-y", "workitem-id-z",
          "workgroup-id-y", "workgroup-id-z", "hostcall-ptr", "heap-ptr", "default-queue",
          "completion-action", "multigrid-sync-arg", "lds-kernel-id", "flat-scratch-init"}) {
      f_.addAttribute(fmt::format("amdgpu-no-{}", unused));
    }
  }

  std::string emit(CodeForm form) override {
    const std::string code =
        module_.emit(form,
                     "sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,reassociate,"
                     "loop-mssa(licm),early-cse,adce");
    return form == CodeForm::Loadable ? link(code) : code;
  }

  Value threadIndex() override { return f_.intrinsic("llvm.amdgcn.workitem.id.x"); }
  Value blockIndex() override { return f_.intrinsic("llvm.amdgcn.workgroup.id.x"); }

  Value blockCount() override {
    const Value packet = f_.intrinsic("llvm.amdgcn.dispatch.ptr");
    const Value size = f_.load(module_.integer(32), f_.advance(packet, gridSizeOffset), 4, true);
    return f_.divide(size, ir::constantLike(size, threads()));
  }

  Value uniform(Value word) override {
    return f_.intrinsic("llvm.amdgcn.readfirstlane", {word}, {word.type()});
  }

  void barrier(Value, int) override {
    f_.fence("workgroup", true);
    f_.intrinsic("llvm.amdgcn.s.barrier");
    f_.fence("workgroup", false);
  }

  Value approximate(Approximation function, Value operand) override {
    SMALTI_CHECK(function != Approximation::Tanh);
    constexpr const char* names[] = {"llvm.amdgcn.exp2", "llvm.amdgcn.rcp", "llvm.amdgcn.rsq"};
    return f_.intrinsic(names[static_cast<int>(function)], {operand}, {operand.type()});
  }

  Values multiplyMatrices(const MmaInstruction& instruction, const Values& left,
                          const Values& right, const Values& sums, bool unsignedLeft) override {
    const bool cdna = instruction.unit == MmaUnit::Cdna;
    const bool bytes = instruction.operand == ElementType::Int8;
    const auto operand = [&](Value piece) {
      const int lanes = piece.lanes();
      if (instruction.operand == ElementType::BFloat16) {
        return f_.bitcast(piece, module_.integer(16).withLanes(lanes));
      }
      if (!bytes) return piece;
      return f_.bitcast(
          piece, cdna ? module_.integer(8 * lanes) : module_.integer(32).withLanes(lanes / 4));
    };
    Values operands = {operand(right[0]), operand(left[0]), f_.gather(sums)};
    const ir::Types overloads =
        cdna ? ir::Types() : ir::Types{operands[2].type(), operands[0].type()};
    if (cdna) {
      // No broadcasting between blocks or lanes.
      operands.insert(operands.end(), 3, module_.word(0));
    } else if (bytes) {
      // Whether each operand is signed, and whether the sums saturate.
      const auto flag = [&](bool value) { return ir::constant(module_.boolean(), value ? 1 : 0); };
      operands = {flag(true),  operands[0], flag(!unsignedLeft),
                  operands[1], operands[2], flag(false)};
    }
    return f_.lanesOf(
        f_.intrinsic(fmt::format("llvm.amdgcn.{}", instruction.name), operands, overloads));
  }

 protected:
  Value exchangeWord(Value word, int bits) override {
    const auto number = [&](int value) { return ir::constantLike(word, value); };
    const Value lane = f_.remainder(threadIndex(), number(module_.target().warpThreads));
    return f_.intrinsic("llvm.amdgcn.ds.bpermute",
                        {f_.multiply(f_.bitXor(lane, number(bits)), number(4)), word});
  }

 private:
  int threads() const { return plan_.warps * module_.target().warpThreads; }
};

}  // namespace

std::unique_ptr<Vendor> createAmdVendor(const Program& program, const Target& target,
                                        const BlockPlan& plan) {
  return std::make_unique<AmdVendor>(program, target, plan);
}

}  // namespace smalti::internal::codegen
