#include "tests/codegen/cpu/layers.h"

#include "ops/expr/expr_queries.h"
#include "ops/reference/interpreter.h"
#include "tests/codegen/cpu/host_run.h"

namespace smalti::internal::codegen::tests {
namespace {

/// A Load from a new buffer that holds `axes` in row-major order.
Expr operand(Stage& stage, ElementType type, const Exprs& axes, bool constant = false) {
  const int id = stage.buffers.size();
  stage.buffers.push_back({id, type, product(extentsOf(axes)), constant});
  return load(id, type, {flatten(axes, extentsOf(axes))});
}

/// Stores the result plus a residual.
void addOutput(Stage& stage, ElementType type, const Exprs& order) {
  stage.result = variable(0, type);
  stage.operandType = computeType(type);
  const Expr residual = operand(stage, type, order);
  const Expr output = operand(stage, type, order);
  stage.outputs = {{output.id(), output.operand(0), stage.result + residual}};
}

}  // namespace

Stage stageOf(const MatmulLayer& layer) {
  const Exprs all = axesOf({layer.batch, layer.rows, layer.columns, layer.depth});
  const Expr &b = all[0], &i = all[1], &j = all[2], &k = all[3];
  Stage stage{.axes = {b, i, j}};
  Contract contract{{b}, {i}, {j}, {k}};
  contract.left = operand(stage, layer.type, layer.transposed ? Exprs{b, k, i} : Exprs{b, i, k});
  contract.right = operand(stage, layer.type, layer.transposed ? Exprs{b, j, k} : Exprs{b, k, j},
                           layer.constantRight);
  contract.bias = operand(stage, layer.type, {j}, true);
  stage.anchor = contract;
  addOutput(stage, layer.type, stage.axes);
  return stage;
}

Stage stageOf(const ConvLayer& layer) {
  Shape shape{layer.batch, layer.features};
  for (const Expr& size : layer.image) {
    shape.push_back(
        (size + 2 * layer.padding - (layer.taps - 1) * layer.dilation - 1) / layer.stride + 1);
  }
  Stage stage{.axes = axesOf(shape)};
  int nextId = shape.size();
  Conv conv{.batch = stage.axes[0],
            .feature = stage.axes[1],
            .groups = layer.groups,
            .channel = axis(nextId++, layer.channels),
            .groupChannel = axis(nextId++, layer.channels / layer.groups)};
  Exprs input{conv.batch};
  Exprs output{conv.batch};
  Exprs weight{conv.feature, conv.groupChannel};
  for (size_t d = 0; d < layer.image.size(); ++d) {
    conv.windows.push_back({stage.axes[2 + d], axis(nextId++, layer.image[d]),
                            axis(nextId++, layer.taps), layer.stride, layer.dilation,
                            layer.padding});
    input.push_back(conv.windows[d].input);
    output.push_back(conv.windows[d].output);
    weight.push_back(conv.windows[d].tap);
  }
  input.insert(layer.channelsLast ? input.end() : input.begin() + 1, conv.channel);
  output.push_back(conv.feature);
  conv.input = operand(stage, layer.type, input);
  conv.weight = operand(stage, layer.type, weight, layer.constantWeights);
  conv.bias = operand(stage, layer.type, {conv.feature}, true);
  stage.anchor = conv;
  addOutput(stage, layer.type, output);
  return stage;
}

Stage stageOf(const AttentionLayer& layer) {
  const Exprs all = axesOf({layer.heads, layer.queries, layer.depth, layer.keys, layer.depth});
  const Expr &head = all[0], &query = all[1], &feature = all[2], &key = all[3], &depth = all[4];
  Stage stage{.axes = {head, query, feature}};
  Attention attention{{head}, query, feature, key, depth};
  attention.queries = operand(stage, layer.type, {query, head, depth});
  attention.keys = operand(stage, layer.type, {key, head, depth});
  attention.values = operand(stage, layer.type, {key, head, feature});
  attention.product = variable(1, layer.type);
  attention.score = attention.product * 0.5;
  if (layer.hidden != 0) {
    const Expr hidden = (key < layer.keys / 3) | equal(query % 5, 0);
    attention.score = where(hidden, attention.score + layer.hidden, attention.score);
  }
  attention.zeroUndefinedRows = layer.zeroUndefinedRows;
  stage.anchor = attention;
  addOutput(stage, layer.type, {query, head, feature});
  return stage;
}

Stage stageOf(const PoolingLayer& layer) {
  const auto paddingOf = [&](size_t d) { return layer.padded ? layer.taps[d] / 2 : 0; };
  Shape shape{layer.planes};
  for (size_t d = 0; d < layer.image.size(); ++d)
    shape.push_back(
        maximum((layer.image[d] + 2 * paddingOf(d) - layer.taps[d]) / layer.stride + 1, 0));
  Stage stage{.axes = axesOf(shape)};
  const Exprs taps = axesOf({layer.taps.begin(), layer.taps.end()}, shape.size());
  Exprs place{stage.axes[0]};
  for (size_t d = 0; d < taps.size(); ++d)
    place.push_back(stage.axes[d + 1] * layer.stride + taps[d] - paddingOf(d));
  const Shape input = joined({{layer.planes}, layer.image});
  const int buffer = operand(stage, layer.type, axesOf(input)).id();
  const Expr term =
      guardedWhere(isInside(place, input), load(buffer, layer.type, {flatten(place, input)}),
                   identityOf(layer.combiner, layer.type));
  addOutput(stage, layer.type, stage.axes);
  stage.anchor = Reductions{
      varying(taps), {{layer.combiner, substitute(term, taps, asIndices(taps)), stage.result}}};
  return stage;
}

Stage stageOf(const MovingLayer& layer) {
  Stage stage{.axes = axesOf(layer.shape)};
  const int buffer = operand(stage, layer.type, axesOf(layer.source)).id();
  addOutput(stage, layer.type, stage.axes);
  const Expr moved = load(buffer, layer.type, {flatten(layer.indices(stage.axes), layer.source)});
  Expr& value = stage.outputs[0].value;
  value = substitute(value, {stage.result}, {moved});
  return stage;
}

Stage quantised(Stage stage, const Quantisation& quantisation) {
  const Buffer output = stage.buffers.back();
  stage.buffers.pop_back();
  const auto centre = [&](Expr& read, ElementType type, std::optional<int> zero,
                          const Exprs& axes) {
    stage.buffers[read.id()].type = type;
    read = cast(load(read.id(), type, {read.operand(0)}), ElementType::Int32);
    if (zero == 0) return;
    read =
        read - cast(zero ? *zero : operand(stage, type, axes, !axes.empty()), ElementType::Int32);
  };
  auto* conv = std::get_if<Conv>(&stage.anchor);
  auto* contract = std::get_if<Contract>(&stage.anchor);
  centre(conv ? conv->input : contract->left, quantisation.left, quantisation.leftZero, {});
  centre(conv ? conv->weight : contract->right, quantisation.right, quantisation.rightZero,
         conv ? Exprs{conv->feature} : contract->n);
  if (const auto limit = quantisation.rightLimit) {
    Expr& weights = conv ? conv->weight : contract->right;
    weights = minimum(maximum(weights, -*limit), *limit);
  }
  stage.outputs[0].buffer = stage.buffers.size();
  stage.buffers.push_back(output);
  return stage;
}

std::vector<Tensor> buffersFor(const Stage& stage, const SymbolValues& sizes) {
  std::vector<Tensor> buffers;
  uint64_t state = 1;
  for (const Buffer& buffer : stage.buffers) {
    Tensor& tensor =
        buffers.emplace_back(guardedTensor(buffer.type, evaluate(buffer.elements, sizes)));
    if (buffers.size() == stage.buffers.size()) break;
    for (int64_t i = 0, count = tensor.elements(); i < count; ++i) {
      state = state * 6364136223846793005 + 1442695040888963407;
      const double unit = static_cast<double>(state >> 40) / (1 << 23) - 1;
      tensor.set(i, isFloat(buffer.type) ? unit : static_cast<int>(unit * 100));
      // Half of all bytes are at an end of their range, where a sum of two products can saturate.
      constexpr uint8_t ends[] = {0, 127, 128, 255};
      if (bytesOf(buffer.type) == 1)
        tensor.as<uint8_t>()[i] = state >> 63 ? state >> 40 : ends[state >> 40 & 3];
    }
  }
  return buffers;
}

std::vector<double> expectedOutput(const Stage& stage, const std::vector<Tensor>& buffers,
                                   const SymbolValues& sizes) {
  Value value{stage.result.type(), extentsOf(stage.axes)};
  std::visit(
      [&]<class Kind>(const Kind& anchor) {
        if constexpr (std::is_constructible_v<Definition, Kind>) value.definition = anchor;
        if constexpr (std::is_same_v<Kind, Pointwise>) value.definition = Map{zeroOf(value.type)};
        if constexpr (std::is_same_v<Kind, Reductions>)
          value.definition = Reduce{anchor.steps[0].combiner, anchor.inner, anchor.steps[0].body};
      },
      stage.anchor);
  forEachBody(value.definition, [&](Expr& body) {
    const bool isOperand = body.op() == Op::Load && body.id() < 2;
    if (isOperand) body = cast(body, stage.operandType);
  });
  const int resultId = buffers.size();
  Tensor result;
  const TensorSource source = [&](int id) { return id == resultId ? result : buffers[id]; };
  result = compute(value, source, sizes);

  const Output& output = stage.outputs.front();
  const Expr body =
      substitute(output.value, {stage.result}, {load(resultId, value.type, stage.axes)});
  const Tensor values = tabulate(buffers.back().type(), stage.axes, body, source, sizes);
  const Tensor offsets = tabulate(ElementType::Int64, stage.axes, output.offset, source, sizes);
  std::vector<double> expected(values.elements());
  for (size_t i = 0; i < expected.size(); ++i) expected[offsets.integerAt(i)] = values.realAt(i);
  return expected;
}

}  // namespace smalti::internal::codegen::tests
