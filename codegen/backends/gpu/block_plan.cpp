#include "codegen/backends/gpu/block_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "codegen/tile/analysis.h"
#include "ops/expr/expr_queries.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

/// The period of the widest swizzle, which hardware takes from the bits of an address.
constexpr int64_t stageAlignment = 1024;
/// Of shared memory's banks.
constexpr int64_t bankPeriod = 128;

int64_t paddedColumns(const Staging& staging) {
  return staging.columns + bufferAlignment / bytesOf(staging.type);
}

/// Whether a pipeline's tiles are made of aligned runs of 16 bytes of a view.
bool isAlignedCopy(const Pipeline& pipeline) {
  const Expr element = elementOf(pipeline);
  const Expr& column = pipeline.tile.operand(1);
  const int64_t run = bufferAlignment / bytesOf(pipeline.type);
  if (!viewOf(pipeline) || element.op() != Op::Load || lengthOf(column) % run != 0) return false;
  return knownMultiple(element.operand(0) - column) % run == 0 &&
         knownMultiple(coordinatesOf(pipeline, 0, 0).origin.back()) % run == 0;
}

void planPrefetching(const Pipeline& pipeline, const Target& target, PipelinePlan& plan) {
  const int64_t steps = pipeline.step.extent().integer().value_or(pipeline.stages + 1);
  plan.stages = static_cast<int>(std::clamp<int64_t>(steps, 1, pipeline.stages));
  const bool hasRoom = plan.stages > 1 || steps == 1;
  plan.fetch = Fetch::Prefetch;
  plan.asynchronous =
      target.asynchronousCopies && hasRoom && !plan.transposed && isAlignedCopy(pipeline);
  if (!plan.asynchronous) plan.stages = std::min(plan.stages, 2);
}

/// Whether K runs down a pipeline's rows, where an instruction wants runs of it that no load can
/// gather; or along them, where multiply-adds want the opposite.
bool needsTransposing(const Pipeline& pipeline, const Program& program, const Target& target) {
  const MmaInstruction* instruction = mmaInstructionOf(target, pipeline.type);
  const bool wantsRuns = instruction && instruction->kRun > 2;
  return std::ranges::any_of(statementsOf<Dot>(program), [&](const Dot* dot) {
    return (pipelineOf(program, dot->right) == &pipeline && wantsRuns &&
            dot->right.operand(0) == dot->k) ||
           (pipelineOf(program, dot->left) == &pipeline &&
            wantsLeftTransposed(*dot, program, target));
  });
}

/// Whether a pipeline's tiles are packed weights, which threads read and no MMA does.
bool holdsWords(const Pipeline& pipeline) { return pipeline.type == ElementType::UInt32; }

bool suitsTma(const Pipeline& pipeline, const Program& program, const Target& target,
              const PipelinePlan& plan) {
  if (!target.tma || !viewOf(pipeline) || program.config.cluster > target.largestCluster)
    return false;
  if (mmaKindOf(program, target, pipeline.type) == MmaKind::Warpgroup) return true;
  if (holdsWords(pipeline)) return true;
  // A program for warp MMA may take a tile before it gives back the last, even with one stage.
  const bool hasRoom = pipeline.stages > 1 || pipeline.step.extent().integer() == 1;
  return usesTma(target, pipeline.type) && hasRoom && !plan.transposed;
}

bool loadsOrdered(const Pipeline& pipeline, const Program& program) {
  return anyNode(elementOf(pipeline), [&](const Expr& node) {
    return node.op() == Op::Load && program.buffers[node.id()].ordered;
  });
}

/// Whether a pipeline beside warpgroup MMA is worth holding in registers for a step: it only copies
/// rows, and the program has no further Dots, whose tiles would need those registers.
bool suitsRegisters(const Pipeline& pipeline, const Program& program) {
  return copiesRows(pipeline) && !roundsToTensorFloats(program) &&
         !loadsOrdered(pipeline, program) && statementsOf<Dot>(program).size() == 1;
}

PipelinePlan planPipeline(const Pipeline& pipeline, const Program& program, const Target& target) {
  PipelinePlan plan{
      {pipeline.type, lengthOf(pipeline.tile.operand(0)), lengthOf(pipeline.tile.operand(1))}};
  plan.transposed = needsTransposing(pipeline, program, target);
  plan.evensFirst = std::ranges::any_of(statementsOf<Dot>(program), [&](const Dot* dot) {
    return pipelineOf(program, dot->right) == &pipeline && takesSumsAsTensorFloats(*dot, program);
  });
  SMALTI_CHECK(!plan.evensFirst || !viewOf(pipeline));
  if (usesMma(target, pipeline.type) || holdsWords(pipeline)) {
    const int64_t length = plan.transposed ? plan.rows : plan.columns;
    plan.swizzleBytes = static_cast<int>(std::gcd(length * bytesOf(pipeline.type), 128));
    SMALTI_CHECK(plan.swizzleBytes >= 32 && plan.rows % 8 == 0);
  }
  if (suitsTma(pipeline, program, target, plan)) {
    plan.fetch = Fetch::Tma;
    plan.stages = pipeline.stages;
    const int cluster = program.config.cluster;
    const bool sameInCluster = !contains(elementOf(pipeline), program.rank);
    if (sameInCluster && std::holds_alternative<Box>(pipeline.source) &&
        plan.rows % (8 * cluster) == 0) {
      plan.multicast = cluster;
    }
  } else if (mmaKindOf(program, target, pipeline.type) == MmaKind::Warpgroup ||
             loadsOrdered(pipeline, program)) {
    // One stage is filled while a Dot may still be reading the other.
    plan.fetch = suitsRegisters(pipeline, program) ? Fetch::Prefetch : Fetch::OnDemand;
    plan.stages = std::min(pipeline.stages, 2);
  } else {
    planPrefetching(pipeline, target, plan);
  }
  return plan;
}

int64_t exchangeBytesOf(const Statement& statement, const Program& program, const Target& target,
                        const BlockPlan& plan) {
  const Distribution& distribution = plan.distribution;
  if (const auto* reduce = std::get_if<ReduceTile>(&statement.kind())) {
    if (distribution.threadBitsOf(reduce->over) < target.shuffledLanes()) return 0;
    return totalsExchangedBy(*reduce, distribution, target) * lengthOf(distribution.thread) *
           std::max(bytesOf(reduce->tile.type()), 4);
  }
  const auto* dot = std::get_if<Dot>(&statement.kind());
  if (dot && !pipelineOf(program, dot->left) && !usesMma(target, operandTypeOf(program, *dot))) {
    return stagingOfLeft(*dot, plan).stageBytes();
  }
  return 0;
}

/// The tile of a Dot, or the one to which a statement adds one of the `known` such tiles.
Expr accumulatorOf(const Statement& statement, const Exprs& known) {
  if (const auto* dot = std::get_if<Dot>(&statement.kind())) return dot->tile;
  const auto* assign = std::get_if<Assign>(&statement.kind());
  if (!assign) return {};
  const Exprs& terms = assign->value.operands();
  const bool promotes = (assign->value.op() == Op::Add || assign->value.op() == Op::MultiplyAdd) &&
                        std::ranges::count(terms, assign->tile) > 0 &&
                        std::ranges::find_first_of(terms, known) != terms.end() &&
                        std::ranges::count(known, assign->tile) == 0;
  return promotes ? assign->tile : Expr();
}

}  // namespace

bool copiesRows(const Pipeline& pipeline) {
  const Expr element = elementOf(pipeline);
  return element.op() == Op::Load && strideOf(element.operand(0), pipeline.tile.operand(0)) &&
         strideOf(element.operand(0), pipeline.tile.operand(1)).value_or(0) == 1;
}

int64_t Staging::stageBytes() const {
  if (transposed && swizzleBytes == 0) return Staging{type, columns, rows}.stageBytes();
  const int64_t bytes = rows * (swizzleBytes == 0 ? paddedColumns(*this) : columns) * bytesOf(type);
  return roundUp(bytes, swizzleBytes == 0 ? bufferAlignment : swizzleBytes * 8);
}

Expr Staging::offsetOf(const Expr& row, const Expr& column) const {
  if (transposed) return Staging{type, columns, rows, swizzleBytes}.offsetOf(column, row);
  if (evensFirst) {
    return Staging{type, rows, columns, swizzleBytes}.offsetOf(
        row, column / 8 * 8 + column % 2 * 4 + column / 2 % 4);
  }
  if (swizzleBytes == 0) return row * paddedColumns(*this) + column;
  return (column / panelColumns() * rows + row) * panelColumns() + column % panelColumns();
}

int64_t wordsSentBy(const SumAcrossCluster& sum, const Distribution& distribution) {
  int64_t words = distribution.countOf(sum.share.operands());
  for (const Expr& tile : sum.totals) words += distribution.countOf(tile.operands());
  return roundUp(words, packetWords);
}

int64_t totalsExchangedBy(const ReduceTile& reduce, const Distribution& distribution,
                          const Target& target) {
  const int64_t totals = distribution.countOf(reduce.tile.operands());
  const unsigned bits = distribution.threadBitsOf(reduce.over), lanes = target.shuffledLanes();
  if (bits < lanes || totals < 4) return totals;
  return totals / std::gcd(totals, 1 << std::popcount(bits & (lanes - 1)));
}

Staging stagingOfLeft(const Dot& dot, const BlockPlan& plan) {
  return {dot.left.type(), lengthOf(dot.m()), lengthOf(dot.k), 0, 1, plan.exchange};
}

std::vector<int> BlockPlan::pipelinesWith(Fetch fetch) const {
  std::vector<int> found;
  for (int pipeline = 0; pipeline < pipelines.size(); ++pipeline) {
    if (pipelines[pipeline].fetch == fetch) found.push_back(pipeline);
  }
  return found;
}

BlockPlan planBlock(const Program& program, const Target& target) {
  for (const Dot* dot : statementsOf<Dot>(program)) {
    const bool float8 = bytesOf(operandTypeOf(program, *dot)) == 1 && isFloat(dot->tile.type());
    SMALTI_CHECK(!float8 || target.hasFloat8Mma());
    SMALTI_CHECK(!dot->selection.defined() || target.hasSparseMma());
  }
  BlockPlan plan{distribute(program, target)};
  const BlockConfig& config = program.config;
  (config.cluster > target.largestCluster ? plan.ranks : plan.cluster) = config.cluster;
  plan.fewBlocks = isTrue(program.task.extent() * 2 <= target.processors * 3);
  const auto reserve = [&](int64_t bytes, int64_t alignment) {
    const int64_t start = roundUp(plan.sharedBytes, alignment);
    plan.sharedBytes = start + bytes;
    return start;
  };

  for (const Pipeline& pipeline : program.pipelines) {
    PipelinePlan& staged = plan.pipelines.emplace_back(planPipeline(pipeline, program, target));
    if (staged.fetch == Fetch::Tma) staged.producer = plan.producers++;
    SMALTI_CHECK(staged.fetch == Fetch::Tma || config.consumers == 1);
    const bool isOnWarpgroups = mmaKindOf(program, target, pipeline.type) == MmaKind::Warpgroup;
    staged.start =
        reserve(staged.stageBytes() * staged.stages,
                staged.fetch == Fetch::Prefetch && !isOnWarpgroups ? bankPeriod : stageAlignment);
  }

  for (const ProgramBuffer& buffer : program.buffers) {
    const auto* scratch = std::get_if<Scratch>(&buffer.kind);
    plan.scratch.push_back(
        scratch ? reserve(scratch->elements * bytesOf(buffer.type), bufferAlignment) : -1);
  }

  int64_t inboxBytes = 0;
  Exprs accumulators;
  forEachStatement(program.body, [&](const Statement& statement) {
    plan.exchangeBytes =
        std::max(plan.exchangeBytes, exchangeBytesOf(statement, program, target, plan));
    if (const auto* sum = std::get_if<SumAcrossCluster>(&statement.kind())) {
      SMALTI_CHECK(inboxBytes == 0 && !config.persistent);
      inboxBytes = wordsSentBy(*sum, plan.distribution) * lengthOf(plan.distribution.thread) *
                   (config.cluster - 1) * bytesOf(sum->whole.type());
      if (plan.ranks > 1) {
        inboxBytes = plan.distribution.countOf(sum->whole.operands()) *
                     lengthOf(plan.distribution.thread) * bytesOf(sum->whole.type());
      }
    }
    const Expr tile = accumulatorOf(statement, accumulators);
    if (tile.defined() && std::ranges::count(accumulators, tile) == 0) {
      accumulators.push_back(tile);
      plan.accumulators += plan.distribution.countOf(tile.operands());
    }
  });
  plan.exchange = reserve(plan.exchangeBytes * config.consumers, bufferAlignment);
  plan.clusterInbox = reserve(inboxBytes, bufferAlignment);
  plan.clusterBarrier =
      inboxBytes > 0 && plan.ranks == 1 ? reserve(barrierBytes, barrierBytes) : -1;
  if (!statementsOf<GatherAcrossCluster>(program).empty()) {
    SMALTI_CHECK(plan.ranks == 1);
    plan.gatherBarriers = reserve(int64_t{2} * barrierBytes, barrierBytes);
  }
  for (PipelinePlan& staged : plan.pipelines) {
    if (staged.fetch == Fetch::Tma)
      staged.barriers = reserve(2 * staged.stages * barrierBytes, barrierBytes);
  }
  if (plan.ranks > 1) {
    SMALTI_CHECK(config.consumers == 1 && plan.producers == 0);
    plan.rankBytes = reserve(0, bankPeriod);
    plan.sharedBytes = plan.rankBytes * plan.ranks;
  }
  if (plan.sharedBytes > target.sharedBytes) {
    plan.shortfall = fmt::format("{} needs {} bytes of shared memory, and a block has {}",
                                 program.name, plan.sharedBytes, target.sharedBytes);
  }

  plan.consumerWarps = config.warps * config.consumers * plan.ranks;
  SMALTI_CHECK(plan.producers <= 4);
  plan.movesRegisters = target.warpgroupMma && plan.producers > 0 && plan.consumerWarps >= 8 &&
                        plan.accumulators > 64;
  plan.warps = plan.consumerWarps + (plan.movesRegisters ? 4 : plan.producers);
  if (plan.warps * target.warpThreads > target.largestBlock) {
    plan.shortfall = fmt::format("{} needs {} threads, and a block has {}", program.name,
                                 plan.warps * target.warpThreads, target.largestBlock);
  }
  return plan;
}

}  // namespace smalti::internal::codegen
