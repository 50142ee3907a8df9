#include "codegen/templates/cpu/conv/winograd_transforms.h"

namespace smalti::internal::codegen::cpu {
namespace {

using enum ElementType;

// Squares of two interpolate at 0, 1, -1 and infinity.

Exprs inputsOfTwo(const Exprs& d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]}; }
Exprs productsOfTwo(const Exprs& m) { return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]}; }

// Squares of three do so at 2 as well.

Exprs inputsOfThree(const Exprs& d) {
  const Expr odd = d[3] - d[1], last = d[3] - d[2];
  return {(d[0] - d[2]) * 2 + odd, last - d[1] * 2, last + (d[1] - d[2]) * 2, odd,
          d[4] - d[2] - odd * 2};
}

Exprs productsOfThree(const Exprs& m) {
  const Expr sum = m[1] + m[2];
  return {m[0] + sum + m[3], m[1] - m[2] + m[3] * 2, sum + m[3] * 4 + m[4]};
}

// Squares of four do so at 0, these, their negatives and infinity, which has half the rounding
// error of the usual 1 and 2.
constexpr double near = 0.625;
constexpr double far = 1.5;

Expr plus(const Expr& sum, double factor, const Expr& value) {
  return multiplyAdd(value, realConstant(Float32, factor), sum);
}

Exprs inputsOfFour(const Exprs& d) {
  const auto end = [&](int first) {
    return plus(plus(d[first + 4], -(near * near + far * far), d[first + 2]),
                near * near * far * far, d[first]);
  };
  Exprs result{end(0)};
  for (const auto& [point, other] : {std::pair{near, far}, {far, near}}) {
    const Expr even = plus(d[4], -other * other, d[2]);
    const Expr odd = plus(d[3], -other * other, d[1]);
    result.insert(result.end(), {plus(even, point, odd), plus(even, -point, odd)});
  }
  result.push_back(end(1));
  return result;
}

std::vector<std::array<double, 3>> filterOfFour() {
  std::vector<std::array<double, 3>> rows{{1 / (near * near * far * far), 0, 0}};
  for (const auto& [point, other] :
       {std::pair{near, far}, {-near, far}, {far, near}, {-far, near}}) {
    const double scale = 1 / (2 * point * point * (point * point - other * other));
    rows.push_back({scale, scale * point, scale * point * point});
  }
  rows.push_back({0, 0, 1});
  return rows;
}

Exprs productsOfFour(const Exprs& m) {
  const Expr nearSum = m[1] + m[2];
  const Expr nearGap = m[1] - m[2];
  const Expr farSum = m[3] + m[4];
  const Expr farGap = m[3] - m[4];
  return {m[0] + nearSum + farSum, plus(nearGap * near, far, farGap),
          plus(nearSum * (near * near), far * far, farSum),
          plus(plus(m[5], near * near * near, nearGap), far * far * far, farGap)};
}

}  // namespace

WinogradTransforms winogradTransforms(ElementType type, int outputs) {
  if (outputs == 4) return {inputsOfFour, filterOfFour(), productsOfFour};
  if (outputs == 3) {
    return {inputsOfThree,
            {{3, 0, 0}, {-3, -3, -3}, {-1, 1, -1}, {1, 2, 4}, {0, 0, 6}},
            productsOfThree,
            6};
  }
  if (type == Int32)
    return {inputsOfTwo, {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}}, productsOfTwo, 2};
  return {inputsOfTwo, {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}}, productsOfTwo};
}

Expr unscaled(const WinogradTransforms& transforms, const Expr& output) {
  constexpr int inverseOfNine = 0x38E38E39;  // Modulo 2^32
  if (transforms.scale == 1) return output;
  return apply(Op::ShiftRight, {transforms.scale == 6 ? output * inverseOfNine : output, 2});
}

void transformSquare(Builder& b, int side, WinogradTransforms::Transform transform,
                     const std::function<Expr(int y, int x)>& read,
                     const std::function<void(int y, int x, const Expr& value)>& write) {
  std::vector<Exprs> rows;
  for (int x = 0; x < side; ++x) {
    Exprs column;
    for (int y = 0; y < side; ++y) column.push_back(b.keep(read(y, x)));
    column = transform(column);
    rows.resize(column.size());
    for (size_t y = 0; y < column.size(); ++y) rows[y].push_back(b.keep(column[y]));
  }
  for (size_t y = 0; y < rows.size(); ++y) {
    const Exprs row = transform(rows[y]);
    for (size_t x = 0; x < row.size(); ++x) write(y, x, row[x]);
  }
}

}  // namespace smalti::internal::codegen::cpu
