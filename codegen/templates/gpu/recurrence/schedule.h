#pragma once

// How a recurrence is divided among blocks, and where its weights stay between steps.

#include "codegen/templates/common/templates.h"
#include "codegen/templates/gpu/recurrence/form.h"

namespace smalti::internal::codegen {

struct RecurrenceSchedule {
  int64_t sequences;  ///< Of a task
  int cluster;
  int64_t turns = 1;  ///< The tiles of points that each block takes
  int64_t rows = 64;  ///< The points of one
  int warps = 4;

  /// See multiply_adds.h.
  struct Lanes {
    static constexpr int64_t run = 4;
    int64_t count;
    /// The chunks in registers, in shared memory and in neither.
    int64_t held = 0, kept = 0, streamed = 0;
    int64_t ahead = 0;  ///< Of those last, how many are on their way at a time

    int64_t chunks() const { return held + kept + streamed; }
  };
  std::optional<Lanes> lanes;

  // Without those, the weights pass through pipelines to Dots.
  int64_t tileK = 0;
  int64_t kept = 0;  ///< The tiles of a phase's weights that stay in shared memory
  int stages = 0;    ///< Of those that are fetched again at each step; zero if there are none

  /// A vector lies in shared memory as [copy][block][sequence][point], with padded rows. In a
  /// cluster, steps use two copies in turn.
  int64_t copies() const { return cluster > 1 ? 2 : 1; }
  int64_t rowLength() const { return turns * rows + (lanes ? 0 : 8); }
  int64_t shareOfBlock() const { return sequences * rowLength(); }
  int64_t vectorElements() const { return copies() * cluster * shareOfBlock(); }
};

/// Whether the locals leave enough shared memory for any schedule.
bool canSchedule(const Stage& stage, const Target& target, const Recurrence& recurrence);

/// The favourite comes first.
std::vector<RecurrenceSchedule> schedulesOf(const Problem& problem, const Recurrence& recurrence);

}  // namespace smalti::internal::codegen
