#include <gtest/gtest.h>

#include <cmath>

#include "tests/support/models.h"

namespace smalti::internal::tests {
namespace {

/// 100,000 copies of `rest`, but for the first.
Tensor filled(double first, double rest, ElementType type = ElementType::Float32) {
  Tensor tensor(type, {100000});
  for (int64_t position = 0; position < tensor.elements(); ++position) tensor.set(position, rest);
  tensor.set(0, first);
  return tensor;
}

TEST(Difference, AllowsOnlySmallErrors) {
  const auto close = [](const Tensor& actual, const Tensor& expected) {
    return difference(actual, expected, 1e-2).empty();
  };
  EXPECT_TRUE(close(filled(1, 1.005), filled(1, 1)));
  EXPECT_FALSE(close(filled(1, 1.02), filled(1, 1)));
  EXPECT_FALSE(close(filled(0, 1), filled(1, 1))) << "one wrong element among many";
  EXPECT_FALSE(close(filled(NAN, 1), filled(1, 1)));
  EXPECT_FALSE(close(filled(0, 1), filled(NAN, 1)));
  EXPECT_TRUE(close(filled(NAN, 1), filled(NAN, 1)));
  EXPECT_FALSE(
      close(filled(1001, 1000, ElementType::Int32), filled(1000, 1000, ElementType::Int32)));
}

}  // namespace
}  // namespace smalti::internal::tests
