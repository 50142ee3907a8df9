#include "codegen/templates/gpu/recurrence/schedule.h"

#include <bit>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/access.h"

namespace smalti::internal::codegen {
namespace {

using Schedule = RecurrenceSchedule;

constexpr int fewestStages = 3;

/// The shared memory that the vectors and the other locals leave for weights.
int64_t roomOf(const Problem& problem, const Recurrence& recurrence, const Schedule& schedule) {
  const auto& [stage, target, sizes] = problem;
  int64_t room =
      target.sharedBytes - 4096 -
      std::ssize(recurrence.matmuls) * schedule.vectorElements() * bytesOf(stage.operandType);
  int array = 0;
  for (const Routine::Array& local : std::get<RoutineCall>(stage.anchor).routine().locals) {
    if (!recurrence.isVector(++array) && schedule.turns > 1)
      room -= schedule.turns * schedule.rows * schedule.sequences * bytesOf(local.type);
  }
  return room;
}

/// Shares tiles of `rows` points among the blocks of one cluster, in the fewest turns.
Schedule inTilesOf(int64_t rows, const Target& target, const Recurrence& recurrence,
                   int64_t sequences) {
  const int64_t tiles = divideUp(recurrence.points, rows);
  const int64_t turns = divideUp(tiles, target.largestCluster);
  return {sequences, static_cast<int>(divideUp(tiles, turns)), turns, rows};
}

/// On the fewest blocks whose registers hold the weights, or else on as many as there may be.
std::optional<Schedule> inLanes(const Problem& problem, const Recurrence& recurrence,
                                int64_t sequences) {
  // With so many a thread may have 255 registers, and this many of them can hold weights and sums.
  constexpr int64_t threads = 256, registers = 168, registersAhead = 64;
  const auto& [stage, target, sizes] = problem;
  if (target.shuffledLanes() < 32) return std::nullopt;
  const int64_t points = recurrence.points, ofChunk = recurrence.folds * Schedule::Lanes::run;
  const auto chunksWith = [&](int64_t rows) {
    return divideUp(points, threads / rows * Schedule::Lanes::run);
  };
  // Each sequence has its sums, and a run of its vector.
  const auto spareWith = [&](int64_t count) {
    return registers - count * (recurrence.folds + Schedule::Lanes::run);
  };
  int64_t rows = std::clamp<int64_t>(std::bit_ceil<uint64_t>(points), 16, threads);
  while (rows > 16 && divideUp(points, rows / 2) <= target.largestCluster &&
         chunksWith(rows) * ofChunk > spareWith(1)) {
    rows /= 2;
  }
  Schedule schedule = inTilesOf(rows, target, recurrence, sequences);
  schedule.warps = static_cast<int>(threads / target.warpThreads);
  schedule.lanes = Schedule::Lanes{threads / rows};
  const int64_t room = roomOf(problem, recurrence, schedule);
  if (room < 0) return std::nullopt;

  Schedule::Lanes& lanes = *schedule.lanes;
  const int64_t chunks = chunksWith(rows), turns = schedule.turns;
  const int64_t keepable = turns > 1 ? 0 : room / (ofChunk * threads * bytesOf(stage.operandType));
  lanes.held = turns > 1 ? 0 : std::min(chunks, spareWith(sequences) / ofChunk);
  // An MMA unit for 16 bits loses only to one sequence whose weights are all in registers: on an
  // H100 that takes half as long, at 32 units and at 256.
  if (bytesOf(stage.operandType) == 2 && usesMma(target, stage.operandType) &&
      (lanes.held < chunks || sequences > 1))
    return std::nullopt;
  if (lanes.held + keepable < chunks) {
    lanes.ahead = registersAhead / ofChunk;
    lanes.held = std::max<int64_t>(lanes.held - lanes.ahead, 0);
    lanes.streamed = roundUp(chunks - lanes.held - keepable, lanes.ahead);
  }
  lanes.kept = std::max<int64_t>(chunks - lanes.held - lanes.streamed, 0);
  return schedule;
}

/// Nothing if the locals leave too little shared memory.
std::optional<Schedule> pipelined(const Problem& problem, const Recurrence& recurrence,
                                  int64_t sequences) {
  const auto& [stage, target, sizes] = problem;
  Schedule schedule = inTilesOf(Schedule().rows, target, recurrence, sequences);
  const int64_t turns = schedule.turns;

  const int64_t bytes = bytesOf(stage.operandType), phases = std::ssize(recurrence.matmuls);
  const int64_t room = roomOf(problem, recurrence, schedule);
  const int64_t line = 128 / bytes;
  // A row may be padded. Without copies of its own, a tile passes through registers.
  const auto bytesOfRows = [&](int64_t rows) {
    return rows * (schedule.tileK * bytes + bufferAlignment);
  };
  const int64_t deepest = line * (!target.asynchronousCopies           ? 2
                                  : usesMma(target, stage.operandType) ? 8
                                                                       : 4);
  for (int64_t chunks = divideUp(recurrence.points, deepest); schedule.tileK != line; ++chunks) {
    schedule.tileK = roundUp(divideUp(recurrence.points, chunks), line);
    const int64_t vectors = bytesOfRows(sequences * phases * (chunks > 1 ? 2 : 1));
    const int64_t fitting = (room - vectors) / bytesOfRows(schedule.rows);
    if (turns * chunks == 1 && fitting >= recurrence.folds) {
      schedule.kept = recurrence.folds;
      schedule.stages = 0;
      return schedule;
    }
    // Without TMA, threads hold the addresses of the weights beside the next chunk of the vectors.
    if (!target.tma && chunks > 1 && schedule.tileK > line) continue;
    schedule.stages = static_cast<int>(std::min<int64_t>(fitting / phases, 8));
    // The L2 cache gives a cluster only a quarter of the weights that it could multiply, so it is
    // worth cutting them into tiles of which some can stay.
    const int keepable = turns == 1 && phases == 1 && target.tma ? recurrence.folds - 1 : 0;
    if (schedule.stages < (schedule.tileK == line ? 2 : fewestStages + (keepable + 1) / 2))
      continue;
    schedule.kept = std::clamp(schedule.stages - fewestStages, 0, keepable);
    schedule.stages -= static_cast<int>(schedule.kept);
    return schedule;
  }
  return std::nullopt;
}

int64_t fewestSequences(const Stage& stage, const Target& target) {
  if (usesWarpgroupMma(target, stage.operandType)) return 8;
  const MmaInstruction* instruction = mmaInstructionOf(target, stage.operandType);
  return instruction ? instruction->lines : 16;
}

}  // namespace

bool canSchedule(const Stage& stage, const Target& target, const Recurrence& recurrence) {
  return pipelined({stage, target}, recurrence, fewestSequences(stage, target)) ||
         inLanes({stage, target}, recurrence, 1);
}

/// Fewer sequences make a step shorter, until the tasks are so many that they wait for SMs, or for
/// the L2 cache to give them all their weights.
std::vector<Schedule> schedulesOf(const Problem& problem, const Recurrence& recurrence) {
  const auto& [stage, target, sizes] = problem;
  const Exprs& tasks = std::get<RoutineCall>(stage.anchor).routine().tasks;
  const int64_t batch = sizeOf({tasks.back()}, sizes),
                matrices = sizeOf({tasks.begin(), tasks.end() - 1}, sizes);
  std::vector<Schedule> roomy, crowded;
  const auto addAll = [&](const auto& scheduleFor, int64_t fewest, int64_t most) {
    for (int64_t sequences = fewest; sequences <= most; sequences *= 2) {
      const auto it = scheduleFor(problem, recurrence, sequences);
      if (!it) break;
      const bool streams = it->lanes ? it->lanes->streamed > 0 : it->stages > 0;
      const int64_t blocks = matrices * divideUp(batch, sequences) * it->cluster;
      // Clusters of more than two blocks leave some SMs of each group unused.
      const double share = streams ? 0.5 : it->cluster > 2 ? 0.9 : 1;
      (blocks <= problem.target.processors * share ? roomy : crowded).push_back(*it);
      if (sequences >= batch) break;
    }
  };
  addAll(inLanes, 1, 8);
  // Without an MMA unit, Dots are several times as slow.
  if ((roomy.empty() && crowded.empty()) || usesMma(target, stage.operandType))
    addAll(pipelined, fewestSequences(stage, target), 32);
  roomy.insert(roomy.end(), crowded.rbegin(), crowded.rend());
  return roomy;
}

}  // namespace smalti::internal::codegen
