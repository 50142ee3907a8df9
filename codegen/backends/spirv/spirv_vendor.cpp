#include "codegen/backends/spirv/spirv_vendor.h"

#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// CLK_LOCAL_MEM_FENCE and CLK_GLOBAL_MEM_FENCE.
constexpr int bothFences = 3;

ir::Types offsetsAndLocalMemory(const ir::Module& module, int addresses) {
  ir::Types types(addresses, module.integer(64));
  types.push_back(module.pointer(sharedSpace));
  return types;
}

/// LLVM's back end knows OpenCL C's built-in functions by their mangled names.
class SpirvVendor : public Vendor {
 public:
  SpirvVendor(const Program& program, const Target& target, const BlockPlan& plan)
      : Vendor(program, target, plan, offsetsAndLocalMemory) {}

  Value address(int position) override {
    const int firstOffset = signature_.addresses() + static_cast<int>(signature_.symbols.size());
    return f_.advance(f_.parameter(position), f_.parameter(firstOffset + position));
  }

  void declareLimits() override {
    f_.addAttribute("convergent");
    f_.addMetadata("reqd_work_group_size", {plan_.warps * module_.target().warpThreads, 1, 1});
  }

  /// The driver optimises it again. Instruction combining would make integers of widths that
  /// SPIR-V does not have, and speculation would select vectors by a scalar, which 1.2 cannot.
  std::string emit(CodeForm form) override {
    if (exchanges_) f_.addMetadata("intel_reqd_sub_group_size", {subgroupThreads});
    return module_.emit(
        form, "sroa,early-cse,instsimplify,simplifycfg<no-speculate-blocks>,early-cse,adce");
  }

  Value threadIndex() override { return position("_Z12get_local_idj"); }
  Value blockIndex() override { return position("_Z12get_group_idj"); }
  Value blockCount() override { return position("_Z14get_num_groupsj"); }

  void barrier(Value, int) override {
    f_.call(module_.voidType(), "_Z7barrierj", {module_.word(bothFences)}, {true, true});
  }

  Value sharedBase() override {
    shared_ = f_.parameter(f_.parameterCount() - 1);
    return module_.word(0);
  }

  Value approximate(Approximation function, Value operand) override {
    SMALTI_CHECK(function != Approximation::Tanh);
    constexpr const char* names[] = {"_Z4exp2f", "_Z12native_recipf", "_Z5rsqrtf"};
    return f_.call(operand.type(), names[static_cast<int>(function)], {operand});
  }

 protected:
  Value exchangeWord(Value value, int bits) override {
    SMALTI_CHECK(bits < subgroupThreads);
    exchanges_ = true;
    return f_.call(value.type(), "_Z27intel_sub_group_shuffle_xorjj", {value, module_.word(bits)},
                   {true, true});
  }

 private:
  Value position(const char* function) {
    return f_.convert(f_.call(module_.integer(64), function, {module_.word(0)}),
                      module_.integer(32));
  }

  bool exchanges_ = false;
};

}  // namespace

std::unique_ptr<Vendor> createSpirvVendor(const Program& program, const Target& target,
                                          const BlockPlan& plan) {
  return std::make_unique<SpirvVendor>(program, target, plan);
}

}  // namespace smalti::internal::codegen
