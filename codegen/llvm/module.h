#pragma once

// A thin wrapper over LLVM's C interface. This builds `out[i] = 2 * in[i]` for i < count:
//
//   Module module(target, 64);
//   Type real = module.real(ElementType::Float32), pointer = module.pointer();
//   Function f(module, "twice", {pointer, pointer, module.index()});
//   f.loop(f.parameter(2), [&](Value i) {
//     Value bytes = f.multiply(i, constantLike(i, 4));
//     Value x = f.load(real, f.advance(f.parameter(0), bytes), 4);
//     f.store(f.add(x, x), f.advance(f.parameter(1), bytes), 4);
//   });
//   f.finish();
//   std::string code = module.emit(CodeForm::Loadable);
//
// Types and values are handles into their Module. Different threads may use different modules.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "codegen/target/target.h"
#include "ops/expr/expr.h"

struct LLVMOpaqueContext;
struct LLVMOpaqueModule;
struct LLVMOpaqueTargetMachine;
struct LLVMOpaqueType;
struct LLVMOpaqueValue;

namespace smalti::internal::codegen {

enum class CodeForm {
  LlvmIr,    ///< Optimised, as text
  Assembly,  ///< The target's assembly language
  Loadable,  ///< What a GPU's driver takes, or for a CPU an object file for linkImage
};

namespace ir {

struct Type {
  LLVMOpaqueType* handle = nullptr;
  bool operator==(const Type&) const = default;

  bool isVector() const;
  /// 1 for a scalar.
  int lanes() const;
  /// A vector's element, or this scalar.
  Type scalar() const;
  /// A vector of scalar(), or scalar() itself for one lane.
  Type withLanes(int lanes) const;
  Type arrayOf(int64_t count) const;
  /// These two describe scalar(), which must be a number.
  bool isFloat() const;
  int bits() const;
};

struct Value {
  LLVMOpaqueValue* handle = nullptr;
  bool operator==(const Value&) const = default;

  bool defined() const { return handle != nullptr; }
  Type type() const;
  int lanes() const { return type().lanes(); }
  bool isConstant() const;
  /// Sign-extended, if this is a scalar integer constant.
  std::optional<int64_t> integer() const;
};

using Types = std::vector<Type>;
using Values = std::vector<Value>;

Types typesOf(const Values& values);

/// A number of any integer or float type, in every lane.
Value constant(Type type, int64_t value);
Value constantLike(Value model, int64_t value);
Value floatConstant(Type type, double value);
Value vectorConstant(Type scalar, const std::vector<int64_t>& lanes);
/// These two take any type.
Value zero(Type type);
Value poison(Type type);

class Module {
 public:
  /// `indexBits`, 32 or 64, is the width of ElementType::Index. On NVIDIA, pointers to shared,
  /// constant and local memory have 32 bits.
  Module(const Target& target, int indexBits);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  ~Module();

  const Target& target() const { return target_; }
  /// Whether the target has an LLVM feature: "avx512f".
  bool has(std::string_view feature) const;

  Type voidType() const;
  Type integer(int bits) const;
  Type boolean() const { return integer(1); }
  Type index() const { return integer(indexBits_); }
  /// half, bfloat, float or double.
  Type real(ElementType type) const;
  Type pointer(int addressSpace = 0) const;
  Type structure(const Types& members) const;

  /// A 32-bit constant.
  Value word(int64_t value) const { return constant(integer(32), value); }

  /// The address of an external array of no length, as dynamic shared memory is declared.
  Value externalBytes(const std::string& name, int addressSpace, int alignment);

  /// An entry of llvm.module.flags.
  void setFlag(std::string_view name, int value);

  /// Enough for code that is already unrolled and vectorised.
  static constexpr const char* usualPasses =
      "sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),early-cse,adce";

  /// Verifies, optimises and emits, once. `passes` is a function pipeline in the syntax of `opt`.
  /// Whatever LLVM objects to, even fatally, is thrown as an Internal error.
  std::string emit(CodeForm form, const std::string& passes = usualPasses);

 private:
  friend class Function;

  std::string machineCode(bool object);

  Target target_;
  int indexBits_;
  LLVMOpaqueTargetMachine* machine_;
  LLVMOpaqueContext* context_;
  LLVMOpaqueModule* module_;
  std::string errors_;
  /// Set while LLVM runs. An error thrown through it leaves its objects unfit even to destroy.
  bool damaged_ = false;
};

}  // namespace ir
}  // namespace smalti::internal::codegen
