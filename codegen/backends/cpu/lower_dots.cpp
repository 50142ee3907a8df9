#include "codegen/backends/cpu/lower_dots.h"

#include <array>

#include "codegen/backends/cpu/dot.h"
#include "codegen/llvm/storage.h"
#include "codegen/tile/analysis.h"
#include "ops/expr/expr_queries.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;
using ir::Value;

// AMX has eight tiles of 16 rows: four of sums, and two of each operand.
constexpr int tileRows = 16;
constexpr int firstLeftTile = 4;
constexpr int firstRightTile = 6;

int64_t constantOf(const std::optional<Expr>& index) {
  const std::optional<int64_t> value = index ? index->integer() : std::nullopt;
  if (!value) internalError("a dot on a CPU needs constant strides");
  return *value;
}

bool suitsMatrix(const Dot& dot, ElementType type, const Target& target) {
  return dotUnitOf(target, type) == DotUnit::Tiles &&
         dot.k.extent() == matrixRowBytes / bytesOf(type) &&
         extentsOf(dot.tile.operands()) == Exprs{matrixSide, matrixSide};
}

/// Whether the target has x86's instructions from before VNNI, for vectors of `bits`.
bool addsInPairs(const ir::Module& module, int bits) {
  return module.target().architecture == Architecture::X86 &&
         module.target().byteDots == DotUnit::None &&
         (bits == 128 || (bits == 256 && module.has("avx2")) ||
          (bits == 512 && module.has("avx512bw")));
}

/// The sums of neighbouring products, at twice the width: of unsigned by signed bytes, or of
/// Int16s.
Value multiplyPairs(ir::Function& f, Value left, Value right) {
  constexpr std::array ofBytes{"ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw",
                               "avx512.pmaddubs.w.512"};
  constexpr std::array ofShorts{"sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"};
  const int bits = left.type().bits();
  const char* name = (bits == 8 ? ofBytes : ofShorts)[bits * left.lanes() / 256];
  return f.intrinsic(fmt::format("llvm.x86.{}", name), {left, right});
}

/// Hidden from LLVM, which would gather the products of several steps, or move the sums between
/// registers, and spill.
Value addInPlace(ir::Function& f, Value sums, Value products) {
  const char size = sums.type().bits() == 16 ? 'w' : 'd';
  const std::string text = f.module().has("avx") ? fmt::format("vpadd{} $2, $0, $0", size)
                                                 : fmt::format("padd{} $2, $0", size);
  return f.assembly(sums.type(), text, "=v,0,v", {sums, products});
}

Value addInPairs(ir::Function& f, Value sums, Value left, Value right) {
  if (left.type().bits() == 8) {
    left = multiplyPairs(f, left, right);
    right = constantLike(left, 1);
  }
  return addInPlace(f, sums, multiplyPairs(f, left, right));
}

/// No value if the target has no such instruction at this width.
Value addDotsInHardware(ir::Function& f, Value sums, Value left, Value right, ElementType type,
                        bool inPairs) {
  const ir::Module& module = f.module();
  const int bits = 32 * sums.lanes();
  if (bits != 128 && bits != 256 && bits != 512) return {};
  const bool arm = module.target().architecture == Architecture::Arm;
  if (addsInPairs(module, bits) && (type == Int16 || (type == UInt8 && inPairs)))
    return addInPairs(f, sums, left, right);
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

struct DotOperand {
  Value address;
  ElementType type;
};

/// `sums` plus, in each lane, the products of the word on the left and that lane's elements on the
/// right, which are widened first if they are narrower than the word's. `inPairs` is from
/// addsPairsOfBytes.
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
  right = f.convert(right, elements, ir::signOf(rightType));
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
      return f.shiftRight(atTop, constantLike(words, 32 - bits), ir::signOf(type));
    };
    sums = f.add(sums, f.multiply(element(left, leftType), element(right, rightType)));
  }
  return sums;
}

void configureTiles(ir::Function& f) {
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

Value tileNumber(ir::Function& f, int number) { return constant(f.module().integer(8), number); }

/// Between an AMX tile and the one at (`down`, `across`) of a matrix whose rows are `stride` bytes
/// apart.
void moveTile(ir::Function& f, const char* instruction, int number, Value matrix, int64_t stride,
              int down, int across) {
  const Value first = f.advance(matrix, down * stride * tileRows + across * matrixRowBytes);
  f.intrinsic(instruction, {tileNumber(f, number), first, constant(f.module().index(), stride)});
}

void multiplyTiles(ir::Function& f, ElementType leftType, Value left, int64_t leftStride,
                   Value right, int64_t rightStride) {
  const char* load = "llvm.x86.tileloadd64";
  for (const int down : {0, 1}) {
    moveTile(f, load, firstLeftTile + down, left, leftStride, down, 0);
    for (const int across : {0, 1}) {
      if (down == 0) moveTile(f, load, firstRightTile + across, right, rightStride, 0, across);
      f.intrinsic(leftType == BFloat16 ? "llvm.x86.tdpbf16ps" : "llvm.x86.tdpbusd",
                  {tileNumber(f, 2 * down + across), tileNumber(f, firstLeftTile + down),
                   tileNumber(f, firstRightTile + across)});
    }
  }
}

}  // namespace

DotLowering::DotLowering(ir::Function& f, const Program& program, Registers& registers,
                         AddressOf addressOf)
    : f_(f), program_(program), registers_(registers), addressOf_(std::move(addressOf)) {
  for (const Dot* dot : statementsOf<Dot>(program)) {
    SMALTI_CHECK(dot->left.op() == Op::Load && isTrue(dot->accumulate));
    if (suitsMatrix(*dot, typeOf(dot->left), f.module().target()))
      matrixSums_.insert(dot->tile.id());
  }
  if (!matrixSums_.empty()) configureTiles(f);
}

void DotLowering::finish() {
  if (!matrixSums_.empty()) f_.intrinsic("llvm.x86.tilerelease");
}

bool DotLowering::isInMatrix(const Expr& tile) const {
  return tile.op() == Op::Variable && matrixSums_.contains(tile.id());
}

void DotLowering::lowerCodes(const Dot& dot) {
  const ir::Module& module = f_.module();
  SMALTI_CHECK(dot.right.op() == Op::And && typeOf(dot.left) == Int8);
  const int64_t largestCode = constantOf(dot.right.operand(1));
  const int64_t steps = constantOf(dot.k.extent()) / wordBytes;
  // So many pairs of products fit in 16 bits.
  const int64_t together = INT16_MAX / (2 * -INT8_MIN * largestCode);
  const std::vector<Piece> pieces = registers_.piecesOf({dot.tile});
  ir::Values pending(pieces.size());
  for (int64_t step = 0; step < steps; ++step) {
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Expr sums = pieces[i].of(dot.tile);
      const auto first = [&](const Expr& operand) {
        return substitute(operand, {dot.m(), dot.n(), dot.k},
                          {sums.operand(0), constantTerm(sums.operand(1)), step * wordBytes});
      };
      const auto load = [&](const Expr& read, int lanes) {
        return f_.load(module.integer(32).withLanes(lanes), addressOf_(read.id(), read.operand(0)),
                       wordBytes);
      };
      const int lanes = pieces[i].lanes;
      const Expr field = first(dot.right.operand(0));
      const bool shifts = field.op() == Op::ShiftRight;
      Value codes = load(shifts ? field.operand(0) : field, lanes);
      if (shifts) codes = f_.shiftRight(codes, constantLike(codes, constantOf(field.operand(1))));
      const ir::Type bytes = module.integer(8).withLanes(wordBytes * lanes);
      codes = f_.bitcast(f_.bitAnd(codes, constantLike(codes, largestCode * 0x01010101)), bytes);
      const Value left = f_.bitcast(f_.splat(load(first(dot.left), 1), lanes), bytes);

      Value total = registers_.read(sums, pieces[i]);
      if (addsInPairs(module, 32 * lanes) && together > 0) {
        const Value pairs = multiplyPairs(f_, codes, left);
        pending[i] = step % together == 0 ? pairs : addInPlace(f_, pending[i], pairs);
        if ((step + 1) % together != 0 && step + 1 < steps) continue;
        total = addInPairs(f_, total, pending[i], constantLike(pending[i], 1));
      } else {
        total = addDotsInHardware(f_, total, codes, left, leftByteOf(module.target()), false);
        SMALTI_CHECK(total.defined());
      }
      registers_.write(sums, total);
    }
  }
}

void DotLowering::lower(const Dot& dot) {
  if (dot.right.op() != Op::Load) return lowerCodes(dot);
  const Exprs axes{dot.m(), dot.n(), dot.k};
  const int64_t group = wordBytes / bytesOf(typeOf(dot.left));
  const auto offsetAt = [&](const Expr& read, const Exprs& place) {
    return substitute(read.operand(0), axes, place);
  };
  const auto bytesTo = [&](const Expr& read, const Exprs& place) {
    return constantOf(offsetAt(read, place) - offsetAt(read, {0, 0, 0})) * bytesOf(typeOf(read));
  };
  const auto addressAt = [&](const Expr& read, const Exprs& place) {
    return addressOf_(read.id(), offsetAt(read, place));
  };
  const int64_t rightStride = bytesTo(dot.right, {0, 0, group});
  if (isInMatrix(dot.tile)) {
    return multiplyTiles(f_, typeOf(dot.left), addressAt(dot.left, {0, 0, 0}),
                         bytesTo(dot.left, {1, 0, 0}), addressAt(dot.right, {0, 0, 0}),
                         rightStride);
  }

  const auto* weights = std::get_if<Packed>(&program_.buffers[dot.right.id()].kind);
  const bool inPairs = weights && addsPairsOfBytes(f_.module().target(), weights->body);
  const auto addWord = [&](Value word) {
    for (const Piece& piece : registers_.piecesOf({dot.tile})) {
      const Expr sums = piece.of(dot.tile);
      const auto operandOf = [&](const Expr& read, int64_t stride) {
        const Value first = addressAt(read, {sums.operand(0), constantTerm(sums.operand(1)), 0});
        return DotOperand{f_.advance(first, f_.multiply(word, constantLike(word, stride))),
                          typeOf(read)};
      };
      const DotOperand left = operandOf(dot.left, wordBytes);
      const DotOperand right = operandOf(dot.right, rightStride);
      registers_.write(sums, addDots(f_, registers_.read(sums, piece), left, right, inPairs));
    }
  };
  f_.loop(constant(f_.module().index(), constantOf(dot.k.extent()) / group), addWord);
}

void DotLowering::lower(const Assign& assign) {
  SMALTI_CHECK(assign.value == cast(0, assign.tile.type()));
  for (int number = 0; number < 4; ++number)
    f_.intrinsic("llvm.x86.tilezero", {tileNumber(f_, number)});
}

void DotLowering::lower(const Store& store) {
  const Exprs& axes = store.value.operands();
  SMALTI_CHECK(isTrue(store.mask) && strideOf(store.offset, axes[1]) == 1);
  const Value to = addressOf_(store.buffer, substitute(store.offset, axes, {0, 0}));
  const int64_t stride = constantOf(strideOf(store.offset, axes[0])) * wordBytes;
  for (int number = 0; number < 4; ++number)
    moveTile(f_, "llvm.x86.tilestored64", number, to, stride, number / 2, number % 2);
}

}  // namespace smalti::internal::codegen::cpu
