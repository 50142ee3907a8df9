#include <cmath>

#include "codegen/backends/gpu/evaluate.h"
#include "codegen/backends/gpu/ring.h"
#include "codegen/tile/analysis.h"

namespace smalti::internal::codegen {
namespace {

/// Which thread computes which element. In global memory, neighbouring threads should read along a
/// row. Between two swizzled stages they should take a row each, which keeps them in different
/// banks whichever way the source runs.
Distribution fillingOf(const Thread& thread, const Pipeline& pipeline) {
  const Exprs& axes = pipeline.tile.operands();
  Distribution filling{thread.plan.distribution.thread};
  if (!anyNode(elementOf(pipeline),
               [&](const Expr& it) { return pipelineOf(thread.program, it) != nullptr; })) {
    filling.spreadInRuns(axes);
  } else {
    filling.spreadByRows(axes[0], axes[1]);
  }
  return filling;
}

/// A tf32 MMA would only cut off the low bits.
Expr storedElementOf(const Program& program, const Pipeline& pipeline) {
  Expr element = elementOf(pipeline);
  const bool isRounded = pipelineOf(program, element) != nullptr;  // By TMA
  if (!roundsToTensorFloats(program) || isRounded) return element;
  constexpr uint32_t half = 1 << 12;
  const Expr bits = (bitcast(element, ElementType::UInt32) + half) &
                    integerConstant(ElementType::UInt32, -2 * half);
  return where(equal(element, element), bitcast(bits, ElementType::Float32), NAN);
}

/// The consumer computes each tile when it advances, while a warpgroup MMA may be reading the last.
class OnDemandCopies : public CopyLowering {
 public:
  OnDemandCopies(Thread& thread, std::span<PipelineState> states)
      : thread_(thread), states_(states) {}

  void advance(const std::vector<int>& pipelines) override {
    ir::Function& f = thread_.f;
    std::vector<Write> writes;
    for (const int position : pipelines) {
      const Pipeline& pipeline = thread_.program.pipelines[position];
      PipelineState& state = states_[position];
      thread_.pointAt(position, state.taken.take().stage);
      thread_.bind(pipeline.step, f.read(state.step));
      f.write(state.step, f.add(f.read(state.step), thread_.word(1)));
      addWrites(thread_, thread_.memoryOfPipeline(position), thread_.plan.pipelines[position],
                pipeline.tile.operands(), storedElementOf(thread_.program, pipeline),
                fillingOf(thread_, pipeline), writes);
    }
    store(thread_, writes, [&] { thread_.syncConsumer(); });
    if (thread_.target.warpgroupMma) thread_.vendor->publishStores();
    thread_.syncConsumer();
  }

 private:
  Thread& thread_;
  std::span<PipelineState> states_;
};

}  // namespace

std::unique_ptr<CopyLowering> createOnDemandCopies(Thread& thread,
                                                   std::span<PipelineState> states) {
  return std::make_unique<OnDemandCopies>(thread, states);
}

}  // namespace smalti::internal::codegen
