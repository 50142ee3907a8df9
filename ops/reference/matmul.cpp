// The only file that includes Eigen.

#include <Eigen/Core>
#include <algorithm>

#include "ops/reference/primitives.h"
#include "ops/support/parallel.h"

namespace smalti::internal::inline ops {
namespace {

template <class T>
void multiply(const Tensor& left, const Tensor& right, const Tensor& result) {
  using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const int64_t rows = left.shape()[1], columns = right.shape()[1], depth = left.shape()[2];
  const double cost = 0.2 * result.elements() * depth;
  // The pieces do not depend on the number of threads, so neither does the rounding.
  constexpr int64_t pieceRows = 128;
  const int64_t pieces = (rows + pieceRows - 1) / pieceRows;
  inParallel(left.shape()[0] * pieces, cost, [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t batch = piece / pieces, row = piece % pieces * pieceRows;
      const int64_t first = batch * rows + row, count = std::min(pieceRows, rows - row);
      const Eigen::Map<const Matrix> a(left.as<T>().data() + first * depth, count, depth);
      const Eigen::Map<const Matrix> b(right.as<T>().data() + batch * columns * depth, columns,
                                       depth);
      Eigen::Map<Matrix> c(result.as<T>().data() + first * columns, count, columns);
      if constexpr (std::is_integral_v<T>) {
        c = a.lazyProduct(b.transpose());
      } else {
        c.noalias() += a * b.transpose();
      }
    }
  });
}

}  // namespace

Tensor multiplyMatrices(const Tensor& left, const Tensor& right) {
  Tensor result(left.type(), {left.shape()[0], left.shape()[1], right.shape()[1]});
  if (left.elements() == 0 || right.elements() == 0) return result;
  switch (left.type()) {
    case ElementType::Float32: multiply<float>(left, right, result); break;
    case ElementType::Float64: multiply<double>(left, right, result); break;
    default: multiply<uint64_t>(left, right, result);
  }
  return result;
}

}  // namespace smalti::internal::inline ops
