// RNN, GRU and LSTM.

#include <algorithm>
#include <cctype>

#include "importers/onnx/operators/operator_table.h"
#include "ops/library/common/scalar_functions.h"
#include "ops/library/operators.h"

namespace smalti::internal::importers {
namespace {

using N = const Node&;
using X = const Expr&;

struct Activation {
  std::string_view name;
  Expr (*function)(X x, double alpha, double beta);
  /// The defaults of the parameters that it has.
  std::optional<double> alpha = {}, beta = {};
};

constexpr Activation activations[] = {
    {"relu", [](X x, double, double) { return maximum(x, 0); }},
    {"tanh", [](X x, double, double) { return ops::tanh(x); }},
    {"sigmoid", [](X x, double, double) { return sigmoid(x); }},
    {"affine", [](X x, double a, double b) { return x * a + b; }, 1, 0},
    {"leakyrelu", [](X x, double a, double) { return where(x < 0, x * a, x); }, 0.01},
    {"thresholdedrelu", [](X x, double a, double) { return where(x > a, x, 0); }, 1},
    {"scaledtanh", [](X x, double a, double b) { return ops::tanh(x * b) * a; }, 1, 1},
    {"hardsigmoid", [](X x, double a, double b) { return hardSigmoid(x, a, b); }, 0.2, 0.5},
    {"elu", [](X x, double a, double) { return elu(x, a); }, 1},
    {"softsign", [](X x, double, double) { return x / (ops::abs(x) + 1); }},
    {"softplus", [](X x, double, double) { return softplus(x); }},
};

/// Each activation that has a parameter takes the next of the node's list.
std::vector<std::function<Expr(X)>> activationsOf(N node, const Texts& defaults,
                                                  size_t directions) {
  Texts names = node.texts("activations");
  const size_t count = defaults.size() * directions;
  if (names.empty()) {
    while (names.size() < count) names.push_back(defaults[names.size() % defaults.size()]);
  }
  // The schema's default for an RNN has two, whatever the direction.
  if (defaults.size() == 1 && names.size() == 2) names.resize(count);
  if (names.size() != count)
    invalidInput("it has {} activations, and needs {}", names.size(), count);

  Reals alphas = node.reals("activation_alpha"), betas = node.reals("activation_beta");
  const auto take = [](Reals& given, std::optional<double> fallback) {
    if (!fallback || given.empty()) return fallback.value_or(0);
    const double first = given.front();
    given.erase(given.begin());
    return first;
  };
  std::vector<std::function<Expr(X)>> functions;
  for (const std::string& name : names) {
    std::string lowered = name;
    for (char& letter : lowered) letter = static_cast<char>(std::tolower(uint8_t(letter)));
    const auto* found = std::ranges::find(activations, lowered, &Activation::name);
    if (found == std::end(activations)) invalidInput("\"{}\" is not an activation", name);
    functions.emplace_back(
        [found, alpha = take(alphas, found->alpha), beta = take(betas, found->beta)](X x) {
          return found->function(x, alpha, beta);
        });
  }
  return functions;
}

Arrays recurrentNode(N node, Cell cell, const Texts& defaults) {
  using enum RecurrentOptions::Direction;
  RecurrentOptions options{node[3], node[4], node[5], node[6], node[7]};
  options.direction = node.choice<RecurrentOptions::Direction>(
      "direction", {{"forward", Forward}, {"reverse", Reverse}, {"bidirectional", Both}});
  options.batchFirst = node.flag("layout");
  options.activations = activationsOf(node, defaults, options.direction == Both ? 2 : 1);
  if (node.has("clip")) options.clip = node.real("clip");
  options.coupleInputAndForget = node.flag("input_forget");
  options.linearBeforeReset = node.flag("linear_before_reset");
  if (node.has("hidden_size") && node[2].rank() == 3) {
    node.builder.require(equal(node[2].shape[2], node.integer("hidden_size")),
                         "R {} does not have a hidden_size of {}", toString(node[2].shape),
                         node.integer("hidden_size"));
  }
  return recurrent(cell, node[0], node[1], node[2], options);
}

}  // namespace

std::span<const Row> recurrentRows() {
  // clang-format off
  static const Row rows[] = {
    {"RNN", [](N n) { return recurrentNode(n, Cell::Plain, {"tanh"}); }},
    {"GRU", [](N n) { return recurrentNode(n, Cell::Gru, {"sigmoid", "tanh"}); }},
    {"LSTM", [](N n) { return recurrentNode(n, Cell::Lstm, {"sigmoid", "tanh", "tanh"}); }},
  };
  // clang-format on
  return rows;
}

}  // namespace smalti::internal::importers
