#include "codegen/backends/gpu/thread.h"

#include "codegen/llvm/storage.h"
#include "codegen/tile/analysis.h"
#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {

Thread::Thread(const Program& program, const Target& target, const BlockPlan& plan,
               CreateVendor* createVendor)
    : program(program),
      target(target),
      plan(plan),
      accuracy(accuracyOf(program, target)),
      vendor(createVendor(program, target, plan)),
      f(vendor->function()) {
  for (const ProgramBuffer& buffer : program.buffers) {
    const bool shared = std::holds_alternative<Scratch>(buffer.kind);
    memories.push_back({buffer.type, {}, shared, buffer.constant, 0, buffer.mayOverflow});
  }
  const Signature& signature = vendor->signature();
  int next = 0;
  for (const int buffer : signature.buffers) memories[buffer].base = vendor->address(next++);
  if (signature.faults) faultWord = vendor->address(next++);
  for (const Expr& size : signature.symbols) bind(size, f.parameter(next++));

  sharedBase = vendor->sharedBase();
  const ir::Value index = vendor->threadIndex();
  const BlockConfig& config = program.config;
  lane = f.remainder(index, word(target.warpThreads));
  warp = f.divide(index, word(target.warpThreads));
  if (!program.pipelines.empty()) warp = vendor->uniform(warp);
  consumer = config.consumers == 1 ? word(0) : f.divide(warp, word(config.warps));
  const bool alone = config.consumers * plan.ranks == 1;
  warpInConsumer = alone ? warp : f.remainder(warp, word(config.warps));
  if (plan.ranks == 1) {
    rank = f.remainder(vendor->blockIndex(), word(config.cluster));
  } else {
    rank = f.divide(warp, word(config.warps));
    sharedBase = f.add(sharedBase, f.multiply(rank, word(plan.rankBytes)));
  }
  bind(program.rank, rank);
  bind(plan.distribution.thread,
       alone ? index : f.remainder(index, word(config.warps * target.warpThreads)));

  for (size_t buffer = 0; buffer < memories.size(); ++buffer) {
    if (memories[buffer].shared)
      memories[buffer].base = f.allocate(sharedAddress(plan.scratch[buffer]));
  }
  for (const PipelinePlan& pipeline : plan.pipelines) {
    memories.push_back({pipeline.type, f.allocate(sharedAddress(pipeline.start)), true, false,
                        pipeline.swizzleBytes});
  }
  memories.push_back({ElementType::Float32,
                      f.allocate(f.add(sharedAddress(plan.exchange),
                                       f.multiply(consumer, word(plan.exchangeBytes)))),
                      true});

  forEachStatement(program.body, [&](const Statement& statement) {
    const Expr tile = tileDefinedBy(statement);
    if (!tile.defined() || tiles_.contains(tile.id())) return;
    Tile& made = tiles_[tile.id()] = {tile.operands()};
    made.slots.resize(plan.distribution.countOf(made.axes));
    for (ir::Value& slot : made.slots)
      slot = f.allocate(ir::computeTypeOf(f.module(), tile.type()));
  });
}

ir::Value Thread::stageAddress(int pipeline, ir::Value stage) {
  const PipelinePlan& ring = plan.pipelines[pipeline];
  return f.add(sharedAddress(ring.start), f.multiply(stage, word(ring.stageBytes())));
}

void Thread::pointAt(int pipeline, ir::Value stage) {
  f.write(memories[memoryOfPipeline(pipeline)].base, stageAddress(pipeline, stage));
}

ir::Value Thread::indexInConsumer() {
  return f.convert(bindings.at(plan.distribution.thread), lane.type());
}

void Thread::bind(const Expr& position, ir::Value value) {
  bindings[position] = f.convert(value, f.module().index());
}

void Thread::syncConsumer() {
  vendor->barrier(f.add(plan.ranks > 1 ? rank : consumer, word(1)),
                  program.config.warps * target.warpThreads);
}

void Thread::report(Fault fault, ir::Value happened) {
  vendor->storeGlobal(word(static_cast<int>(fault)), faultWord, 0, happened);
}

ir::Value Thread::registerAt(const Expr& element) {
  const Tile& tile = tiles_.at(element.id());
  return tile.slots[plan.distribution.registerOf(tile.axes, element.indices())];
}

ir::Values Thread::read(const Expr& tile) {
  ir::Values values;
  for (const ir::Value slot : tiles_.at(tile.id()).slots) values.push_back(f.read(slot));
  return values;
}

void Thread::write(const Expr& tile, const ir::Values& values) {
  const ir::Values& slots = tiles_.at(tile.id()).slots;
  SMALTI_CHECK(slots.size() == values.size());
  for (size_t position = 0; position < slots.size(); ++position) {
    f.write(slots[position], values[position]);
  }
}

Expr Thread::lowered(const Expr& value) const {
  return rewrite(lowerFunctions(value, accuracy, target), [&](const Expr& node) {
    const Pipeline* pipeline = pipelineOf(program, node);
    if (!pipeline) return node;
    const int position = pipelineIndexOf(program, node);
    return load(memoryOfPipeline(position), pipeline->type,
                {plan.pipelines[position].offsetOf(node.operand(0), node.operand(1))});
  });
}

Exprs Thread::atElements(const Expr& value, const Exprs& axes,
                         const Distribution& distribution) const {
  const Expr plain = lowered(value);
  return mapped(distribution.elements(axes),
                [&](const Exprs& positions) { return substitute(plain, axes, positions); });
}

}  // namespace smalti::internal::codegen
