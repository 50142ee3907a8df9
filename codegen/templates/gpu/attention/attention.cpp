// Attention on a GPU: its tasks, and what each stores.

#include <cmath>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/gpu/attention/main_loop.h"
#include "codegen/templates/gpu/attention/split_loop.h"
#include "codegen/templates/gpu/common/splitting.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// With narrower heads the exponentials take as long as the MMAs, and warpgroups that take turns
/// gained nothing on an H100.
constexpr int64_t narrowestStaggered = 128;

Program attention(const Problem& problem, const AttentionTiling& tiling) {
  const Stage& stage = problem.stage;
  const auto& anchor = std::get<Attention>(stage.anchor);
  const bool splits = tiling.split != Split::None, whole = sharesOf(problem) == 1;
  Builder b(stage,
            fmt::format("attention_{}x{}x{}_s{}_consumers{}{}{}{}", tiling.queries, tiling.keys,
                        AttentionTiling::multipliedDepth(anchor), tiling.stages, tiling.consumers,
                        tiling.persistent ? "_persistent" : "",
                        splits || !tiling.tensorFloatGroups ? suffixOf(tiling.split) : "_groups",
                        anchor.keys.type() == ElementType::UInt8 ? "_e4m3" : ""),
            {.warps = tiling.warps,
             .consumers = tiling.consumers,
             .persistent = tiling.persistent,
             .tensorFloatGroups = tiling.tensorFloatGroups,
             .staggered = usesWarpgroupMma(problem.target, stage.operandType) && tiling.warps > 4 &&
                          tiling.padded(anchor.feature) >= narrowestStaggered,
             .split = tiling.split});
  const AttentionTask task(b, problem, tiling);
  RunningSoftmax softmax(b, problem, task.head, task.row, task.i);
  const Expr mixed = splits ? splitLoop(b, problem, tiling, task, softmax)
                            : mainLoop(b, problem, tiling, task, softmax,
                                       pipelineOperands(b, problem, tiling, task));
  const Expr spoilt = b.keep(splits ? !(apply(Op::Abs, {mixed}) < INFINITY) : boolean(false));

  Exprs values = task.finish(softmax, mixed);
  if (splits) {
    // All the threads of a row must agree on its sums.
    const Expr spoiltRow =
        b.reduce(Combiner::Maximum, cast(spoilt, ElementType::Int32), {task.f}) > 0;
    for (Expr& value : values) value = b.keep(value);
    b.when(spoiltRow, [&] {
      const softmax::Sums sums = attendByMultiplyAdds(b, problem, task);
      const Exprs repaired =
          whole ? Exprs{sums.mixed * task.row(softmax::finalFactorOf(anchor, sums.total))}
                : task.resultsOf(sums);
      for (size_t n = 0; n < values.size(); ++n)
        b.assign(values[n], where(spoiltRow, repaired[n], values[n]));
    });
  }

  task.store(b, stage, task.row.within(softmax::shareAxesOf(stage), task.share), values);
  return b.finish(problem.sizes);
}

}  // namespace

Candidates attentionCandidates(const Problem& problem) {
  const auto candidatesOf = [](const Problem& it, Split split) {
    return fastestOf(it, attentionTilingsOf(it, split),
                     [=](const AttentionTiling& tiling) { return attention(it, tiling); });
  };
  Candidates plain = candidatesOf(problem, Split::None);
  const auto allowed = forSplitProducts(problem);
  const Expr& depth = std::get<Attention>(problem.stage.anchor).depth.extent();
  if (!allowed || splitFor(depth) == Split::None) return plain;
  // However many keys there are, a few often have most of the weight.
  return fastestOfBoth(problem.target, std::move(plain), candidatesOf(*allowed, Split::BFloat));
}

}  // namespace smalti::internal::codegen
