#include "codegen/llvm/operations.h"

#include <algorithm>
#include <cmath>

#include "codegen/llvm/storage.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::ir {
namespace {

void broadcast(Function& f, Values& operands) {
  int lanes = 1;
  for (const Value operand : operands) lanes = std::max(lanes, operand.lanes());
  for (Value& operand : operands) operand = f.splat(operand, lanes);
}

/// An intrinsic whose operands and result have one type.
Value call(Function& f, std::string_view name, const Values& operands) {
  return f.intrinsic(name, operands, {operands[0].type()});
}

bool isX86(const Function& f) { return f.module().target().architecture == Architecture::X86; }

/// The intrinsics for extrema and saturation are slow on x86, and SPIR-V's back end gives
/// them OpenCL's meaning for NaNs.
bool avoidsIntrinsics(const Function& f) {
  const Architecture architecture = f.module().target().architecture;
  return architecture == Architecture::X86 || architecture == Architecture::Spirv;
}

Value isNan(Function& f, Value value) { return f.notEqual(value, value); }

Value extremum(Function& f, bool largest, ElementType type, Value left, Value right) {
  if (isFloat(type) && !avoidsIntrinsics(f)) {
    return call(f, largest ? "llvm.maximum" : "llvm.minimum", {left, right});
  }
  // This is x86's own instruction, which gives `left` if either is NaN. Beside a constant, as in a
  // clamp, the test for a NaN on the right folds away.
  if (left.isConstant()) std::swap(left, right);
  const Sign sign = signOf(type);
  const Value rightWins = largest ? f.less(left, right, sign) : f.less(right, left, sign);
  const Value winner = f.select(rightWins, right, left);
  // With `right` for the NaN, LLVM would merge the two selects and lose that instruction.
  return isFloat(type) ? f.select(isNan(f, right), floatConstant(winner.type(), NAN), winner)
                       : winner;
}

Value divideIntegers(Function& f, Op op, Sign sign, Value dividend, Value divisor) {
  const Value one = constantLike(divisor, 1);
  Value safe = f.select(f.equal(divisor, constantLike(divisor, 0)), one, divisor);
  if (sign == Sign::Signed) {
    // The lowest integer over -1 traps, so the sign moves to the dividend.
    const Value flip = f.equal(divisor, constantLike(divisor, -1));
    safe = f.select(flip, one, safe);
    dividend = f.select(flip, f.negate(dividend), dividend);
  }
  return op == Op::Divide ? f.divide(dividend, safe, sign) : f.remainder(dividend, safe, sign);
}

Value divideIndices(Function& f, const Expr& node, Value dividend, Value divisor) {
  // A divisor is positive wherever the result matters, but may be anything under a false mask.
  divisor = extremum(f, true, ElementType::Index, divisor, constantLike(divisor, 1));
  const bool modulo = node.op() == Op::Modulo;
  if (node.operand(0).bounds().low >= 0) {
    return modulo ? f.remainder(dividend, divisor) : f.divide(dividend, divisor);
  }
  // For x < 0, floor(x / d) == ~(~x / d).
  const Value negative =
      f.shiftRight(dividend, constantLike(dividend, dividend.type().bits() - 1), Sign::Signed);
  const Value quotient = f.bitXor(f.divide(f.bitXor(dividend, negative), divisor), negative);
  return modulo ? f.subtract(dividend, f.multiply(quotient, divisor)) : quotient;
}

/// C's fmod, by long division, in which every step is exact.
Value scalarRemainder(Function& f, Value dividend, Value divisor) {
  const Type type = dividend.type();
  const Value size = call(f, "llvm.fabs", {dividend});
  const Value unit = call(f, "llvm.fabs", {divisor});
  const Value rest = f.allocate(floatConstant(type, NAN));
  f.ifThen(f.bitAnd(f.less(size, floatConstant(type, INFINITY)), f.less(zero(type), unit)), [&] {
    f.write(rest, size);
    f.ifThen(f.lessEqual(unit, size), [&] {
      const Value step = f.allocate(unit);
      const auto times = [&](double factor) {
        return f.multiply(f.read(step), floatConstant(type, factor));
      };
      f.loopWhile([&] { return f.lessEqual(times(2), size); }, [&] { f.write(step, times(2)); });
      f.loopWhile([&] { return f.lessEqual(unit, f.read(rest)); },
                  [&] {
                    const Value left = f.read(rest);
                    const Value part = f.read(step);
                    f.write(rest, f.select(f.less(left, part), left, f.subtract(left, part)));
                    f.write(step, times(0.5));
                  });
    });
  });
  return call(f, "llvm.copysign", {f.read(rest), dividend});
}

Value floatRemainder(Function& f, Value dividend, Value divisor) {
  Values lanes;
  for (int lane = 0; lane < dividend.lanes(); ++lane) {
    lanes.push_back(scalarRemainder(f, f.extract(dividend, lane), f.extract(divisor, lane)));
  }
  return f.gather(lanes);
}

Value shift(Function& f, Op op, Sign sign, Value value, Value count) {
  const Value largest = constantLike(count, value.type().bits() - 1);
  const Value inRange = f.lessEqual(count, largest, Sign::Unsigned);
  if (op == Op::ShiftRight && sign == Sign::Signed) {
    return f.shiftRight(value, f.select(inRange, count, largest), sign);
  }
  const Value shifted =
      op == Op::ShiftLeft ? f.shiftLeft(value, count) : f.shiftRight(value, count);
  return f.select(inRange, shifted, constantLike(value, 0));
}

Value saturate(Function& f, Value value, Type type, Sign sign) {
  const bool hasSign = sign == Sign::Signed;
  if (!avoidsIntrinsics(f)) {
    return f.intrinsic(hasSign ? "llvm.fptosi.sat" : "llvm.fptoui.sat", {value},
                       {type, value.type()});
  }
  // On x86 those intrinsics work one lane at a time.
  const int digits = type.bits() - (hasSign ? 1 : 0);
  const auto highest = static_cast<int64_t>(~uint64_t{0} >> (64 - digits));
  const Value above = floatConstant(value.type(), std::ldexp(1.0, digits));
  const Value lowest = hasSign ? f.negate(above) : zero(value.type());
  if (type.bits() < 32) {  // Floats hold its limits, so two instructions clamp, as in quantising.
    const Value top = floatConstant(value.type(), static_cast<double>(highest));
    if (hasSign) value = f.select(isNan(f, value), zero(value.type()), value);
    value = f.select(f.less(lowest, value), value, lowest);
    value = f.select(f.less(value, top), value, top);
    return f.convert(f.convert(value, f.module().integer(32), Sign::Signed), type);
  }
  Value result = f.convert(value, type, sign);
  result = f.select(f.less(value, above), result, constant(type, highest));
  result = f.select(f.less(lowest, value), result, constant(type, hasSign ? ~highest : 0));
  return hasSign ? f.select(isNan(f, value), zero(type), result) : result;
}

Value convert(Function& f, Value value, ElementType from, ElementType to) {
  if (to == ElementType::Bool) return f.notEqual(value, constantLike(value, 0));
  const Type type = computeTypeOf(f.module(), to).withLanes(value.lanes());
  if (isFloat(from) && !isFloat(to)) return saturate(f, value, type, signOf(to));
  return f.convert(value, type, signOf(from));
}

Value roundToInteger(Function& f, Op op, Value value) {
  if (!isX86(f) || f.module().has("sse4.1")) {
    return call(f,
                op == Op::Floor  ? "llvm.floor"
                : op == Op::Ceil ? "llvm.ceil"
                                 : "llvm.roundeven",
                {value});
  }
  // From `whole` on, floats have no fraction, so adding it rounds.
  const Value whole = floatConstant(value.type(), value.type().bits() == 32 ? 0x1p23 : 0x1p52);
  const Value one = constantLike(value, 1);
  const Value size = call(f, "llvm.fabs", {value});
  Value result = call(f, "llvm.copysign", {f.subtract(f.add(size, whole), whole), value});
  if (op == Op::Floor) result = f.select(f.less(value, result), f.subtract(result, one), result);
  if (op == Op::Ceil) result = f.select(f.less(result, value), f.add(result, one), result);
  return f.select(f.less(size, whole), call(f, "llvm.copysign", {result, value}), value);
}

/// Whether a CheckedIndex's integer is in range. Read without a sign, a negative one is huge.
Value isWithinExtent(Function& f, const Expr& node, const Values& operands) {
  const Type wide = f.module().integer(64);
  return f.less(f.convert(operands[0], wide, signOf(node.operand(0).type())),
                f.convert(operands[1], wide, Sign::Signed), Sign::Unsigned);
}

/// A Float32 that meets a UInt16 stands for a Float16.
Value reinterpret(Function& f, Value value, ElementType from, ElementType to) {
  constexpr ElementType half = ElementType::Float16;
  if (bytesOf(from) < bytesOf(to)) {
    const Type stored = storageTypeOf(f.module(), half).withLanes(value.lanes());
    return fromStorage(f, f.bitcast(value, stored), half);
  }
  if (bytesOf(from) > bytesOf(to)) value = toStorage(f, value, half);
  return f.bitcast(value, computeTypeOf(f.module(), to).withLanes(value.lanes()));
}

}  // namespace

Value emitConstant(const Module& module, const Expr& node) {
  const Type type = computeTypeOf(module, node.type());
  return isFloat(node.type()) ? floatConstant(type, *node.real()) : constant(type, *node.integer());
}

Value emitCombine(Function& f, Combiner combiner, ElementType type, Value left, Value right) {
  if (combiner == Combiner::Sum) return f.add(left, right);
  if (combiner == Combiner::Product) return f.multiply(left, right);
  return extremum(f, combiner == Combiner::Maximum, type, left, right);
}

Value emitOperation(Function& f, const Expr& node, Values operands) {
  broadcast(f, operands);
  const Op op = node.op();
  const ElementType type = node.operand(0).type();
  const Sign sign = signOf(type);
  const Value a = operands[0];
  const Value b = operands.size() > 1 ? operands[1] : Value();
  const auto fold = [&](Combiner combiner) {
    Value result = a;
    for (size_t i = 1; i < operands.size(); ++i) {
      result = emitCombine(f, combiner, type, result, operands[i]);
    }
    return result;
  };
  switch (op) {
    case Op::CheckedIndex: {
      const Value index = f.convert(a, f.module().index(), sign);
      const Value checked =
          f.select(isWithinExtent(f, node, operands), index, constantLike(index, 0));
      // LLVM 22 loses the mask of `(x << 1) & 6` in an x86 address where it knows that bits 2 to 31
      // of x are zero, as in a key packed above a position. So it must not look into an index from
      // data.
      const bool hides =
          f.module().target().architecture == Architecture::X86 && checked.lanes() == 1;
      return hides ? f.assembly(checked.type(), "", "=r,0", {checked}) : checked;
    }
    case Op::Add: return fold(Combiner::Sum);
    case Op::Multiply: return fold(Combiner::Product);
    case Op::Minimum: return fold(Combiner::Minimum);
    case Op::Maximum: return fold(Combiner::Maximum);
    case Op::Subtract: return f.subtract(a, b);
    case Op::Divide: return isFloat(type) ? f.divide(a, b) : divideIntegers(f, op, sign, a, b);
    case Op::Remainder:
      return isFloat(type) ? floatRemainder(f, a, b) : divideIntegers(f, op, sign, a, b);
    case Op::FloorDivide:
    case Op::Modulo: return divideIndices(f, node, a, b);
    case Op::MultiplyAdd:  // SPIR-V's back end would take the other apart
      return call(
          f, f.module().target().architecture == Architecture::Spirv ? "llvm.fma" : "llvm.fmuladd",
          operands);
    case Op::Less: return f.less(a, b, sign);
    case Op::LessEqual: return f.lessEqual(a, b, sign);
    case Op::Equal: return f.equal(a, b);
    case Op::And: return f.bitAnd(a, b);
    case Op::Or: return f.bitOr(a, b);
    case Op::Xor: return f.bitXor(a, b);
    case Op::Not: return f.bitNot(a);
    case Op::ShiftLeft:
    case Op::ShiftRight: return shift(f, op, sign, a, b);
    case Op::Select: return f.select(a, b, operands[2]);
    case Op::Cast: return convert(f, a, type, node.type());
    case Op::Narrow: return fromStorage(f, toStorage(f, a, node.narrowType()), node.narrowType());
    case Op::Bitcast: return reinterpret(f, a, type, node.type());
    case Op::Exact: return a;
    case Op::Negate: return f.negate(a);
    case Op::Abs:
      if (isFloat(type)) return call(f, "llvm.fabs", {a});
      return f.select(f.less(a, constantLike(a, 0), sign), f.negate(a), a);
    case Op::Floor:
    case Op::Ceil:
    case Op::RoundEven: return isFloat(type) ? roundToInteger(f, op, a) : a;
    case Op::Sqrt: return call(f, "llvm.sqrt", {a});
    // Only a target with a math library is left with these.
    case Op::Sin: return call(f, "llvm.sin", {a});
    case Op::Cos: return call(f, "llvm.cos", {a});
    case Op::Power: return call(f, "llvm.pow", operands);
    default: internalError("no instruction computes {}", toString(node));
  }
}

Fault faultOf(const Expr& node) {
  if (node.op() == Op::CheckedIndex) return Fault::IndexOutOfRange;
  const bool divides = node.op() == Op::Divide || node.op() == Op::Remainder;
  if (divides && !isFloat(node.type()) && node.operand(1).integer().value_or(0) == 0) {
    return Fault::DivisionByZero;
  }
  return Fault::None;
}

Value emitFaultCondition(Function& f, const Expr& node, Values operands) {
  broadcast(f, operands);
  if (node.op() == Op::CheckedIndex) {
    return f.bitAnd(operands[2], f.bitNot(isWithinExtent(f, node, operands)));
  }
  return f.equal(operands[1], constantLike(operands[1], 0));
}

}  // namespace smalti::internal::codegen::ir
