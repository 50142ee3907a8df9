#include "tests/engine/compiler/checks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <random>

#include "engine/compiler/passes/analysis/queries.h"
#include "engine/devices/cpu/cpu_device.h"
#include "engine/tools/tools.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using codegen::Kernel;

class Evaluator {
 public:
  Evaluator(const FusedModel& model, const std::vector<Tensor>& inputs, const SymbolValues& symbols)
      : model_(model), symbols_(symbols) {
    for (size_t port = 0; port < inputs.size(); ++port) {
      memory_[model.graph.inputs[port].value] = {inputs[port]};
    }
    for (const Kernel& kernel : model.kernels) {
      for (const codegen::Stage& stage : kernel.stages) run(stage);
    }
  }

  Tensor read(ValueId id) const {
    const Value& value = model_.graph[id];
    if (const auto* constant = std::get_if<Constant>(&value.definition)) return constant->tensor;
    const Stored& stored = memory_.at(id);
    if (std::count(stored.written.begin(), stored.written.end(), false) > 0) {
      internalError("%{} is read before it is complete", id);
    }
    return stored.tensor;
  }

 private:
  struct Stored {
    Tensor tensor;
    std::vector<bool> written;
  };

  void run(const codegen::Stage& stage) {
    // The anchor's results are tensors too, numbered after the buffers.
    std::vector<Tensor> results;
    Exprs variables;
    Exprs loads;
    const TensorSource source = [&](int id) {
      return id < stage.buffers.size() ? read(stage.buffers[id].value)
                                       : results[id - stage.buffers.size()];
    };
    const auto define = [&](const Expr& result, const Definition& definition) {
      const Shape shape = extentsOf(stage.axes);
      variables.push_back(result);
      loads.push_back(
          load(stage.buffers.size() + results.size(), result.type(), {flatten(stage.axes, shape)}));
      results.push_back(compute({result.type(), shape, definition}, source, symbols_));
    };
    Exprs inner;
    if (const auto* it = std::get_if<Contract>(&stage.anchor)) define(stage.result, *it);
    if (const auto* it = std::get_if<Conv>(&stage.anchor)) define(stage.result, *it);
    if (const auto* it = std::get_if<Attention>(&stage.anchor)) define(stage.result, *it);
    if (const auto* it = std::get_if<codegen::Reductions>(&stage.anchor)) {
      inner = it->inner;
      for (const auto& step : it->steps) {
        define(step.result, Reduce{step.combiner, inner, substitute(step.body, variables, loads)});
      }
    }
    for (const codegen::Output& output : stage.outputs) {
      Exprs axes = stage.axes;
      const Expr value = substitute(output.value, variables, loads);
      if (containsAny(output.offset, inner)) axes = joined({axes, inner});
      const codegen::Buffer& buffer = stage.buffers[output.buffer];
      const Expr offset = cast(output.offset, ElementType::Int64);
      store(buffer, tabulate(ElementType::Int64, axes, offset, source, symbols_),
            tabulate(buffer.type, axes, value, source, symbols_));
    }
  }

  void store(const codegen::Buffer& buffer, const Tensor& offsets, const Tensor& elements) {
    if (!memory_.contains(buffer.value)) {
      const Tensor tensor(buffer.type, evaluate(model_.graph[buffer.value].shape, symbols_));
      memory_[buffer.value] = {tensor, std::vector<bool>(tensor.elements())};
    }
    Stored& stored = memory_[buffer.value];
    const int bytes = bytesOf(buffer.type);
    for (int64_t point = 0; point < offsets.elements(); ++point) {
      const int64_t offset = offsets.integerAt(point);
      if (stored.written.at(offset))
        internalError("%{} is stored twice at {}", buffer.value, offset);
      stored.written[offset] = true;
      std::memcpy(stored.tensor.data() + offset * bytes, elements.data() + point * bytes, bytes);
    }
  }

  const FusedModel& model_;
  const SymbolValues& symbols_;
  std::map<ValueId, Stored> memory_;
};

double relativeError(const Tensor& actual, const Tensor& expected) {
  double error = 0;
  double size = 1e-6;
  for (int64_t position = 0; position < expected.elements(); ++position) {
    const double right = expected.realAt(position);
    if (std::isfinite(right)) size += right * right;
    if (actual.realAt(position) != right) error += std::pow(actual.realAt(position) - right, 2);
  }
  return std::sqrt(error / size);
}

void expectClose(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected,
                 double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t port = 0; port < expected.size(); ++port) {
    ASSERT_EQ(actual[port].type(), expected[port].type());
    ASSERT_EQ(actual[port].shape(), expected[port].shape());
    EXPECT_LE(relativeError(actual[port], expected[port]), tolerance) << "output " << port;
  }
}

std::vector<Tensor> randomInputs(const Graph& graph, const SymbolValues& symbols) {
  std::vector<Tensor> inputs;
  for (const Port& port : graph.inputs) {
    const Value& input = graph[port.value];
    inputs.push_back(randomTensor(input.type, evaluate(input.shape, symbols), inputs.size()));
  }
  return inputs;
}

}  // namespace

Tensor randomTensor(ElementType type, const std::vector<int64_t>& shape, unsigned seed) {
  std::mt19937 random(seed);
  Tensor tensor(type, shape);
  for (int64_t position = 0; position < tensor.elements(); ++position) {
    tensor.set(position, isFloat(type) ? (random() + 0.5) * 0x1p-31 - 1 : random() % 2);
  }
  return tensor;
}

std::string anchorsOf(const FusedModel& model) {
  constexpr const char* names[] = {"pointwise", "reductions", "contract", "conv", "attention"};
  std::string text;
  for (const Kernel& kernel : model.kernels) {
    for (const codegen::Stage& stage : kernel.stages) {
      const char* before = text.empty() ? "" : &stage == kernel.stages.data() ? " " : "+";
      text += fmt::format("{}{}", before, names[stage.anchor.index()]);
    }
  }
  return text;
}

std::string toString(const FusedModel& model) {
  std::string text;
  for (const Kernel& kernel : model.kernels) text += toString(kernel);
  for (const std::string& refusal : model.refusals) text += refusal + "\n";
  return text;
}

void expectSameResults(const Graph& graph, const FusedModel& model, const SymbolValues& symbols,
                       double tolerance) {
  SCOPED_TRACE(toString(model));
  const std::vector<Tensor> inputs = randomInputs(graph, symbols);
  const Evaluator evaluator(model, inputs, symbols);
  std::vector<Tensor> outputs;
  for (const Port& port : model.graph.outputs) outputs.push_back(evaluator.read(port.value));
  expectClose(outputs, interpret(graph, inputs), tolerance);
}

void expectSameResultsOnCpu(const Graph& graph, const SymbolValues& symbols, double tolerance) {
  static const auto cpu = openCpu(2);
  const std::vector<Tensor> inputs = randomInputs(graph, symbols);
  expectClose(runGraph(graph, cpu, inputs), interpret(graph, inputs), tolerance);
}

}  // namespace smalti::internal::engine
