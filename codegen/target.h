#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace smalti::codegen {

enum class Architecture : uint8_t { X86, Nvidia };

/// What `dot` lowers to for 16-bit operands.
enum class MatrixUnit : uint8_t {
  None,       ///< Multiply-adds
  Warpgroup,  ///< wgmma: 64 rows for each group of 128 threads, asynchronous
};

/// What fills a stream's stages.
enum class CopyEngine : uint8_t {
  None,       ///< The threads that use them
  TensorMap,  ///< TMA, driven by producer warps
};

/// The machine that code is generated for. Templates read its properties, never its architecture.
struct Target {
  Architecture architecture = Architecture::X86;
  std::string processor;  ///< LLVM's name: "znver3", "sm_90a"
  std::string features;   ///< LLVM's list: "+avx2,+fma"
  int processors = 1;     ///< The threads in use on a CPU; the multiprocessors of a GPU

  // CPUs
  int vectorBytes = 0;
  int vectorRegisters = 0;
  int64_t level1Bytes = 0;
  int64_t level2Bytes = 0;

  // GPUs
  int warpThreads = 0;
  int64_t sharedBytes = 0;  ///< The most that one block may use
  int largestCluster = 1;
  MatrixUnit matrixUnit = MatrixUnit::None;
  CopyEngine copyEngine = CopyEngine::None;
  /// A kernel may start before the one it follows has ended; it then waits before it touches any
  /// buffer but a constant.
  bool dependentLaunch = false;

  bool isGpu() const { return warpThreads > 0; }
};

/// This machine's CPU.
Target hostTarget(int threads);

/// An NVIDIA GPU; `capability` is 90 for compute capability 9.0.
Target nvidiaTarget(int capability, int multiprocessors);

/// A typical machine of a named kind: "sm_90a", "sm_80", "x86-64", "x86-64-v3" or "x86-64-v4".
Target namedTarget(std::string_view name);

}  // namespace smalti::codegen
