#include "codegen/templates/cpu/common/schedule.h"

#include <algorithm>
#include <cmath>

#include "codegen/templates/common/access.h"

namespace smalti::internal::codegen::cpu {
namespace {

/// Stands for a symbolic size where a choice must hold for all sizes; every tile divides it.
constexpr int64_t manyElements = 55440 * 64;
constexpr int64_t mostRowPointers = 8;
constexpr int64_t mostRowsOfOwnTile = 32, roundRows = 256;
/// A small bucket gets a tile of its own, and so a program of its own, only for this much.
constexpr double leastGainOfOwnTile = 1.15;

constexpr double cyclesPerTask = 400;
constexpr double cyclesPerPiece = 8000;
constexpr int64_t mostPieces = 16;
/// The rows over which a thread wants to use a panel that it has fetched.
constexpr int64_t rowsPerFetch = 48;

/// Two multiply-adds and two loads start in a cycle, and a multiply-add takes four. Fewer than a
/// dozen accumulators leave no slack for a late load, and the panel comes from a slower cache.
/// Before AVX-512 a broadcast is an instruction of its own, of which Zen 3 managed 4 in 3 cycles.
double cyclesPerStep(const Target& target, int64_t rows, int64_t vectors) {
  const double accumulators = rows * vectors;
  const double loading = rows * (target.vectorBytes < 64 ? 0.75 : 0.5) + vectors * 0.5;
  const double busiest = std::max({accumulators / 2, loading, 4.0});
  return busiest + 0.06 * rows + 0.15 * vectors + (accumulators < 12 ? 0.15 : 0);
}

/// For one step, summed over the numbers of rows in the upper half of a bucket.
double cyclesInBucket(const RegisterTile& tile, int64_t most) {
  int64_t tiles = 0;
  for (int64_t rows = most / 2 + 1; rows <= most; ++rows) tiles += divideUp(rows, tile.rows);
  return tiles * tile.cyclesPerStep;
}

/// The sizes into which `side` can be cut most evenly.
std::vector<int64_t> evenSizes(const Side& side) {
  const int64_t units = std::max<int64_t>(side.units, 1);
  std::vector<int64_t> sizes;
  for (int64_t most = std::clamp<int64_t>(side.mostPerTask, 1, units); most > 0;) {
    sizes.push_back(divideUp(units, divideUp(units, most)));
    most = std::min(sizes.back() - 1, sizes.back() * 31 / 32);
  }
  return sizes;
}

}  // namespace

int64_t lanesOf(const Target& target, ElementType type) {
  return target.vectorBytes / std::max(bytesOf(computeType(type)), 4);
}

RegisterTile chooseTile(const Problem& problem, const Expr& rows, const Expr& columns,
                        const TileNeeds& needs) {
  const Target& target = problem.target;

  // Without fused multiply-adds, a product needs a register of its own.
  const int64_t registers =
      target.vectorRegisters - 1 -
      std::max<int64_t>(needs.spareRegisters, target.vectorBytes < 32 ? 1 : 0);
  const int64_t width = std::max<int64_t>(columns.integer().value_or(manyElements), 1);
  int64_t lanes = lanesOf(target, problem.stage.result.type());
  // A shorter vector does the same work without a mask.
  if (lanes % width == 0) lanes = width;
  const auto best = [&](int64_t height, int64_t fewestVectors, int64_t mostVectors,
                        int waitingThreads) {
    RegisterTile choice{};
    double least = INFINITY;
    for (int64_t vectors = fewestVectors; vectors <= mostVectors; ++vectors) {
      const int64_t tallest = std::min(
          {registers / vectors - 1, needs.evenRows ? mostTileRows : mostRowPointers, height});
      for (int64_t tall = 1; tall <= tallest; ++tall) {
        const RegisterTile tile{tall, vectors * lanes, lanes, cyclesPerStep(target, tall, vectors)};
        const int64_t rest = divideUp(width % tile.columns, lanes);
        const double last = cyclesPerStep(target, tall, needs.narrowsLastPanel ? rest : vectors);
        const int64_t wholePanels = width / tile.columns;
        // The other threads wait for half a panel on average, which tells against wide ones.
        const double waiting = waitingThreads * tile.cyclesPerStep / 2 *
                               std::min(height, rowsPerFetch) / static_cast<double>(tall);
        const double cycles =
            (tile.cyclesPerStep * wholePanels + (rest > 0 ? last : 0)) * divideUp(height, tall) +
            waiting;
        if (cycles < least) choice = tile;
        least = std::min(least, cycles);
      }
    }
    return choice;
  };
  // A tile that suits one image's rows suits a batch of them too.
  const int64_t unit = std::max<int64_t>(knownMultiple(rows), 1);
  const bool isKnown = (rows.integer() && !needs.suitsAnyRows) || unit >= mostTileRows;
  const int64_t height = isKnown ? unit : manyElements;
  // With more rows than columns, the threads share out the rows instead.
  const int waitingThreads = needs.narrowsLastPanel && height < width ? target.processors - 1 : 0;
  const int64_t vectors =
      needs.vectors > 0 ? needs.vectors : best(height, 1, 4, waitingThreads).columns / lanes;
  // Few runs are at their bucket's limit, so the larger buckets all take one height.
  const int64_t most = mostOf(rows, problem.sizes);
  if (rows.integer()) return best(most, vectors, vectors, 0);
  const RegisterTile shared = best(isKnown ? unit : roundRows, vectors, vectors, 0);
  if (most > mostRowsOfOwnTile) return shared;
  const RegisterTile own = best(most, vectors, vectors, 0);
  // A batch is often a power of two, and so at its limit. The pixels of a scaled image seldom are.
  if (!has(rows, Op::FloorDivide)) return own;
  return cyclesInBucket(own, most) * leastGainOfOwnTile < cyclesInBucket(shared, most) ? own
                                                                                       : shared;
}

Block chooseBlock(const Target& target, int64_t grids, const Side& rows, const Side& columns,
                  double cyclesPerCell) {
  Block best{1, 1, INFINITY, false};
  for (const int64_t height : evenSizes(rows)) {
    for (const int64_t width : evenSizes(columns)) {
      const int64_t tasks = grids * divideUp(rows.units, height) * divideUp(columns.units, width);
      const double task = cyclesPerTask + height * rows.cyclesPerUnit +
                          width * columns.cyclesPerUnit + cyclesPerCell * height * width;
      // Threads run at different speeds, so the last one ends part of a task after the others.
      const double rounds = divideUp(tasks, target.processors) + (target.processors > 1 ? 0.2 : 0);
      if (rounds * task < best.cycles)
        best = {height, width, rounds * task, tasks > target.processors};
    }
  }
  return best;
}

Block choosePiece(const Target& target, const Block& block, bool rowsOutside,
                  double cyclesPerCell) {
  Block piece = block;
  if (target.processors == 1) return piece;
  const int64_t cells = std::max<int64_t>(std::ceil(cyclesPerPiece / std::max(cyclesPerCell, 1.0)),
                                          block.rows * block.columns / mostPieces);
  const auto evenly = [](int64_t units, int64_t least) {
    return divideUp(units, std::max<int64_t>(units / least, 1));
  };
  if (rowsOutside) {
    piece.rows = evenly(block.rows, divideUp(cells, block.columns));
  } else {
    piece.rows = evenly(block.rows, cells);
    piece.columns = evenly(block.columns, divideUp(cells, block.rows));
  }
  return piece;
}

int64_t roomFor(const Target& target, int64_t bytes) {
  return std::max<int64_t>(target.level2Bytes * 3 / 4 / std::max<int64_t>(bytes, 1), 1);
}

Share::Share(const Expr& units, const Expr& size, const Expr& block)
    : first(block * size),
      count(isTrue(equal(units % size, 0)) ? size : minimum(size, units - first)) {}

Share Share::part(const Expr& size, const Expr& number) const {
  return {first + number * size, maximum(minimum(size, count - number * size), 0)};
}

Cut::Cut(Builder& b, const Problem& problem, Expr units, int64_t most) : units(std::move(units)) {
  const Expr& all = this->units;
  if (all == 1) {
    size = blocks = 1;
    return;
  }
  const int64_t planned = divideUp(mostOf(all, problem.sizes), most);
  const Expr fewest =
      maximum(ceilDivide(all, most), std::min<int64_t>(planned, 2 * problem.target.processors));
  size = b.parameter(all.integer() ? most : maximum(ceilDivide(all, fewest), 1));
  blocks = b.parameter(ceilDivide(all, size), {0, Bounds::unbounded});
}

}  // namespace smalti::internal::codegen::cpu
