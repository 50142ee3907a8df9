#include "importers/onnx/model/plain_caches.h"

#include <onnx/defs/attr_proto_util.h>

#include <algorithm>
#include <set>

#include "importers/onnx/model/model.h"

namespace smalti::internal::importers {
namespace {

using Names = std::set<std::string>;

/// Both operators have their keys and then their values at these positions.
constexpr int firstCacheInput = 3, firstCacheOutput = 1;
/// PagedAttention's cumulative_sequence_length, past_seqlens, block_table, slot_mapping and
/// attention_metadata.
constexpr int placingInputs[] = {5, 6, 7, 10, 16};
/// Later ones are the scales of a cache that is quantised by token.
constexpr int pagedInputs = 17;
/// Of GroupQueryAttention.
constexpr int biasInput = 10;
constexpr std::string_view windowFlag = "sliding_window_cache";

int64_t integerOf(const onnx::NodeProto& node, std::string_view name) {
  const auto found = std::ranges::find(node.attribute(), name, &onnx::AttributeProto::name);
  return found == node.attribute().end() ? 0 : found->i();
}

bool hasInput(const onnx::NodeProto& node, int position) {
  return position < node.input_size() && !node.input(position).empty();
}

bool isPaged(const onnx::NodeProto& node) { return node.op_type() == "PagedAttention"; }

onnx::ValueInfoProto& inputNamed(onnx::GraphProto& graph, const std::string& name) {
  const auto found = std::ranges::find(*graph.mutable_input(), name, &onnx::ValueInfoProto::name);
  if (found == graph.mutable_input()->end())
    unsupported("\"{}\" belongs to its KV cache, and is not an input of the model", name);
  return *found;
}

/// As [batch, heads, past, depth].
void redeclare(onnx::ValueInfoProto& cache, bool paged) {
  auto& sizes = *cache.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim();
  if (sizes.size() != 4) invalidInput("its cache \"{}\" is not declared with rank 4", cache.name());
  if (paged) {
    sizes.SwapElements(1, 2);
    sizes[0].set_dim_param("the batch");
  }
  sizes[2].set_dim_param("the past's length");
}

/// Refuses any use of `names`, but as the cache of a node that is rewritten.
void checkUnread(const onnx::GraphProto& graph, const Names& names, const Names& caches) {
  for (const onnx::NodeProto& node : graph.node()) {
    for (int k = 0; k < node.input_size(); ++k) {
      const std::string& name = node.input(k);
      const bool isCache = k == firstCacheInput || k == firstCacheInput + 1;
      if (names.contains(name) && !(isCache && managesItsCache(node) && caches.contains(name))) {
        unsupported("{} reads \"{}\", which depends on how a paged or windowed KV cache is stored",
                    describe(node), name);
      }
    }
    for (const onnx::AttributeProto& attribute : node.attribute())
      checkUnread(attribute.g(), names, {});
  }
}

}  // namespace

bool managesItsCache(const onnx::NodeProto& node) {
  if (node.domain() != "com.microsoft") return false;
  return isPaged(node) ||
         (node.op_type() == "GroupQueryAttention" && integerOf(node, windowFlag) == 1);
}

void makeCachesPlain(onnx::GraphProto& graph) {
  Names placing, caches, all;
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    if (!managesItsCache(node)) continue;
    inContext(describe(node), [&] {
      for (int k = 0; k < 2; ++k) {
        if (!hasInput(node, firstCacheInput + k) || firstCacheOutput + k >= node.output_size())
          unsupported("it needs an input and an output for each of its keys and its values");
        const std::string& cache = node.input(firstCacheInput + k);
        if (!caches.insert(cache).second) unsupported("its cache \"{}\" is shared", cache);
        redeclare(inputNamed(graph, cache), isPaged(node));
        all.insert({cache, node.output(firstCacheOutput + k)});
      }
      if (!isPaged(node)) {
        if (integerOf(node, "local_window_size") < 1)
          invalidInput("{} needs a local_window_size", windowFlag);
        if (hasInput(node, biasInput))
          unsupported("attention_bias is not supported with {}", windowFlag);
        return;
      }
      for (int k = pagedInputs; k < node.input_size(); ++k) {
        if (hasInput(node, k)) unsupported("its input \"{}\" is not supported", node.input(k));
      }
      for (const int position : placingInputs) {
        if (!hasInput(node, position)) continue;
        placing.insert(inputNamed(graph, node.input(position)).name());
        node.set_input(position, "");
      }
    });
  }
  all.insert(placing.begin(), placing.end());
  all.erase("");
  checkUnread(graph, all, caches);

  eraseIf(*graph.mutable_input(), [&](const auto& it) { return placing.contains(it.name()); });
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    if (!managesItsCache(node)) continue;
    if (isPaged(node)) {
      *node.add_attribute() = onnx::MakeAttribute(plainCacheMark, int64_t{1});
    } else {
      eraseIf(*node.mutable_attribute(), [](const auto& it) { return it.name() == windowFlag; });
    }
  }
}

}  // namespace smalti::internal::importers
