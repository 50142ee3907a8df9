// What a decode step needs of the graph. The passes in engine/compiler/fusion/stages do the rest.

#include <algorithm>

#include "codegen/templates/common/decode_attention.h"
#include "codegen/templates/common/quantised.h"
#include "codegen/templates/gpu/matmul/gemv.h"
#include "engine/compiler/passes/analysis/queries.h"
#include "engine/compiler/passes/passes.h"

namespace smalti::internal::engine {
namespace {

/// A concatenation, a rotary embedding and the casts between them.
constexpr int longestChain = 12;

/// Unpacking stores and loads 8 bytes for each weight. In that time a GEMV multiplies this many
/// rows.
constexpr int64_t mostRowsOfGemv = 16;

bool holdsWeights(const Graph& graph, const Contract& contract) {
  return varying(contract.batch).empty() && overConstants(graph, contract.right) &&
         isStatic(contract.right);
}

/// ONNX's 4-bit tensors arrive as bytes. A mask that changes nothing tells the templates so.
Expr withNibblesMasked(const Graph& graph, const Expr& weights) {
  return rewrite(weights, [&](const Expr& node) {
    if (node.op() != Op::Cast || node.operand(0).op() != Op::Load) return node;
    const Expr& byte = node.operand(0);
    if (byte.type() != ElementType::Int8 && byte.type() != ElementType::UInt8) return node;
    const Tensor& bytes = std::get<Constant>(graph[byte.id()].definition).tensor;
    const int offset = byte.type() == ElementType::Int8 ? 8 : 0;
    const auto fits = [&](uint8_t each) { return static_cast<uint8_t>(each + offset) < 16; };
    if (!std::ranges::all_of(bytes.as<uint8_t>(), fits)) return node;
    if (offset == 0) return cast(byte & 15, node.type());
    return cast((byte + offset) & 15, node.type()) - offset;
  });
}

}  // namespace

bool isDecodeAttention(const Value& value) {
  const auto* attention = std::get_if<Attention>(&value.definition);
  return attention && codegen::isDecodeAttention(*attention);
}

bool isGemvShaped(const Graph& graph, const Value& value) {
  const auto* it = std::get_if<Contract>(&value.definition);
  return it && holdsWeights(graph, *it) && codegen::isGemvShaped(it->m, it->n, it->k, it->right);
}

void inlineCaches(Graph& graph) {
  for (Value& value : graph.values) {
    if (!isDecodeAttention(value)) continue;
    auto& attention = std::get<Attention>(value.definition);
    for (Expr* operand : {&attention.queries, &attention.keys, &attention.values}) {
      for (int step = 0; step < longestChain; ++step) {
        const Expr inlined = replaceLoads(*operand, [&](const Expr& load) {
          const auto* map = std::get_if<Map>(&graph[load.id()].definition);
          if (!map || !isCheap(map->body) || has(load, Op::CheckedIndex)) return load;
          // A gather, of angles say, or the check of an index, is done once for all the layers.
          const bool isShared = map->body.op() == Op::Load || isInteger(map->body.type());
          if (isShared && has(map->body, Op::CheckedIndex)) return load;
          return inlineLoad(graph, load);
        });
        if (inlined == *operand || !isManageable(inlined)) break;
        *operand = inlined;
      }
    }
  }
}

void keepWeightsPacked(Graph& graph, const Arithmetic& arithmetic, Regime& regime) {
  for (ValueId id = 0, end = graph.values.size(); id < end; ++id) {
    auto* contract = std::get_if<Contract>(&graph[id].definition);
    if (!contract || !holdsWeights(graph, *contract) || contract->k.size() != 1 ||
        !codegen::asQuantised(contract->right, contract->k[0])) {
      continue;
    }
    const Expr weights = contract->right;
    contract->right = withNibblesMasked(graph, weights);
    if (!codegen::staysPacked(contract->right, contract->k)) {
      contract->right = weights;
    } else if (arithmetic.mmaUnits &&
               !(arithmetic.halfMma && bytesOf(arithmetic.operandType(graph, graph[id])) == 2) &&
               regime.reaches(countOf(contract->m), mostRowsOfGemv + 1)) {
      const Exprs axes = joined({contract->n, contract->k});
      const Shape shape = extentsOf(axes);
      const ValueId unpacked = graph.add({arithmetic.operandType(graph, graph[id]),
                                          shape,
                                          Map{substitute(weights, axes, axesOf(shape))},
                                          {"the weights of " + labelOf(graph, id)},
                                          {},
                                          {.narrowed = true}});
      std::get<Contract>(graph[id].definition).right = graph.at(unpacked, asIndices(axes));
    }
  }
}

}  // namespace smalti::internal::engine
