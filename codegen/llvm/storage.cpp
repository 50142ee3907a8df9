#include "codegen/llvm/storage.h"

namespace smalti::internal::codegen::ir {
namespace {

constexpr int64_t signBit = 0x80000000;
constexpr int64_t infinityBits = 0x7F800000;
/// The difference between the exponent biases of float and half, in a float's exponent field.
constexpr int64_t halfRebias = (127 - 15) << 23;
/// The smallest normal half, 2^-14, as a float's bits.
constexpr int64_t smallestNormalHalf = (127 - 14) << 23;

/// Conversions through the bits of floats, in vectors of one length.
class Bits {
 public:
  Bits(Function& f, int lanes)
      : f_(f),
        word_(f.module().integer(32).withLanes(lanes)),
        real_(f.module().real(ElementType::Float32).withLanes(lanes)) {}

  Value widenBFloat(Value stored) { return real(left(f_.convert(stored, word_), 16)); }

  Value narrowToBFloat(Value value) {
    const Value quietNan = f_.bitOr(right(word(value), 16), number(0x40));
    return narrow(f_.select(f_.notEqual(value, value), quietNan, roundOff(word(value), 16)));
  }

  Value widenHalf(Value stored) {
    const Value bits = f_.convert(stored, word_);
    const Value magnitude = f_.bitAnd(bits, number(0x7FFF));
    const Value normal = f_.add(left(magnitude, 13), number(halfRebias));
    const Value subnormal = word(
        f_.multiply(f_.convert(magnitude, real_, Sign::Signed), floatConstant(real_, 0x1p-24)));
    const Value finite = f_.select(f_.less(magnitude, number(0x400)), subnormal, normal);
    const Value result = f_.select(f_.less(magnitude, number(0x7C00)), finite,
                                   f_.bitOr(normal, number(infinityBits)));
    return real(f_.bitOr(result, f_.bitAnd(left(bits, 16), number(signBit))));
  }

  Value narrowToHalf(Value value) {
    const Value magnitude = f_.bitAnd(word(value), number(~signBit));
    const Value normal = roundOff(f_.subtract(magnitude, number(halfRebias)), 13);
    // Beside 0.5 a float's last bit is worth 2^-24, so the addition does the rounding.
    const Value half = floatConstant(real_, 0.5);
    const Value subnormal = f_.subtract(word(f_.add(real(magnitude), half)), word(half));
    Value result = f_.select(f_.less(magnitude, number(smallestNormalHalf)), subnormal, normal);
    result = f_.select(f_.less(result, number(0x7C00)), result, number(0x7C00));
    result = f_.select(f_.less(number(infinityBits), magnitude), number(0x7E00), result);
    return narrow(f_.bitOr(result, right(f_.bitAnd(word(value), number(signBit)), 16)));
  }

 private:
  Value number(int64_t value) const { return constant(word_, value); }
  Value word(Value value) { return f_.bitcast(value, word_); }
  Value real(Value bits) { return f_.bitcast(bits, real_); }
  Value narrow(Value bits) { return f_.convert(bits, f_.module().integer(16)); }
  Value left(Value bits, int count) { return f_.shiftLeft(bits, number(count)); }
  Value right(Value bits, int count) { return f_.shiftRight(bits, number(count)); }

  /// Drops the last `count` bits, to nearest with ties to even.
  Value roundOff(Value bits, int count) {
    const Value odd = f_.bitAnd(right(bits, count), number(1));
    return right(f_.add(f_.add(bits, odd), number((1 << (count - 1)) - 1)), count);
  }

  Function& f_;
  Type word_;
  Type real_;
};

/// Whether a 16-bit float is stored as LLVM's own type, rather than as its bits.
bool hasType(const Target& target, ElementType type) {
  if (type == ElementType::Float16) return target.isGpu() && target.float16;
  return target.isGpu() && target.architecture != Architecture::Spirv;
}

bool convertsInHardware(const Module& module, ElementType type) {
  const bool convertsHalves =
      module.has("f16c") || module.target().architecture == Architecture::Arm;
  return hasType(module.target(), type) || (type == ElementType::Float16 && convertsHalves);
}

}  // namespace

Type computeTypeOf(const Module& module, ElementType type) {
  if (type == ElementType::Bool) return module.boolean();
  if (type == ElementType::Index) return module.index();
  return isFloat(type) ? module.real(computeType(type)) : module.integer(8 * bytesOf(type));
}

Type storageTypeOf(const Module& module, ElementType type) {
  if (type == ElementType::Bool) return module.integer(8);
  if (type == computeType(type)) return computeTypeOf(module, type);
  return hasType(module.target(), type) ? module.real(type) : module.integer(16);
}

Value fromStorage(Function& f, Value stored, ElementType type) {
  if (type == ElementType::Bool) return f.notEqual(stored, constantLike(stored, 0));
  if (type == computeType(type)) return stored;
  const Module& module = f.module();
  if (convertsInHardware(module, type)) {
    const Value narrow = f.bitcast(stored, module.real(type).withLanes(stored.lanes()));
    return f.convert(narrow, module.real(ElementType::Float32));
  }
  Bits bits(f, stored.lanes());
  return type == ElementType::Float16 ? bits.widenHalf(stored) : bits.widenBFloat(stored);
}

Value toStorage(Function& f, Value computed, ElementType type) {
  const Module& module = f.module();
  const Type storage = storageTypeOf(module, type).withLanes(computed.lanes());
  if (type == computeType(type)) return f.convert(computed, storage);
  if (convertsInHardware(module, type)) {
    return f.bitcast(f.convert(computed, module.real(type)), storage);
  }
  Bits bits(f, computed.lanes());
  return type == ElementType::Float16 ? bits.narrowToHalf(computed) : bits.narrowToBFloat(computed);
}

}  // namespace smalti::internal::codegen::ir
