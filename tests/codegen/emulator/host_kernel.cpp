#include "tests/codegen/emulator/host_kernel.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/Core.h>
#include <llvm-c/IRReader.h>
#include <llvm-c/LLJIT.h>
#include <llvm-c/Target.h>
#include <llvm/IR/Constants.h>
#include <llvm/IR/Instruction.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cmath>

#include "codegen/llvm/llvm_target.h"
#include "ops/support/error.h"

namespace smalti::internal::emulator {

using ops::internalError;

namespace {

constexpr unsigned globalSpace = 1;
constexpr unsigned sharedSpace = 3;
/// A thread's 255 registers, as both outputs and inputs.
constexpr int mostOperands = 512;
constexpr const char* entryName = "emulator.entry";

template <class Object>
auto owned(Object* object, void (*dispose)(Object*)) {
  return std::unique_ptr<Object, void (*)(Object*)>(object, dispose);
}

std::string taken(char* message) { return message ? owned(message, LLVMDisposeMessage).get() : ""; }

void check(LLVMErrorRef error) {
  if (error) internalError("{}", owned(LLVMGetErrorMessage(error), LLVMDisposeErrorMessage).get());
}

std::string_view textOf(const char* (*getter)(LLVMValueRef, size_t*), LLVMValueRef value) {
  size_t length = 0;
  const char* text = getter(value, &length);
  return {text, length};
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    pieces.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return pieces;
}

unsigned attributeKind(std::string_view name) {
  return LLVMGetEnumAttributeKindForName(name.data(), name.size());
}

unsigned addressSpaceOf(LLVMValueRef pointer) {
  return LLVMGetPointerAddressSpace(LLVMTypeOf(pointer));
}

/// What x86 code calls to round to bfloat16; older libgcc has none. The result's bits travel in
/// the low half of a float register.
template <class Real>
float roundToBfloat(Real value) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return std::bit_cast<float>(std::isnan(value) ? 0x7fffU : rounded);
}

/// Unoptimised: a kernel runs for less time than LLVM would take to improve it.
LLVMOrcLLJITRef createJit() {
  // Its back end must be registered as the compiler's are, or two threads may corrupt LLVM's list.
  static const codegen::Architecture host = codegen::hostTarget(1).architecture;
  codegen::ir::llvmTargetOf(host);
  const std::string triple = taken(LLVMGetDefaultTargetTriple());
  LLVMTargetRef target = nullptr;
  char* message = nullptr;
  if (LLVMGetTargetFromTriple(triple.c_str(), &target, &message)) {
    internalError("{}", taken(message));
  }
  // The host's instructions for rounding to bfloat16 flush subnormals, and a GPU's do not.
  const std::string features = taken(LLVMGetHostCPUFeatures()) + ",-avx512bf16,-avxneconvert";
  LLVMTargetMachineRef machine = LLVMCreateTargetMachine(
      target, triple.c_str(), taken(LLVMGetHostCPUName()).c_str(), features.c_str(),
      LLVMCodeGenLevelNone, LLVMRelocPIC, LLVMCodeModelSmall);
  LLVMOrcLLJITBuilderRef builder = LLVMOrcCreateLLJITBuilder();
  LLVMOrcLLJITBuilderSetJITTargetMachineBuilder(
      builder, LLVMOrcJITTargetMachineBuilderCreateFromTargetMachine(machine));
  LLVMOrcLLJITRef jit = nullptr;
  check(LLVMOrcCreateLLJIT(&jit, builder));

  const auto symbol = [&](const char* name, auto* function) {
    return LLVMOrcCSymbolMapPair{
        LLVMOrcLLJITMangleAndIntern(jit, name),
        {reinterpret_cast<uintptr_t>(function), {LLVMJITSymbolGenericFlagsExported, 0}}};
  };
  LLVMOrcCSymbolMapPair symbols[] = {symbol("__truncsfbf2", &roundToBfloat<float>),
                                     symbol("__truncdfbf2", &roundToBfloat<double>)};
  check(LLVMOrcJITDylibDefine(LLVMOrcLLJITGetMainJITDylib(jit),
                              LLVMOrcAbsoluteSymbols(symbols, std::size(symbols))));
  return jit;
}

}  // namespace

/// Rewrites a module for the host. Shared addresses keep the values that they have on the GPU, in
/// pointers that are now 64 bits wide; only their low halves are ever used.
class Retargeter {
 public:
  Retargeter(HostKernel& kernel, LLVMModuleRef module)
      : kernel_(kernel),
        module_(module),
        context_(LLVMGetModuleContext(module)),
        builder_(LLVMCreateBuilderInContext(context_)),
        word_(LLVMInt64TypeInContext(context_)) {}
  Retargeter(const Retargeter&) = delete;
  ~Retargeter() { LLVMDisposeBuilder(builder_); }

  void run() {
    findFunction();
    readDeclaration();
    std::vector<LLVMValueRef> instructions;
    for (auto* block = LLVMGetFirstBasicBlock(function_); block;
         block = LLVMGetNextBasicBlock(block)) {
      for (auto* at = LLVMGetFirstInstruction(block); at; at = LLVMGetNextInstruction(at)) {
        instructions.push_back(at);
      }
    }
    LLVMPositionBuilderBefore(builder_, instructions.front());
    registers_ = LLVMBuildAlloca(builder_, LLVMArrayType2(word_, mostOperands), "");
    replaceSharedMemory(callHost(&sharedWindow, word_, {}));
    for (position_ = 0; position_ < instructions.size(); ++position_) {
      rewrite(instructions[position_]);
    }
    for (LLVMValueRef instruction : replaced_) LLVMInstructionEraseFromParent(instruction);
    makeHostFunction();
    addEntry();
  }

 private:
  void findFunction() {
    for (auto* at = LLVMGetFirstFunction(module_); at; at = LLVMGetNextFunction(at)) {
      if (LLVMIsDeclaration(at)) continue;
      if (function_) internalError("the module defines more than one function");
      function_ = at;
    }
    const unsigned convention = function_ ? LLVMGetFunctionCallConv(function_) : 0;
    if (convention != LLVMPTXKernelCallConv && convention != LLVMAMDGPUKERNELCallConv) {
      internalError("the module defines no ptx_kernel or amdgpu_kernel");
    }
  }

  std::optional<int> launchBound(std::string_view name) const {
    LLVMAttributeRef attribute = LLVMGetStringAttributeAtIndex(
        function_, LLVMAttributeFunctionIndex, name.data(), name.size());
    if (!attribute) return std::nullopt;
    unsigned length = 0;
    const char* value = LLVMGetStringAttributeValue(attribute, &length);
    return std::stoi(std::string(value, length));
  }

  void readDeclaration() {
    kernel_.name = textOf(LLVMGetValueName2, function_);
    kernel_.requiredThreads = launchBound("nvvm.reqntid");
    if (const auto size = launchBound("amdgpu-flat-work-group-size"))
      kernel_.requiredThreads = size;
    kernel_.mostThreads = launchBound("nvvm.maxntid");
    kernel_.requiredCluster = launchBound("nvvm.cluster_dim");
    kernel_.fewestResidentBlocks = launchBound("nvvm.minctasm");
    kernel_.mostRegisters = launchBound("nvvm.maxnreg");
    for (unsigned index = 1; index <= LLVMCountParams(function_); ++index) {
      const auto has = [&](std::string_view name) {
        return LLVMGetEnumAttributeAtIndex(function_, index, attributeKind(name)) ||
               LLVMGetStringAttributeAtIndex(function_, index, name.data(), name.size());
      };
      if (has("byval")) {
        if (!has("nvvm.grid_constant")) {
          internalError("tensor map parameter {} lacks nvvm.grid_constant", index - 1);
        }
        kernel_.parameters.push_back({Parameter::TensorMap});
      } else if (isPointer(LLVMTypeOf(LLVMGetParam(function_, index - 1)))) {
        kernel_.parameters.push_back({Parameter::Pointer, has("noalias") && has("readonly")});
      } else {
        kernel_.parameters.push_back({Parameter::Integer});
      }
    }
  }

  void replaceSharedMemory(LLVMValueRef window) {
    LLVMValueRef base =
        LLVMBuildIntToPtr(builder_, window, LLVMPointerTypeInContext(context_, sharedSpace), "");
    for (auto* global = LLVMGetFirstGlobal(module_); global; global = LLVMGetNextGlobal(global)) {
      if (addressSpaceOf(global) != sharedSpace) continue;
      if (!LLVMIsDeclaration(global)) internalError("static shared memory is not modelled");
      replaceConstant(reinterpret_cast<llvm::Constant*>(global), base);
    }
  }

  /// The constant expressions over it become instructions at the function's start. LLVM 22's
  /// convertUsersOfConstantsToInstructions may put one after some of its uses.
  void replaceConstant(llvm::Constant* constant, LLVMValueRef value) {
    while (!constant->use_empty()) {
      llvm::Use& use = *constant->use_begin();
      auto* expression = llvm::dyn_cast<llvm::ConstantExpr>(use.getUser());
      if (!expression) {
        use.set(llvm::unwrap(value));
        continue;
      }
      llvm::Instruction* instruction = expression->getAsInstruction();
      instruction->replaceUsesOfWith(constant, llvm::unwrap(value));
      LLVMInsertIntoBuilder(builder_, llvm::wrap(instruction));
      replaceConstant(expression, llvm::wrap(instruction));
      expression->destroyConstant();
    }
  }

  void rewrite(LLVMValueRef instruction) {
    LLVMPositionBuilderBefore(builder_, instruction);
    switch (LLVMGetInstructionOpcode(instruction)) {
      case LLVMLoad: return rewriteAccess(instruction, 0, LLVMTypeOf(instruction));
      case LLVMStore:
        return rewriteAccess(instruction, 1, LLVMTypeOf(LLVMGetOperand(instruction, 0)));
      case LLVMAtomicRMW:
      case LLVMAtomicCmpXchg:
        return rewriteAccess(instruction, 0, LLVMTypeOf(LLVMGetOperand(instruction, 1)));
      case LLVMAddrSpaceCast:
        if (addressSpaceOf(LLVMGetOperand(instruction, 0)) == sharedSpace) notModelled();
        return;
      case LLVMCall: return rewriteCall(instruction);
      case LLVMGetElementPtr: return hideMaskedOffset(instruction);
      default: return;
    }
  }

  /// From the x86 back end, which can lose the mask: see CheckedIndex in llvm/operations.cpp.
  void hideMaskedOffset(LLVMValueRef address) {
    LLVMValueRef offset = LLVMGetOperand(address, LLVMGetNumOperands(address) - 1);
    if (LLVMTypeOf(offset) != word_ || LLVMGetInstructionOpcode(offset) != LLVMAnd) return;
    LLVMTypeRef type = LLVMFunctionType(word_, &word_, 1, false);
    LLVMValueRef identity =
        LLVMGetInlineAsm(type, "", 0, "=r,0", 4, false, false, LLVMInlineAsmDialectATT, false);
    LLVMSetOperand(address, LLVMGetNumOperands(address) - 1,
                   LLVMBuildCall2(builder_, type, identity, &offset, 1, ""));
  }

  void rewriteAccess(LLVMValueRef instruction, int operand, LLVMTypeRef type) {
    const uint64_t bytes = LLVMStoreSizeOfType(LLVMGetModuleDataLayout(module_), type);
    const uint64_t widestAccess = std::min<uint64_t>(std::bit_floor(bytes), 16);
    redirect(instruction, operand, word(bytes), !LLVMIsALoadInst(instruction),
             std::min<uint64_t>(LLVMGetAlignment(instruction), widestAccess));
    LLVMSetAlignment(instruction, 1);
  }

  /// Makes a pointer operand point at the host's copy of its bytes.
  void redirect(LLVMValueRef instruction, int operand, LLVMValueRef bytes, bool writes,
                int alignment) {
    LLVMValueRef pointer = LLVMGetOperand(instruction, operand);
    const unsigned space = addressSpaceOf(pointer);
    if (space != globalSpace && space != sharedSpace) return;
    constexpr std::string_view invariant = "invariant.load";
    const bool nonCoherent = LLVMGetMetadata(
        instruction, LLVMGetMDKindIDInContext(context_, invariant.data(), invariant.size()));
    const AccessSite& site = kernel_.accessSites_.emplace_back(
        AccessSite{position_, space == sharedSpace, writes, alignment, nonCoherent});
    LLVMSetOperand(instruction, operand,
                   callHost(&locate, LLVMTypeOf(pointer), {addressOf(&site), pointer, bytes}));
  }

  void rewriteCall(LLVMValueRef call) {
    LLVMValueRef callee = LLVMGetCalledValue(call);
    if (LLVMIsAInlineAsm(callee)) {
      return rewriteAssembly(call, textOf(LLVMGetInlineAsmAsmString, callee),
                             textOf(LLVMGetInlineAsmConstraintString, callee));
    }
    const std::string_view name = textOf(LLVMGetValueName2, callee);
    if (constexpr std::string_view prefix = "llvm.nvvm.read.ptx."; name.starts_with(prefix)) {
      return rewriteAssembly(call, fmt::format("{} $0;", name.substr(prefix.size())), "=r");
    }
    if (name.starts_with("llvm.amdgcn.")) return rewriteIntrinsic(call, name.substr(5));
    if (LLVMIsAMemIntrinsic(call)) {
      LLVMValueRef bytes = LLVMBuildZExtOrBitCast(builder_, LLVMGetOperand(call, 2), word_, "");
      redirect(call, 0, bytes, true, 1);
      if (!LLVMIsAMemSetInst(call)) redirect(call, 1, bytes, false, 1);
    } else if (!name.starts_with("llvm.") || name.starts_with("llvm.nvvm.") ||
               name.starts_with("llvm.masked.")) {
      notModelled();
    }
  }

  void rewriteAssembly(LLVMValueRef call, std::string_view text, std::string_view constraints) {
    int outputs = 0;
    int inputs = 0;
    for (const std::string_view constraint : split(constraints, ',')) {
      if (constraint.starts_with('=')) {
        ++outputs;
      } else if (!constraint.starts_with('~')) {
        const bool tied = std::isdigit(constraint.front());
        const int slot = tied ? std::stoi(std::string(constraint)) : outputs + inputs;
        pass(LLVMGetOperand(call, inputs++), slot, constraint == "n");
      }
    }
    SMALTI_CHECK(outputs + inputs <= mostOperands);
    replaceByModel(call, parseInstruction(text), outputs);
  }

  /// As an instruction whose first operand is the result, if there is one. Each has room for a
  /// vector of 32 bytes.
  void rewriteIntrinsic(LLVMValueRef call, std::string_view name) {
    constexpr int words = 4;
    const int outputs = LLVMGetTypeKind(LLVMTypeOf(call)) == LLVMVoidTypeKind ? 0 : 1;
    Instruction instruction{.opcode = std::string(name)};
    for (int operand = 0; operand < outputs + LLVMGetNumArgOperands(call); ++operand) {
      instruction.operands.push_back({{operand * words}});
      if (operand >= outputs) pass(LLVMGetOperand(call, operand - outputs), operand * words, false);
    }
    replaceByModel(call, std::move(instruction), outputs);
  }

  void pass(LLVMValueRef value, int slot, bool isSigned) {
    if (LLVMGetTypeKind(LLVMTypeOf(value)) == LLVMIntegerTypeKind) {
      value = LLVMBuildIntCast2(builder_, value, word_,
                                isSigned && LLVMGetIntTypeWidth(LLVMTypeOf(value)) > 1, "");
    }
    LLVMSetAlignment(LLVMBuildStore(builder_, value, registerAt(slot)), 8);
  }

  void replaceByModel(LLVMValueRef call, Instruction instruction, int outputs) {
    const Handler handler = handlerOf(instruction);
    const AssemblySite& site = kernel_.assemblySites_.emplace_back(
        AssemblySite{position_, std::move(instruction), handler, outputs});
    callHost(&execute, LLVMVoidTypeInContext(context_), {addressOf(&site), registers_});
    replaceResults(call, outputs);
    replaced_.push_back(call);
  }

  /// Avoids aggregates where it can, since LLVM's fast instruction selector gives up on them.
  void replaceResults(LLVMValueRef call, int outputs) {
    LLVMTypeRef type = LLVMTypeOf(call);
    if (outputs == 0) return;
    if (LLVMGetTypeKind(type) != LLVMStructTypeKind) {
      LLVMValueRef result = LLVMBuildLoad2(builder_, type, registerAt(0), "");
      LLVMSetAlignment(result, 8);
      return LLVMReplaceAllUsesWith(call, result);
    }
    const auto result = [&](int slot) {
      return LLVMBuildLoad2(builder_, LLVMStructGetTypeAtIndex(type, slot), registerAt(slot), "");
    };
    bool usedWhole = false;
    for (LLVMUseRef use = LLVMGetFirstUse(call); use; use = LLVMGetNextUse(use)) {
      LLVMValueRef user = LLVMGetUser(use);
      if (LLVMIsAExtractValueInst(user)) {
        LLVMReplaceAllUsesWith(user, result(*LLVMGetIndices(user)));
        replaced_.push_back(user);
      } else {
        usedWhole = true;
      }
    }
    LLVMValueRef whole = LLVMGetPoison(type);
    for (int slot = 0; usedWhole && slot < outputs; ++slot) {
      whole = LLVMBuildInsertValue(builder_, whole, result(slot), slot, "");
    }
    LLVMReplaceAllUsesWith(call, whole);
  }

  /// Errors unwind through the function, so it must not stay `nounwind`.
  void makeHostFunction() {
    LLVMSetFunctionCallConv(function_, LLVMCCallConv);
    LLVMRemoveEnumAttributeAtIndex(function_, LLVMAttributeFunctionIndex,
                                   attributeKind("nounwind"));
    for (const std::string_view name : {"target-cpu", "target-features"}) {
      LLVMRemoveStringAttributeAtIndex(function_, LLVMAttributeFunctionIndex, name.data(),
                                       name.size());
    }
    for (unsigned index = 1; index <= LLVMCountParams(function_); ++index) {
      LLVMRemoveEnumAttributeAtIndex(function_, index, attributeKind("byval"));
    }
  }

  void addEntry() {
    LLVMTypeRef pointer = LLVMPointerTypeInContext(context_, 0);
    LLVMValueRef entry = LLVMAddFunction(
        module_, entryName, LLVMFunctionType(LLVMVoidTypeInContext(context_), &pointer, 1, false));
    LLVMPositionBuilderAtEnd(builder_, LLVMAppendBasicBlockInContext(context_, entry, ""));
    std::vector<LLVMValueRef> arguments;
    for (unsigned index = 0; index < LLVMCountParams(function_); ++index) {
      arguments.push_back(LLVMBuildLoad2(builder_, LLVMTypeOf(LLVMGetParam(function_, index)),
                                         wordAt(LLVMGetParam(entry, 0), index), ""));
    }
    LLVMBuildCall2(builder_, LLVMGlobalGetValueType(function_), function_, arguments.data(),
                   arguments.size(), "");
    LLVMBuildRetVoid(builder_);
  }

  template <class Function>
  LLVMValueRef callHost(Function* function, LLVMTypeRef result,
                        std::vector<LLVMValueRef> arguments) {
    std::vector<LLVMTypeRef> types;
    for (LLVMValueRef argument : arguments) types.push_back(LLVMTypeOf(argument));
    LLVMValueRef callee =
        LLVMConstIntToPtr(addressOf(function), LLVMPointerTypeInContext(context_, 0));
    return LLVMBuildCall2(builder_, LLVMFunctionType(result, types.data(), types.size(), false),
                          callee, arguments.data(), arguments.size(), "");
  }

  static bool isPointer(LLVMTypeRef type) { return LLVMGetTypeKind(type) == LLVMPointerTypeKind; }
  LLVMValueRef word(uint64_t value) const { return LLVMConstInt(word_, value, false); }
  LLVMValueRef addressOf(auto* object) const { return word(reinterpret_cast<uintptr_t>(object)); }
  LLVMValueRef registerAt(int slot) { return wordAt(registers_, slot); }
  LLVMValueRef wordAt(LLVMValueRef array, int index) {
    LLVMValueRef offset = word(index);
    return LLVMBuildGEP2(builder_, word_, array, &offset, 1, "");
  }

  [[noreturn]] void notModelled() const {
    internalError("{} is not modelled", kernel_.describe(position_));
  }

  HostKernel& kernel_;
  LLVMModuleRef module_;
  LLVMContextRef context_;
  LLVMBuilderRef builder_;
  LLVMTypeRef word_;
  LLVMValueRef function_ = nullptr;
  LLVMValueRef registers_ = nullptr;
  int position_ = 0;
  std::vector<LLVMValueRef> replaced_;
};

HostKernel::HostKernel(std::string ir) : ir_(std::move(ir)) {
  LLVMOrcLLJITRef jit = createJit();
  jit_ = {jit, [](LLVMOrcLLJITRef done) { LLVMConsumeError(LLVMOrcDisposeLLJIT(done)); }};

  LLVMContextRef context = LLVMContextCreate();
  const auto contextOwner = owned(LLVMOrcCreateNewThreadSafeContextFromLLVMContext(context),
                                  LLVMOrcDisposeThreadSafeContext);
  const auto text = owned(LLVMCreateMemoryBufferWithMemoryRange(ir_.data(), ir_.size(), "", true),
                          LLVMDisposeMemoryBuffer);
  LLVMModuleRef parsed = nullptr;
  char* message = nullptr;
  if (LLVMParseIRInContext2(context, text.get(), &parsed, &message)) {
    internalError("{}", taken(message));
  }
  auto module = owned(parsed, LLVMDisposeModule);
  const bool broken = LLVMVerifyModule(parsed, LLVMReturnStatusAction, &message);
  if (const std::string complaint = taken(message); broken) internalError("{}", complaint);

  LLVMSetTarget(parsed, LLVMOrcLLJITGetTripleString(jit));
  LLVMSetDataLayout(parsed, LLVMOrcLLJITGetDataLayoutStr(jit));
  Retargeter(*this, parsed).run();
  check(LLVMOrcLLJITAddLLVMIRModule(
      jit, LLVMOrcLLJITGetMainJITDylib(jit),
      LLVMOrcCreateNewThreadSafeModule(module.release(), contextOwner.get())));
  LLVMOrcExecutorAddress address = 0;
  check(LLVMOrcLLJITLookup(jit, &address, entryName));
  entry_ = reinterpret_cast<decltype(entry_)>(address);
}

std::string HostKernel::describe(int position) const {
  constexpr size_t longest = 240;
  int number = 0;
  bool inFunction = false;
  for (const std::string_view line : split(ir_, '\n')) {
    ++number;
    inFunction |= line.starts_with("define ");
    // LLVM indents instructions by two spaces, and the cases of a switch by four.
    const bool isInstruction =
        line.size() > 2 && line.starts_with("  ") && (line[2] == '%' || std::isalpha(line[2]));
    if (!inFunction || !isInstruction || position-- > 0) continue;
    const size_t assembly = line.find(" asm ");
    const size_t start = assembly == line.npos ? 2 : assembly + 1;
    return fmt::format("line {}: `{}`", number, line.substr(start, longest));
  }
  return "an unknown line";
}

}  // namespace smalti::internal::emulator
