#include "codegen/backends/gpu/on_demand_copies.h"

#include "codegen/tile/analysis.h"

namespace smalti::internal::codegen {

OnDemandCopies::OnDemandCopies(Thread& thread, ir::Value ordinal) : thread_(thread) {
  for (const int pipeline : thread.plan.pipelinesWith(Fetch::OnDemand))
    rings_.emplace(pipeline, Ring{{thread, pipeline, ordinal}, thread.f.allocate(thread.word(0))});
}

void OnDemandCopies::advance(const std::vector<int>& pipelines) {
  ir::Function& f = thread_.f;
  std::vector<Write> writes;
  for (const int position : pipelines) {
    const Pipeline& pipeline = thread_.program.pipelines[position];
    Ring& ring = rings_.at(position);
    thread_.pointAt(position, ring.cursor.take().stage);
    thread_.bind(pipeline.step, f.read(ring.step));
    f.write(ring.step, f.add(f.read(ring.step), thread_.word(1)));
    Distribution filling{thread_.plan.distribution.thread};
    filling.spreadInRuns(pipeline.tile.operands());
    addWrites(thread_, thread_.memoryOfPipeline(position), thread_.plan.pipelines[position],
              pipeline.tile.operands(), elementOf(pipeline), filling, writes);
  }
  store(thread_, writes, [&] { thread_.syncConsumer(); });
  thread_.vendor->publishStores();
  thread_.syncConsumer();
}

}  // namespace smalti::internal::codegen
