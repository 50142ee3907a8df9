#include "codegen/llvm/module.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/Core.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>

#include <mutex>
#include <utility>

#include "codegen/llvm/llvm_target.h"
#include "codegen/llvm/spirv_labels.h"
#include "codegen/target/cpu_features.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::ir {
namespace {

LLVMTargetMachineRef createMachine(const Target& target) {
  const char* triple = llvmTargetOf(target.architecture).triple;
  keepSpirvLabelsApart();
  LLVMTargetRef backEnd = nullptr;
  char* message = nullptr;
  if (LLVMGetTargetFromTriple(triple, &backEnd, &message)) {
    internalError("LLVM: {}", takeMessage(message));
  }
  const bool spirv = target.architecture == Architecture::Spirv;
  // A CPU's name would bring features of its own.
  const char* processor = spirv || !target.isGpu() ? "" : target.processor.c_str();
  // Optimising, SPIR-V's back end drops a truncation before `x % 2`. The driver optimises anyway.
  const LLVMCodeGenOptLevel level = spirv ? LLVMCodeGenLevelNone : LLVMCodeGenLevelDefault;
  return LLVMCreateTargetMachine(backEnd, triple, processor, target.features.c_str(), level,
                                 LLVMRelocPIC, LLVMCodeModelSmall);
}

/// The machine of the last module for a CPU that this thread ended. To make one, and its tables for
/// the processor's features, takes a third as long as to compile a small kernel.
class SpareMachine {
 public:
  ~SpareMachine() { LLVMDisposeTargetMachine(machine_); }

  LLVMTargetMachineRef take(const Target& target) {
    const bool suits = machine_ != nullptr && key_ == keyOf(target);
    return suits ? std::exchange(machine_, nullptr) : createMachine(target);
  }

  void giveBack(LLVMTargetMachineRef machine, const Target& target) {
    // The GPUs' back ends keep something of each module in their machines.
    if (!target.isGpu()) {
      std::swap(machine_, machine);
      key_ = keyOf(target);
    }
    LLVMDisposeTargetMachine(machine);
  }

 private:
  using Key = std::pair<Architecture, std::string>;
  static Key keyOf(const Target& it) { return {it.architecture, it.features}; }

  LLVMTargetMachineRef machine_ = nullptr;
  Key key_;
};

thread_local SpareMachine spareMachine;

void recordDiagnostic(LLVMDiagnosticInfoRef diagnostic, void* errors) {
  if (LLVMGetDiagInfoSeverity(diagnostic) != LLVMDSError) return;
  *static_cast<std::string*>(errors) += takeMessage(LLVMGetDiagInfoDescription(diagnostic)) + "\n";
}

void verify(LLVMModuleRef module) {
  char* message = nullptr;
  const bool broken = LLVMVerifyModule(module, LLVMReturnStatusAction, &message);
  const std::string reason = takeMessage(message);
  if (broken) internalError("generated invalid LLVM IR: {}", reason.substr(0, 2000));
}

void optimise(LLVMModuleRef module, LLVMTargetMachineRef machine, const std::string& passes) {
  LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
  const std::string pipeline = "function(" + passes + ")";
  LLVMErrorRef error = LLVMRunPasses(module, pipeline.c_str(), machine, options);
  LLVMDisposePassBuilderOptions(options);
  throwIfFailed(error);
}

Value inEveryLane(Type type, LLVMValueRef scalar) {
  if (!type.isVector()) return {scalar};
  std::vector<LLVMValueRef> lanes(type.lanes(), scalar);
  return {LLVMConstVector(lanes.data(), lanes.size())};
}

}  // namespace

bool Type::isVector() const { return LLVMGetTypeKind(handle) == LLVMVectorTypeKind; }
int Type::lanes() const { return isVector() ? LLVMGetVectorSize(handle) : 1; }
Type Type::scalar() const { return isVector() ? Type{LLVMGetElementType(handle)} : *this; }
Type Type::arrayOf(int64_t count) const { return {LLVMArrayType2(handle, count)}; }

Type Type::withLanes(int lanes) const {
  return lanes == 1 ? scalar() : Type{LLVMVectorType(scalar().handle, lanes)};
}

bool Type::isFloat() const {
  const LLVMTypeKind kind = LLVMGetTypeKind(scalar().handle);
  return kind == LLVMHalfTypeKind || kind == LLVMBFloatTypeKind || kind == LLVMFloatTypeKind ||
         kind == LLVMDoubleTypeKind;
}

int Type::bits() const {
  switch (LLVMGetTypeKind(scalar().handle)) {
    case LLVMHalfTypeKind:
    case LLVMBFloatTypeKind: return 16;
    case LLVMFloatTypeKind: return 32;
    case LLVMDoubleTypeKind: return 64;
    case LLVMIntegerTypeKind: return LLVMGetIntTypeWidth(scalar().handle);
    default: internalError("{} is not a number", takeMessage(LLVMPrintTypeToString(handle)));
  }
}

Type Value::type() const {
  SMALTI_CHECK(defined());
  return {LLVMTypeOf(handle)};
}

bool Value::isConstant() const { return LLVMIsConstant(handle); }

std::optional<int64_t> Value::integer() const {
  if (type().isVector() || !LLVMIsAConstantInt(handle)) return std::nullopt;
  return LLVMConstIntGetSExtValue(handle);
}

Types typesOf(const Values& values) {
  Types types;
  for (const Value value : values) types.push_back(value.type());
  return types;
}

Value constant(Type type, int64_t value) {
  if (type.isFloat()) return floatConstant(type, static_cast<double>(value));
  const uint64_t bits = value & (~uint64_t{0} >> (64 - type.bits()));
  return inEveryLane(type, LLVMConstInt(type.scalar().handle, bits, false));
}

Value constantLike(Value model, int64_t value) { return constant(model.type(), value); }

Value floatConstant(Type type, double value) {
  return inEveryLane(type, LLVMConstReal(type.scalar().handle, value));
}

Value vectorConstant(Type scalar, const std::vector<int64_t>& lanes) {
  auto handles = mapped(lanes, [&](const int64_t lane) { return constant(scalar, lane).handle; });
  return {handles.size() == 1 ? handles[0] : LLVMConstVector(handles.data(), handles.size())};
}

Value zero(Type type) { return {LLVMConstNull(type.handle)}; }
Value poison(Type type) { return {LLVMGetPoison(type.handle)}; }

Module::Module(const Target& target, int indexBits)
    : target_(target),
      indexBits_(indexBits),
      machine_(spareMachine.take(target)),
      context_(LLVMContextCreate()),
      module_(LLVMModuleCreateWithNameInContext("smalti", context_)) {
  LLVMContextSetDiagnosticHandler(context_, recordDiagnostic, &errors_);
  LLVMContextSetDiscardValueNames(context_, true);
  LLVMSetTarget(module_, llvmTargetOf(target.architecture).triple);
  LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(machine_);
  LLVMSetModuleDataLayout(module_, layout);
  LLVMDisposeTargetData(layout);
}

Module::~Module() {
  if (damaged_) return;
  LLVMDisposeModule(module_);
  LLVMContextDispose(context_);
  spareMachine.giveBack(machine_, target_);
}

bool Module::has(std::string_view feature) const { return hasFeature(target_, feature); }

Type Module::voidType() const { return {LLVMVoidTypeInContext(context_)}; }
Type Module::integer(int bits) const { return {LLVMIntTypeInContext(context_, bits)}; }

Type Module::real(ElementType type) const {
  switch (type) {
    case ElementType::Float16: return {LLVMHalfTypeInContext(context_)};
    case ElementType::BFloat16: return {LLVMBFloatTypeInContext(context_)};
    case ElementType::Float32: return {LLVMFloatTypeInContext(context_)};
    case ElementType::Float64: return {LLVMDoubleTypeInContext(context_)};
    default: internalError("{} is not a float", nameOf(type));
  }
}

Type Module::pointer(int addressSpace) const {
  return {LLVMPointerTypeInContext(context_, addressSpace)};
}

Type Module::structure(const Types& members) const {
  auto handles = mapped(members, &Type::handle);
  return {LLVMStructTypeInContext(context_, handles.data(), handles.size(), false)};
}

Value Module::externalBytes(const std::string& name, int addressSpace, int alignment) {
  LLVMValueRef global = LLVMAddGlobalInAddressSpace(module_, integer(8).arrayOf(0).handle,
                                                    name.c_str(), addressSpace);
  LLVMSetAlignment(global, alignment);
  return {global};
}

void Module::setFlag(std::string_view name, int value) {
  LLVMAddModuleFlag(module_, LLVMModuleFlagBehaviorError, name.data(), name.size(),
                    LLVMValueAsMetadata(word(value).handle));
}

std::string Module::emit(CodeForm form, const std::string& passes) {
  verify(module_);
  damaged_ = true;
  optimise(module_, machine_, passes);
  std::string code = form == CodeForm::LlvmIr
                         ? takeMessage(LLVMPrintModuleToString(module_))
                         : machineCode(form == CodeForm::Loadable &&
                                       !llvmTargetOf(target_.architecture).loadsText);
  damaged_ = false;
  if (!errors_.empty()) internalError("LLVM: {}", errors_);
  return code;
}

std::string Module::machineCode(bool object) {
  // SPIR-V's back end keeps its tables in one static object.
  static std::mutex spirvTables;
  std::unique_lock lock(spirvTables, std::defer_lock);
  if (target_.architecture == Architecture::Spirv) lock.lock();
  char* message = nullptr;
  LLVMMemoryBufferRef buffer = nullptr;
  if (LLVMTargetMachineEmitToMemoryBuffer(
          machine_, module_, object ? LLVMObjectFile : LLVMAssemblyFile, &message, &buffer)) {
    internalError("LLVM: {}", takeMessage(message));
  }
  std::string code(LLVMGetBufferStart(buffer), LLVMGetBufferSize(buffer));
  LLVMDisposeMemoryBuffer(buffer);
  return code;
}

}  // namespace smalti::internal::codegen::ir
