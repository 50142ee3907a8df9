#include "tests/support/models.h"

#include <cctype>
#include <cmath>

#include "importers/onnx/onnx_import.h"
#include "ops/support/error.h"

namespace smalti::internal::tests {

namespace {

/// Uniform in [centre - radius, centre + radius), and the same for one `seed` everywhere.
Tensor uniform(ElementType type, std::vector<int64_t> shape, uint64_t seed, double centre,
               double radius) {
  Tensor tensor(type, std::move(shape));
  uint64_t state = (seed + 1) * 0x9e3779b97f4a7c15U;
  for (int64_t position = 0, count = tensor.elements(); position < count; ++position) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    const double value = centre + radius * (static_cast<double>(state >> 11) * 0x1p-52 - 1);
    tensor.set(position, type == ElementType::Bool ? value >= 0
                         : isFloat(type)           ? value
                                                   : std::floor(value));
  }
  return tensor;
}

Tensor weightFor(const Port& port, const Value& value) {
  const std::vector<int64_t> shape = evaluate(value.shape, {});
  if (shape.size() < 2) {
    const bool positive = port.name.starts_with("Scale") || port.name.starts_with("Variance");
    return uniform(value.type, shape, port.value, positive ? 1 : 0, 0.5);
  }
  const int64_t terms =
      shape.size() == 2 ? shape[0] : evaluate(product(value.shape), {}) / shape[0];
  return uniform(value.type, shape, port.value, 0, std::sqrt(3.0 / terms));
}

std::string describeShape(const Tensor& tensor) {
  return fmt::format("{} {}", nameOf(tensor.type()),
                     toString(Exprs(tensor.shape().begin(), tensor.shape().end())));
}

std::string indicesOf(int64_t position, const std::vector<int64_t>& shape) {
  return toString(unflatten(position, Shape(shape.begin(), shape.end())));
}

double rootMeanSquare(const Tensor& tensor) {
  double squares = 0;
  int64_t count = 0;
  for (int64_t position = 0; position < tensor.elements(); ++position) {
    const double value = tensor.realAt(position);
    if (!std::isfinite(value)) continue;
    squares += value * value;
    ++count;
  }
  return count > 0 ? std::sqrt(squares / count) : 0;
}

}  // namespace

Graph modelOf(std::string_view text, int opset) {
  Graph graph =
      importers::OnnxModel::fromText(
          fmt::format(
              R"(<ir_version: 10, opset_import: ["": {}, "com.microsoft": 1, "example": 3]> model {})",
              opset, text))
          .toGraph();
  std::erase_if(graph.inputs, [&](const Port& port) {
    if (!std::isupper(static_cast<unsigned char>(port.name.front()))) return false;
    graph[port.value].definition = Constant{weightFor(port, graph[port.value])};
    return true;
  });
  return graph;
}

std::vector<Tensor> inputsFor(const Graph& graph, const SymbolValues& sizes) {
  std::vector<Tensor> inputs;
  for (const Port& port : graph.inputs) {
    const Value& value = graph[port.value];
    const auto [centre, radius] = isFloat(value.type)               ? std::pair(0.0, std::sqrt(3.0))
                                  : value.type == ElementType::Bool ? std::pair(0.5, 1.0)
                                                                    : std::pair(4.0, 4.0);
    inputs.push_back(uniform(value.type, evaluate(value.shape, sizes), port.value, centre, radius));
  }
  return inputs;
}

std::string difference(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.type() != expected.type() || actual.shape() != expected.shape()) {
    return fmt::format("is {}, not {}", describeShape(actual), describeShape(expected));
  }
  constexpr int64_t mostListed = 6;
  const double typical = rootMeanSquare(expected);
  double errorSquares = 0;
  double squares = 0;
  int64_t wrong = 0;
  int64_t lastWrong = 0;
  std::string listed;
  for (int64_t position = 0; position < expected.elements(); ++position) {
    const double got = actual.realAt(position);
    const double wanted = expected.realAt(position);
    bool close = got == wanted || (std::isnan(got) && std::isnan(wanted));
    if (isFloat(expected.type()) && std::isfinite(wanted)) {
      close = std::abs(got - wanted) <= 10 * tolerance * (typical + std::abs(wanted));
      errorSquares += (got - wanted) * (got - wanted);
      squares += wanted * wanted;
    }
    if (close) continue;
    lastWrong = position;
    if (++wrong > mostListed) continue;
    listed += fmt::format("\n  {} is {:.6g}, not {:.6g}", indicesOf(position, expected.shape()),
                          got, wanted);
  }
  const double error = errorSquares == 0 ? 0 : std::sqrt(errorSquares / squares);
  if (wrong == 0 && error <= tolerance) return {};
  if (wrong > mostListed) listed += "\n  ... the last at " + indicesOf(lastWrong, expected.shape());
  return fmt::format("{} has a relative error of {:.2e} (at most {:.0e}); {} of {} are far off{}",
                     describeShape(expected), error, tolerance, wrong, expected.elements(), listed);
}

double toleranceOf(ElementType precision) {
  switch (precision) {
    case ElementType::Float16: return 3e-3;
    case ElementType::BFloat16: return 2e-2;
    default: return 1e-5;
  }
}

}  // namespace smalti::internal::tests
