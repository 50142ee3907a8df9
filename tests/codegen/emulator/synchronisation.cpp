// Shuffles, barriers, mbarriers and the register pool, after "Parallel Synchronization and
// Communication Instructions" in the PTX manual.

#include <bit>

#include "tests/codegen/emulator/machine.h"

namespace smalti::internal::emulator {
namespace {

void requireWholeWarp(const Call& call, const Operand& mask) {
  if (call.integer(mask) != -1) internalError("only whole warps are modelled as member masks");
}

void synchroniseWarp(const Call& call) {
  requireWholeWarp(call, call[0]);
  meetWarp(call);
}

void elect(const Call& call) {
  requireWholeWarp(call, call[1]);
  // The hardware promises only to pick the same lane each time, but kernels rely on the first.
  const int leader = std::countr_zero(call.thread.warp->live);
  meetWarp(call);
  call.set(call[0][0], leader);
  call.set(call[0][1], call.thread.lane() == leader);
}

void readLane(const Call& call, const Operand& value, int source) {
  Warp& warp = *call.thread.warp;
  if (warp.threads[source].exited()) internalError("reads lane {}, which has exited", source);
  auto& values = warp.exchanged[warp.meetings % 2];
  values[call.thread.lane()] = call.integer(value);
  meetWarp(call);
  call.set(call[0], values[source]);
}

/// Its first operand is four times the lane to read.
void permuteBackward(const Call& call) {
  readLane(call, call[2], call.word(call[1]) / 4 % call.thread.warp->threads.size());
}

template <bool Butterfly>
void shuffle(const Call& call) {
  requireWholeWarp(call, call[4]);
  if (call.integer(call[3]) != warpThreads - 1) internalError("segments are not modelled");
  const int lane = Butterfly ? call.thread.lane() : 0;
  readLane(call, call[1], (lane ^ call.integer(call[2])) & (warpThreads - 1));
}

void arriveAsWarp(const Thread& thread, NamedBarrier& barrier, int id, int threads) {
  const int lanes = std::ssize(thread.warp->threads);
  if (threads <= 0 || threads % lanes != 0) {
    internalError("a barrier cannot count {} threads", threads);
  }
  if (barrier.warps != 0 && barrier.expectedThreads != threads) {
    internalError("counts {} threads at barrier {}, where another warp counted {}", threads, id,
                  barrier.expectedThreads);
  }
  const uint32_t warp = 1U << thread.index / lanes;
  if (barrier.warps & warp) internalError("arrives twice in one round of barrier {}", id);
  thread.warp->barrierRound = barrier.round;
  barrier.expectedThreads = threads;
  barrier.warps |= warp;
  barrier.afterGridWait |= thread.afterGridWait;
  if (std::popcount(barrier.warps) * lanes < threads) return;
  barrier.warps = 0;
  ++barrier.round;
  barrier.wakeAll();
}

template <bool Waits>
void namedBarrier(const Call& call) {
  Thread& thread = call.thread;
  Block& block = *thread.block;
  const uint32_t id = call.operandCount() > 0 ? call.integer(call[0]) : 0;
  if (id >= block.namedBarriers.size()) internalError("there is no barrier {}", id);
  NamedBarrier& barrier = block.namedBarriers[id];
  const int threads = call.operandCount() > 1 ? call.integer(call[1]) : std::ssize(block.threads);
  if (meetWarp(call)) arriveAsWarp(thread, barrier, id, threads);
  if (!Waits) return;
  sleepUntil(
      barrier, thread, [&] { return barrier.round > thread.warp->barrierRound; },
      [&] {
        return fmt::format("barrier {} ({} of {} threads have arrived)", id,
                           std::popcount(barrier.warps) * thread.warp->threads.size(), threads);
      });
}

void arriveInCluster(const Call& call) {
  meetWarp(call);
  Thread& thread = call.thread;
  ClusterBarrier& barrier = thread.cluster().barrier;
  if (thread.clusterRound) internalError("arrives twice at the cluster's barrier without waiting");
  thread.clusterRound = barrier.round;
  barrier.afterGridWait |= thread.afterGridWait;
  ++barrier.arrived;
  thread.cluster().tryToEndBarrierRound();
}

void waitForCluster(const Call& call) {
  Thread& thread = call.thread;
  ClusterBarrier& barrier = thread.cluster().barrier;
  if (!thread.clusterRound) internalError("waits at the cluster's barrier without arriving");
  meetWarp(call);
  sleepUntil(
      barrier, thread, [&] { return barrier.round > *thread.clusterRound; },
      [&] {
        return fmt::format("the cluster's barrier ({} of {} threads have arrived)", barrier.arrived,
                           thread.cluster().liveThreads);
      });
  thread.clusterRound.reset();
}

Mbarrier& mbarrierOf(const Call& call, const Operand& operand) {
  const uint32_t address = call.integer(operand[0]);
  if (call.instruction().has("shared::cluster")) {
    const auto [block, local] = clusterAddress(call.thread, address, 8);
    return block.mbarrierAt(local);
  }
  return call.thread.block->mbarrierAt(ownAddress(call.thread, address, 8));
}

void initialiseMbarrier(const Call& call) {
  const uint32_t address = ownAddress(call.thread, call.integer(call[0][0]), 8);
  const int count = call.integer(call[1]);
  if (count < 1 || count >= 1 << 20) internalError("an mbarrier cannot count {} arrivals", count);
  call.thread.block->shared.reserveBarrier(address);
  call.thread.block->mbarriers[address] = {{}, address, count, count};
}

void arriveAtMbarrier(const Call& call) {
  Mbarrier& barrier = mbarrierOf(call, call[1]);
  barrier.afterGridWait |= call.thread.afterGridWait;
  if (call.instruction().has(".expect_tx")) {
    barrier.complete(1, -call.integer(call[2]));
  } else {
    barrier.complete(call.operandCount() > 2 ? call.integer(call[2]) : 1, 0);
  }
}

void tryToWaitForMbarrier(const Call& call) {
  Mbarrier& barrier = mbarrierOf(call, call[1]);
  const uint32_t parity = call.integer(call[2]);
  if (parity > 1) internalError("{} is no parity", parity);
  const auto done = [&] { return barrier.phase % 2 != parity; };
  // The hardware may give up at any time, so the kernel needs its loop.
  const bool givesUp = !done() && call.thread.cluster().random(8) == 0;
  call.set(call[0], !givesUp);
  if (givesUp) return;
  sleepUntil(barrier, call.thread, done,
             [&] { return fmt::format("parity {} of {}", parity, barrier.describe()); });
}

void setRegisters(const Call& call) {
  Thread& thread = call.thread;
  Block& block = *thread.block;
  const int wanted = call.integer(call[0]);
  if (wanted < 24 || wanted > 256 || wanted % 8 != 0) {
    internalError("a thread cannot have {} registers", wanted);
  }
  if (thread.index / warpgroupThreads >= block.warpgroups.size()) {
    internalError("setmaxnreg needs a whole warpgroup");
  }
  if (meetWarp(call)) {
    const int growth = (wanted - thread.warp->registers) * warpThreads;
    if (call.instruction().has(".inc") ? growth < 0 : growth > 0) {
      internalError("the thread has {} registers already", thread.warp->registers);
    }
    sleepUntil(
        block.registersFreed, thread, [&] { return block.spareRegisters >= growth; },
        [&] {
          return fmt::format("{} registers (the block has {} spare)", growth, block.spareRegisters);
        });
    block.spareRegisters -= growth;
    thread.warp->registers = wanted;
    block.registersFreed.wakeAll();
  }
  meetWarp(call);
}

constexpr Model models[] = {
    {"bar.warp.sync", synchroniseWarp},
    {"elect.sync", elect},
    {"shfl.sync.bfly.b32", shuffle<true>},
    {"shfl.sync.idx.b32", shuffle<false>},
    {"bar.sync", namedBarrier<true>},
    {"bar.arrive", namedBarrier<false>},
    {"barrier.cluster.arrive", arriveInCluster},
    {"barrier.cluster.wait", waitForCluster},
    {"mbarrier.init", initialiseMbarrier},
    {"mbarrier.arrive", arriveAtMbarrier},
    {"mbarrier.try_wait.parity", tryToWaitForMbarrier},
    {"setmaxnreg", setRegisters},
    {"amdgcn.s.barrier", namedBarrier<true>},
    {"amdgcn.ds.bpermute", permuteBackward},
    {"amdgcn.readfirstlane", [](const Call& call) { readLane(call, call[1], 0); }},
};

}  // namespace

std::span<const Model> synchronisationModels() { return models; }

}  // namespace smalti::internal::emulator
