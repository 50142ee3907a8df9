#include "codegen/backends/cpu/dot.h"

#include <algorithm>
#include <array>

#include "codegen/llvm/storage.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;
using ir::Value;

// AMX has eight tiles of 16 rows: four of sums, and two of each operand.
constexpr int tileRows = 16;
constexpr int firstLeftTile = 4;
constexpr int firstRightTile = 6;

ir::Sign signOf(ElementType type) { return isSigned(type) ? ir::Sign::Signed : ir::Sign::Unsigned; }

bool isWidenedByte(const Expr& value) {
  return value.op() == Op::Cast &&
         (value.operand(0).type() == Int8 || value.operand(0).type() == UInt8);
}

/// With x86's instructions from before VNNI. No value if the target has none of this width.
Value addInPairs(ir::Function& f, Value sums, Value left, Value right) {
  const int bits = 32 * sums.lanes();
  if (bits != 128 && !f.module().has(bits == 256 ? "avx2" : "avx512bw")) return {};
  const auto multiply = [&](const std::array<const char*, 3>& byWidth) {
    return f.intrinsic(fmt::format("llvm.x86.{}", byWidth[bits / 256]), {left, right});
  };
  if (left.type().bits() == 8) {
    left = multiply({"ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"});
    right = constantLike(left, 1);
  }
  const Value products = multiply({"sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"});
  // Added in place and hidden from LLVM, which would gather the products of several steps, or move
  // the sums between registers, and spill.
  return f.assembly(sums.type(), f.module().has("avx") ? "vpaddd $2, $0, $0" : "paddd $2, $0",
                    "=v,0,v", {sums, products});
}

/// No value if the target has no such instruction at this width.
Value addDotsInHardware(ir::Function& f, Value sums, Value left, Value right, ElementType type,
                        bool inPairs) {
  const ir::Module& module = f.module();
  const int bits = 32 * sums.lanes();
  if (bits != 128 && bits != 256 && bits != 512) return {};
  const bool arm = module.target().architecture == Architecture::Arm;
  if (!arm && module.target().byteDots == DotUnit::None &&
      (type == Int16 || (type == UInt8 && inPairs))) {
    return addInPairs(f, sums, left, right);
  }
  if (dotUnitOf(module.target(), type) == DotUnit::None) return {};
  if (type == BFloat16) {
    const ir::Type pairs = module.real(BFloat16).withLanes(left.lanes());
    const ir::Values operands{sums, f.bitcast(left, pairs), f.bitcast(right, pairs)};
    return arm ? f.intrinsic("llvm.aarch64.neon.bfdot", operands, {sums.type(), pairs})
               : f.intrinsic(fmt::format("llvm.x86.avx512bf16.dpbf16ps.{}", bits), operands);
  }
  if (type != Int16 && type != leftByteOf(module.target())) return {};
  if (arm) {
    return f.intrinsic("llvm.aarch64.neon.sdot", {sums, left, right}, {sums.type(), left.type()});
  }
  const char* name = type == Int16 ? "vpdpwssd" : "vpdpbusd";
  return f.intrinsic(fmt::format("llvm.x86.avx512.{}.{}", name, bits), {sums, left, right});
}

}  // namespace

DotUnit dotUnitOf(const Target& target, ElementType type) {
  if (type != Int16) return type == BFloat16 ? target.bfloatDots : target.byteDots;
  const bool has = target.architecture == Architecture::X86 && target.byteDots != DotUnit::None;
  return has ? DotUnit::Vector : DotUnit::None;
}

ElementType leftByteOf(const Target& target) {
  return target.architecture == Architecture::Arm ? Int8 : UInt8;
}

Bounds rangeOf(ElementType type) {
  const int64_t count = int64_t{1} << (8 * bytesOf(type));
  return isSigned(type) ? Bounds{-count / 2, count / 2 - 1} : Bounds{0, count - 1};
}

Bounds rangeOf(const Expr& value) {
  if (const auto known = value.integer()) return {*known, *known};
  if (isWidenedByte(value)) return rangeOf(value.operand(0).type());
  const Op op = value.op();
  const Exprs& operands = value.operands();
  const bool subtractsBytes = op == Op::Subtract && isWidenedByte(operands[0]) &&
                              (operands[1].integer() || isWidenedByte(operands[1]));
  if (op != Op::Select && op != Op::Minimum && op != Op::Maximum && !subtractsBytes)
    return rangeOf(Int32);
  const Bounds a = rangeOf(operands[operands.size() - 2]), b = rangeOf(operands.back());
  if (subtractsBytes) return {a.low - b.high, a.high - b.low};
  return {op == Op::Maximum ? std::max(a.low, b.low) : std::min(a.low, b.low),
          op == Op::Minimum ? std::min(a.high, b.high) : std::max(a.high, b.high)};
}

bool addsPairsOfBytes(const Target& target, const Expr& weights) {
  // Twice 255 times 64 is 32640.
  return target.architecture == Architecture::X86 && target.vectorBytes >= 32 &&
         weights.type() == Int32 && rangeOf(weights).low >= -64 && rangeOf(weights).high <= 64;
}

Value addDots(ir::Function& f, Value sums, const DotOperand& ofLeft, const DotOperand& ofRight,
              bool inPairs) {
  const ElementType leftType = ofLeft.type, rightType = ofRight.type;
  const ir::Module& module = f.module();
  const int lanes = sums.lanes();
  const int group = wordBytes / bytesOf(leftType);
  const ir::Type elements = storageTypeOf(module, leftType).withLanes(group * lanes);
  const Value left =
      f.bitcast(f.splat(f.load(module.integer(32), ofLeft.address, wordBytes), lanes), elements);
  Value right =
      f.load(storageTypeOf(module, rightType).withLanes(group * lanes), ofRight.address, 1);
  right = f.convert(right, elements, signOf(rightType));
  if (const Value result = addDotsInHardware(f, sums, left, right, leftType, inPairs);
      result.defined()) {
    return result;
  }
  for (int k = 0; k < group; ++k) {
    const auto element = [&](Value all, ElementType type) {
      const int bits = 32 / group;
      const Value words = f.bitcast(all, module.integer(32).withLanes(lanes));
      const Value atTop = f.shiftLeft(words, constantLike(words, 32 - bits * (k + 1)));
      if (type == BFloat16)
        return f.bitcast(f.bitAnd(atTop, constantLike(words, -(1 << bits))), sums.type());
      return f.shiftRight(atTop, constantLike(words, 32 - bits), signOf(type));
    };
    sums = f.add(sums, f.multiply(element(left, leftType), element(right, rightType)));
  }
  return sums;
}

MatrixTiles::MatrixTiles(ir::Function& f) : f_(f) {
  // The palette, then each tile's bytes in a row as 16 bits, then its rows.
  std::vector<int64_t> configuration(64);
  configuration[0] = 1;
  for (int number = 0; number < 8; ++number) {
    configuration[16 + 2 * number] = matrixRowBytes;
    configuration[48 + number] = tileRows;
  }
  f.intrinsic("llvm.x86.ldtilecfg",
              {f.allocate(vectorConstant(f.module().integer(8), configuration))});
}

void MatrixTiles::release() { f_.intrinsic("llvm.x86.tilerelease"); }

Value MatrixTiles::tile(int number) const { return constant(f_.module().integer(8), number); }

void MatrixTiles::move(const char* instruction, int number, Value first, int64_t offset,
                       int64_t stride) {
  f_.intrinsic(instruction,
               {tile(number), f_.advance(first, offset), constant(f_.module().index(), stride)});
}

void MatrixTiles::zeroSums() {
  for (int number = 0; number < 4; ++number) f_.intrinsic("llvm.x86.tilezero", {tile(number)});
}

void MatrixTiles::addProducts(ElementType leftType, Value left, int64_t leftStride, Value right,
                              int64_t rightStride) {
  const char* load = "llvm.x86.tileloadd64";
  for (const int64_t down : {0, 1}) {
    move(load, firstLeftTile + down, left, down * tileRows * leftStride, leftStride);
    for (const int64_t across : {0, 1}) {
      if (down == 0)
        move(load, firstRightTile + across, right, across * matrixRowBytes, rightStride);
      f_.intrinsic(
          leftType == BFloat16 ? "llvm.x86.tdpbf16ps" : "llvm.x86.tdpbusd",
          {tile(2 * down + across), tile(firstLeftTile + down), tile(firstRightTile + across)});
    }
  }
}

void MatrixTiles::storeSums(Value to, int64_t stride) {
  for (const int64_t down : {0, 1}) {
    for (const int64_t across : {0, 1}) {
      move("llvm.x86.tilestored64", 2 * down + across, to,
           down * tileRows * stride + across * matrixRowBytes, stride);
    }
  }
}

}  // namespace smalti::internal::codegen::cpu
