#include "codegen/backends/gpu/on_demand_copies.h"

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/tile/analysis.h"

namespace smalti::internal::codegen {

void OnDemandCopies::advance(const std::vector<int>& pipelines) {
  ir::Function& f = thread_.f;
  std::vector<Write> writes;
  for (const int position : pipelines) {
    const Pipeline& pipeline = thread_.program.pipelines[position];
    PipelineState& state = states_[position];
    thread_.pointAt(position, state.taken.take().stage);
    thread_.bind(pipeline.step, f.read(state.step));
    f.write(state.step, f.add(f.read(state.step), thread_.word(1)));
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
