// The standard attention operators. LinearAttention is a loop, and is in control_flow.cpp.

#include "importers/onnx/operators/operator_table.h"
#include "ops/library/common/support.h"

namespace smalti::internal::importers {
namespace {

using N = const Node&;

Arrays attentionNode(N node) {
  return attention(
      node[0], node[1], node[2],
      {.mask = node[3],
       .pastKeys = node[4],
       .pastValues = node[5],
       .keyLengths = node[6],
       .queryHeads = node.integer("q_num_heads", 0),
       .keyHeads = node.integer("kv_num_heads", 0),
       .scale = node.has("scale") ? std::optional(node.real("scale")) : std::nullopt,
       .softcap = node.real("softcap"),
       .causal = node.flag("is_causal"),
       .leftWindow = node.integer("left_window_size", -1),
       .rightWindow = node.integer("right_window_size", -1),
       .exposedStage = node.integer("qk_matmul_output_mode"),
       .softmaxInFloat64 = node.type("softmax_precision", node[0].type) == ElementType::Float64});
}

Array flexAttentionNode(N node) {
  for (int k = 0; k < 3; ++k) checkRank(node[k], node.inputNames[k], 4, 4);
  const Array &queries = node[0], &keys = node[1], &values = node[2];
  const auto modified = [&](std::string_view name, const Array& input) {
    if (!node.has(name)) return input;
    const Arrays results = node.subgraph(name)({input});
    if (results.size() != 1 || results[0].type != input.type)
      invalidInput("{} must give one tensor of {}", name, nameOf(input.type));
    requireShape(results[0], fmt::format("the result of {}", name), input.shape);
    return results[0];
  };
  const auto scale = node.has("scale") ? std::optional(node.real("scale")) : std::nullopt;
  const Array scores = scaledScores(queries, keys, values, scale);
  const ElementType type = node.type("softmax_precision", scores.type);
  if (!isFloat(type)) invalidInput("softmax_precision cannot be {}", nameOf(type));
  const Array weights =
      modified("prob_mod", softmax(modified("score_mod", convert(scores, type)), 3));
  const Array repeated = convert(repeatHeads(values, queries.shape[1]), type);
  return convert(matmul(weights, repeated), queries.type);
}

Array rotaryEmbeddingNode(N node) {
  checkRank(node[0], "X", 3, 4);
  const int64_t heads = node.integer("num_heads", 0), turned = node.integer("rotary_embedding_dim");
  if (node[0].rank() == 3 && (heads < 1 || heads > INT32_MAX))
    invalidInput("X {} needs num_heads", toString(node[0].shape));
  const Array input = splitHeads(node[0], heads);
  const Expr features = turned > 0 ? turned : input.shape[3];
  node.builder.require(equal(features % 2, 0), "{} features do not make pairs", toString(features));
  const Shape tokens{input.shape[0], input.shape[2]};
  if (node[3]) requireBroadcast(node[3], "position_ids", tokens);
  // Without position_ids, each token has a row of its own.
  const auto table = [&](int k) {
    if (node[3]) return node[k];
    checkRank(node[k], node.inputNames[k], 3, 3);
    const Shape shape = join(tokens, {node[k].shape[2]});
    requireBroadcast(node[k], node.inputNames[k], shape);
    return reshape(expand(node[k], shape), {product(tokens), shape[2]});
  };
  const auto position = [&](const Exprs& i) {
    return node[3] ? broadcastAt(node[3], {i[0], i[2]}) : flatten(Exprs{i[0], i[2]}, tokens);
  };
  const Array result =
      rotated(input, position, table(1), table(2), features / 2, node.flag("interleaved"));
  return node[0].rank() == 3 ? mergeHeads(result) : result;
}

}  // namespace

std::span<const Row> attentionRows() {
  // clang-format off
  static const Row rows[] = {
    {"Attention", attentionNode},
    {"FlexAttention", flexAttentionNode},
    {"RotaryEmbedding", rotaryEmbeddingNode},
  };
  // clang-format on
  return rows;
}

}  // namespace smalti::internal::importers
