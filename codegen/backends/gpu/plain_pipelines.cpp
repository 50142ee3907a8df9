#include "codegen/backends/gpu/plain_pipelines.h"

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/tile/analysis.h"

namespace smalti::internal::codegen {

void addWrites(Thread& thread, int memory, const Staging& staging, const Exprs& axes,
               const Expr& value, const Distribution& distribution, std::vector<Write>& writes) {
  const Exprs offsets = thread.atElements(staging.offsetOf(axes[0], axes[1]), axes, distribution);
  const Exprs values = thread.atElements(value, axes, distribution);
  const Expr owner = distribution.ownerOf(axes);
  for (size_t element = 0; element < values.size(); ++element) {
    writes.push_back({memory, offsets[element], values[element], owner});
  }
}

void fillStages(Thread& thread, const std::vector<int>& pipelines) {
  std::vector<Write> writes;
  for (const int position : pipelines) {
    const Pipeline& pipeline = thread.program.pipelines[position];
    Distribution filling{thread.plan.distribution.thread};
    filling.spreadInRuns(pipeline.tile.operands());
    addWrites(thread, thread.memoryOfPipeline(position), thread.plan.pipelines[position],
              pipeline.tile.operands(), elementOf(pipeline), filling, writes);
  }
  store(thread, writes, [&] { thread.syncConsumer(); });
  thread.ptx.fenceAsyncProxy();
  thread.syncConsumer();
}

}  // namespace smalti::internal::codegen
