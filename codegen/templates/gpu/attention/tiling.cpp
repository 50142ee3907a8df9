// The tilings that attention may take, and what each asks of the GPU.

#include "codegen/templates/gpu/attention/tiling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/attention/running_softmax.h"
#include "codegen/tile/split_products.h"

namespace smalti::internal::codegen {
namespace {

/// The share of a thread's registers that tiles of `keys` scores need, among `groups` warpgroups,
/// with `more` for other things.
double registerLoad(int64_t features, int64_t keys, int groups, int64_t more) {
  const int64_t needed = keys * 3 / 4 + features / 2 + more;
  return static_cast<double>(needed) / (groups == 4 ? 80 : groups == 3 ? 160 : 224);
}

/// Of an element of the queries or the keys, which may be float8 codes beside 16-bit values.
int64_t keyBytesOf(const Stage& stage) {
  return std::min(bytesOf(std::get<Attention>(stage.anchor).keys.type()),
                  bytesOf(stage.operandType));
}

int64_t sharedBytesOf(const Problem& problem, const AttentionTiling& tiling) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const int64_t depth = tiling.padded(anchor.depth), features = tiling.padded(anchor.feature);
  const int64_t bytes = bytesOf(stage.operandType);
  if (tiling.split != Split::None) {
    const int64_t ofKeys = tiling.keys * (depth + features);
    return (tiling.queries * depth + ofKeys) * formatOf(tiling.split).bytes() +
           tiling.stages * ofKeys * bytes + 4096;
  }
  if (tiling.tensorFloatGroups) {
    return (tiling.queries * depth * queryStagesOf(tiling) +
            tiling.keys * (tiling.stages * (depth + features) + features)) *
               bytes +
           4096;
  }
  // Multiply-adds pad each row, and take the weights through shared memory too.
  const bool mma = usesMma(target, stage.operandType);
  const int64_t padding = mma ? 0 : bufferAlignment;
  const int64_t weights = mma ? 0 : tiling.keys * bytesOf(stage.result.type()) + padding;
  const int64_t headBytes = depth * keyBytesOf(stage);
  return tiling.queries * ((headBytes + padding) * queryStagesOf(tiling) + weights) +
         tiling.stages * tiling.keys * (headBytes + features * bytes + 2 * padding) +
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
  const double multiplyAdds =
      queries * keys *
      (AttentionTiling::multipliedDepth(anchor) + tiling.multipliedFeatures(anchor));
  Work work{.tasks = 1.0 * sharesOf(problem) * sizeOf(anchor.batch, sizes) *
                     divideUp(sizeOf({anchor.query}, sizes), tiling.queries),
            .warps = threads / 32.0,
            .persistent = 1.0 * tiling.persistent,
            .steps = steps,
            .ahead = aheadOf(tiling.stages, std::ceil(steps), tiling.persistent),
            // Those of each score, and of rescaling a row, which four threads share.
            .instructions = queries * (keys * (masked ? 8 : 5) + features + 100) / 32,
            .exponentials = queries * keys,
            .fetchedBytes = keys * (depth * keyBytesOf(stage) + features * bytes),
            .epilogueInstructions = queries * features * 3 / 32,
            .epilogueBytes = queries * (depth + features) * bytes};
  int64_t registers = 48;
  // A line that runs past the end of a head takes TMA about eight cycles on an H100.
  const auto linesOf = [&](const Expr& position) {
    const int64_t width = problem.stage.operandType == ElementType::Float32 ? 32 : 64,
                  padded = tiling.padded(position);
    return padded / std::gcd(padded, width) + (padded > lengthOf(position) ? 15 : 0);
  };
  if (tiling.split != Split::None) {
    const SplitFormat& format = formatOf(tiling.split);
    const double products = format.products.size(), made = keys * (depth + features);
    work.ahead = 0;  // A tile is split a step before it is used
    work.gathers = tiling.stages == 0 ? made / 4 : 0;
    work.warpgroupMma = multiplyAdds * products * 2;
    work.sharedBytes =
        queries * (depth + made / warpgroupM) * products * 2 + made * (2 * bytes + format.bytes());
    work.instructions += (queries * keys + made) * (format.instructions() + 2) / 32;
    work.tmaLines = keys * (linesOf(anchor.depth) + linesOf(anchor.feature));
    work.epilogueInstructions += queries * depth * (format.instructions() + 2) / 32;
    registers += 48 + keys + features;
    threads += 64 * tiling.stages;  // The producers
  } else if (tiling.tensorFloatGroups || usesWarpgroupMma(target, stage.operandType)) {
    work.crowded =
        registerLoad(tiling.multipliedFeatures(anchor), tiling.keys, tiling.warps / 4, 16) > 0.85;
    work.warpgroupMma = multiplyAdds * bytes - queries * keys * depth * (bytes - keyBytesOf(stage));
    work.sharedBytes = queries * (depth * keyBytesOf(stage) + work.fetchedBytes / warpgroupM);
    work.tmaLines = keys * (linesOf(anchor.depth) + linesOf(anchor.feature));
    if (tiling.tensorFloatGroups) {
      work.sharedBytes += 2 * keys * features * bytes;
      work.instructions += keys * (queries * 2 + features * 1.5) / 32;
    }
    registers += keys * (0.5 + bytes / 8) + features / 2;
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

/// Whether TMA can fetch all the operands.
bool isCopied(const Problem& problem) {
  const Stage& stage = problem.stage;
  const AttentionOperands operands(std::get<Attention>(stage.anchor));
  return problem.target.tma && isCopyable(stage, operands.queries) &&
         isCopyable(stage, operands.keys) && isCopyable(stage, operands.values);
}

std::vector<AttentionTiling> warpgroupTilings(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const bool copied = isCopied(problem);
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

/// For tf32, where TMA can fetch every operand, and so round it.
std::vector<AttentionTiling> tensorFloatTilings(const Problem& problem) {
  const auto& [stage, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(stage.anchor);
  if (stage.operandType != ElementType::Float32 || !target.hasWarpgroupTf32() || !isCopied(problem))
    return {};
  const int64_t length = roundUp(sizeOf({anchor.key}, sizes), 16);
  std::vector<AttentionTiling> found;
  for (const int64_t keys : {128, 96, 64, 32}) {
    for (const int groups : {1, 2}) {
      const AttentionTiling tiling{.queries = int64_t{groups} * warpgroupM,
                                   .keys = keys,
                                   .warps = groups * 4,
                                   .stages = 2,
                                   .tensorFloatGroups = true};
      if (keys < length + 32 && sharedBytesOf(problem, tiling) <= target.sharedBytes &&
          registerLoad(tiling.padded(anchor.feature), keys, groups,
                       keys / 4 + (isMasked(anchor) ? 48 : 32)) <= 1) {
        found.push_back(tiling);
      }
    }
  }
  return found;
}

/// The tensor cores truncate what they add up, so a tile has few keys.
std::vector<AttentionTiling> splitTilings(const Problem& problem, Split split) {
  const auto& anchor = std::get<Attention>(problem.stage.anchor);
  const int64_t length = roundUp(sizeOf({anchor.key}, problem.sizes), 16);
  std::vector<AttentionTiling> found;
  for (const int64_t keys : {64, 48, 32, 16}) {
    for (const int groups : {1, 2}) {
      AttentionTiling tiling{.queries = int64_t{groups} * warpgroupM,
                             .keys = keys,
                             .warps = groups * 4,
                             .tensorFloatGroups = true,
                             .split = split};
      // Two blocks of one warpgroup fit on an SM only without producers.
      tiling.stages = groups - 1;
      // A thread holds two sets of sums, and the weights whole and in pieces. Of its 240 registers,
      // addresses and the tile that it splits take 32.
      const int64_t registers = tiling.padded(anchor.feature) + keys + (isMasked(anchor) ? 16 : 0);
      if (keys <= length && registers <= 208 &&
          (groups - 1) * warpgroupM < sizeOf({anchor.query}, problem.sizes) &&
          sharedBytesOf(problem, tiling) <= problem.target.sharedBytes) {
        found.push_back(tiling);
      }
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

std::vector<Rated<AttentionTiling>> attentionTilingsOf(const Problem& problem, Split split) {
  std::vector<AttentionTiling> all;
  if (split != Split::None) {
    all = splitTilings(problem, split);
  } else if (usesWarpgroupMma(problem.target, problem.stage.operandType)) {
    all = warpgroupTilings(problem);
  } else {
    all = warpTilings(problem);
    std::ranges::copy(tensorFloatTilings(problem), std::back_inserter(all));
  }
  std::vector<Rated<AttentionTiling>> rated;
  for (const AttentionTiling& tiling : all) rated.push_back({tiling, workOf(problem, tiling)});
  return rated;
}

}  // namespace smalti::internal::codegen
