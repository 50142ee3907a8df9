#include "codegen/templates/gpu/matmul/epilogue.h"

#include <algorithm>

#include "codegen/templates/gpu/matmul/column_sums.h"

namespace smalti::internal::codegen {
namespace {

/// What the epilogue reads is fetched before the matmul, if a thread has few results, and the
/// registers for that.
constexpr int64_t mostKeptResults = 32, mostKeptRegisters = 96;
/// In steps. A longer main loop hides even an epilogue that waits for memory.
constexpr int64_t longestExposedLoop = 24;

bool isColumnLoad(const Gemm& gemm, const Expr& read) {
  return !containsAny(read, gemm.m) && !has(read, Op::Variable);
}

}  // namespace

Expr sharingColumnLoads(const Gemm& gemm, const Expr& value, const Point& point,
                        const Point& column) {
  Exprs masked, shared;
  for (const Expr& read : collect(value, Op::Load)) {
    if (!isColumnLoad(gemm, read) || point(read).op() != Op::Load) continue;
    masked.push_back(point(read));
    shared.push_back(column(read));
  }
  return substitute(point(value), masked, shared);
}

Expr keepingColumnLoads(Builder& b, const Gemm& gemm, const Expr& value, const Point& column) {
  return replaceLoads(value, [&](const Expr& read) {
    return isColumnLoad(gemm, read) ? b.keep(column(read)) : read;
  });
}

Expr pipelinableEpilogueLoad(const Stage& stage, const Gemm& gemm, const Exprs& values) {
  Expr found;
  for (const Expr& read : nodesOf(values, Op::Load)) {
    if (gemm.halo == 0 && containsAny(read, gemm.m) &&
        isCopyable(stage, {read, gemm.batch, gemm.m, gemm.n}))
      found = read;
  }
  return found;
}

Epilogue::Epilogue(Builder& b, const Problem& problem, const Gemm& gemm, const Tiling& tiling,
                   GemmBand& band, const Expr& firstPlace, const Expr& j)
    : b_(b),
      stage_(problem.stage),
      gemm_(gemm),
      j_(j),
      column_(band.atColumn(firstPlace + j)),
      point_(band.atResult(firstPlace + j)) {
  const Exprs values = mapped(gemm.outputs, &Output::value);
  const int64_t threads = tiling.warps * problem.target.warpThreads;
  const int64_t results = tiling.m * tiling.n / tiling.splitK / threads;
  // What is loaded for a column serves two of a thread's results or more.
  int64_t registers = 0;
  for (const Expr& read : nodesOf(values, Op::Load)) {
    if (containsAny(read, gemm.n)) registers += isColumnLoad(gemm, read) ? results / 2 : results;
  }
  if (tiling.pipelinesEpilogue) {
    const Expr load = pipelinableEpilogueLoad(problem.stage, gemm, values);
    pipelined_ =
        band.pipelineEpilogue(load, b.newAxis(1), firstPlace, j, std::max(tiling.consumers, 2));
    point_ = point_.with(load, substitute(pipelined_, {j}, {band.columnAt(j)}));
  } else if (results <= mostKeptResults &&
             registers <= mostKeptRegisters / (tiling.consumers > 2 ? 2 : 1)) {
    for (const Expr& read : nodesOf(values, Op::Load)) {
      if (isColumnLoad(gemm, read) && problem.stage.buffers[read.id()].constant)
        point_ = point_.with(read, b.keep(column_(read)));
    }
    point_ = keepLoads(b, problem.stage, values, point_);
  } else if (isTrue(GemmBand::stepsOf(problem, gemm) <= longestExposedLoop)) {
    // Registers hold only a few loads at a time, each of which would wait for memory.
    for (const Expr& read : nodesOf(values, Op::Load)) {
      const Expr& offset = read.operand(0);
      if (isPlainLoad(read) && !problem.stage.buffers[read.id()].constant &&
          !has(offset, Op::Variable) && containsAny(offset, gemm.m) && containsAny(offset, gemm.n))
        b.prefetch(read.id(), point_(offset));
    }
  }
}

void Epilogue::store(const Expr& firstRow, const Expr& i) {
  const auto valueOf = [&](const Output& it) {
    return sharingColumnLoads(gemm_, it.value, point_, column_);
  };
  const Output* summed = gemm_.columnSums ? &gemm_.outputs[gemm_.columnSums->source] : nullptr;
  if (pipelined_.defined()) b_.advance(pipelined_);
  for (const Output& output : gemm_.outputs) {
    if (&output != summed)
      b_.store(output.buffer, point_(output.offset), valueOf(output), point_.valid);
  }
  // It comes last, to take the accumulators' registers.
  const Expr elements = summed ? b_.tile({i, j_}, valueOf(*summed)) : Expr();
  if (pipelined_.defined()) b_.release(pipelined_);
  if (!summed) return;
  const Buffer& buffer = stage_.buffers[summed->buffer];
  if (!buffer.onChip) b_.store(summed->buffer, point_(summed->offset), elements, point_.valid);
  b_.assign(elements, asStored(buffer.type, buffer.mayOverflow, elements));
  storeColumnSums(b_, gemm_, elements, firstRow, point_, column_);
}

}  // namespace smalti::internal::codegen
