#include "tests/codegen/emulator/machine.h"

#include <algorithm>

namespace smalti::internal::emulator {
namespace {

constexpr int registerFile = 65536;

/// What the launch gives each thread; only setmaxnreg cares.
int initialRegisters(const HostKernel& kernel, int threads) {
  const int fitting = registerFile / (threads * kernel.fewestResidentBlocks.value_or(1));
  return kernel.mostRegisters.value_or(std::min(fitting, 255) / 8 * 8);
}

bool tryToEndMeeting(Warp& warp) {
  if (warp.arrived != warp.live) return false;
  warp.arrived = 0;
  ++warp.meetings;
  warp.meeting.wakeAll();
  return true;
}

}  // namespace

void Signal::wakeAll() {
  for (Thread* thread : sleepers) thread->warp->ready |= thread->laneBit();
  sleepers.clear();
}

void Mbarrier::complete(int arrivals, int64_t bytes) {
  constexpr int64_t mostBytes = (1 << 20) - 1;
  if (arrivals > pending) internalError("one arrival too many at {}", describe());
  pending -= arrivals;
  pendingBytes -= bytes;
  if (std::abs(pendingBytes) > mostBytes) internalError("too many bytes for {}", describe());
  if (pending > 0 || pendingBytes != 0) return;
  pending = expected;
  ++phase;
  wakeAll();
}

std::string Mbarrier::describe() const {
  return fmt::format(
      "the mbarrier at shared offset {} (phase {} lacks {} of {} arrivals and {} bytes)",
      address - SharedMemory::firstAddress, phase, pending, expected, pendingBytes);
}

Block::Block(Cluster& cluster, int64_t index)
    : cluster(cluster),
      index(index),
      rank(index % cluster.launch.cluster),
      liveThreads(cluster.launch.threads),
      shared(cluster.launch.sharedBytes),
      threads(liveThreads),
      warps(liveThreads / cluster.launch.warpThreads),
      warpgroups(liveThreads / warpgroupThreads) {
  const int lanes = cluster.launch.warpThreads;
  const uint64_t all = ~uint64_t{0} >> (widestWarp - lanes);
  for (int position = 0; position < std::ssize(threads); ++position) {
    threads[position] = {.block = this, .warp = &warps[position / lanes], .index = position};
  }
  for (int position = 0; position < std::ssize(warps); ++position) {
    warps[position] = {.threads = std::span(threads).subspan(position * lanes, lanes),
                       .live = all,
                       .ready = all,
                       .registers = initialRegisters(cluster.kernel, liveThreads)};
  }
}

Mbarrier& Block::mbarrierAt(uint32_t address) {
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end()) {
    internalError("block {} has not initialised an mbarrier at shared offset {}", index,
                  int64_t{address} - SharedMemory::firstAddress);
  }
  return found->second;
}

uint32_t Cluster::random(uint32_t count) {
  randomState = randomState * 6364136223846793005U + 1442695040888963407U;
  return (randomState >> 32) * count >> 32;
}

void Cluster::tryToEndBarrierRound() {
  if (barrier.arrived == 0 || barrier.arrived < liveThreads) return;
  barrier.arrived = 0;
  ++barrier.round;
  barrier.wakeAll();
}

SharedAddress clusterAddress(const Thread& thread, uint32_t address, int alignment) {
  const uint32_t rank = address >> rankShift;
  const uint32_t local = address - (rank << rankShift);
  std::deque<Block>& blocks = thread.cluster().blocks;
  if (rank >= blocks.size()) internalError("{:#x} is no shared address of this cluster", address);
  if (address & (alignment - 1)) {
    internalError("shared offset {} is not aligned to {} bytes",
                  int64_t{local} - SharedMemory::firstAddress, alignment);
  }
  Block& block = blocks[rank];
  if (block.liveThreads == 0) {
    internalError("touches the shared memory of block {}, which has exited", block.index);
  }
  return {block, local};
}

uint32_t ownAddress(const Thread& thread, uint32_t address, int alignment) {
  if (address >> rankShift != thread.block->rank) {
    internalError("{:#x} is no shared address of this block", address);
  }
  return clusterAddress(thread, address, alignment).local;
}

std::byte* globalBytes(const Thread& thread, uint64_t address, int64_t bytes, int alignment,
                       GlobalAccess access) {
  const Launch& launch = thread.cluster().launch;
  const auto offsetIn = [&](const GlobalBuffer& buffer) {
    return static_cast<int64_t>(address - reinterpret_cast<uintptr_t>(buffer.data));
  };
  const auto distanceTo = [&](const GlobalBuffer& buffer) {
    return std::max({-offsetIn(buffer), offsetIn(buffer) + bytes - buffer.bytes, int64_t{0}});
  };
  SMALTI_CHECK(!launch.buffers.empty());
  const GlobalBuffer* nearest = launch.buffers.data();
  for (const GlobalBuffer& buffer : launch.buffers) {
    if (distanceTo(buffer) < distanceTo(*nearest)) nearest = &buffer;
  }
  const auto fail = [&](std::string_view reason) {
    internalError("{} {} bytes at offset {} of buffer {}, which has {}: {}",
                  access == GlobalAccess::Write ? "writes" : "reads", bytes, offsetIn(*nearest),
                  nearest - launch.buffers.data(), nearest->bytes, reason);
  };
  if (distanceTo(*nearest) > 0) fail("out of bounds");
  if (address & (alignment - 1)) fail(fmt::format("not aligned to {} bytes", alignment));
  if (nearest->constant) {
    if (access == GlobalAccess::Write) fail("it is a constant");
  } else if (launch.dependent) {
    if (!thread.afterGridWait) fail("griddepcontrol.wait must come first");
    if (access == GlobalAccess::NonCoherentRead) {
      fail("a non-coherent load may move above griddepcontrol.wait");
    }
  }
  return reinterpret_cast<std::byte*>(address);
}

bool meetWarp(const Call& call) {
  Thread& thread = call.thread;
  Warp& warp = *thread.warp;
  if (warp.arrived != 0 && warp.meetingAt != &call.site) {
    const bool aligned = call.instruction().has(".aligned") || call.instruction().has("bar.sync") ||
                         call.instruction().has("bar.arrive") || call.instruction().has("amdgcn.");
    if (aligned || warp.meetingAt->instruction.opcode != call.instruction().opcode) {
      internalError("the warp has diverged: other lanes are at {}",
                    thread.cluster().kernel.describe(warp.meetingAt->position));
    }
  }
  warp.meetingAt = &call.site;
  warp.arrived |= thread.laneBit();
  warp.meeting.afterGridWait |= thread.afterGridWait;
  const int64_t meeting = warp.meetings;
  bool last = false;
  sleepUntil(
      warp.meeting, thread,
      [&] { return warp.meetings > meeting || (last = tryToEndMeeting(warp)); },
      [] { return "the rest of the warp"; });
  return last;
}

}  // namespace smalti::internal::emulator
