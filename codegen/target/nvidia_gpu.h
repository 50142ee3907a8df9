#pragma once

// What the table of targets tells a device that drives an NVIDIA GPU.

#include <optional>

#include "codegen/target/target.h"

namespace smalti::internal::codegen {

/// The operations of one SM in a cycle; zero where cards of one capability differ.
struct PeakOperations {
  int float32, float16;
};

/// A model of GPU. Later ones compare greater.
class NvidiaGpu {
 public:
  /// From the two numbers of its compute capability.
  NvidiaGpu(int major, int minor) : capability_(major * 10 + minor) {}
  auto operator<=>(const NvidiaGpu&) const = default;

  /// "sm_90"
  std::string name() const { return "sm_" + std::to_string(capability_); }
  PeakOperations peakOperations() const;
  /// Throws if it is too old.
  Target target(int smCount, int64_t sharedBytes) const {
    return nvidiaTarget(capability_, smCount, sharedBytes);
  }
  /// The target called `name`, within the limits of its `own`. Throws if it cannot run that code.
  Target earlierTarget(const Target& own, std::string_view name) const;
  /// If code for `target` runs on this model alone, the driver's number for the model.
  std::optional<int> soleModelOf(const Target& target) const;

 private:
  int capability_;
};

/// Whether the back end's `code` is as fast when the driver's linker assembles it as when it is
/// loaded whole.
bool suitsNvidiaLinker(std::string_view code);

}  // namespace smalti::internal::codegen
