// The tilings that attention may take, and the models that rank them.

#include "codegen/templates/gpu/attention/tiling.h"

#include <algorithm>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/attention/running_softmax.h"

namespace smalti::internal::codegen {
namespace {

/// The share of a thread's registers that tiles of `keys` scores need, among `groups` warpgroups.
double registerLoad(const Attention& anchor, int64_t keys, int groups) {
  const int64_t needed = keys * 3 / 4 + paddedExtent(anchor.feature) / 2 +
                         (masksOnlyKeys(anchor) ? keys / 4 + 20
                          : isMasked(anchor)    ? 32
                                                : 16);
  return static_cast<double>(needed) / (groups == 4 ? 80 : groups == 3 ? 160 : 224);
}

/// In clock cycles, for the busiest SM. The constants are fitted to timings on an H100.
double estimate(const Problem& problem, const AttentionTiling& tiling) {
  const auto& anchor = std::get<Attention>(problem.stage.anchor);
  const int64_t tasks = sizeOf(anchor.batch, problem.sizes) *
                        divideUp(sizeOf({anchor.query}, problem.sizes), tiling.queries);
  const int64_t steps = divideUp(sizeOf({anchor.key}, problem.sizes), tiling.keys);
  const int64_t rounds = divideUp(tasks, problem.target.processors);
  // A warpgroup alone leaves units idle at every wait; others fill the gaps.
  const int groups = tiling.warps / 4;
  const double together = groups * std::min<double>(rounds, tiling.consumers);
  const double crowding = registerLoad(anchor, tiling.keys, groups) > 0.85 ? 1.05 : 1;
  const double tile =
      (tiling.keys + (isMasked(anchor) ? 32 : 12)) * groups * (5 + 5.5 / together) * crowding;
  constexpr double start = 5000;
  return rounds * (steps * tile + (tiling.persistent ? 300 * groups : start)) +
         (tiling.persistent ? start : 0);
}

std::vector<AttentionTiling> warpgroupTilings(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const AttentionOperands operands(anchor);
  const bool copied = target.tma &&
                      isCopyable(stage, operands.queries) && isCopyable(stage, operands.keys) &&
                      isCopyable(stage, operands.values);
  const int64_t depth = paddedExtent(anchor.depth), features = paddedExtent(anchor.feature);
  const int64_t length = sizeOf({anchor.key}, sizes);

  std::vector<AttentionTiling> found;
  const auto add = [&](const AttentionTiling& tiling) {
    const int64_t elements = tiling.queries * depth * queryStagesOf(tiling) +
                             tiling.stages * tiling.keys * (depth + features);
    const bool fits = 2 * elements + 4096 <= problem.target.sharedBytes;
    if (fits) found.push_back(tiling);
    return fits;
  };
  std::vector<int64_t> widths = {roundUp(length, 16)};
  for (const int64_t width : {128, 96, 64, 32}) {
    if (width < widths[0]) widths.push_back(width);
  }
  for (const int64_t keys : widths) {
    for (const int groups : {1, 2, 3, 4}) {
      if (registerLoad(anchor, keys, groups) > 1 || keys > 256) continue;
      if (groups > 1 && !copied) continue;
      if (groups > 1 && keys >= length && !add({64, keys, 4, groups * 2, true, groups})) {
        add({64, keys, 4, groups, true, groups});
      }
      if ((groups - 1) * 64 >= sizeOf({anchor.query}, sizes)) continue;
      const int stages = groups > 1 && keys < length ? 3 : 2;
      add({groups * 64, keys, groups * 4, keys >= length ? 1 : stages});
      if (groups > 1) add({groups * 64, keys, groups * 4, stages, true});
    }
  }
  std::stable_sort(found.begin(), found.end(),
                   [&](const AttentionTiling& left, const AttentionTiling& right) {
                     return estimate(problem, left) < estimate(problem, right);
                   });
  found.resize(std::min(found.size(), shortList));
  return found;
}

/// Where a block fetches its own tiles. Several blocks on an SM hide each other's softmax.
std::vector<AttentionTiling> warpTilings(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const bool matrix = usesMma(target, stage.operandType);
  const int64_t depth = paddedExtent(anchor.depth), features = paddedExtent(anchor.feature);
  const int64_t length = roundUp(sizeOf({anchor.key}, sizes), 16);
  const int64_t bytes = bytesOf(stage.operandType), sumBytes = bytesOf(stage.result.type());

  const int64_t registers = isMasked(anchor) ? 160 : 180;

  const auto fits = [&](const AttentionTiling& tiling) {
    const int64_t padding = matrix ? 0 : bufferAlignment;
    const int64_t tile = tiling.keys * ((depth + features) * bytes + 2 * padding);
    const int64_t weights = matrix ? 0 : tiling.queries * (tiling.keys * sumBytes + padding);
    const int64_t shared =
        tiling.queries * (depth * bytes + padding) + tiling.stages * tile + weights + 512;
    const int64_t scores = tiling.keys * (tiling.keys < length ? 7 : 5) / 4;
    const int64_t held = tiling.queries * (scores + features) * sumBytes +
                         (target.asynchronousCopies ? 0 : 2 * tile);
    return shared <= target.sharedBytes &&
           held / 4 / (tiling.warps * target.warpThreads) <= registers;
  };
  // In multiply-adds of the busiest warp. Taller tiles load the keys less often for each query.
  const auto cost = [&](const AttentionTiling& tiling) {
    const int64_t tasks =
        sizeOf(anchor.batch, sizes) * divideUp(sizeOf({anchor.query}, sizes), tiling.queries);
    const int64_t steps = divideUp(length, tiling.keys);
    const double together = divideUp(tasks, target.processors) * tiling.warps / 4.0;
    const double rows = 1.0 * tiling.queries / tiling.warps + 4 + 8.0 / tiling.warps;
    return (together + 1) * rows * (steps * (tiling.keys + 16) + 64);
  };

  const auto warpsOf = [&](int threads) { return threads / problem.target.warpThreads; };
  const std::vector<AttentionTiling> shapes =
      matrix ? std::vector<AttentionTiling>{{128, 64, 4}, {128, 48, 4}, {128, 32, 4}, {64, 256, 4},
                                            {64, 128, 4}, {64, 64, 4},  {64, 32, 4},  {32, 256, 2},
                                            {32, 64, 2},  {16, 32, 1}}
             : std::vector<AttentionTiling>{{64, 64, warpsOf(256)}, {32, 32, warpsOf(128)}};
  std::vector<AttentionTiling> found;
  for (AttentionTiling tiling : shapes) {
    tiling.keys = std::min(tiling.keys, length);
    tiling.stages = tiling.keys < length ? 2 : 1;
    if (!fits(tiling)) tiling.stages = 1;
    const auto isSame = [&](const AttentionTiling& other) {
      return other.queries == tiling.queries && other.keys == tiling.keys;
    };
    if (fits(tiling) && std::none_of(found.begin(), found.end(), isSame)) found.push_back(tiling);
  }
  if (found.empty()) found.push_back({16, 16, matrix ? 1 : warpsOf(128)});
  std::stable_sort(found.begin(), found.end(),
                   [&](const AttentionTiling& left, const AttentionTiling& right) {
                     return cost(left) < cost(right);
                   });
  return found;
}

}  // namespace

std::vector<AttentionTiling> attentionTilingsOf(const Problem& problem) {
  return usesWarpgroupMma(problem.target, problem.stage.operandType) ? warpgroupTilings(problem)
                                                                   : warpTilings(problem);
}

}  // namespace smalti::internal::codegen
