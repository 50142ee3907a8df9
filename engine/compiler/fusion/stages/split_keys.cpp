// How attention with few queries, as in a decode step, is divided into tasks.

#include "engine/compiler/fusion/stages/stages.h"

#include <algorithm>

#include "codegen/templates/common/decode_attention.h"
#include "codegen/templates/common/paged_attention.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// Apart from the ids that any stage uses.
constexpr int firstNewId = 700;
constexpr int64_t mostShares = 16;
constexpr int64_t fewestKeysInShare = 128;

Attention* decodeAttentionIn(Stage& stage) {
  auto* attention = std::get_if<Attention>(&stage.anchor);
  return attention && codegen::isDecodeAttention(*attention) ? attention : nullptr;
}

void groupHeads(Stage& stage) {
  const Attention before = *decodeAttentionIn(stage);
  for (const Expr& head : before.batch) {
    const int64_t heads = head.extent().integer().value_or(0);
    for (int64_t members = std::min(heads - 1, largestHeadGroup); members > 1; --members) {
      if (heads % members != 0) continue;
      const Exprs parts{axis(firstNewId, heads / members), axis(firstNewId + 1, members)};
      const auto split = [&](const Expr& expr) { return substitute(expr, {head}, {flat(parts)}); };
      if (contains(split(before.keys), parts[1]) || contains(split(before.values), parts[1]))
        continue;
      forEachExpression(stage, [&](Expr& expr) { expr = split(expr); });
      for (Exprs* axes : {&stage.axes, &decodeAttentionIn(stage)->batch})
        axes->insert(axes->erase(std::ranges::find(*axes, head)), parts.begin(), parts.end());
      return;
    }
  }
}

int64_t sharesFor(const Attention& attention, const Target& target, Regime& regime) {
  const Expr tasks = countOf(taskAxesOf(attention));
  // Two blocks of a GPU's paged attention fit on an SM, and a bucket is often half empty.
  const int64_t each = target.isGpu() && lastKeyOf(attention).defined() ? 2 : 1;
  const int64_t places = target.processors * each;
  if (tasks.integer() == 0 || regime.reaches(tasks, places / 2 + 1)) return 1;
  const int64_t shares = std::min({places * each / regime.magnitudeOf(tasks), mostShares,
                                   attention.key.extent().bounds().high / fewestKeysInShare});
  if (shares < 2) return 1;
  return shares + (cachedKeysOf(attention) != attention.key.extent() ? 1 : 0);
}

/// The same for the GPU's tiles of queries.
int64_t sharesOfTiles(const Attention& attention, const Target& target, Regime& regime) {
  constexpr int64_t tileRows = 64, fewestShares = 3, fewestKeys = 256;
  const Expr &queries = attention.query.extent(), &keys = attention.key.extent();
  const Expr tasks = countOf(attention.batch) * ceilDivide(queries, tileRows);
  // Self-attention, with as many queries as keys, fails the first test at any length.
  if (!target.isGpu() || !regime.reaches(keys - 2 * queries, 4 * fewestKeys) ||
      regime.reaches(tasks, target.processors / fewestShares + 1)) {
    return 1;
  }
  return std::clamp<int64_t>(target.processors / std::max<int64_t>(regime.magnitudeOf(tasks), 1), 1,
                             std::min(regime.magnitudeOf(keys) / fewestKeys, mostShares));
}

/// Divides an Attention's keys among `shares` tasks, and gives the stage that combines them.
Stage divideKeys(Graph& graph, Stage& stage, const std::vector<std::string>& origins,
                 int64_t shares) {
  const Attention anchor = std::get<Attention>(stage.anchor);
  const ElementType type = stage.result.type();
  const Exprs rows = joined({anchor.batch, varying({anchor.query})});
  const Exprs axes = joined({rows, {anchor.feature}});
  const Expr share = axis(firstNewId + 2, shares);
  const softmax::Sums variables = softmax::sumsOfShare(type);

  std::vector<Output> finished;
  std::erase_if(stage.outputs, [&](const Output& output) {
    if (contains(output.value, stage.result)) finished.push_back(output);
    return contains(output.value, stage.result);
  });
  // Gives the Load of a share's value.
  const auto store = [&](const Expr& variable, const Exprs& over) {
    const Exprs all = joined({{share}, over});
    const ValueId id = graph.add({type, {countOf(all)}, Map{zeroOf(type)}, origins});
    const int buffer = std::ssize(stage.buffers);
    stage.buffers.push_back({id, type, countOf(all)});
    stage.outputs.push_back({buffer, flat(all), variable});
    return load(buffer, type, {flat(all)});
  };
  const Expr largests = store(variables.largest, rows);
  const Expr totals = store(variables.total, rows), mixeds = store(variables.mixed, axes);
  stage.axes.push_back(share);

  const auto of = [&](const Expr& read, int64_t which) {
    return substitute(read, {share}, {which});
  };
  std::vector<softmax::Sums> parts;
  for (int64_t which = 0; which < shares; ++which)
    parts.push_back({of(largests, which), of(totals, which), of(mixeds, which)});
  const softmax::Sums all = softmax::merge(anchor, parts);
  const Expr result = all.mixed * softmax::finalFactorOf(anchor, all.total);
  for (Output& output : finished) output.value = substitute(output.value, {stage.result}, {result});
  return {.buffers = stage.buffers, .axes = varying(axes), .outputs = std::move(finished)};
}

}  // namespace

void groupQueryHeads(FusedModel& model) {
  for (Kernel& kernel : model.kernels) {
    if (decodeAttentionIn(kernel.stages[0])) groupHeads(kernel.stages[0]);
  }
}

void splitKeys(FusedModel& model, const Target& target) {
  std::vector<Kernel> kernels;
  for (Kernel& kernel : model.kernels) {
    const auto stage = std::ranges::find_if(kernel.stages, &Stage::is<Attention>);
    int64_t shares = 1;
    if (stage != kernel.stages.end()) {
      const auto& attention = std::get<Attention>(stage->anchor);
      shares = codegen::isDecodeAttention(attention)
                   ? sharesFor(attention, target, model.regime)
                   : sharesOfTiles(attention, target, model.regime);
    }
    if (shares == 1) {
      kernels.push_back(std::move(kernel));
      continue;
    }
    const Stage combining = divideKeys(model.graph, *stage, kernel.origins, shares);
    kernels.push_back(kernelOf(std::move(kernel.stages), kernel.origins));
    kernels.push_back(kernelOf({combining}, kernel.origins));
  }
  model.kernels = std::move(kernels);
}

}  // namespace smalti::internal::engine
