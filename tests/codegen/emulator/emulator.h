#pragma once

// Runs the lowered LLVM IR of an NVIDIA or AMD kernel on the CPU, thread by thread, and is as
// unkind as the hardware may be: docs/internals/testing.md lists what it models and checks.
//
//   EmulatedKernel kernel(compile(program, target, CodeForm::LlvmIr));
//   kernel.run({.blocks = 4, .threads = 128, .buffers = {{input, 512}, {output, 512}}});

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace smalti::internal::emulator {

/// The host memory behind a pointer parameter. A kernel may touch no other.
struct GlobalBuffer {
  void* data = nullptr;
  int64_t bytes = 0;
  /// It may be read before griddepcontrol.wait, and never written.
  bool constant = false;
};

/// The arguments of cuTensorMapEncodeTiled or cuTensorMapEncodeIm2col: innermost dimension first.
struct TensorMapDescriptor {
  const void* base = nullptr;
  int elementBytes = 0;
  std::vector<int64_t> extents;
  std::vector<int64_t> strideBytes;  ///< One per dimension; the first is one element
  int swizzleBytes = 0;              ///< 0, 32, 64 or 128
  std::vector<int> box;              ///< In im2col mode, {channels, pixels}
  /// Im2col mode only, per spatial dimension.
  std::vector<int64_t> lowerCorner;
  std::vector<int64_t> upperCorner;
  std::vector<int> windowStrides;
  bool rounds = false;  ///< Whether its type is tf32

  bool isIm2col() const { return !lowerCorner.empty(); }
};

struct Launch {
  int64_t blocks = 1;
  int threads = 32;
  int warpThreads = 32;
  int cluster = 1;
  int64_t sharedBytes = 0;
  /// The kernel's parameters, in this order.
  std::vector<GlobalBuffer> buffers;
  std::vector<int64_t> integers;
  std::vector<TensorMapDescriptor> tensorMaps;
  /// The kernel before this one may still be running, until griddepcontrol.wait.
  bool dependent = false;
  bool flushesSubnormalOperands = false;  ///< As MI200's MFMA does
  /// Decides the order of blocks, warps, threads and copies.
  uint64_t seed = 0;
};

class HostKernel;

class EmulatedKernel {
 public:
  /// `ir` is the text of a module that defines one function.
  explicit EmulatedKernel(std::string ir);

  /// Throws an Internal error at the first broken rule, naming the block, the thread and the line
  /// of the IR, or at a deadlock, saying what each thread waits for.
  void run(const Launch& launch) const;

 private:
  std::shared_ptr<const HostKernel> code_;
};

}  // namespace smalti::internal::emulator
