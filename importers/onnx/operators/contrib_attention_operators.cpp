// ONNX Runtime's attention operators, each put in terms of the standard one.

#include <cmath>

#include "importers/onnx/operators/operator_table.h"
#include "ops/library/common/scalar_functions.h"
#include "ops/library/common/support.h"

namespace smalti::internal::importers {
namespace {

using N = const Node&;
using X = const Exprs&;
using enum ElementType;

int64_t headCount(N node, std::string_view name = "num_heads") {
  if (node.integer(name) < 1 || node.integer(name) > INT32_MAX)
    invalidInput("{} is {}", name, node.integer(name));
  return node.integer(name);
}

std::optional<double> scaleOf(N node) {
  return node.has("scale") && node.real("scale") != 0 ? std::optional(node.real("scale"))
                                                      : std::nullopt;
}

/// A single id is that of the first position.
Expr positionFrom(const Array& ids, const Array& input, X i) {
  if (product(ids.shape) == 1)
    return cast(onlyElement(ids, "position_ids"), Int64) + cast(i[2], Int64);
  requireBroadcast(ids, "position_ids", {input.shape[0], input.shape[2]});
  return broadcastAt(ids, {i[0], i[2]});
}

Array rotaryEmbedding(N node) {
  checkRank(node[0], "input", 3, 4);
  checkRank(node[2], "cos_cache", 2, 2);
  node.assume("scale", 1.0);
  const Expr pairs = node.flag("rotary_embedding_dim") ? node.integer("rotary_embedding_dim") / 2
                                                       : node[2].shape[1];
  const Expr heads = node.flag("num_heads") ? headCount(node)
                                            : maximum(node[0].shape[2] / maximum(pairs * 2, 1), 1);
  const Array input = splitHeads(node[0], heads);
  const Array result = rotated(
      input, [&](X i) { return positionFrom(node[1], input, i); }, node[2], node[3], pairs,
      node.flag("interleaved"));
  return node[0].rank() == 3 ? mergeHeads(result) : result;
}

/// Whether a padding mask, in any of its forms, lets the query at i[2] see the key at i[3].
Expr isUnpadded(const Array& mask, const Shape& scores, X i) {
  if (mask.rank() == 1) {
    // The ends of the sequences, and then perhaps their starts.
    const bool hasStarts = mask.shape[0] == scores[0] * 2;
    if (!hasStarts) requireShape(mask, "the mask", {scores[0]});
    const Expr key = cast(i[3], Int32);
    return (key < mask({i[0]})) & (hasStarts ? key >= mask({scores[0] + i[0]}) : boolean(true));
  }
  if (mask.rank() != 2 && mask.rank() != 3)
    unsupported("a mask of shape {} is not supported", toString(mask.shape));
  const auto relevant = [&](X all) {
    return mask.rank() == 2 ? Exprs{all[0], all[3]} : without(all, 1);
  };
  requireBroadcast(mask, "the mask", relevant(scores));
  return broadcastAt(mask, relevant(i)) > 0;
}

/// Operands are split into heads. The merged result, all keys and all values.
Arrays attendWithPadding(N node, const Arrays& operands, const Array& mask, const Array& bias,
                         const Array& pastKeys, const Array& pastValues) {
  AttentionOptions options{
      .mask = bias, .pastKeys = pastKeys, .pastValues = pastValues, .scale = scaleOf(node)};
  if (pastKeys) checkRank(pastKeys, "the past", 4, 4);
  const Shape scores =
      replaced(operands[0].shape, 3, operands[1].shape[2] + (pastKeys ? pastKeys.shape[2] : 0));
  if (bias) requireBroadcast(bias, "attention_bias", scores);
  const ElementType wide = computeType(operands[0].type);
  const double filter = node.real("mask_filter_value", -10000);
  if (mask) {
    options.mask = node.builder.map(wide, bias ? scores : replaced(scores, 1, 1), [&](X i) {
      const Expr penalty = where(isUnpadded(mask, scores, i), 0, realConstant(wide, filter));
      return bias ? penalty + broadcastAt(bias, i) : penalty;
    });
  }
  // In ONNX Runtime the last query sees every key, also where there are more new keys than queries.
  const Expr &queries = scores[2], spare = operands[1].shape[2] - queries;
  const bool looksBack = node.flag("unidirectional") && queries != 1;
  options.causal = looksBack && isTrue(spare <= 0);
  if (looksBack && !options.causal) {
    const Array given = options.mask;
    const Expr past = pastKeys ? pastKeys.shape[2] : 0;
    options.mask = node.builder.map(wide, given ? scores : part(scores, 2), [&](X i) {
      const Expr &query = i[i.size() - 2], &key = i.back();
      return where((key <= past + query) | (query + 1 >= queries),
                   given ? broadcastAt(given, i) : realConstant(wide, 0), -INFINITY);
    });
  }
  const Arrays results = attention(operands[0], operands[1], operands[2], options);
  return {mergeHeads(results[0]), results[1], results[2]};
}

Arrays multiHeadAttention(N node) {
  if (!node[1] || !node[2]) unsupported("packed operands are not supported");
  const int64_t heads = headCount(node);
  Arrays operands;
  Exprs widths;
  for (int k = 0; k < 3; ++k) widths.push_back(splitHeads(node[k], heads).shape[3] * heads);
  const Arrays biases = node[3] ? split(node[3], 0, widths) : Arrays(3);
  // Keys and values of rank 4 are cached ones, which have their bias.
  for (int k = 0; k < 3; ++k)
    operands.push_back(
        splitHeads(node[k].rank() == 3 ? sumOf({node[k], biases[k]}) : node[k], heads));
  return attendWithPadding(node, operands, node[4], node[5], node[6], node[7]);
}

/// `past` and the second result stack keys and values.
Arrays attendToProjection(N node, const Array& projected, const Array& mask, const Array& bias,
                          const Array& past) {
  checkRank(projected, "the projected input", 3, 3);
  node.ignore({"rotary_embedding_dim"});  // Without do_rotary
  const Exprs widths = node.has("qkv_hidden_sizes") ? node.sizes("qkv_hidden_sizes")
                                                    : Exprs(3, projected.shape[2] / 3);
  if (widths.size() != 3) invalidInput("qkv_hidden_sizes needs 3 entries");
  Arrays operands = split(projected, 2, widths);
  for (Array& operand : operands) operand = splitHeads(operand, headCount(node));
  Arrays halves = past ? split(past, 0, {1, 1}) : Arrays(2);
  for (Array& half : halves) half = past ? squeeze(half, Integers{0}) : half;
  const Arrays results = attendWithPadding(node, operands, mask, bias, halves[0], halves[1]);
  if (node.outputCount < 2) return {results[0]};
  return {results[0], concat({unsqueeze(results[1], {0}), unsqueeze(results[2], {0})}, 0)};
}

Arrays projectedAttention(N node) {
  return attendToProjection(node, sumOf({matmul(node[0], node[1]), node[2]}), node[3], node[5],
                            node[4]);
}

Arrays quantisedAttention(N node) {
  const Array sums = matmul(centred(node[0], node[6], -2), centred(node[1], node[7], -1));
  return attendToProjection(node, dequantisedProduct(sums, node[3], node[4], node[2]), node[5], {},
                            node[8]);
}

/// What GroupQueryAttention and PagedAttention both take, in the shapes of the former.
struct GroupedInputs {
  Array query, key, value, pastKeys, pastValues;
  Array lasts;  ///< The position of each sequence's last token
  Expr total;   ///< The longest sequence's length
  Array cosines, sines, positions, bias, sinks, queryNorm, keyNorm;
};

/// Each sequence's new keys follow its own past ones, in a cache that may have room to spare.
Arrays attendInGroups(N node, const GroupedInputs& in) {
  GraphBuilder& builder = node.builder;
  node.assume("k_quant_type", std::string("NONE"));
  node.assume("v_quant_type", std::string("NONE"));
  if (!node.flag("do_rotary")) node.ignore({"rotary_interleaved"});
  const int64_t heads = headCount(node), keyHeads = headCount(node, "kv_num_heads");
  if (bool(in.key) != bool(in.value)) invalidInput("key and value go together");
  Arrays operands =
      in.key ? Arrays{splitHeads(in.query, heads), splitHeads(in.key, keyHeads),
                      splitHeads(in.value, keyHeads)}
             : split(splitHeads(in.query, heads + 2 * keyHeads), 1, {heads, keyHeads, keyHeads});
  const Expr batch = operands[0].shape[0], length = operands[0].shape[2];
  if (in.pastKeys) checkRank(in.pastKeys, "past_key", 4, 4);
  const Expr past = in.pastKeys ? in.pastKeys.shape[2] : 0, total = in.total;
  // A cache without room to spare grows; one with it is a fixed buffer.
  const bool grows = !isTrue(total <= past);
  if (grows) builder.require(total > past, "total_sequence_length does not exceed the past");
  const Expr capacity = grows ? total : past;
  builder.require(length <= capacity, "total_sequence_length is less than the query's length");
  const Array lasts = reshape(in.lasts, {batch});
  const auto start = [&](X i) {
    return checkedIndex(maximum(lasts({i[0]}) + 1 - cast(length, Int32), 0), capacity - length + 1);
  };

  if (bool(in.queryNorm) != bool(in.keyNorm))
    invalidInput("q_norm_weight and k_norm_weight go together");
  const double epsilon = node.real("qk_norm_epsilon", 1e-6);
  for (int k = 0; k < 2 && in.queryNorm; ++k) {
    const Array& gain = k == 0 ? in.queryNorm : in.keyNorm;
    requireShape(gain, k == 0 ? "q_norm_weight" : "k_norm_weight", {operands[k].shape[3]});
    operands[k] = rmsNorm(operands[k], gain, -1, epsilon);
  }
  for (int k = 0; k < 2 && node.flag("do_rotary"); ++k) {
    if (!in.cosines || !in.sines) invalidInput("do_rotary needs cos_cache and sin_cache");
    checkRank(in.cosines, "cos_cache", 2, 2);
    const auto position = [&](X i) {
      return in.positions ? positionFrom(in.positions, operands[k], i) : start(i) + i[2];
    };
    operands[k] = rotated(operands[k], position, in.cosines, in.sines, in.cosines.shape[1],
                          node.flag("rotary_interleaved"));
  }
  for (int k = 1; k < 3; ++k) {
    const Array fresh = operands[k], &old = k == 1 ? in.pastKeys : in.pastValues;
    requireShape(fresh, "key or value", {batch, keyHeads, length, fresh.shape[3]});
    if (old) requireShape(old, "the past", replaced(fresh.shape, 2, past));
    operands[k] = builder.map(fresh.type, replaced(fresh.shape, 2, capacity), [&](X i) {
      const Expr step = i[2] - start(i), zero = integerConstant(fresh.type, 0);
      return guardedWhere(
          within(step, length), fresh(replaced(i, 2, step)),
          old ? guardedWhere((i[2] < past) & (boolean(!grows) | (step < 0)), old(i), zero) : zero);
    });
  }
  const int64_t window = node.integer("local_window_size", -1);
  const Array& bias = in.bias;
  const Shape scores{batch, bias ? heads : 1, length, capacity};
  if (bias) requireBroadcast(bias, "attention_bias", replaced(scores, 3, total));
  const Array mask = builder.map(bias ? computeType(bias.type) : Bool, scores, [&](X i) {
    const Expr distance = start(i) + i[2] - i[3];
    Expr visible = window >= 0 ? within(distance, window) : distance >= 0;
    // The padding after a prefill is hidden from itself too.
    if (length != 1) visible = visible & (cast(i[3], Int32) <= lasts({i[0]}));
    return bias ? guardedWhere(visible & (i[3] < total), broadcastAt(bias, i), -INFINITY) : visible;
  });
  // A fixed buffer may hold anything after the sequence, and zero times a NaN is NaN.
  const Array values =
      grows ? operands[2] : builder.map(operands[2].type, operands[2].shape, [&](X i) {
        return where(i[2] < start(i) + length, operands[2](i), 0);
      });
  const Array result = attention(operands[0], operands[1], values,
                                 {.mask = mask,
                                  .scale = scaleOf(node),
                                  .softcap = node.real("softcap", 0),
                                  .skipsHiddenKeys = !grows,
                                  .sinks = in.sinks})[0];
  return {mergeHeads(result), operands[1], operands[2]};
}

Arrays groupQueryAttention(N node) {
  node.assume("causal", int64_t{1});
  node.ignore({"kv_cache_bit_width"});  // Without a quantised cache
  Array sinks = node[11];
  if (node.integer("smooth_softmax", 0) == 1 && !sinks)
    sinks = node.builder.map(node[0].type, {headCount(node)}, [](X) { return Expr(0); });
  return attendInGroups(node, {.query = node[0],
                               .key = node[1],
                               .value = node[2],
                               .pastKeys = node[3],
                               .pastValues = node[4],
                               .lasts = node[5],
                               .total = node.size("total_sequence_length"),
                               .cosines = node[7],
                               .sines = node[8],
                               .positions = node[9],
                               .bias = node[10],
                               .sinks = sinks,
                               .queryNorm = node[14],
                               .keyNorm = node[15]});
}

/// In the form that plain_caches.h gives it, so its tokens are of one sequence.
Arrays pagedAttention(N node) {
  node.assume("is_causal", int64_t{1});
  node.assume("kv_cache_layout", std::string("SEPARATE"));
  if (node[3].type != node[0].type) unsupported("a quantised cache is not supported");
  for (const char* name : {"k_cache_dtype", "v_cache_dtype"}) {
    node.assume(name, std::string());
    node.assume(name, std::string(nameOf(node[0].type)));
  }
  checkRank(node[0], "query", 2, 2);
  checkRank(node[3], "key_cache", 4, 4);
  const auto batched = [&](int k) {
    if (node[k]) checkRank(node[k], node.inputNames[k], 2, 2);
    return node[k] ? unsqueeze(node[k], {0}) : Array();
  };
  const Expr total = node[3].shape[2] + node[0].shape[0];
  const Arrays results =
      attendInGroups(node, {.query = batched(0),
                            .key = batched(1),
                            .value = batched(2),
                            .pastKeys = node[3],
                            .pastValues = node[4],
                            .lasts = node.builder.literal(Int32, {1}, {total - 1}),
                            .total = total,
                            .cosines = node[8],
                            .sines = node[9],
                            .sinks = node[11],
                            .queryNorm = node[12],
                            .keyNorm = node[13]});
  return {squeeze(results[0], Integers{0}), results[1], results[2]};
}

}  // namespace

std::span<const ContribRow> contribAttentionRows() {
  // clang-format off
  static const ContribRow rows[] = {
    {{"RotaryEmbedding", rotaryEmbedding}, "input:F position_ids:J cos_cache:F sin_cache:F",
     {"is_packed_batching"}},
    {{"Attention", projectedAttention},
     "input:F weights:F bias:F? mask_index:I? past:F? attention_bias:F? past_sequence_length:X?",
     {"do_rotary", "past_present_share_buffer"}},
    {{"QAttention", quantisedAttention},
     "input:A weight:B bias:F input_scale:F weight_scale:F mask_index:I? input_zero_point:A? "
     "weight_zero_point:B? past:F?",
     {"do_rotary", "past_present_share_buffer"}},
    {{"MultiHeadAttention", multiHeadAttention},
     "query:F key:F? value:F? bias:F? key_padding_mask:I? attention_bias:F? past_key:F? "
     "past_value:F? past_sequence_length:X? cache_indirection:X?"},
    {{"GroupQueryAttention", groupQueryAttention, {"total_sequence_length"}},
     "query:F key:F? value:F? past_key:F? past_value:F? seqlens_k:I total_sequence_length:I "
     "cos_cache:F? sin_cache:F? position_ids:J? attention_bias:F? head_sink:F? k_scale:X? v_scale:X? "
     "q_norm_weight:F? k_norm_weight:F?",
     {"sliding_window_cache", "qk_output"}},
    {{"PagedAttention", pagedAttention},
     "query:F key:F? value:F? key_cache:Z value_cache:Z cumulative_sequence_length:X? "
     "past_seqlens:X? block_table:X? cos_cache:F? sin_cache:F? slot_mapping:X? head_sink:F? "
     "q_norm_weight:F? k_norm_weight:F? k_scale:X? v_scale:X? attention_metadata:X?",
     {"rotary_offset", "v_head_size"}},
  };
  // clang-format on
  return rows;
}

}  // namespace smalti::internal::importers
