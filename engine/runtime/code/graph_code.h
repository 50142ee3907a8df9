#pragma once

// What the runtime is given to run one graph. Whether it is compiled on demand, cached or read from
// a file is no concern of the runtime's.

#include <algorithm>
#include <atomic>
#include <chrono>

#include "codegen/tile/geometry.h"
#include "engine/devices/common/device.h"
#include "engine/runtime/plan/fusion.h"
#include "engine/runtime/plan/plan.h"
#include "engine/runtime/state/bindings.h"
#include "ops/expr/index_algebra.h"
#include "ops/graph/graph.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {

class GraphCode;
struct Workbench;

/// Bytes that kernels read and no run changes: one packed form of a constant, or several small
/// ones.
struct Weight {
  std::string name;  ///< A digest of all that they are made from
  int64_t bytes = 0;
};

/// A kernel's program, and all that launching it takes. A Loader sets its pointers.
struct KernelCode {
  struct Argument {
    ValueId value;
    Expr bytes;
    /// If it has a name, the argument is not `value`, but lies in it from `offset` on.
    Weight weight;
    int64_t offset = 0;
    Memory constant;  ///< That place
  };

  std::string digest;   ///< Of the program
  std::string origins;  ///< The model's nodes in it, as a message lists them
  Linkage linkage;
  codegen::Signature signature;
  codegen::Geometry geometry;
  std::vector<Argument> arguments;  ///< One for each of the signature's buffers
  std::shared_ptr<const Function> function;
};

/// A graph's kernels, which are right for all sizes up to `limits`.
struct Bucket {
  SymbolValues limits;
  std::string fusionName;  ///< Equal names mean equal fusions
  std::shared_ptr<const Fusion> fusion;
  std::vector<KernelCode> kernels;  ///< As the fusion has them
  bool tuned = false;

  /// Each kernel's Geometry::blocks.
  Exprs blocks() const {
    return mapped(kernels, [](const KernelCode& kernel) { return kernel.geometry.blocks; });
  }
};

/// All that a run at one set of sizes needs, but for its buffers.
struct Schedule {
  std::shared_ptr<const Bucket> bucket;  ///< Its fusion lives as long as the GraphCode
  Plan plan;
  /// Whether the first run is to be offered to GraphCode::tune.
  bool wantsTuning = false;
  /// Null unless the bucket stands in for another. It is set when that has been compiled.
  std::shared_ptr<const std::atomic<bool>> outdated;
  /// When to ask again in any case, since that may have been refused, or lost in a fork.
  std::chrono::steady_clock::time_point expiry;

  bool isOutdated() const {
    return outdated && (*outdated || std::chrono::steady_clock::now() > expiry);
  }
};

/// What holds for a graph's code at every size.
struct GraphTraits {
  /// For each of the model's states; or empty, if each is renewed whole.
  std::vector<Renewal> renewals;
  /// Null unless data says where each sequence's new positions start in a KV cache. It then runs
  /// after the graph, and stores them there. These follow the model's among the graph's outputs:
  ///
  ///   some gaps         Int32s: how far each start is before the end of the past
  ///   as many starts
  ///   the new part of each state that may be placed
  ///
  /// The placer takes the starts, and then for each such state its new part and its past, of which
  /// it reads only the shape. Its outputs are those states, and it stores only what changes.
  std::shared_ptr<const GraphCode> placer;
  /// Whether each run is a little longer than the last, as in decoding. A schedule then has room
  /// for many sizes.
  bool lengthens = false;
};

inline bool allHold(const std::vector<Requirement>& requirements, const SymbolValues& symbols) {
  return std::ranges::all_of(requirements, [&](const Requirement& requirement) {
    return evaluate(requirement.condition, symbols) != 0;
  });
}

/// Throws if a run needs more than its limit, which is INT64_MAX if it has none.
inline void admitBytes(double bytes, int64_t mostBytes) {
  if (mostBytes == INT64_MAX || bytes <= static_cast<double>(mostBytes)) return;
  invalidInput("these inputs need at least {:.0f} bytes of memory, and a run's limit is {}", bytes,
               mostBytes);
}

/// A graph on a device, for every size. Any number of threads may share it.
class GraphCode {
 public:
  virtual ~GraphCode() = default;

  /// The runtime reads its ports and requirements, and no definition.
  virtual const Graph& graph() const = 0;
  virtual const GraphTraits& traits() const = 0;
  /// The plan's symbols may exceed `sizes`, as they do if the graph lengthens.
  virtual std::shared_ptr<const Schedule> scheduleFor(const SymbolValues& sizes) const = 0;
  /// Afterwards the schedule for the bench's sizes does not want tuning.
  virtual void tune(const Workbench&) const {}
};

}  // namespace smalti::internal::engine
