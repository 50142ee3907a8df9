#include "codegen/llvm/function.h"

#include <llvm-c/Core.h>

#include "codegen/llvm/llvm_target.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::ir {
namespace {

template <class Wrapper>
auto handlesOf(const std::vector<Wrapper>& wrappers) {
  return mapped(wrappers, &Wrapper::handle);
}

LLVMTypeRef functionType(Type result, const Types& parameters) {
  auto handles = handlesOf(parameters);
  return LLVMFunctionType(result.handle, handles.data(), handles.size(), false);
}

unsigned attributeKind(std::string_view name) {
  return LLVMGetEnumAttributeKindForName(name.data(), name.size());
}

/// LLVM's own assertions are compiled out, and it folds ill-typed constants without complaint.
void checkSameType(Value left, Value right) {
  if (left.type() == right.type()) return;
  internalError("LLVM operands differ in type: {} and {}",
                takeMessage(LLVMPrintValueToString(left.handle)),
                takeMessage(LLVMPrintValueToString(right.handle)));
}

bool isPointer(Type type) { return LLVMGetTypeKind(type.scalar().handle) == LLVMPointerTypeKind; }

bool isAggregate(Type type) {
  const LLVMTypeKind kind = LLVMGetTypeKind(type.handle);
  return kind == LLVMStructTypeKind || kind == LLVMArrayTypeKind;
}

}  // namespace

Function::Function(Module& module, const std::string& name, const Types& parameters)
    : module_(module),
      function_(LLVMAddFunction(module.module_, name.c_str(),
                                functionType(module.voidType(), parameters))),
      builder_(LLVMCreateBuilderInContext(module.context_)),
      slots_(LLVMCreateBuilderInContext(module.context_)) {
  LLVMSetFunctionCallConv(function_, llvmTargetOf(module.target().architecture).convention);
  addAttribute("nounwind");
  LLVMPositionBuilderAtEnd(slots_, newBlock());
  LLVMBasicBlockRef body = newBlock();
  LLVMPositionBuilderBefore(slots_, LLVMBuildBr(slots_, body));
  LLVMPositionBuilderAtEnd(builder_, body);
}

Function::~Function() {
  LLVMDisposeBuilder(builder_);
  LLVMDisposeBuilder(slots_);
}

Value Function::parameter(int position) const { return {LLVMGetParam(function_, position)}; }
int Function::parameterCount() const { return static_cast<int>(LLVMCountParams(function_)); }
void Function::finish() { LLVMBuildRetVoid(builder_); }

LLVMBasicBlockRef Function::newBlock() {
  return LLVMAppendBasicBlockInContext(module_.context_, function_, "");
}

void Function::addAttributeAt(unsigned place, std::string_view name, std::string_view value) {
  const unsigned kind = attributeKind(name);
  LLVMAddAttributeAtIndex(
      function_, place,
      kind != 0 ? LLVMCreateEnumAttribute(module_.context_, kind,
                                          value.empty() ? 0 : std::stoull(std::string(value)))
                : LLVMCreateStringAttribute(module_.context_, name.data(), name.size(),
                                            value.data(), value.size()));
}

void Function::addAttribute(std::string_view name, std::string_view value) {
  addAttributeAt(LLVMAttributeFunctionIndex, name, value);
}

void Function::addParameterAttribute(int position, std::string_view name, std::string_view value) {
  addAttributeAt(position + 1, name, value);
}

void Function::addMetadata(std::string_view name, const std::vector<int>& numbers) {
  auto items = mapped(
      numbers, [&](const int number) { return LLVMValueAsMetadata(module_.word(number).handle); });
  LLVMGlobalSetMetadata(function_,
                        LLVMGetMDKindIDInContext(module_.context_, name.data(), name.size()),
                        LLVMMDNodeInContext2(module_.context_, items.data(), items.size()));
}

void Function::passByValue(int position, int bytes, int alignment) {
  const Type pointee = module_.integer(8).arrayOf(bytes);
  LLVMAddAttributeAtIndex(
      function_, position + 1,
      LLVMCreateTypeAttribute(module_.context_, attributeKind("byval"), pointee.handle));
  addParameterAttribute(position, "align", std::to_string(alignment));
}

Value Function::binary(int opcode, Value left, Value right) {
  checkSameType(left, right);
  return {LLVMBuildBinOp(builder_, static_cast<LLVMOpcode>(opcode), left.handle, right.handle, "")};
}

Value Function::add(Value left, Value right) {
  return binary(left.type().isFloat() ? LLVMFAdd : LLVMAdd, left, right);
}

Value Function::subtract(Value left, Value right) {
  return binary(left.type().isFloat() ? LLVMFSub : LLVMSub, left, right);
}

Value Function::multiply(Value left, Value right) {
  return binary(left.type().isFloat() ? LLVMFMul : LLVMMul, left, right);
}

Value Function::negate(Value value) {
  return {(value.type().isFloat() ? LLVMBuildFNeg : LLVMBuildNeg)(builder_, value.handle, "")};
}

Value Function::divide(Value left, Value right, Sign sign) {
  if (left.type().isFloat()) return binary(LLVMFDiv, left, right);
  return binary(sign == Sign::Signed ? LLVMSDiv : LLVMUDiv, left, right);
}

Value Function::remainder(Value left, Value right, Sign sign) {
  return binary(sign == Sign::Signed ? LLVMSRem : LLVMURem, left, right);
}

Value Function::shiftLeft(Value value, Value count) { return binary(LLVMShl, value, count); }

Value Function::shiftRight(Value value, Value count, Sign sign) {
  return binary(sign == Sign::Signed ? LLVMAShr : LLVMLShr, value, count);
}

Value Function::bitAnd(Value left, Value right) { return binary(LLVMAnd, left, right); }
Value Function::bitOr(Value left, Value right) { return binary(LLVMOr, left, right); }
Value Function::bitXor(Value left, Value right) { return binary(LLVMXor, left, right); }
Value Function::bitNot(Value value) { return {LLVMBuildNot(builder_, value.handle, "")}; }

Value Function::compare(int integerPredicate, int floatPredicate, Value left, Value right) {
  checkSameType(left, right);
  if (left.type().isFloat()) {
    return {LLVMBuildFCmp(builder_, static_cast<LLVMRealPredicate>(floatPredicate), left.handle,
                          right.handle, "")};
  }
  return {LLVMBuildICmp(builder_, static_cast<LLVMIntPredicate>(integerPredicate), left.handle,
                        right.handle, "")};
}

Value Function::equal(Value left, Value right) {
  return compare(LLVMIntEQ, LLVMRealOEQ, left, right);
}

Value Function::notEqual(Value left, Value right) {
  return compare(LLVMIntNE, LLVMRealUNE, left, right);
}

Value Function::less(Value left, Value right, Sign sign) {
  return compare(sign == Sign::Signed ? LLVMIntSLT : LLVMIntULT, LLVMRealOLT, left, right);
}

Value Function::lessEqual(Value left, Value right, Sign sign) {
  return compare(sign == Sign::Signed ? LLVMIntSLE : LLVMIntULE, LLVMRealOLE, left, right);
}

Value Function::select(Value condition, Value ifTrue, Value ifFalse) {
  checkSameType(ifTrue, ifFalse);
  return {LLVMBuildSelect(builder_, condition.handle, ifTrue.handle, ifFalse.handle, "")};
}

Value Function::convert(Value value, Type type, Sign sign) {
  const Type from = value.type();
  const Type to = type.withLanes(from.lanes());
  const bool isSigned = sign == Sign::Signed;
  if (from == to) return value;
  LLVMOpcode opcode = LLVMTrunc;
  if (from.isFloat() && to.isFloat()) {
    opcode = to.bits() > from.bits() ? LLVMFPExt : LLVMFPTrunc;
  } else if (from.isFloat()) {
    opcode = isSigned ? LLVMFPToSI : LLVMFPToUI;
  } else if (to.isFloat()) {
    opcode = isSigned ? LLVMSIToFP : LLVMUIToFP;
  } else if (to.bits() > from.bits()) {
    opcode = isSigned ? LLVMSExt : LLVMZExt;
  }
  LLVMValueRef converted = LLVMBuildCast(builder_, opcode, value.handle, to.handle, "");
  // SPIR-V's back end merges a truncation with an extension that follows, and loses the widths.
  const bool shields = opcode == LLVMTrunc && to.bits() < 32 && !value.isConstant() &&
                       module_.target().architecture == Architecture::Spirv;
  return {shields ? LLVMBuildFreeze(builder_, converted, "") : converted};
}

Value Function::bitcast(Value value, Type type) {
  return {LLVMBuildBitCast(builder_, value.handle, type.handle, "")};
}

Value Function::castPointer(Value value, Type type) {
  const auto build = isPointer(value.type()) ? LLVMBuildPointerCast : LLVMBuildIntToPtr;
  return {build(builder_, value.handle, type.handle, "")};
}

Value Function::advance(Value pointer, Value bytes) {
  if (bytes.integer() == 0) return pointer;
  return {LLVMBuildGEP2(builder_, module_.integer(8).handle, pointer.handle, &bytes.handle, 1, "")};
}

Value Function::advance(Value pointer, int64_t bytes) {
  return advance(pointer, constant(module_.integer(64), bytes));
}

Value Function::load(Type type, Value pointer, int alignment, bool invariant) {
  LLVMValueRef loaded = LLVMBuildLoad2(builder_, type.handle, pointer.handle, "");
  LLVMSetAlignment(loaded, alignment);
  if (invariant) {
    LLVMContextRef context = module_.context_;
    constexpr std::string_view name = "invariant.load";
    LLVMSetMetadata(loaded, LLVMGetMDKindIDInContext(context, name.data(), name.size()),
                    LLVMMetadataAsValue(context, LLVMMDNodeInContext2(context, nullptr, 0)));
  }
  return {loaded};
}

void Function::store(Value value, Value pointer, int alignment) {
  LLVMSetAlignment(LLVMBuildStore(builder_, value.handle, pointer.handle), alignment);
}

void Function::alignOperand(Value call, int position, int alignment) {
  LLVMAddCallSiteAttribute(
      call.handle, position + 1,
      LLVMCreateEnumAttribute(module_.context_, attributeKind("align"), alignment));
}

Value Function::maskedLoad(Type type, Value pointers, int alignment, Value mask) {
  const char* name = pointers.type().isVector() ? "llvm.masked.gather" : "llvm.masked.load";
  const Value call = intrinsic(name, {pointers, mask, zero(type)}, {type, pointers.type()});
  alignOperand(call, 0, alignment);
  return call;
}

void Function::maskedStore(Value value, Value pointers, int alignment, Value mask) {
  const char* name = pointers.type().isVector() ? "llvm.masked.scatter" : "llvm.masked.store";
  const Value call = intrinsic(name, {value, pointers, mask}, {value.type(), pointers.type()});
  alignOperand(call, 1, alignment);
}

void Function::fence(std::string_view scope, bool releases) {
  LLVMBuildFenceSyncScope(builder_,
                          releases ? LLVMAtomicOrderingRelease : LLVMAtomicOrderingAcquire,
                          LLVMGetSyncScopeID(module_.context_, scope.data(), scope.size()), "");
}

Value Function::allocate(Type type) { return {LLVMBuildAlloca(slots_, type.handle, "")}; }

Value Function::allocate(Value initial) {
  const Value slot = allocate(initial.type());
  write(slot, initial);
  return slot;
}

Value Function::read(Value slot) {
  return {LLVMBuildLoad2(builder_, LLVMGetAllocatedType(slot.handle), slot.handle, "")};
}

void Function::write(Value slot, Value value) {
  checkSameType(poison({LLVMGetAllocatedType(slot.handle)}), value);
  LLVMBuildStore(builder_, value.handle, slot.handle);
}

Value Function::extract(Value whole, int position) {
  if (isAggregate(whole.type())) {
    return {LLVMBuildExtractValue(builder_, whole.handle, position, "")};
  }
  if (!whole.type().isVector()) return whole;
  return {LLVMBuildExtractElement(builder_, whole.handle, module_.word(position).handle, "")};
}

Values Function::lanesOf(Value vector) {
  Values scalars;
  for (int lane = 0; lane < vector.lanes(); ++lane) scalars.push_back(extract(vector, lane));
  return scalars;
}

Value Function::insert(Value whole, int position, Value element) {
  if (isAggregate(whole.type())) {
    return {LLVMBuildInsertValue(builder_, whole.handle, element.handle, position, "")};
  }
  if (!whole.type().isVector()) return element;
  const Value lane = module_.word(position);
  return {LLVMBuildInsertElement(builder_, whole.handle, element.handle, lane.handle, "")};
}

Value Function::gather(const Values& scalars) {
  Value vector = poison(scalars.at(0).type().withLanes(scalars.size()));
  for (int lane = 0; lane < scalars.size(); ++lane) vector = insert(vector, lane, scalars[lane]);
  return vector;
}

Value Function::splat(Value value, int lanes) {
  if (lanes == 1 || value.type().isVector()) return value;
  const Value nothing = poison(value.type().withLanes(lanes));
  return shuffle(insert(nothing, 0, value), nothing, std::vector<int>(lanes, 0));
}

Value Function::shuffle(Value first, Value second, const std::vector<int>& lanes) {
  checkSameType(first, second);
  const Type word = module_.integer(32);
  auto mask = mapped(lanes, [&](const int lane) {
    return (lane < 0 ? poison(word) : constant(word, lane)).handle;
  });
  const Value result{LLVMBuildShuffleVector(builder_, first.handle, second.handle,
                                            LLVMConstVector(mask.data(), mask.size()), "")};
  return lanes.size() == 1 ? extract(result, 0) : result;
}

Value Function::intrinsic(std::string_view name, const Values& operands, const Types& overloads) {
  const unsigned id = LLVMLookupIntrinsicID(name.data(), name.size());
  if (id == 0) internalError("LLVM has no intrinsic {}", name);
  if (LLVMIntrinsicIsOverloaded(id) && overloads.empty()) {
    internalError("the intrinsic {} is overloaded", name);
  }
  auto types = handlesOf(overloads);
  LLVMValueRef callee =
      LLVMGetIntrinsicDeclaration(module_.module_, id, types.data(), types.size());
  return invoke(LLVMGlobalGetValueType(callee), callee, operands);
}

Value Function::call(Type result, const std::string& name, const Values& operands,
                     Effects effects) {
  LLVMTypeRef type = functionType(result, typesOf(operands));
  LLVMValueRef callee = LLVMGetNamedFunction(module_.module_, name.c_str());
  if (callee == nullptr) callee = LLVMAddFunction(module_.module_, name.c_str(), type);
  const Value made = invoke(type, callee, operands);
  LLVMSetFunctionCallConv(callee, LLVMSPIRFUNCCallConv);
  LLVMSetInstructionCallConv(made.handle, LLVMSPIRFUNCCallConv);
  return withEffects(made, effects);
}

Value Function::assembly(Type result, std::string_view text, std::string_view constraints,
                         const Values& operands, Effects effects) {
  LLVMTypeRef type = functionType(result, typesOf(operands));
  LLVMValueRef callee =
      LLVMGetInlineAsm(type, text.data(), text.size(), constraints.data(), constraints.size(),
                       effects.sideEffects, false, LLVMInlineAsmDialectATT, false);
  effects.sideEffects |= constraints.find("~{memory}") != std::string_view::npos;
  return withEffects(invoke(type, callee, operands), effects);
}

Value Function::invoke(LLVMTypeRef type, LLVMValueRef callee, const Values& operands) {
  auto arguments = handlesOf(operands);
  return {LLVMBuildCall2(builder_, type, callee, arguments.data(), arguments.size(), "")};
}

Value Function::withEffects(Value call, Effects effects) {
  const auto mark = [&](std::string_view name) {
    LLVMAddCallSiteAttribute(call.handle, LLVMAttributeFunctionIndex,
                             LLVMCreateEnumAttribute(module_.context_, attributeKind(name), 0));
  };
  mark("nounwind");
  if (effects.convergent) mark("convergent");
  if (!effects.sideEffects) {
    mark("memory");  // With the value 0, this is memory(none).
    mark("willreturn");
  }
  return call;
}

void Function::ifThen(Value condition, const std::function<void()>& body,
                      const std::function<void()>& otherwise) {
  if (const auto known = condition.integer()) {
    if (const auto& taken = *known != 0 ? body : otherwise) taken();
    return;
  }
  LLVMBasicBlockRef ifTrue = newBlock();
  LLVMBasicBlockRef ifFalse = newBlock();
  LLVMBasicBlockRef after = otherwise ? newBlock() : ifFalse;
  LLVMBuildCondBr(builder_, condition.handle, ifTrue, ifFalse);
  LLVMPositionBuilderAtEnd(builder_, ifTrue);
  body();
  LLVMBuildBr(builder_, after);
  if (otherwise) {
    LLVMPositionBuilderAtEnd(builder_, ifFalse);
    otherwise();
    LLVMBuildBr(builder_, after);
  }
  LLVMMoveBasicBlockAfter(after, LLVMGetInsertBlock(builder_));
  LLVMPositionBuilderAtEnd(builder_, after);
}

void Function::loop(Value begin, Value end, Value step, const std::function<void(Value)>& body) {
  // The test is at the bottom, where later passes expect it.
  ifThen(less(begin, end), [&] {
    const Value slot = allocate(begin);
    LLVMBasicBlockRef top = newBlock();
    LLVMBuildBr(builder_, top);
    LLVMPositionBuilderAtEnd(builder_, top);
    const Value counter = read(slot);
    body(counter);
    const Value next{LLVMBuildNSWAdd(builder_, counter.handle, step.handle, "")};
    write(slot, next);
    LLVMBasicBlockRef after = newBlock();
    LLVMBuildCondBr(builder_, less(next, end).handle, top, after);
    LLVMPositionBuilderAtEnd(builder_, after);
  });
}

void Function::loop(Value count, const std::function<void(Value)>& body) {
  if (count.integer() == 1) return body(constantLike(count, 0));
  loop(constantLike(count, 0), count, constantLike(count, 1), body);
}

void Function::loopWhile(const std::function<Value()>& condition,
                         const std::function<void()>& body) {
  LLVMBasicBlockRef top = newBlock();
  LLVMBuildBr(builder_, top);
  LLVMPositionBuilderAtEnd(builder_, top);
  const Value goOn = condition();
  LLVMBasicBlockRef inside = newBlock();
  LLVMBasicBlockRef after = newBlock();
  LLVMBuildCondBr(builder_, goOn.handle, inside, after);
  LLVMPositionBuilderAtEnd(builder_, inside);
  body();
  LLVMBuildBr(builder_, top);
  LLVMPositionBuilderAtEnd(builder_, after);
}

}  // namespace smalti::internal::codegen::ir
