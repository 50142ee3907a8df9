#include "engine/tensors/tensors.h"

#include <cmath>
#include <limits>

#include "ops/support/error.h"
#include "ops/types/native_type.h"

namespace smalti::internal::engine {
namespace {

/// Holds every value of every element type.
using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

Exact exactAt(const Tensor& tensor, int64_t position) {
  return withNativeType(tensor.type(), [&]<class Element>(Element) {
    return convert<Exact>(reinterpret_cast<const Element*>(tensor.data())[position]);
  });
}

void setNearest(const Tensor& tensor, int64_t position, Exact value) {
  if (tensor.type() == ElementType::Bool) value = value != 0 ? 1 : 0;
  withNativeType(tensor.type(), [&]<class Element>(Element) {
    reinterpret_cast<Element*>(tensor.data())[position] = convert<Element>(value);
  });
}

}  // namespace

Tensor convertExactly(const Tensor& tensor, ElementType type) {
  if (tensor.type() == type) return tensor;
  Tensor converted(type, tensor.shape());
  for (int64_t i = 0, elements = tensor.elements(); i < elements; ++i) {
    const Exact value = exactAt(tensor, i);
    setNearest(converted, i, value);
    const Exact kept = exactAt(converted, i);
    if (kept != value && !(std::isnan(kept) && std::isnan(value))) {
      invalidInput("converting {} to {} would change element {}, {}", nameOf(tensor.type()),
                   nameOf(type), i,
                   isFloat(tensor.type()) ? fmt::format("{}", static_cast<double>(value))
                                          : fmt::format("{:.0f}", value));
    }
  }
  return converted;
}

Moments& Moments::operator+=(const Moments& other) {
  actual += other.actual;
  expected += other.expected;
  difference += other.difference;
  mixed += other.mixed;
  return *this;
}

double Moments::relativeError() const {
  return difference == 0 ? 0 : static_cast<double>(std::sqrt(difference / expected));
}

double Moments::cosine() const {
  const Exact value = difference == 0 ? 1 : mixed / std::sqrt(expected * actual);
  return std::isnan(value) ? 0 : static_cast<double>(value);
}

Moments momentsOf(const Tensor& actual, const Tensor& expected) {
  if (actual.shape() != expected.shape()) return {.actual = INFINITY, .difference = INFINITY};
  Moments sums;
  const auto add = [&](Exact x, Exact y) {
    if (std::isfinite(x) && std::isfinite(y)) {
      sums += {x * x, y * y, (x - y) * (x - y), x * y};
    } else if (x != y && !(std::isnan(x) && std::isnan(y))) {
      sums.actual = sums.difference = INFINITY;
    }
  };
  if (actual.type() == ElementType::Float32 && expected.type() == ElementType::Float32) {
    const auto x = actual.as<float>(), y = expected.as<float>();
    for (size_t i = 0; i < x.size(); ++i) add(x[i], y[i]);
  } else {
    for (int64_t i = 0, elements = actual.elements(); i < elements; ++i)
      add(exactAt(actual, i), exactAt(expected, i));
  }
  return sums;
}

double relativeError(const Tensor& actual, const Tensor& expected) {
  return momentsOf(actual, expected).relativeError();
}

}  // namespace smalti::internal::engine
