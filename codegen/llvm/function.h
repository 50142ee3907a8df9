#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/llvm/module.h"

struct LLVMOpaqueBasicBlock;
struct LLVMOpaqueBuilder;

namespace smalti::internal::codegen::ir {

/// How integers are read; floats ignore it.
enum class Sign : uint8_t { Unsigned, Signed };
inline Sign signOf(ElementType type) { return isSigned(type) ? Sign::Signed : Sign::Unsigned; }

/// What inline assembly or a call does besides computing its result from its operands.
struct Effects {
  bool sideEffects = false;  ///< Never removed, merged or reordered with other side effects
  bool convergent = false;   ///< Involves other threads, so is never moved under a condition
};

/// Builds a function that returns nothing, one instruction after another. Operations take scalars
/// or vectors, and integers or floats where both make sense; operations on constants are folded.
/// A value made inside a conditional or a loop leaves it only through a slot: see allocate().
class Function {
 public:
  /// On a GPU the function is a kernel.
  Function(Module& module, const std::string& name, const Types& parameters);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  Module& module() const { return module_; }
  Value parameter(int position) const;
  int parameterCount() const;
  /// Ends the function.
  void finish();

  /// The name is one of LLVM's own ("nounwind", "noalias", "align" with a number) or any other
  /// string ("target-features" with its value).
  void addAttribute(std::string_view name, std::string_view value = {});
  void addParameterAttribute(int position, std::string_view name, std::string_view value = {});
  /// A list of 32-bit integers, such as "reqd_work_group_size".
  void addMetadata(std::string_view name, const std::vector<int>& numbers);
  /// Makes a pointer parameter stand for `bytes` bytes that are passed by value.
  void passByValue(int position, int bytes, int alignment);

  /// Integers wrap. Floats are rounded as written: LLVM is never left to fuse them.
  Value add(Value left, Value right);
  Value subtract(Value left, Value right);
  Value multiply(Value left, Value right);
  Value negate(Value value);
  /// As in C, including what is undefined. `remainder` is for integers.
  Value divide(Value left, Value right, Sign sign = Sign::Unsigned);
  Value remainder(Value left, Value right, Sign sign = Sign::Unsigned);
  Value shiftLeft(Value value, Value count);
  Value shiftRight(Value value, Value count, Sign sign = Sign::Unsigned);
  Value bitAnd(Value left, Value right);
  Value bitOr(Value left, Value right);
  Value bitXor(Value left, Value right);
  Value bitNot(Value value);

  /// Of these only notEqual is true for a NaN.
  Value equal(Value left, Value right);
  Value notEqual(Value left, Value right);
  Value less(Value left, Value right, Sign sign = Sign::Signed);
  Value lessEqual(Value left, Value right, Sign sign = Sign::Signed);
  Value select(Value condition, Value ifTrue, Value ifFalse);

  /// Between any two kinds of number; the result has `value`'s lanes. `sign` is the source's if
  /// that is an integer, else the result's. A float out of the integer's range gives poison.
  Value convert(Value value, Type type, Sign sign = Sign::Unsigned);
  Value bitcast(Value value, Type type);
  /// Between pointers of different address spaces, or a pointer and an integer.
  Value castPointer(Value value, Type type);

  /// `pointer` plus a signed number of bytes. A vector of them gives a vector of pointers.
  Value advance(Value pointer, Value bytes);
  Value advance(Value pointer, int64_t bytes);
  /// `invariant` promises that the memory does not change while the function runs.
  Value load(Type type, Value pointer, int alignment, bool invariant = false);
  void store(Value value, Value pointer, int alignment);
  /// Only the lanes where `mask` is true are touched; the others load as zero. `pointers` is one
  /// for each lane, or the first lane's alone if the lanes are adjacent.
  Value maskedLoad(Type type, Value pointers, int alignment, Value mask);
  void maskedStore(Value value, Value pointers, int alignment, Value mask);
  /// Releases earlier accesses to the threads of `scope`, such as "workgroup", or acquires theirs.
  void fence(std::string_view scope, bool releases);

  /// A mutable variable, which optimisation turns into registers.
  Value allocate(Type type);
  /// The same, written here with `initial`.
  Value allocate(Value initial);
  Value read(Value slot);
  void write(Value slot, Value value);

  /// Of a vector, a structure or an array. A scalar is its own element 0.
  Value extract(Value whole, int position);
  Value insert(Value whole, int position, Value element);
  /// Each lane of a vector, or the scalar alone.
  Values lanesOf(Value vector);
  /// A vector of the scalars, or the only one.
  Value gather(const Values& scalars);
  /// A scalar in every lane; a vector as it is.
  Value splat(Value value, int lanes);
  /// Picks lanes of `first` followed by `second`; -1 picks nothing in particular.
  Value shuffle(Value first, Value second, const std::vector<int>& lanes);

  /// `overloads` are the types that LLVM appends to the name: {float} for "llvm.fabs.f32".
  Value intrinsic(std::string_view name, const Values& operands = {}, const Types& overloads = {});
  /// Of one of OpenCL C's built-in functions, by its mangled name.
  Value call(Type result, const std::string& name, const Values& operands, Effects effects = {});
  /// Several outputs make a structure.
  Value assembly(Type result, std::string_view text, std::string_view constraints,
                 const Values& operands, Effects effects = {});

  void ifThen(Value condition, const std::function<void()>& body,
              const std::function<void()>& otherwise = {});
  /// Counts from `begin` while less than `end`, as signed numbers; `step` is positive.
  void loop(Value begin, Value end, Value step, const std::function<void(Value counter)>& body);
  void loop(Value count, const std::function<void(Value counter)>& body);
  void loopWhile(const std::function<Value()>& condition, const std::function<void()>& body);

 private:
  LLVMOpaqueBasicBlock* newBlock();
  Value invoke(LLVMOpaqueType* type, LLVMOpaqueValue* callee, const Values& operands);
  Value withEffects(Value call, Effects effects);
  void addAttributeAt(unsigned place, std::string_view name, std::string_view value);
  void alignOperand(Value call, int position, int alignment);
  Value binary(int opcode, Value left, Value right);
  Value compare(int integerPredicate, int floatPredicate, Value left, Value right);

  Module& module_;
  LLVMOpaqueValue* function_;
  LLVMOpaqueBuilder* builder_;
  LLVMOpaqueBuilder* slots_;  ///< Stays in the entry block
};

}  // namespace smalti::internal::codegen::ir
