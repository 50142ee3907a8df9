#pragma once

// The state of one cluster while it runs, and what the models of the instructions share.

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <span>

#include "ops/support/error.h"
#include "tests/codegen/emulator/emulator.h"
#include "tests/codegen/emulator/host_kernel.h"
#include "tests/codegen/emulator/shared_memory.h"

namespace smalti::internal::emulator {

using ops::internalError;

/// NVIDIA's; Launch::warpThreads is that of the kernel at hand.
constexpr int warpThreads = 32;
constexpr int widestWarp = 64;
constexpr int warpgroupThreads = 128;
/// A shared address holds its block's rank from this bit up, as the hardware's do.
constexpr int rankShift = 24;

struct Thread;
struct Block;
struct Cluster;

/// Something that threads sleep on.
struct Signal {
  std::vector<Thread*> sleepers;
  /// A thread that had passed griddepcontrol.wait took part, so whoever follows has passed it too.
  bool afterGridWait = false;

  void wakeAll();
};

/// The operands of a warp's matrix instruction, as [i][k] and [j][k].
struct Factors {
  std::array<std::array<double, 32>, 16> a, b;
};

struct Warp {
  std::span<Thread> threads;
  uint64_t live = 0;   ///< A bit for each lane that has not exited
  uint64_t ready = 0;  ///< ... that can run
  int registers = 0;   ///< Of each thread

  // The lanes meet at every instruction with `.sync`.
  Signal meeting;
  uint64_t arrived = 0;
  const AssemblySite* meetingAt = nullptr;
  int64_t meetings = 0;
  /// What shuffles exchange, by the parity of the meeting.
  std::array<std::array<uint32_t, widestWarp>, 2> exchanged{};
  std::array<Factors, 2> factors;
  /// The round of the named barrier at which the warp arrived last.
  int64_t barrierRound = 0;
};

/// One of the sixteen barriers of `bar.sync`.
struct NamedBarrier : Signal {
  uint32_t warps = 0;  ///< A bit for each that has arrived
  int expectedThreads = 0;
  int64_t round = 0;
};

struct Mbarrier : Signal {
  uint32_t address = 0;
  int expected = 0;
  int pending = 0;
  int64_t pendingBytes = 0;
  int64_t phase = 0;

  /// Counts off arrivals and bytes, and moves to the next phase if none are left.
  void complete(int arrivals, int64_t bytes);
  std::string describe() const;
};

struct ClusterBarrier : Signal {
  int arrived = 0;
  int64_t round = 0;
};

/// One wgmma of a warpgroup: see wgmma.cpp.
struct MatrixOperation;

struct Warpgroup {
  Signal issued;
  std::map<int64_t, std::shared_ptr<MatrixOperation>> operations;  ///< By their sequence numbers
  int64_t executed = 0;
  int64_t retired = 0;
};

/// A cp.async that its thread has not waited for.
struct ThreadCopy {
  int64_t group;
  uint32_t address;
  std::vector<std::byte> data;
};

struct Thread {
  Block* block = nullptr;
  Warp* warp = nullptr;
  int index = 0;
  int position = 0;  ///< Of the latest instruction that the emulator saw
  bool afterGridWait = false;
  uint32_t proxyFenceTime = 0;
  std::optional<int64_t> clusterRound;  ///< In which it has arrived and not yet waited
  /// While it sleeps, says what for.
  const std::function<std::string()>* awaited = nullptr;

  // Counts of wgmma instructions.
  bool matrixFenced = false;
  int64_t matrixIssued = 0;
  int64_t matrixAwaited = 0;
  std::vector<int64_t> matrixGroupEnds;

  std::vector<ThreadCopy> copies;
  int64_t copyGroups = 0;

  int lane() const { return static_cast<int>(this - warp->threads.data()); }
  uint64_t laneBit() const { return uint64_t{1} << lane(); }
  bool exited() const { return !(warp->live & laneBit()); }
  Cluster& cluster() const;
};

struct Block {
  Block(Cluster& cluster, int64_t index);
  Block(const Block&) = delete;

  Cluster& cluster;
  int64_t index;
  int rank;
  int liveThreads;
  SharedMemory shared;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<NamedBarrier, 16> namedBarriers;
  std::map<uint32_t, Mbarrier> mbarriers;  ///< By local address
  int spareRegisters = 0;
  Signal registersFreed;

  Mbarrier& mbarrierAt(uint32_t address);
};

/// An asynchronous write to shared memory that has been issued and has not landed.
struct Copy {
  const Thread* issuer;
  int position;
  Block* block;
  uint32_t address;
  std::vector<std::byte> data;
  Mbarrier* barrier;
  int64_t phase;  ///< The barrier's, at issue
};

struct Cluster {
  const HostKernel& kernel;
  const Launch& launch;
  uint64_t randomState;
  std::deque<Block> blocks;
  int liveThreads = 0;
  ClusterBarrier barrier;
  std::vector<Copy> copies;
  /// The start of HSA's dispatch packet, whose fourth word is the grid's size in threads.
  std::array<uint32_t, 4> dispatchPacket{};
  uint32_t time = 0;  ///< Orders shared stores and proxy fences

  /// A number in [0, count).
  uint32_t random(uint32_t count);
  void tryToEndBarrierRound();
};

inline Cluster& Thread::cluster() const { return block->cluster; }

/// An address in the shared memory of some block of the cluster.
struct SharedAddress {
  Block& block;
  uint32_t local;
};

/// Decodes an address of the shared::cluster window. Its block must not have exited.
SharedAddress clusterAddress(const Thread& thread, uint32_t address, int alignment);
/// Decodes an address of the thread's own block, and gives the local one.
uint32_t ownAddress(const Thread& thread, uint32_t address, int alignment);

enum class GlobalAccess { Read, NonCoherentRead, Write };

/// Checks an access to global memory.
std::byte* globalBytes(const Thread& thread, uint64_t address, int64_t bytes, int alignment,
                       GlobalAccess access);

/// One thread's execution of an instruction.
class Call {
 public:
  Thread& thread;
  const AssemblySite& site;
  uint64_t* registers;

  const Instruction& instruction() const { return site.instruction; }
  int operandCount() const { return std::ssize(site.instruction.operands); }
  const Operand& operator[](int position) const { return site.instruction.operands.at(position); }

  uint64_t word(const Operand& scalar) const {
    uint64_t sum = scalar.literal;
    for (const int slot : scalar.registers) sum += registers[slot];
    return sum;
  }
  int32_t integer(const Operand& scalar) const { return static_cast<int32_t>(word(scalar)); }
  /// Of a register, or of an intrinsic's vector.
  std::byte* bytes(const Operand& operand) const {
    return reinterpret_cast<std::byte*>(registers + operand.registers.at(0));
  }
  /// Does nothing to the sink.
  void set(const Operand& scalar, uint64_t value) const {
    if (!scalar.registers.empty()) registers[scalar.registers.front()] = value;
  }
};

// scheduler.cpp

/// Runs the threads of a cluster to their ends.
void runCluster(Cluster& cluster, const uint64_t* arguments);
Thread& runningThread();
/// Lets other threads run until `signal` wakes this one.
void sleepOn(Signal& signal, Thread& thread, const std::function<std::string()>& awaited);

/// `awaited` says what for, should there be a deadlock.
void sleepUntil(Signal& signal, Thread& thread, auto done, auto awaited) {
  while (!done()) sleepOn(signal, thread, std::ref(awaited));
  thread.afterGridWait |= signal.afterGridWait;
}

/// Waits for the warp's other live lanes. True in the last to come, which is the first to go on.
bool meetWarp(const Call& call);

// The instructions, by file. A model serves the opcodes that its name begins, up to a dot.

struct Model {
  std::string_view name;
  Handler handler;
};

std::span<const Model> synchronisationModels();
std::span<const Model> copyModels();
std::span<const Model> matrixModels();
std::span<const Model> warpMatrixModels();

/// The value of a float16 or a bfloat16.
float widen(uint16_t bits, bool bfloat);

/// The number that an e4m3 code stands for.
float widenFloat8(uint8_t code);

/// Throws if the driver would refuse to encode `map`.
void verify(const TensorMapDescriptor& map);
/// Writes a copy's bytes and tells its barrier.
void land(const Copy& copy);

}  // namespace smalti::internal::emulator
