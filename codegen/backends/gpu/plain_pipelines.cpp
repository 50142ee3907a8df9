#include "codegen/backends/gpu/plain_pipelines.h"

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/tile/analysis.h"

namespace smalti::codegen {

void addWrites(Thread& thread, int memory, const Staging& staging, const Exprs& axes,
               const Expr& value, const Distribution& distribution, std::vector<Write>& writes) {
  const Exprs offsets = thread.atElements(staging.offsetOf(axes[0], axes[1]), axes, distribution);
  const Exprs values = thread.atElements(value, axes, distribution);
  const Expr owner = distribution.ownerOf(axes);
  for (size_t element = 0; element < values.size(); ++element) {
    writes.push_back({memory, offsets[element], values[element], owner});
  }
}

void fillStages(Thread& thread, const std::vector<int>& streams) {
  std::vector<Write> writes;
  for (const int position : streams) {
    const Stream& stream = thread.program.streams[position];
    Distribution filling{thread.plan.distribution.thread};
    filling.spreadInRuns(stream.tile.operands());
    addWrites(thread, thread.memoryOfStream(position), thread.plan.streams[position],
              stream.tile.operands(), elementOf(stream), filling, writes);
  }
  store(thread, writes, [&] { thread.syncTeam(); });
  thread.ptx.fenceAsyncProxy();
  thread.syncTeam();
}

}  // namespace smalti::codegen
