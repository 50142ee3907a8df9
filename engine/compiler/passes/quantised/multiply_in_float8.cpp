//   sum(round8(x) * scale * w * scales[j]) + bias[j]
//   sum(code(x) * code(w)) * (scale * scales[j]) + bias[j]

#include <unordered_map>

#include "engine/compiler/passes/passes.h"
#include "engine/compiler/passes/quantised/matmul_parts.h"
#include "ops/expr/float8.h"
#include "ops/reference/interpreter.h"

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

  /// The code of `number`, if it is known to be a float8.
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
    if (auto* map = std::get_if<Map>(&value.definition)) {
      const Expr real = realOfRounded(map->body);
      if (!real.defined()) return std::nullopt;
      map->body = encodeFloat8(real);
      return graph_.add(value);
    }
    auto* constant = std::get_if<Constant>(&value.definition);
    if (!constant) return std::nullopt;
    const auto* halves = reinterpret_cast<const uint16_t*>(constant->tensor.data());
    const std::vector<int16_t>& table = codesOfHalves();
    const Tensor codes(UInt8, constant->tensor.shape());
    const std::span<uint8_t> bytes = codes.as<uint8_t>();
    for (size_t next = 0; next < bytes.size(); ++next) {
      if (table[halves[next]] < 0) return std::nullopt;
      bytes[next] = static_cast<uint8_t>(table[halves[next]]);
    }
    constant->tensor = codes;
    return graph_.add(value);
  }

  Graph& graph_;
  std::unordered_map<ValueId, std::optional<ValueId>> encoded_;
};

}  // namespace

void multiplyInFloat8(Graph& graph, const Arithmetic& arithmetic) {
  if (!arithmetic.multipliesFloat8) return;
  Encoder encoder(graph);
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    Value value = graph[id];
    const std::optional<MatmulParts> parts = matmulPartsOf(value.definition);
    if (!parts || computeType(value.type) != Float32 || !hasFixedWeights(graph, *parts) ||
        !isPlainLoad(*parts->left)) {
      continue;
    }
    // A scale of one leaves no Map between the rounding and the matmul.
    auto inputs = asScaled(*parts->left, parts->rows, std::ref(encoder));
    if (!inputs && is<Map>(graph[parts->left->id()])) {
      inputs = asScaled(inlineLoad(graph, *parts->left), parts->rows, std::ref(encoder));
    }
    const auto weights =
        inputs ? asScaled(*parts->right, parts->columns, std::ref(encoder)) : std::nullopt;
    if (weights) multiplySteps(graph, id, *inputs, *weights, Float32);
  }
}

}  // namespace smalti::internal::engine
