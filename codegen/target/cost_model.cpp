#include "codegen/target/cost_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace smalti::internal::codegen {
namespace {

/// The time of things that overlap imperfectly: a little more than the longest.
double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

}  // namespace

const GpuRates h100Rates = {
    .warpgroupMma = 3804,
    .warpMma = 2057,
    .instructions = 4.303,
    .sharedBytes = 143.3,
    .fetchedBytes = 73.66,
    .epilogueBytes = 23.33,
    .exchangedBytes = 19.22,
    .fetchedBytesOfAll = 48.37,
    .memoryBytes = 18.8,
    .exponential = 0.3319,
    .copiedByte = 0.008806,
    .gather = 0.3003,
    .warpOfStep = 7.717,
    .warpOfTask = 28.1,
    .tmaLine = 0.4909,
    .launch = 1152,
    .block = 150.8,
    .task = 95.13,
    .exchange = 274.4,
    .clusterSync = 1019,
    .step = 157.9,
    .tmaStep = 362.2,
    .fetch = 1415,
    .stalls = 0.2152,
    .crowding = 0.1492,
    .serial = 0.1756,
};

double cyclesOf(const Work& work, int sms, const GpuRates& rates) {
  constexpr double schedulers = 4;
  // Clusters of more than two blocks leave some SMs of each group unused.
  const double tasks = std::ceil(work.tasks / (work.cluster > 2 ? std::ceil(sms / 1.1) : sms));
  const double together = std::clamp(tasks, 1.0, work.concurrency);
  const auto share = [&](double warps) { return std::max(schedulers / warps, 1.0); };
  const auto issuing = [&](double instructions, double warps) {
    return instructions / rates.instructions * share(warps) *
           (1 + rates.stalls / std::max(warps / schedulers, 1.0));
  };

  // What a step, and an epilogue, take of each unit.
  const double mma = work.warpgroupMma / rates.warpgroupMma + work.warpMma / rates.warpMma;
  const double instructions =
      (work.instructions + work.warps * rates.warpOfStep + work.exponentials * rates.exponential +
       work.copiedBytes * rates.copiedByte + work.gathers * rates.gather) *
      (1 + work.crowded * rates.crowding);
  const double shared = work.sharedBytes / rates.sharedBytes;
  const double fetch = work.fetchedBytes / rates.fetchedBytes, tma = work.tmaLines * rates.tmaLine;
  const double epilogueInstructions = work.epilogueInstructions + work.warps * rates.warpOfTask;
  const double exchange = work.exchangedBytes / rates.exchangedBytes;
  const double epilogueMemory = work.epilogueBytes / rates.epilogueBytes + exchange;

  const double steps = work.steps;
  // Nothing overlaps an exchange.
  const double busy =
      tasks *
      (overlapped({steps * mma, steps * shared, steps * tma, steps * fetch + epilogueMemory,
                   issuing(steps * instructions + epilogueInstructions, work.warps * together)}) +
       exchange + (exchange > 0 && work.cluster > 1 ? rates.clusterSync : 0));

  const double issue = issuing(instructions, work.warps);
  const double step = overlapped({mma * share(work.warps) + issue * rates.serial, issue, shared,
                                  fetch, tma, work.tmaLines > 0 ? rates.tmaStep : rates.step,
                                  work.ahead > 0 ? rates.fetch / work.ahead : 0});
  const double task = steps * step + issuing(epilogueInstructions, work.warps) + epilogueMemory +
                      rates.task + (work.persistent > 0 ? 0 : rates.block) +
                      (exchange > 0 ? rates.exchange : 0);
  // The consumers of a persistent block are staggered; other blocks go in waves.
  const double waves =
      work.persistent > 0 ? (tasks + together - 1) / together : std::ceil(tasks / together);

  const double cached = work.tasks * (steps * work.fetchedBytes + work.epilogueBytes);
  return rates.launch + overlapped({busy, waves * task, cached / sms / rates.fetchedBytesOfAll,
                                    work.kernelBytes / sms / rates.memoryBytes});
}

int64_t residentBlocks(const Target& target, int64_t threads, int64_t registersOfThread,
                       int64_t sharedBytes) {
  constexpr int64_t registersOfLane = 2048, mostThreads = 2048;
  return std::min({target.sharedBytes / std::max<int64_t>(sharedBytes, 1), mostThreads / threads,
                   registersOfLane * target.warpThreads / (threads * registersOfThread)});
}

std::string toString(const Work& work) {
  const auto fields = std::bit_cast<std::array<double, sizeof(Work) / sizeof(double)>>(work);
  return fmt::format("{:g}", fmt::join(fields, ","));
}

}  // namespace smalti::internal::codegen
