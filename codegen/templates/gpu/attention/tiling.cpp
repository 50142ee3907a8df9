// The tilings that attention may take, and what each asks of the GPU.

#include "codegen/templates/gpu/attention/tiling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/attention/running_softmax.h"

namespace smalti::internal::codegen {
namespace {

/// The share of a thread's registers that tiles of `keys` scores need, among `groups` warpgroups,
/// with `more` for other things.
double registerLoad(int64_t features, int64_t keys, int groups, int64_t more) {
  const int64_t needed = keys * 3 / 4 + features / 2 + more;
  return static_cast<double>(needed) / (groups == 4 ? 80 : groups == 3 ? 160 : 224);
}

int64_t sharedBytesOf(const Problem& problem, const AttentionTiling& tiling) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const int64_t depth = tiling.padded(anchor.depth), features = tiling.padded(anchor.feature);
  const int64_t bytes = bytesOf(stage.operandType);
  // Multiply-adds pad each row, and take the weights through shared memory too.
  const bool mma = usesMma(target, stage.operandType);
  const int64_t padding = mma ? 0 : bufferAlignment;
  const int64_t weights = mma ? 0 : tiling.keys * bytesOf(stage.result.type()) + padding;
  return tiling.queries * ((depth * bytes + padding) * queryStagesOf(tiling) + weights) +
         tiling.stages * tiling.keys * ((depth + features) * bytes + 2 * padding) +
         (usesWarpgroupMma(target, stage.operandType) ? 4096 : 512);
}

Work workOf(const Problem& problem, const AttentionTiling& tiling) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const double depth = tiling.padded(anchor.depth), features = tiling.padded(anchor.feature);
  const double bytes = bytesOf(stage.operandType), queries = tiling.queries, keys = tiling.keys;
  const int64_t length = divideUp(sizeOf({anchor.key}, sizes), sharesOf(problem));
  // A mask that varies with the query is taken to be causal.
  const double steps =
      hasUnevenTasks(problem) && sharesOf(problem) == 1
          ? (length + queries) / 2 / keys + (tiling.queries % tiling.keys == 0 ? 0 : 0.5)
          : divideUp(length, tiling.keys);
  const bool masked = isMasked(anchor) && !skipsKeys(problem);
  int64_t threads = int64_t{tiling.warps} * target.warpThreads;
  const double multiplyAdds = queries * keys * (depth + features);
  Work work{.tasks = 1.0 * sharesOf(problem) * sizeOf(anchor.batch, sizes) *
                     divideUp(sizeOf({anchor.query}, sizes), tiling.queries),
            .warps = threads / 32.0,
            .persistent = 1.0 * tiling.persistent,
            .steps = steps,
            .ahead = aheadOf(tiling.stages, std::ceil(steps), tiling.persistent),
            // Those of each score, and of rescaling a row, which four threads share.
            .instructions = queries * (keys * (masked ? 8 : 5) + features + 100) / 32,
            .exponentials = queries * keys,
            .fetchedBytes = keys * (depth + features) * bytes,
            .epilogueInstructions = queries * features * 3 / 32,
            .epilogueBytes = queries * (depth + features) * bytes};
  int64_t registers = 48;
  if (usesWarpgroupMma(target, stage.operandType)) {
    work.crowded = registerLoad(features, tiling.keys, tiling.warps / 4, 16) > 0.85;
    work.warpgroupMma = multiplyAdds * bytes;
    work.sharedBytes = queries * (depth * bytes + work.fetchedBytes / warpgroupM);
    const auto linesOf = [&](int64_t width) { return width / std::gcd(width, 64); };
    work.tmaLines = keys * (linesOf(depth) + linesOf(features));
    registers += keys * 0.75 + features / 2;
    threads += warpgroupThreads;  // The producers
  } else {
    const bool mma = usesMma(target, stage.operandType);
    work.warpMma = mma ? multiplyAdds * bytes : 0;
    work.sharedBytes = mma ? queries * depth * bytes + work.fetchedBytes * (tiling.warps + 1)
                           : multiplyAdds * bytes / 2;
    work.instructions += work.sharedBytes / 512 + (mma ? work.warpMma / 4096 : multiplyAdds / 32);
    work.copiedBytes = work.fetchedBytes;
    registers += queries * (keys * 1.75 + features) / threads;
  }
  work.concurrency =
      tiling.persistent
          ? tiling.consumers
          : std::max<int64_t>(
                residentBlocks(target, threads, registers, sharedBytesOf(problem, tiling)), 1);
  return work;
}

std::vector<AttentionTiling> warpgroupTilings(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const AttentionOperands operands(anchor);
  const bool copied = target.tma && isCopyable(stage, operands.queries) &&
                      isCopyable(stage, operands.keys) && isCopyable(stage, operands.values);
  const int64_t length = sizeOf({anchor.key}, sizes);

  // Lines of 32 bytes were up to 10% slower on an H100 than padding a head to lines of 64.
  const int64_t unit = lengthOf(anchor.depth) > 32 && lengthOf(anchor.feature) > 32 ? 32 : 16;

  const size_t loads = collect(anchor.score, Op::Load).size(), keyMasks = keyMasksOf(anchor).size();

  std::vector<AttentionTiling> found;
  const auto add = [&](AttentionTiling tiling) {
    tiling.unit = unit;
    const bool fits = sharedBytesOf(problem, tiling) <= problem.target.sharedBytes;
    // Staying resident gains nothing unless a block has several tasks.
    const int64_t tasks = sizeOf(anchor.batch, problem.sizes) *
                          divideUp(sizeOf({anchor.query}, problem.sizes), tiling.queries);
    if (fits && (!tiling.persistent || tasks > problem.target.processors)) found.push_back(tiling);
    return fits;
  };
  std::vector<int64_t> widths = {roundUp(length, 16)};
  for (const int64_t width : {128, 96, 64, 32}) {
    if (width < widths[0]) widths.push_back(width);
  }
  for (const int64_t keys : widths) {
    for (const int groups : {1, 2, 3, 4}) {
      const int64_t more = keyMasks == 0 ? (isMasked(anchor) ? 32 : 16)
                                         : keys / 4 + 20 + (loads > keyMasks ? keys / 2 : 0);
      // A second loop, for the plain tiles, makes three warpgroups spill.
      const int64_t ofRanges = skipsKeys(problem) && groups > 2 ? 48 : 0;
      if (registerLoad(roundUp(lengthOf(anchor.feature), unit), keys, groups, more + ofRanges) >
              1 ||
          keys > 256)
        continue;
      if (groups > 1 && !copied) continue;
      if (groups > 1 && keys >= length && sharesOf(problem) == 1 &&
          !add({64, keys, 4, groups * 2, true, groups})) {
        add({64, keys, 4, groups, true, groups});
      }
      if ((groups - 1) * 64 >= sizeOf({anchor.query}, sizes)) continue;
      const int stages = groups > 1 && keys < length ? 3 : 2;
      add({groups * 64, keys, groups * 4, keys >= length ? 1 : stages});
      // Resident blocks take tasks in turn, which evens out only short ones.
      if (groups > 1 && !(hasUnevenTasks(problem) && length > 2048))
        add({groups * 64, keys, groups * 4, stages, true});
    }
  }
  return found;
}

/// Where a block fetches its own tiles. Several blocks on an SM hide each other's softmax.
std::vector<AttentionTiling> warpTilings(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const bool matrix = usesMma(target, stage.operandType);
  const int64_t depth = roundUp(lengthOf(anchor.depth), 16),
                features = roundUp(lengthOf(anchor.feature), 16);
  const int64_t length = roundUp(sizeOf({anchor.key}, sizes), 16);
  const int64_t bytes = bytesOf(stage.operandType), sumBytes = bytesOf(stage.result.type());

  // Key ranges beside asynchronous copies need more registers: tiles of 144 spill.
  const bool crowded = skipsKeys(problem) && target.asynchronousCopies;
  const int64_t registers = crowded ? 140 : isMasked(anchor) ? 160 : 180;

  const auto fits = [&](const AttentionTiling& tiling) {
    const int64_t tile = tiling.keys * (depth + features) * bytes;
    const int64_t scores = tiling.keys * (tiling.keys < length ? 7 : 5) / 4;
    const int64_t held = tiling.queries * (scores + features) * sumBytes +
                         (target.asynchronousCopies ? 0 : 2 * tile);
    return sharedBytesOf(problem, tiling) <= target.sharedBytes &&
           held / 4 / (tiling.warps * target.warpThreads) <= registers;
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
  return found;
}

}  // namespace

int64_t sharesOf(const Problem& problem) {
  return sizeOf(softmax::shareAxesOf(problem.stage), problem.sizes);
}

bool skipsKeys(const Problem& problem) {
  const auto& anchor = std::get<Attention>(problem.stage.anchor);
  return anchor.ranges && sizeOf({anchor.key}, problem.sizes) > 256;
}

bool hasUnevenTasks(const Problem& problem) {
  const auto& anchor = std::get<Attention>(problem.stage.anchor);
  return skipsKeys(problem) && contains(anchor.ranges->end, anchor.query);
}

std::vector<Rated<AttentionTiling>> attentionTilingsOf(const Problem& problem) {
  const bool groups = usesWarpgroupMma(problem.target, problem.stage.operandType);
  std::vector<Rated<AttentionTiling>> rated;
  for (const AttentionTiling& tiling : groups ? warpgroupTilings(problem) : warpTilings(problem))
    rated.push_back({tiling, workOf(problem, tiling)});
  return rated;
}

}  // namespace smalti::internal::codegen
