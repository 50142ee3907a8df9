#pragma once

// What the runtime asks when no store has what a run needs.

#include "engine/runtime/loading/records.h"

namespace smalti::internal::engine {

/// Any thread may use it.
class GraphCompiler {
 public:
  enum class Occasion : uint8_t {
    Usual,
    StandIn,     ///< Nobody need be told that the code is slow
    Background,  ///< It calls none of the Settings' callbacks
    Last,        ///< No other call follows, so each weight is freed once it has been packed
  };

  virtual ~GraphCompiler() = default;

  /// A loaded bucket for each of the limits.
  virtual std::vector<Bucket> compile(std::span<const SymbolValues> limits, Occasion occasion) = 0;
  /// The same for the kernels that are fastest on the bench.
  virtual Bucket tune(const Workbench& bench, const SymbolValues& limits) = 0;
};

struct SegmentCompilers {
  std::shared_ptr<GraphCompiler> graph;
  std::shared_ptr<GraphCompiler> placer;
};

struct TracedSegment {
  SegmentRecord record;
  SegmentCompilers compilers;
};

class ModelCompiler {
 public:
  virtual ~ModelCompiler() = default;

  /// A segment that starts at `position` and admits the operands, for one thread at a time. `pins`
  /// and `decodes` are from pinDecode.
  virtual TracedSegment specialise(int position, Operands& operands, const ShapeLimits& pins,
                                   bool decodes) = 0;
  /// Traces again what it or an earlier process has traced.
  virtual SegmentCompilers retrace(int position, const SegmentRecord& record) const = 0;
  virtual Datum constant(SlotId slot) const = 0;
  /// Of the general segment: see proveRowsIndependent.
  virtual bool provesRowsIndependent() const = 0;
};

}  // namespace smalti::internal::engine
