#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace smalti::internal::codegen {

/// Arm is the 64-bit one. Spirv is whatever an OpenCL driver compiles for.
enum class Architecture : uint8_t { X86, Arm, Nvidia, Amd, Spirv };

/// The generation of the instructions with which one warp multiplies matrices: a set of rows of the
/// table in mma_instruction.cpp. Saved engines record these numbers. Only that table and the back
/// ends tell them apart; templates and passes ask for a capability instead.
enum class MmaUnit : uint8_t {
  None,    ///< Multiply-adds
  Turing,  ///< mma.sync for Float16 and bytes
  Ampere,  ///< mma.sync for every float too
  Hopper,  ///< Those, with a larger one for Float64
  Cdna,    ///< MFMA
  Rdna3,   ///< WMMA, with the operands repeated in each half of a wave
  Rdna4,   ///< WMMA
};

/// The one size of sub-group that every Intel GPU has.
constexpr int subgroupThreads = 16;

/// A CPU's fastest way to add up products of bytes, or of bfloat16s.
enum class DotUnit : uint8_t {
  None,
  Vector,  ///< VNNI, AVX512-BF16, NEON's dot products
  Tiles,   ///< AMX
};

/// The machine that code is generated for. Templates read its properties, never its architecture.
struct Target {
  Architecture architecture = Architecture::X86;
  std::string processor;  ///< LLVM's name: "x86-64-v3", "sm_90a", "gfx942"; or "native"
  std::string features;   ///< LLVM's list: "+avx2,+fma"
  int processors = 1;     ///< The threads in use on a CPU; the SMs of a GPU

  // CPUs
  int vectorBytes = 0;
  int vectorRegisters = 0;
  int64_t level1Bytes = 0;
  int64_t level2Bytes = 0;
  DotUnit byteDots = DotUnit::None;
  DotUnit bfloatDots = DotUnit::None;

  // GPUs
  int warpThreads = 0;
  int largestBlock = 1024;  ///< In threads
  int64_t sharedBytes = 0;  ///< The most that one block may use
  MmaUnit mmaUnit = MmaUnit::None;
  // The lowering takes any combination of the next five.
  /// Four warps can start an MMA together, on operands in shared memory, and wait for it later.
  bool warpgroupMma = false;
  /// A producer warp can have whole tiles copied to shared memory.
  bool tma = false;
  int largestCluster = 1;  ///< In blocks, which can write to each other's shared memory
  /// A thread can start a copy to shared memory that does not pass through its registers.
  bool asynchronousCopies = false;
  /// A kernel may start before the one it follows has ended; it then waits before it touches any
  /// buffer but a constant.
  bool dependentLaunch = false;
  /// A warp's lanes can read each other's registers. Otherwise a warp is only a count of threads.
  bool shuffles = true;
  bool approximateTanh = false;
  /// Whether instructions take these types. Float16 can be stored either way.
  bool float16 = true;
  bool float64 = true;
  /// The user lets Float32 matmuls round their operands to tf32, where the MMA unit has it.
  bool tensorFloat32 = false;

  bool isGpu() const { return warpThreads > 0; }
  /// How many neighbouring threads can pass values to each other without shared memory.
  int shuffledLanes() const {
    return !shuffles ? 1 : architecture == Architecture::Spirv ? subgroupThreads : warpThreads;
  }
  /// Whether a Dot takes float8e4m3fn codes.
  bool hasFloat8Mma() const { return warpgroupMma; }
  /// Whether it then cuts its running sums to about 14 bits.
  bool truncatesFloat8Sums() const { return warpgroupMma; }
  /// Whether a Dot takes a left operand with 2:4 sparsity: see Dot::selection.
  bool hasSparseMma() const { return warpgroupMma; }
  /// Whether Float32 Dots may run on warpgroups: see BlockConfig::tensorFloatGroups.
  bool hasWarpgroupTf32() const { return warpgroupMma && tensorFloat32; }
  /// Whether a Dot takes subnormal 16-bit operands as zero, as only CDNA 2 does.
  bool flushesSubnormalOperands() const { return processor == "gfx90a"; }
};

/// This machine's CPU.
Target hostTarget(int threads);

/// An NVIDIA GPU; `capability` is 90 for compute capability 9.0. A model that is newer than this
/// program gets the code of the latest one known, with the `sharedBytes` that its driver reports.
Target nvidiaTarget(int capability, int smCount, int64_t sharedBytes = 48 << 10);

/// An AMD GPU; `processor` is "gfx942", without features.
Target amdTarget(std::string_view processor, int smCount);

/// An OpenCL device with only what every one has. Its driver may then grant more.
Target spirvTarget(int computeUnits);

/// A typical machine of a named kind: "sm_90a", "sm_80", "gfx942", "spirv", "x86-64-v3", "aarch64".
Target namedTarget(std::string_view name);

}  // namespace smalti::internal::codegen
