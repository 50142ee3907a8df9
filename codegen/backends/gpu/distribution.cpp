#include "codegen/backends/gpu/distribution.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "ops/expr/expr_queries.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

constexpr int threadId = -2;
constexpr int floatsInVector = 4;

/// `threads` threads, `stride` apart, take turns at runs of `run` positions.
Spread cyclic(const Expr& thread, int64_t length, int64_t stride, int64_t threads, int64_t run) {
  SMALTI_CHECK(length % (threads * run) == 0);
  Spread spread{thread / stride % threads * run,
                {},
                static_cast<unsigned>((std::bit_ceil<uint64_t>(threads) - 1) * stride)};
  for (int64_t start = 0; start < length; start += threads * run) {
    for (int64_t next = 0; next < run; ++next) spread.offsets.push_back(start + next);
  }
  return spread;
}

/// Each warpgroup takes its own band of rows, in blocks of one instruction's M.
Spread warpgroupRows(const Expr& thread, int64_t length) {
  const int64_t band = length / (lengthOf(thread) / warpgroupThreads);
  SMALTI_CHECK(lengthOf(thread) % warpgroupThreads == 0 && band % warpgroupM == 0);
  Spread spread{thread / warpgroupThreads * band + thread / 32 % 4 * 16 + thread / 4 % 8, {}, ~3U};
  for (int64_t block = 0; block < band; block += warpgroupM) {
    spread.offsets.insert(spread.offsets.end(), {block, block + 8});
  }
  return spread;
}

/// How one Dot spreads its axes. That of K is for a left operand in registers.
struct DotSpreads {
  Spread m, n, k;
};

DotSpreads overWarpgroups(const Expr& thread, const Dot& dot, AccumulatorLayout layout,
                          ElementType type) {
  return {warpgroupRows(thread, lengthOf(dot.m())),
          cyclic(thread, lengthOf(dot.n()), 1, layout.threads, layout.run),
          cyclic(thread, lengthOf(dot.k), 1, layout.threads, 4 / bytesOf(type))};
}

/// Each warp takes a rectangle, `across` of which lie side by side.
DotSpreads overWarps(const Expr& thread, const Dot& dot, const MmaInstruction& instruction,
                     int across) {
  const int lines = instruction.lines, parts = instruction.parts;
  const int lanes = lines * parts;
  const int64_t down = lengthOf(thread) / lanes / across;
  const int64_t height = lengthOf(dot.m()) / down;
  const int64_t width = lengthOf(dot.n()) / across;
  SMALTI_CHECK(lengthOf(dot.m()) % (down * instruction.rows) == 0);
  const int lineStride = instruction.partsAdjacent ? parts : 1;
  const int partStride = instruction.partsAdjacent ? 1 : lines;

  DotSpreads spreads{cyclic(thread, height, lineStride, lines, 1),
                     cyclic(thread, width, partStride, parts, instruction.columnRun()),
                     cyclic(thread, lengthOf(dot.k), partStride, parts, instruction.columnRun())};
  spreads.m.first = spreads.m.first + thread / lanes / across * height;
  spreads.m.threadBits |= -(lanes * across);
  spreads.n.first = spreads.n.first + thread / lanes % across * width;
  spreads.n.threadBits |= (across - 1) * lanes;
  return spreads;
}

/// Sixteen threads share a row. Shared memory serves a warp's 16-byte loads twice as fast if lanes
/// that differ in bit 0, or in bit 1, want the same: so one of those bits goes to each operand.
DotSpreads overThreads(const Expr& thread, const Dot& dot, int cluster, bool leftIsPipeline,
                       int rowRun) {
  constexpr unsigned columnBits = 0b11101;
  const auto columns = [&](int64_t length, int64_t run) {
    Spread spread = cyclic(thread, length, 1, 16, run);
    return Spread{(thread / 4 % 8 * 2 + thread % 2) * run, spread.offsets, columnBits};
  };
  const Spread rows = cyclic(thread, lengthOf(dot.m()), 16, lengthOf(thread) / 16, rowRun);
  const int64_t width = lengthOf(dot.n());
  const bool columnsAdjacent = dot.right.operand(0) == dot.k;
  const int64_t run = std::gcd(width / 16 / cluster, bufferAlignment / bytesOf(dot.tile.type()));
  return {{(thread / 32 * 2 + thread / 2 % 2) * rowRun, rows.offsets, ~columnBits},
          columns(width, columnsAdjacent && width % (16 * cluster) == 0 ? run : 1),
          leftIsPipeline ? Spread() : columns(lengthOf(dot.k), 1)};
}

bool needsWholeRows(const Program& program, const Dot& one) {
  return !statementsOf<SumAcrossCluster>(program).empty() ||
         std::ranges::any_of(statementsOf<Dot>(program), [&](const Dot* dot) {
           return dot->tile.operands() != one.tile.operands();
         });
}

DotSpreads spreadsOf(const Dot& dot, const Program& program, const Target& target,
                     const Expr& thread) {
  const ElementType type = operandTypeOf(program, dot);
  if (mmaKindOf(program, target, type) == MmaKind::Warpgroup)
    return overWarpgroups(thread, dot, accumulatorLayoutOf(target, type).value(), type);
  const MmaInstruction* instruction = mmaInstructionOf(target, type);
  if (!instruction) {
    return overThreads(thread, dot, program.config.cluster,
                       pipelineOf(program, dot.left) != nullptr,
                       wantsLeftTransposed(dot, program, target) ? floatsInVector : 1);
  }
  return overWarps(thread, dot, *instruction,
                   needsWholeRows(program, dot)
                       ? 1
                       : columnWarpsOf(*instruction, lengthOf(dot.m()), lengthOf(dot.n()),
                                       program.config.warps));
}

/// Whether one instruction can move `run` successive elements along `position`.
bool movesAsVector(const Expr& offset, const Expr& mask, const Expr& position, int64_t run) {
  const Expr member = axis(threadId - 1, run);
  const auto inRuns = [&](const Expr& it) {
    const Expr runs = axis(position.id(), divideUp(lengthOf(position), run));
    return substitute(it, {position}, {runs * run + member});
  };
  const Expr start = inRuns(offset) - member;
  return !contains(start, member) && !contains(inRuns(mask), member) &&
         knownMultiple(start) % run == 0;
}

/// Runs no longer than the widest vector that the program can move along a tile's last axis. Where
/// rows are not aligned, a warp's accesses to longer ones would use a few bytes of each sector.
Runs runsAlong(const Expr& position, const Program& program) {
  int64_t widest = 0;
  bool crossed = false;
  const auto note = [&](int buffer, const Expr& offset, const Expr& mask) {
    if (program.buffers[buffer].constant || !contains(offset, position)) return;
    if (widest < Runs().longest) widest = std::max(widest, widestVectorOf(offset, mask, position));
    crossed |= !isTrue(strideOf(offset, position).value_or(1) <= 4);
  };
  // Shared memory has no sectors.
  if (!program.pipelines.empty() || std::ranges::any_of(program.buffers, &ProgramBuffer::ordered))
    return {};
  Exprs roots;
  forEachStatement(program.body, [&](const Statement& statement) {
    if (const auto* store = std::get_if<Store>(&statement.kind()))
      note(store->buffer, store->offset, store->mask);
    std::ranges::copy(expressionsOf(statement), std::back_inserter(roots));
  });
  for (const Expr& read : nodesOf(roots, Op::Load)) note(read.id(), read.operand(0), read.mask());
  if (widest == 0) return {};
  // A transpose needs threads along the other axis too.
  return {widest, std::max<int64_t>((crossed ? 8 : 16) / widest, 4)};
}

}  // namespace

int64_t widestVectorOf(const Expr& offset, const Expr& mask, const Expr& position) {
  int64_t run = Runs().longest;
  while (run > 1 && !movesAsVector(offset, mask, position, run)) run /= 2;
  return run;
}

MmaKind mmaKindOf(const Program& program, const Target& target, ElementType type) {
  if (program.config.tensorFloatGroups || usesWarpgroupMma(target, type)) return MmaKind::Warpgroup;
  return mmaInstructionOf(target, type) ? MmaKind::Warp : MmaKind::MultiplyAdds;
}

std::vector<Exprs> Distribution::elements(const Exprs& axes) const {
  std::vector<Exprs> found = {{}};
  for (const Expr& position : axes) {
    const Spread& spread = spreads.at(position);
    Exprs held;
    for (const int64_t offset : spread.offsets) held.push_back(spread.first + offset);
    std::vector<Exprs> longer;
    for (const Exprs& prefix : found) {
      for (const Expr& last : held) longer.emplace_back(prefix).push_back(last);
    }
    found = std::move(longer);
  }
  return found;
}

int64_t Distribution::countOf(const Exprs& axes) const {
  int64_t count = 1;
  for (const Expr& position : axes) count *= std::ssize(spreads.at(position).offsets);
  return count;
}

int64_t Distribution::registerOf(const Exprs& axes, std::span<const Expr> positions) const {
  int64_t index = 0;
  for (int dimension = 0; dimension < axes.size(); ++dimension) {
    const auto& [first, offsets, bits] = spreads.at(axes[dimension]);
    const auto offset = (positions[dimension] - first).integer();
    const auto found = std::find(offsets.begin(), offsets.end(), offset);
    if (found == offsets.end()) {
      internalError("a thread reads position {} of a tile, which another thread holds",
                    toString(positions[dimension]));
    }
    index = index * std::ssize(offsets) + (found - offsets.begin());
  }
  return index;
}

unsigned Distribution::threadBitsOf(const Exprs& axes) const {
  unsigned bits = 0;
  for (const Expr& position : axes) {
    const unsigned more = spreads.at(position).threadBits;
    if ((bits & more) != 0) internalError("the tile axes {} cannot meet", toString(axes));
    bits |= more;
  }
  return bits;
}

Expr Distribution::ownerOf(const Exprs& axes) const {
  const unsigned used = threadBitsOf(axes);
  Expr replica = 0;
  for (int64_t bit = 1; bit < lengthOf(thread); bit *= 2) {
    if ((used & bit) == 0) replica = replica + thread / bit % 2 * bit;
  }
  return equal(replica, 0);
}

void Distribution::spreadInRuns(const Exprs& axes, Runs runs) {
  const int64_t length = lengthOf(axes.back());
  const int64_t available = int64_t{1} << std::countr_zero<uint64_t>(lengthOf(thread));
  // The other axes have first call on further threads.
  const int64_t reserved = std::gcd(length / std::gcd(length, runs.longest), runs.sideBySide);
  std::vector<int64_t> threads;
  int64_t left = available / reserved;
  for (const Expr& position : std::span(axes).first(axes.size() - 1)) {
    left /= threads.emplace_back(std::gcd(lengthOf(position), left));
  }
  threads.push_back(std::gcd(length, left * reserved));
  int64_t stride = 1;
  for (size_t dimension = axes.size(); dimension-- > 0;) {
    const bool last = dimension + 1 == axes.size();
    const int64_t run = last ? std::gcd(length / threads.back(), runs.longest) : 1;
    spreads[axes[dimension]] =
        cyclic(thread, lengthOf(axes[dimension]), stride, threads[dimension], run);
    stride *= threads[dimension];
  }
}

void Distribution::spreadByRows(const Expr& rows, const Expr& columns) {
  const int64_t available = int64_t{1} << std::countr_zero<uint64_t>(lengthOf(thread));
  const int64_t down = std::gcd(lengthOf(rows), available), run = Runs().longest;
  spreads[rows] = cyclic(thread, lengthOf(rows), 1, down, 1);
  spreads[columns] = cyclic(thread, lengthOf(columns), down,
                            std::gcd(lengthOf(columns) / run, available / down), run);
}

bool wantsLeftTransposed(const Dot& dot, const Program& program, const Target& target) {
  constexpr int64_t fewestSums = 64;
  const Pipeline* left = pipelineOf(program, dot.left);
  const int64_t threads = int64_t{program.config.warps} * target.warpThreads;
  const int64_t rows = lengthOf(dot.m()), columns = lengthOf(dot.n());
  return left && left->type == ElementType::Float32 && !usesMma(target, left->type) &&
         dot.left.operand(1) == dot.k && rows * columns >= fewestSums * threads &&
         rows % (threads / 16 * floatsInVector) == 0;
}

bool takesSumsAsTensorFloats(const Dot& dot, const Program& program) {
  return program.config.tensorFloatGroups && operandTypeOf(program, dot) == ElementType::Float32 &&
         std::ranges::count(statementsOf<Dot>(program), dot.k, &Dot::n) > 0;
}

Distribution distribute(const Program& program, const Target& target) {
  const int threads = program.config.warps * target.warpThreads;
  Distribution result{axis(threadId, threads)};
  for (const Exprs& shape : program.tileShapes)
    result.spreadInRuns(shape, runsAlong(shape.back(), program));

  // Dots decide the spread of their own axes.
  const Expr& thread = result.thread;
  forEachStatement(program.body, [&](const Statement& statement) {
    if (const auto* dot = std::get_if<Dot>(&statement.kind())) {
      DotSpreads spreads = spreadsOf(*dot, program, target, thread);
      result.spreads[dot->m()] = std::move(spreads.m);
      result.spreads[dot->n()] = std::move(spreads.n);
      if (!pipelineOf(program, dot->left) && !takesSumsAsTensorFloats(*dot, program))
        result.spreads[dot->k] = std::move(spreads.k);
    }
    const auto* sum = std::get_if<SumAcrossCluster>(&statement.kind());
    if (sum && sum->share != sum->whole) {
      Spread share = result.spreads.at(sum->whole.operand(1));
      share.offsets.resize(share.offsets.size() / program.config.cluster);
      result.spreads[sum->share.operand(1)] = std::move(share);
    }
  });
  return result;
}

}  // namespace smalti::internal::codegen
