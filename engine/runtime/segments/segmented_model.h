#pragma once

#include "engine/runtime/host_ops/host_steps.h"
#include "engine/runtime/segments/segment.h"
#include "ops/support/fork.h"

namespace smalti::internal::engine {

/// A script on a device, with the segments that runs have needed so far. Any number of threads may
/// share it.
class SegmentedModel {
 public:
  SegmentedModel(std::shared_ptr<const Script> script, importers::Declarations inputs,
                 importers::Declarations outputs, std::shared_ptr<const Device> device,
                 Settings settings);

  const Script& script() const { return *script_; }
  const importers::Declarations& inputs() const { return inputs_; }
  const importers::Declarations& outputs() const { return outputs_; }
  const std::shared_ptr<const Device>& device() const { return device_; }
  const Settings& settings() const { return settings_; }
  const HostStep& hostStep(int position) const { return hostSteps_[position]; }

  /// In host memory.
  const Content& constant(SlotId slot) const;

  /// A segment that starts with the Compute at `position` and fits `slots`, compiled now if there
  /// is none, and the values of its symbols.
  std::shared_ptr<const Segment> segmentFor(int position, const Contents& slots,
                                            const Workspace& workspace,
                                            SymbolValues& symbols) const;

 private:
  struct Site {
    Experience experience;
    std::list<std::shared_ptr<const Segment>> segments;  ///< The last used first
  };

  std::shared_ptr<const Script> script_;
  importers::Declarations inputs_;
  importers::Declarations outputs_;
  std::shared_ptr<const Device> device_;
  Settings settings_;
  std::vector<HostStep> hostSteps_;

  mutable ops::ForkSafeMutex
      mutex_;  ///< Guards the rest, which only remembers what can be made again
  mutable std::map<SlotId, Content> constants_;
  mutable std::map<int, Site> sites_;
};

}  // namespace smalti::internal::engine
