// A quantised model spells a matmul in one of two ways, of which this makes the first into the
// second, and lets both read the bytes where they lie:
//
//   sum(float(x - zero) * scale * float(w - zeros[j]) * scales[j]) + bias[j]
//   float(sum((x - zero) * (w - zeros[j]))) * (scale * scales[j]) + bias[j]

#include <algorithm>
#include <optional>
#include <utility>

#include "engine/compiler/passes/passes.h"
#include "engine/compiler/passes/quantised/matmul_parts.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// A sum of this many products of differences of bytes still fits in an Int32.
constexpr int64_t deepestSum = INT32_MAX / (255 * 255);

/// An image's few channels took a CPU longer to lay out as rows than to multiply as floats.
constexpr int64_t fewestCpuChannels = 4;

Expr bytesOfFloat(const Expr& value) {
  return value.op() == Op::Cast && isCentredByte(value.operand(0)) ? value.operand(0) : Expr();
}

/// Weights that were quantised to seven bits, for the sake of older x86, with a clamp that changes
/// none of them and tells the CPU's templates so.
Expr withRange(const Graph& graph, const Expr& steps) {
  constexpr int limit = 64;
  if (steps.op() == Op::Select) {
    return where(steps.operand(0), withRange(graph, steps.operand(1)),
                 withRange(graph, steps.operand(2)));
  }
  if (steps.op() != Op::Cast || steps.operand(0).op() != Op::Load ||
      steps.operand(0).type() != Int8)
    return steps;
  const auto weights = constantsOf(graph)(steps.operand(0).id()).as<int8_t>();
  const bool small =
      std::ranges::all_of(weights, [](int8_t it) { return it >= -limit && it <= limit; });
  return small ? minimum(maximum(steps, -limit), limit) : steps;
}

/// Whether a Conv of several groups is faster on a GPU's MMA unit. A depthwise 7x7 filter in int8,
/// with 32 channels to a tile, took an H100 1.4 to 2.9 times as long as it does in floats.
bool suitsMma(const Conv& conv) { return conv.groupChannel.extent() != 1; }

}  // namespace

void preferUnsignedBytes(Graph& graph) {
  const auto readers = readersOf(graph);
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    const auto* map = std::get_if<Map>(&graph[id].definition);
    if (!map || graph[id].type != Int8 || map->body.op() != Op::Cast) continue;
    const Expr whole = map->body.operand(0);
    if (whole.op() != Op::Add || whole.operand(0).op() != Op::RoundEven ||
        whole.operand(1).real() != INT8_MIN || std::ranges::count(readers[id], outputPort) > 0) {
      continue;
    }
    Value moved = graph[id];
    moved.type = UInt8;
    moved.definition = Map{cast(whole.operand(0), UInt8)};
    const ValueId unsignedId = graph.add(moved);
    const auto readUnsigned = [&](const Expr& node) {
      if (node.op() != Op::Subtract || node.operand(1).integer() != INT8_MIN ||
          node.operand(0).op() != Op::Cast)
        return node;
      const Expr& read = node.operand(0).operand(0);
      if (node.type() != Int32 || !isPlainLoad(read) || read.id() != id) return node;
      return cast(graph.at(unsignedId, indicesOf(read)), Int32);
    };
    for (const ValueId reader : readers[id]) {
      forEachBody(graph[reader].definition,
                  [&](Expr& body) { body = rewrite(body, readUnsigned); });
    }
  }
}

void multiplyInIntegers(Graph& graph, const Arithmetic& arithmetic) {
  if (!arithmetic.multipliesBytes) return;
  const bool onCpu = !arithmetic.mmaUnits;
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    Value value = graph[id];
    const std::optional<MatmulParts> parts = matmulPartsOf(value.definition);
    const auto* conv = std::get_if<Conv>(&value.definition);
    if (!parts || (parts->grouped && (onCpu || !suitsMma(*conv))) ||
        !overConstants(graph, *parts->right) || !isPlainLoad(*parts->left) ||
        !is<Map>(graph[parts->left->id()])) {
      continue;
    }
    const Expr left = inlineLoad(graph, *parts->left);
    if (isCentredByte(left)) {
      *parts->left = left;
      if (onCpu) *parts->right = withRange(graph, *parts->right);
      graph[id] = std::move(value);
      continue;
    }
    if (onCpu && conv && isTrue(conv->channel.extent() < fewestCpuChannels)) continue;
    if (computeType(value.type) != Float32 || !isTrue(countOf(parts->depth) <= deepestSum))
      continue;
    const auto inputs = asScaled(left, parts->rows, bytesOfFloat);
    auto weights = asScaled(*parts->right, parts->columns, bytesOfFloat);
    if (!inputs || !weights) continue;
    if (onCpu) weights->steps = withRange(graph, weights->steps);
    multiplySteps(graph, id, *inputs, *weights, Int32);
  }
}

}  // namespace smalti::internal::engine
