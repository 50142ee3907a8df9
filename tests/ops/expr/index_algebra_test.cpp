#include "ops/expr/index_algebra.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

#define EXPECT_SAME(left, right) EXPECT_EQ(toString(Expr(left)), toString(Expr(right)))

TEST(IndexAlgebra, RecoversTheDigitsOfAnOffset) {
  const Expr height = symbol("height");
  for (const Shape& shape : {Shape{2, 3, 4, 5}, Shape{symbol("batch"), symbol("length"), 12, 64},
                             Shape{3, (height + 1) / 2, height + 2, 8}}) {
    const Exprs axes = axesOf(shape);
    EXPECT_EQ(toString(unflatten(flatten(axes, shape), shape)), toString(axes));
  }
}

TEST(IndexAlgebra, JoinsDigitsAgain) {
  const Expr tile = axis(0, 1000) * 128 + axis(1, 128);
  for (const Shape& shape : {Shape{64, 56, 56}, Shape{9, 7, 7, 3}, Shape{4, 8, 16, 2, 2},
                             Shape{symbol("batch"), symbol("height"), symbol("width")}}) {
    EXPECT_SAME(flatten(unflatten(tile, shape), shape), tile);
    const Exprs digits = unflatten(axis(0, product(shape)), shape);
    const Exprs axes = axesOf(shape, 1);
    EXPECT_SAME(substitute(flatten(axes, shape) * 96 + 5, axes, digits),
                axis(0, product(shape)) * 96 + 5);
  }
}

TEST(IndexAlgebra, JoinsTheDigitsOfATileInAGrid) {
  const Expr position = axis(0, 144) % 72 * 64 + axis(1, 64);
  EXPECT_SAME(flatten(unflatten(position, {256, 18}), {256, 18}), position);
}

TEST(IndexAlgebra, NeighboursShareAMask) {
  const Expr first = axis(0, 7) * 128 + axis(1, 16) * 8;
  EXPECT_TRUE((first < 776) == (first + 7 < 776));
  EXPECT_FALSE((first < 777) == (first + 7 < 777));
}

TEST(IndexAlgebra, NeighboursShareAQuotientByAnyDynamicLength) {
  const Expr first = axis(0, 1000) * 8, row = symbol("width") * 512 + 256;
  EXPECT_SAME((first + 7) / row, first / row);
  EXPECT_SAME((first + 7) % row, first % row + 7);
  EXPECT_NE((first + 7) / (row + 4), first / (row + 4));
}

TEST(IndexAlgebra, ProvesBoundsOverSymbols) {
  EXPECT_TRUE(isTrue(axis(0, symbol("size") / 2) * 2 + 1 < symbol("size")));
  EXPECT_FALSE(isTrue(axis(0, symbol("size") / 2) * 2 + 2 < symbol("size")));
  const Expr length = symbol("length");
  EXPECT_TRUE(isTrue(axis(0, length) * 64 + axis(1, 64) < length * 64));
  EXPECT_FALSE(isTrue(axis(0, length) + 1 < length));
  EXPECT_SAME(minimum(length, INT64_MAX), length);
  EXPECT_EQ(boundsWithin(axis(0, length) * 4, {{"length", 10}}).high, 36);
  EXPECT_SAME(*strideOf(axis(0, 3) * length + axis(1, 9) / 2, axis(0, 3)), length);
  EXPECT_FALSE(strideOf(axis(1, 9) / 2, axis(1, 9)));
  EXPECT_THROW(evaluate(length * length, {{"length", int64_t{1} << 40}}), Error);
}

TEST(IndexAlgebra, AClampedPositionIsWithinItsLimit) {
  const Expr rows = symbol("height") * symbol("width"), row = axis(0, symbol("tiles")) * 6;
  EXPECT_SAME(minimum(row, rows - 1) % rows, minimum(row, rows - 1));
  EXPECT_TRUE(isTrue(minimum(rows, 150) <= rows));
  EXPECT_FALSE(isTrue(minimum(row, rows) < rows));
  EXPECT_FALSE(isTrue(maximum(row, rows - 1) < rows));
}

TEST(IndexAlgebra, RefusesRepeatedSquaring) {
  Expr size = symbol("size");
  for (int round = 0; round < 5; ++round) size = size * size;
  EXPECT_THROW(size * size, Error);
}

TEST(IndexAlgebra, AgreesWithIntegersOnRandomExpressions) {
  std::mt19937 random(1);
  const auto pick = [&](int count) { return static_cast<int64_t>(random() % count); };
  const Expr size = symbol("size");
  const Exprs leaves = {size, axis(0, size), axis(1, 8), axis(2, 3), axis(3, size * 2 + 1)};
  for (int round = 0; round < 3000; ++round) {
    const int64_t n = 1 + pick(6);
    std::vector<int64_t> values = {n, pick(n), pick(8), pick(3), pick(2 * n + 1)};
    const Exprs bindings(values.begin(), values.end());
    Exprs pool = leaves;
    for (int step = 0; step < 12; ++step) {
      const int64_t first = pool.size() - 1 - pick(3), second = pick(pool.size());
      const Expr x = pool[first], y = pool[second];
      const int64_t a = values[first], b = values[second], constant = 1 + pick(8);
      const int64_t kind = pick(4);
      const Expr by = kind == 0 ? size * constant : kind == 1 ? size + constant : Expr(constant);
      const int64_t d = kind == 0 ? n * constant : kind == 1 ? n + constant : constant;
      const auto quotient = static_cast<int64_t>(std::floor(static_cast<double>(a) / d));
      const auto add = [&](const Expr& expr, int64_t value) {
        pool.push_back(expr);
        values.push_back(value);
      };
      switch (pick(9)) {
        case 0:
        case 1: add(x * by + y, a * d + b); break;
        case 2: add(x - y - constant, a - b - constant); break;
        case 3:
        case 4: add(x / by, quotient); break;
        case 5: add(x % by, a - quotient * d); break;
        case 6: add(minimum(x, y), std::min(a, b)); break;
        case 7: add(where(x < y, x, by), a < b ? a : d); break;
        default: add(x / by % 3 * by + x % by, (quotient % 3 + 3) % 3 * d + a - quotient * d);
      }
      ASSERT_EQ(substitute(pool.back(), leaves, bindings).integer(), values.back())
          << toString(pool.back()) << " from " << toString(x) << " and " << toString(y);
      ASSERT_LE(pool.back().bounds().low, values.back());
      ASSERT_GE(pool.back().bounds().high, values.back());
    }
  }
}

TEST(Expr, EqualNodesStayOneWhileOthersComeAndGo) {
  std::mt19937 random(1);
  Exprs live(20000);
  for (int step = 0; step < 200000; ++step) {
    const int id = static_cast<int>(random() % live.size());
    const Expr made = variable(id, ElementType::Float32);
    if (live[id].defined()) {
      ASSERT_EQ(live[id], made);
    }
    live[id] = random() % 2 == 0 ? made : Expr();
  }
}

TEST(Expr, SearchesFindEveryKindOfPart) {
  const Expr size = symbol("size"), i = axis(0, size), two = realConstant(ElementType::Float32, 2);
  const Expr read = load(1, ElementType::Float32, {i * 3}), root = apply(Op::Exp, {read * two});
  for (const Expr& part : {i, i * 3, two, read, root}) EXPECT_TRUE(contains(root, part));
  EXPECT_FALSE(contains(root, size));  // An axis is a leaf
  EXPECT_FALSE(contains(root, i * 2));
  EXPECT_EQ(collect(root, Op::Axis), Exprs{i});
  EXPECT_EQ(collect(root, Op::Symbol), Exprs{});
  EXPECT_EQ(substitute(root, {two}, {read}), apply(Op::Exp, {read * read}));
  EXPECT_EQ(substitute(root, {size, read}, {4, two}), apply(Op::Exp, {two * two}));
}

TEST(Expr, LiteralsTakeTheOtherOperandsType) {
  const Expr x = load(0, ElementType::Float16, {axis(0, 4)});
  EXPECT_EQ(toString(maximum(x * 0.5, 0)), "max(%0[i0]*0.5f, 0f)");
  EXPECT_THROW(x + axis(0, 4), Error);
}

TEST(Expr, RewriteNeverShowsARuleItsOwnResult) {
  const Expr x = variable(0, ElementType::Float32), y = variable(1, ElementType::Float32);
  const Expr either = where(variable(9, ElementType::Bool), x, y);
  const Expr renamed = rewrite(either, [](const Expr& node) {
    if (node.op() != Op::Variable || node.type() == ElementType::Bool) return node;
    return variable(node.id() < 2 ? 2 : 3, node.type());
  });
  EXPECT_SAME(renamed, variable(2, ElementType::Float32));
}

TEST(Expr, GuardMasksLoadsAndDivisions) {
  const Expr i = axis(0, 4);
  const Expr x = load(0, ElementType::Int32, {i});
  EXPECT_EQ(toString(guard(x / x, i < 3)),
            "%0[i0 if i0 < 3]/where(i0 < 3, %0[i0 if i0 < 3], 1:int32)");
}

}  // namespace
}  // namespace smalti::internal::inline ops
