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

double relativeError(const Tensor& actual, const Tensor& expected) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (actual.shape() != expected.shape()) return infinity;
  Exact differences = 0;
  Exact sizes = 0;
  for (int64_t i = 0, elements = actual.elements(); i < elements; ++i) {
    const Exact got = exactAt(actual, i);
    const Exact wanted = exactAt(expected, i);
    if (std::isfinite(got) && std::isfinite(wanted)) {
      differences += (got - wanted) * (got - wanted);
      sizes += wanted * wanted;
    } else if (got != wanted && !(std::isnan(got) && std::isnan(wanted))) {
      return infinity;
    }
  }
  return differences == 0 ? 0 : static_cast<double>(std::sqrt(differences / sizes));
}

}  // namespace smalti::internal::engine
