#include "codegen/backends/cpu/lower_dots.h"

#include "ops/expr/expr_walk.h"
#include "ops/expr/index_algebra.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen::cpu {
namespace {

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

}  // namespace

DotLowering::DotLowering(ir::Function& f, const Program& program, Registers& registers,
                         AddressOf addressOf)
    : f_(f), program_(program), registers_(registers), addressOf_(std::move(addressOf)) {
  forEachStatement(program.body, [&](const Statement& statement) {
    const auto* dot = std::get_if<Dot>(&statement.kind());
    if (!dot) return;
    SMALTI_CHECK(dot->left.op() == Op::Load && dot->right.op() == Op::Load &&
                 isTrue(dot->accumulate));
    if (suitsMatrix(*dot, typeOf(dot->left), f.module().target()))
      matrixSums_.insert(dot->tile.id());
  });
  if (!matrixSums_.empty()) matrix_.emplace(f);
}

void DotLowering::finish() {
  if (matrix_) matrix_->release();
}

bool DotLowering::isInMatrix(const Expr& tile) const {
  return tile.op() == Op::Variable && matrixSums_.contains(tile.id());
}

void DotLowering::lower(const Dot& dot) {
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
    return matrix_->addProducts(typeOf(dot.left), addressAt(dot.left, {0, 0, 0}),
                                bytesTo(dot.left, {1, 0, 0}), addressAt(dot.right, {0, 0, 0}),
                                rightStride);
  }

  const auto* weights = std::get_if<Packed>(&program_.buffers[dot.right.id()].kind);
  const bool inPairs = weights && addsPairsOfBytes(f_.module().target(), weights->body);
  const auto addWord = [&](ir::Value word) {
    for (const Piece& piece : registers_.piecesOf({dot.tile})) {
      const Expr sums = piece.of(dot.tile);
      const auto operandOf = [&](const Expr& read, int64_t stride) {
        const ir::Value first =
            addressAt(read, {sums.operand(0), constantTerm(sums.operand(1)), 0});
        return DotOperand{f_.advance(first, f_.multiply(word, constantLike(word, stride))),
                          typeOf(read)};
      };
      const DotOperand left = operandOf(dot.left, wordBytes);
      const DotOperand right = operandOf(dot.right, rightStride);
      registers_.write(sums, addDots(f_, registers_.read(sums, piece), left, right, inPairs));
    }
  };
  const ir::Value words = constant(f_.module().index(), constantOf(dot.k.extent()) / group);
  words.integer() == 1 ? addWord(constantLike(words, 0)) : f_.loop(words, addWord);
}

void DotLowering::lower(const Assign& assign) {
  SMALTI_CHECK(assign.value == cast(0, assign.tile.type()));
  matrix_->zeroSums();
}

void DotLowering::lower(const Store& store) {
  const Exprs& axes = store.value.operands();
  SMALTI_CHECK(isTrue(store.mask) && strideOf(store.offset, axes[1]) == 1);
  matrix_->storeSums(addressOf_(store.buffer, substitute(store.offset, axes, {0, 0})),
                     constantOf(strideOf(store.offset, axes[0])) * wordBytes);
}

}  // namespace smalti::internal::codegen::cpu
