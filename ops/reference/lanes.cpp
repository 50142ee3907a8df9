#include "ops/reference/lanes.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "ops/support/error.h"
#include "ops/types/native_type.h"

namespace smalti::internal::inline ops {
namespace {

template <class Element>
using LaneOf = std::conditional_t<std::integral<Element>, int64_t,
                                  std::conditional_t<NarrowFloat<Element>, float, Element>>;

/// One application of an operation to lanes of type T.
template <class T>
struct Loop {
  void* result;
  LaneOperands operands;
  int count;

  const T* operand(int position) const { return static_cast<const T*>(operands[position]); }

  template <class Function>
  void operator()(Function function) const {
    const T *a = operand(0), *b = operand(1), *c = operand(2);
    if constexpr (std::invocable<Function, T>) {
      fill([=](int i) { return function(a[i]); });
    } else if constexpr (std::invocable<Function, T, T>) {
      fill([=](int i) { return function(a[i], b[i]); });
    } else {
      fill([=](int i) { return function(a[i], b[i], c[i]); });
    }
  }

  template <class Function>
  void fill(Function function) const {
    auto* __restrict lanes = static_cast<LaneOf<decltype(function(0))>*>(result);
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an Int8 is meant to keep its sign
    for (int i = 0, end = count; i < end; ++i) lanes[i] = function(i);
  }
};

/// The operations that floats and integers share. False for any other.
template <class T>
bool applyOrdered(Op op, const Loop<T>& loop) {
  switch (op) {
    case Op::Less: loop([](T a, T b) { return a < b; }); break;
    case Op::LessEqual: loop([](T a, T b) { return a <= b; }); break;
    case Op::Equal: loop([](T a, T b) { return a == b; }); break;
    case Op::Minimum: loop([](T a, T b) { return a < b || a != a ? a : b; }); break;
    case Op::Maximum: loop([](T a, T b) { return a > b || a != a ? a : b; }); break;
    default: return false;
  }
  return true;
}

template <class T>
void applyReal(Op op, const Loop<T>& loop) {
  if (applyOrdered(op, loop)) return;
  switch (op) {
    case Op::Add: return loop([](T a, T b) { return a + b; });
    case Op::Subtract: return loop([](T a, T b) { return a - b; });
    case Op::Multiply: return loop([](T a, T b) { return a * b; });
    case Op::Divide: return loop([](T a, T b) { return a / b; });
    case Op::Remainder: return loop([](T a, T b) { return std::fmod(a, b); });
    case Op::Power: return loop([](T a, T b) { return std::pow(a, b); });
    case Op::MultiplyAdd: return loop([](T a, T b, T c) { return std::fma(a, b, c); });
    case Op::Exact: return loop([](T a) { return a; });
    case Op::Negate: return loop([](T a) { return -a; });
    case Op::Abs: return loop([](T a) { return std::abs(a); });
    case Op::Floor: return loop([](T a) { return std::floor(a); });
    case Op::Ceil: return loop([](T a) { return std::ceil(a); });
    case Op::RoundEven: return loop([](T a) { return std::nearbyint(a); });
    case Op::Sqrt: return loop([](T a) { return std::sqrt(a); });
    case Op::Exp: return loop([](T a) { return std::exp(a); });
    case Op::Exp2: return loop([](T a) { return std::exp2(a); });
    case Op::Log: return loop([](T a) { return std::log(a); });
    case Op::Sin: return loop([](T a) { return std::sin(a); });
    case Op::Cos: return loop([](T a) { return std::cos(a); });
    case Op::Tanh: return loop([](T a) { return std::tanh(a); });
    case Op::Erf: return loop([](T a) { return std::erf(a); });
    default: internalError("operation {} is not defined on floats", static_cast<int>(op));
  }
}

/// The operations that depend on whether T is signed. Results may still need wrapping.
template <class T>
void applyInteger(Op op, ElementType type, const Loop<T>& loop) {
  if (applyOrdered(op, loop)) return;
  const uint64_t width = 8 * bytesOf(type);
  const auto negated = [](T a) { return static_cast<T>(-static_cast<uint64_t>(a)); };
  // Dividing the lowest integer by -1 would trap.
  const auto isMinusOne = [](T b) { return std::is_signed_v<T> && b == static_cast<T>(-1); };
  if ((op == Op::Divide || op == Op::Remainder) &&
      std::count(loop.operand(1), loop.operand(1) + loop.count, 0) > 0) {
    invalidInput("integer division by zero");
  }
  switch (op) {
    case Op::Divide: return loop([=](T a, T b) { return isMinusOne(b) ? negated(a) : a / b; });
    case Op::Remainder: return loop([=](T a, T b) { return isMinusOne(b) ? 0 : a % b; });
    case Op::Abs: return loop([=](T a) { return a > 0 ? a : negated(a); });
    case Op::ShiftRight:
      return loop(
          [=](T a, T b) { return static_cast<uint64_t>(b) < width ? a >> b : a >> 63 >> 1; });
    default: internalError("operation {} is not defined on integers", static_cast<int>(op));
  }
}

/// The operations on two's complement bits. False for any other.
bool applyModular(Op op, ElementType type, const Loop<uint64_t>& loop) {
  using T = uint64_t;
  const T width = 8 * bytesOf(type);
  const T ones = type == ElementType::Bool ? 1 : ~T{0};
  switch (op) {
    case Op::Add: loop([](T a, T b) { return a + b; }); break;
    case Op::Subtract: loop([](T a, T b) { return a - b; }); break;
    case Op::Multiply: loop([](T a, T b) { return a * b; }); break;
    case Op::Negate: loop([](T a) { return -a; }); break;
    case Op::And: loop([](T a, T b) { return a & b; }); break;
    case Op::Or: loop([](T a, T b) { return a | b; }); break;
    case Op::Xor: loop([](T a, T b) { return a ^ b; }); break;
    case Op::Not: loop([=](T a) { return a ^ ones; }); break;
    case Op::ShiftLeft: loop([=](T a, T b) { return b < width ? a << b : 0; }); break;
    default: return false;
  }
  return true;
}

void divideIndex(const Expr& node, const Loop<int64_t>& loop) {
  using T = int64_t;
  const bool wantsQuotient = node.op() == Op::FloorDivide;
  const uint64_t divisor = node.operand(1).integer().value_or(0);
  if (std::has_single_bit(divisor)) {
    const int shift = std::countr_zero(divisor);
    if (wantsQuotient) return loop([=](T a) { return a >> shift; });
    return loop([=](T a) { return a & (divisor - 1); });
  }
  loop([=](T a, T b) {
    b = std::max<T>(b, 1);  // A divisor is positive wherever the result is used.
    const bool isSmall = (a | b) >> 32 == 0;
    const T quotient =
        isSmall ? static_cast<uint32_t>(a) / static_cast<uint32_t>(b) : a / b - (a % b < 0);
    return wantsQuotient ? quotient : a - quotient * b;
  });
}

void wrap(ElementType type, void* lanes, int count) {
  if (type == ElementType::Bool || bytesOf(type) == 8) return;
  const int spare = 64 - 8 * bytesOf(type);
  const uint64_t ones = ~uint64_t{0} >> spare, sign = isSigned(type) ? (ones >> 1) + 1 : 0;
  auto* values = static_cast<uint64_t*>(lanes);
  for (int i = 0; i < count; ++i) values[i] = ((values[i] & ones) ^ sign) - sign;
}

template <class Function>
void withLaneType(ElementType type, Function function) {
  if (type == ElementType::Float32) return function(float{});
  if (type == ElementType::Float64) return function(double{});
  if (type == ElementType::UInt64) return function(uint64_t{});
  function(int64_t{});
}

template <class T>
void castLanes(ElementType type, const Loop<T>& loop) {
  if (type == ElementType::Bool) return loop([](T a) { return a != 0; });
  withNativeType(type, [&]<class To>(To) {
    if constexpr (!NarrowFloat<To>) loop([](T a) { return convert<To>(a); });
  });
}

void bitcastLanes(const Expr& node, void* result, const void* operand, int count) {
  const ElementType from = node.operand(0).type(), to = node.type();
  if (bytesOf(from) > bytesOf(to))
    return Loop<float>{result, {operand}, count}([](float a) { return Float16::from(a).bits; });
  if (bytesOf(from) < bytesOf(to)) {
    const Loop<int64_t> loop{result, {operand}, count};
    return loop([](int64_t a) { return static_cast<float>(Float16{static_cast<uint16_t>(a)}); });
  }
  if (lanesAreElements(to)) return lanesToElements(from, result, operand, count);
  if (lanesAreElements(from)) return elementsToLanes(to, result, operand, count);
  std::memcpy(result, operand, count * sizeof(int64_t));
  wrap(to, result, count);
}

void checkIndices(const Loop<int64_t>& loop) {
  const int64_t *index = loop.operand(0), *extent = loop.operand(1), *mask = loop.operand(2);
  loop.fill([=](int i) -> int64_t {
    if (index[i] >= 0 && index[i] < extent[i]) return index[i];
    if (mask[i]) invalidInput("an index is out of range for a dimension of {}", extent[i]);
    return 0;
  });
}

template <class T>
void selectLanes(const Loop<T>& loop) {
  const auto* condition = static_cast<const int64_t*>(loop.operands[0]);
  const T *ifTrue = loop.operand(1), *ifFalse = loop.operand(2);
  loop.fill([=](int i) { return *(condition[i] ? ifTrue + i : ifFalse + i); });
}

template <class Function>
void withWordOf(int bytes, Function function) {
  if (bytes == 1) return function(uint8_t{});
  if (bytes == 2) return function(uint16_t{});
  if (bytes == 4) return function(uint32_t{});
  function(uint64_t{});
}

template <class Function>
void forEachRun(LanePositions positions, Function function) {
  const auto [base, offsets, count, run, order] = positions;
  if (run >= 8) {
    for (int lane = 0; lane < count; lane += run) function(lane, base + offsets[lane], run);
  } else {
    for (int i = 0; i < count; ++i)
      function(order[i], base + offsets[order[i]], std::integral_constant<int, 1>{});
  }
}

}  // namespace

void applyToLanes(const Expr& node, void* result, const LaneOperands& operands, int count) {
  const Op op = node.op();
  const ElementType type = node.operand(op == Op::Select ? 1 : 0).type();
  switch (op) {
    case Op::CheckedIndex: return checkIndices({result, operands, count});
    case Op::FloorDivide:
    case Op::Modulo: return divideIndex(node, {result, operands, count});
    case Op::Bitcast: return bitcastLanes(node, result, operands[0], count);
    case Op::Narrow: {
      const Loop<float> loop{result, operands, count};
      if (node.narrowType() == ElementType::Float16) {
        return loop([](float a) { return static_cast<float>(Float16::from(a)); });
      }
      return loop([](float a) { return static_cast<float>(BFloat16::from(a)); });
    }
    default: break;
  }
  withLaneType(type, [&]<class T>(T) {
    const Loop<T> loop{result, operands, count};
    if (op == Op::Cast) return castLanes(node.type(), loop);
    if (op == Op::Select) return selectLanes(loop);
    if constexpr (std::floating_point<T>) {
      applyReal(op, loop);
    } else {
      if (!applyModular(op, type, {result, operands, count})) applyInteger(op, type, loop);
      wrap(node.type(), result, count);
    }
  });
}

bool lanesAreElements(ElementType type) {
  return type == ElementType::Float32 || bytesOf(type) == 8;
}

void elementsToLanes(ElementType type, void* lanes, const void* elements, int count) {
  withNativeType(type, [&]<class T>(T) {
    const Loop<T> loop{lanes, {elements}, count};
    if constexpr (std::same_as<T, uint8_t>) {
      if (type == ElementType::Bool) return loop([](T a) { return a != 0; });
    }
    loop([](T a) { return convert<LaneOf<T>>(a); });
  });
}

void lanesToElements(ElementType type, void* elements, const void* lanes, int count) {
  withNativeType(type, [=]<class T>(T) {
    const auto* from = static_cast<const LaneOf<T>*>(lanes);
    auto* __restrict to = static_cast<T*>(elements);
    for (int i = 0, end = count; i < end; ++i) to[i] = convert<T>(from[i]);
  });
}

void gather(int bytes, void* packed, const void* elements, LanePositions from) {
  withWordOf(bytes, [=]<class T>(T) {
    const auto* source = static_cast<const T*>(elements);
    auto* __restrict target = static_cast<T*>(packed);
    // No hardware prefetcher follows a transpose; this lets its cache misses overlap.
    for (int i = 0; i < from.count; i += 64 / sizeof(T))
      __builtin_prefetch(source + from.base + from.offsets[from.order[i]], 0, 2);
    forEachRun(from, [=](int lane, int64_t position, auto length) {
      std::memcpy(target + lane, source + position, length * sizeof(T));
    });
  });
}

void scatter(int bytes, void* elements, const void* packed, LanePositions to) {
  withWordOf(bytes, [=]<class T>(T) {
    const auto* source = static_cast<const T*>(packed);
    auto* __restrict target = static_cast<T*>(elements);
    forEachRun(to, [=](int lane, int64_t position, auto length) {
      std::memcpy(target + position, source + lane, length * sizeof(T));
    });
  });
}

}  // namespace smalti::internal::inline ops
