//   sum(round8(x) * scale * w * scales[j]) + bias[j]
//   sum(code(x) * code(w)) * (scale * scales[j]) + bias[j]

#include <atomic>
#include <unordered_map>

#include "engine/compiler/passes/passes.h"
#include "engine/compiler/passes/quantised/matmul_parts.h"
#include "ops/expr/float8.h"
#include "ops/reference/interpreter.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// The code of every Float16, by its bits; -1 for those that have none.
const std::vector<int16_t>& codesOfHalves() {
  static const std::vector<int16_t> table = [] {
    const Expr code = axis(0, 256);
    const Tensor halves = tabulate(Float16, {code}, decodeFloat8(cast(code, UInt8)), {});
    std::vector<int16_t> codes(1 << 16, -1);
    for (int16_t next = 0; next < 256; ++next) {
      codes[reinterpret_cast<const uint16_t*>(halves.data())[next]] = next;
    }
    return codes;
  }();
  return table;
}

class Encoder {
 public:
  explicit Encoder(Graph& graph) : graph_(graph) {}

  /// The code of a weight, if it is known to be a float8.
  Expr operator()(const Expr& number) {
    if (number.op() != Op::Load) {
      const Expr real = realOfRounded(number);
      return real.defined() ? encodeFloat8(real) : Expr();
    }
    if (graph_[number.id()].type != Float16) return {};
    if (!encoded_.contains(number.id())) encoded_[number.id()] = encode(graph_[number.id()]);
    const std::optional<ValueId> codes = encoded_.at(number.id());
    return codes ? load(*codes, UInt8, indicesOf(number), number.mask()) : Expr();
  }

 private:
  std::optional<ValueId> encode(Value value) {
    value.type = UInt8;
    auto* constant = std::get_if<Constant>(&value.definition);
    if (!constant) return std::nullopt;
    const auto* halves = reinterpret_cast<const uint16_t*>(constant->tensor.data());
    const std::vector<int16_t>& table = codesOfHalves();
    const Tensor codes(UInt8, constant->tensor.shape());
    const std::span<uint8_t> bytes = codes.as<uint8_t>();
    std::atomic<bool> areCodes = true;
    inParallel(std::ssize(bytes), std::ssize(bytes), [&](int64_t first, int64_t end) {
      for (; first < end && table[halves[first]] >= 0; ++first)
        bytes[first] = static_cast<uint8_t>(table[halves[first]]);
      if (first < end) areCodes = false;
    });
    if (!areCodes) return std::nullopt;
    constant->tensor = codes;
    return graph_.add(value);
  }

  Graph& graph_;
  std::unordered_map<ValueId, std::optional<ValueId>> encoded_;
};

/// An activation as a load of codes, times factors that vary only along `scaleAxes`.
std::optional<Scaled> asScaledCodes(const Graph& graph, Expr operand, const Exprs& scaleAxes) {
  // A DequantizeLinear, and an attention's scale.
  constexpr int mostMaps = 2;
  for (int maps = 0; maps <= mostMaps; ++maps) {
    if (auto scaled = asScaled(operand, scaleAxes, codeOfReal))
      return isPlainLoad(scaled->steps) ? scaled : std::nullopt;
    const Expr load = largestLoad(graph, operand);
    if (!load.defined() || !isPlainLoad(load) || !is<Map>(graph[load.id()])) break;
    operand = substitute(operand, {load}, {inlineLoad(graph, load)});
  }
  return std::nullopt;
}

/// The weights of the softmax are not rounded in the model, so only Q K^T can take codes.
void scoreInFloat8(Graph& graph, Value& value, const Arithmetic& arithmetic) {
  auto& it = std::get<Attention>(value.definition);
  if (!arithmetic.warpgroupMma || bytesOf(arithmetic.operandType(graph, value)) != 2 ||
      isDecodeAttention(value) || !suitsFloat8Heads(it.depth.extent().integer().value_or(0))) {
    return;
  }
  const auto queries = asScaledCodes(graph, it.queries, {}),
             keys = asScaledCodes(graph, it.keys, {});
  if (!queries || !keys) return;
  it.queries = queries->steps;
  it.keys = keys->steps;
  it.score = substitute(it.score, {it.product}, {it.product * (queries->scale * keys->scale)});
}

}  // namespace

void holdFloat8AsCodes(Graph& graph, const Arithmetic& arithmetic) {
  if (!arithmetic.multipliesFloat8) return;
  const auto readers = readersOf(graph);
  for (ValueId id = 0; id < std::ssize(readers); ++id) {
    Value codes = graph[id];
    auto* map = std::get_if<Map>(&codes.definition);
    const Expr real = map && codes.type == Float16 ? realOfRounded(map->body) : Expr();
    if (!real.defined()) continue;
    codes.type = UInt8;
    map->body = encodeFloat8(real);
    const ValueId held = graph.add(codes);
    graph[id].definition = Map{decodeFloat8(graph.at(held, asIndices(axesOf(codes.shape))))};
    // The code of zero is zero, so a masked load needs nothing more.
    const auto decoded = [&](const Expr& it) {
      return it.id() == id ? decodeFloat8(load(held, UInt8, indicesOf(it), it.mask())) : it;
    };
    for (const ValueId reader : readers[id]) {
      if (reader == outputPort || isOpaque(graph[reader])) continue;
      forEachBody(graph[reader].definition,
                  [&](Expr& body) { body = replaceLoads(body, decoded); });
    }
  }
}

void multiplyInFloat8(Graph& graph, const Arithmetic& arithmetic) {
  if (!arithmetic.multipliesFloat8) return;
  Encoder encoder(graph);
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    if (is<Attention>(graph[id])) scoreInFloat8(graph, graph[id], arithmetic);
    Value value = graph[id];
    const std::optional<MatmulParts> parts = matmulPartsOf(value.definition);
    // Merged groups would multiply another group's NaN by zero.
    if (!parts || parts->grouped || computeType(value.type) != Float32 ||
        !hasFixedWeights(graph, *parts)) {
      continue;
    }
    const auto inputs = asScaledCodes(graph, *parts->left, parts->rows);
    const auto weights =
        inputs ? asScaled(*parts->right, parts->columns, std::ref(encoder)) : std::nullopt;
    if (weights) multiplySteps(graph, id, *inputs, *weights, Float32);
  }
}

}  // namespace smalti::internal::engine
