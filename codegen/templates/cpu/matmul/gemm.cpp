// GEMMs. The right operand lies in panels, [panel][depth][tile columns], packed when the
// model loads if it is constant and by each task if not. The left operand is broadcast from where
// it lies. A tile stays in registers over the whole depth, so the epilogue runs on registers too.
// A long depth is cut into parts, between which a task keeps its sums in scratch memory.

#include "codegen/templates/cpu/matmul/gemm.h"

#include <algorithm>

#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/common/parts.h"
#include "codegen/templates/cpu/matmul/orientation.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace cpu {
namespace {

/// A block of rows has at least this many tiles, however deep they are, to amortise each panel.
constexpr int64_t fewestRowTiles = 8;
/// Deeper sums are made in parts, since rounding errors grow with the length of a sum.
constexpr int64_t longestSum = 4096;
/// The depth of the panels that a task copies at once. It leaves room in the cache for several, so
/// that the copy reads long runs, and yet a tile's sums are seldom put down.
constexpr int64_t longestStagedPart = 256;
/// Beside the work of more row tiles, the wait for the panels to copy hardly shows.
constexpr int64_t mostTilesThatFetch = 16;
/// Of a task, in second-level caches. They are read once for each part, so they may exceed it.
constexpr int64_t mostParkedSums = 2;
/// A dynamic number of rows leaves half of the last tile empty on average. Code for a tile of half
/// the height saves a sixteenth of the time of this many tiles; with more, it is not worth
/// compiling. Half as many also get a tile of three quarters.
constexpr int64_t mostTilesWithLowerLast = 4;
/// The steps of the depth that are copied to one panel before the next. They share the work of
/// finding the columns, and are few enough for the prefetcher to follow.
constexpr int64_t stepsCopiedTogether = 8;

class Matmul {
 public:
  Matmul(const Problem& problem, const Contract& contract)
      : problem_(problem),
        contract_(oriented(problem, contract)),
        type_(problem.stage.result.type()),
        rows_(countOf(contract_.m)),
        columns_(countOf(contract_.n)),
        depth_(countOf(contract_.k)),
        deepest_(mostOf(depth_, problem.sizes)),
        packsRight_(isPackable(problem.stage, contract_.right) && columns_.integer() &&
                    depth_.integer()),
        parts_(divideUp(deepest_, packsRight_ ? longestSum : longestStagedPart)),
        partDepth_(parts_ == 1 ? deepest_
                               : roundUp(divideUp(deepest_, parts_), cacheLineBytes / 4)),
        packsLeft_(!isReadInPlace() && !packsRight_ && isPackable(problem.stage, contract_.left) &&
                   rows_.integer() && depth_.integer()),
        stagesLeft_(!isReadInPlace() && !packsLeft_),
        tile_(chooseTile(problem, rows_, columns_,
                         {.evenRows = stagesLeft_ || packsLeft_ || hasEvenRows(),
                          .narrowsLastPanel = true,
                          .suitsAnyRows = isBoundByWeights()})),
        rowTiles_(ceilDivide(rows_, tile_.rows)),
        panels_(ceilDivide(columns_, tile_.columns)),
        b_(problem.stage, fmt::format("matmul_{}x{}", tile_.rows, tile_.columns)) {}

  Program write() {
    // The smaller operand stays in cache while the larger streams past it. Copied panels are there
    // already.
    rowsOutside_ = !packsRight_ || (size(rows_) > size(columns_) &&
                                    size(panels_) <= roomFor(problem_.target, panelBytes()));
    block_ = blockSize();
    const bool stages = !packsRight_ || (stagesLeft_ && !rowsOutside_);
    // A piece of several parts would fetch its share of the other operand anew.
    const bool isCut = !stages && (parts_ == 1 || block_.rows == 1 || block_.columns == 1);
    piece_ = isCut ? choosePiece(problem_.target, block_, rowsOutside_, cyclesPerCell()) : block_;
    const Cut down(b_, problem_, rowTiles_, block_.rows),
        across(b_, problem_, panels_, block_.columns);
    const Expr pieceRows = b_.parameter(piece_.rows);
    pieceColumns_ = panels_ == 1 ? 1 : b_.parameter(piece_.columns);
    const Exprs task =
        b_.tasks({countOf(contract_.batch), down.blocks, across.blocks,
                  panels_ == 1 ? 1 : b_.parameter(ceilDivide(across.size, pieceColumns_)),
                  b_.parameter(ceilDivide(down.size, pieceRows))});
    const Work work{.matrix = Point().within(contract_.batch, task[0]),
                    .rowTiles = down[task[1]].part(pieceRows, task[4]),
                    .panels = across[task[2]].part(pieceColumns_, task[3]),
                    .blockPanels = across[task[2]],
                    .earlierRowTiles = task[4] * pieceRows};

    stagesRight_ = !packsRight_ && (block_.rows > 1 || !runsAlong(problem_, contract_.right,
                                                                  contract_.n, contract_.k));
    // Where rows are outside, a row tile is staged just before its use, and never leaves the cache.
    if (stagesLeft_)
      left_ = b_.scratch(type_, (rowsOutside_ ? 1 : block_.rows) * tile_.rows * pitch());
    if (packsLeft_) contract_.left = packLeft();
    if (packsRight_) right_ = packRight();
    if (stagesRight_) right_ = b_.scratch(type_, block_.columns * partDepth_ * tile_.columns);
    if (parts_ == 1) {
      multiplyPart(work, {0, depth_});
    } else {
      parked_ = b_.scratch(type_, piece_.rows * piece_.columns * tile_.rows * tile_.columns);
      b_.loop(maximum(ceilDivide(depth_, partDepth_), 1),
              [&](const Expr& part) { multiplyPart(work, {depth_, partDepth_, part}); });
    }
    return b_.finish(problem_.sizes);
  }

 private:
  /// What one task computes.
  struct Work {
    Point matrix;
    Share rowTiles, panels;
    Share blockPanels;     ///< Of the block of which it is a piece
    Expr earlierRowTiles;  ///< Of that block
  };

  int64_t size(const Expr& extent) const { return mostOf(extent, problem_.sizes); }
  int64_t panelBytes() const { return partDepth_ * tile_.columns * bytesOf(type_); }

  void multiplyPart(const Work& work, const Share& part) {
    if (stagesRight_) stageRight(work, part);
    if (stagesLeft_ && !rowsOutside_) {
      b_.loop(work.rowTiles.count, [&](const Expr& slot) {
        stageLeft(work.matrix, work.rowTiles.first + slot, part, slot);
      });
    }
    const auto multiply = [&](const Expr& rowTile, const Expr& panel) {
      forRowTile(work.rowTiles.first + rowTile, [&](const RegisterTile& shape) {
        forPanel(b_, shape, columns_, work.panels.first + panel,
                 [&](const PanelTile& tile) { multiplyTile(work, part, rowTile, panel, tile); });
      });
    };
    forEachTile(b_, work.rowTiles.count, work.panels.count, rowsOutside_, multiply,
                [&](const Expr& outer) {
                  if (rowsOutside_ && stagesLeft_)
                    stageLeft(work.matrix, work.rowTiles.first + outer, part, 0);
                });
  }

  /// Calls `body` with the shape of that row tile.
  void forRowTile(const Expr& rowTile, const std::function<void(const RegisterTile&)>& body) {
    if (rows_.integer() || tile_.rows < 4 || size(rowTiles_) > mostTilesWithLowerLast ||
        isTrue(tile_.rows <= rows_) || isTrue(equal(rows_ % tile_.rows, 0))) {
      return body(tile_);
    }
    const Expr left = rows_ - rowTile * tile_.rows;
    Expr isTaller = boolean(true);
    RegisterTile shape = tile_;
    for (int64_t quarters = 2; quarters <= 4; ++quarters) {
      if (quarters == 3 && 2 * size(rowTiles_) > mostTilesWithLowerLast) continue;
      shape.rows = tile_.rows * quarters / 4;
      b_.when(quarters < 4 ? isTaller & (left <= shape.rows) : isTaller, [&] { body(shape); });
      isTaller = left > shape.rows;
    }
  }

  /// `rowTile` and `panel` count from the task's first.
  void multiplyTile(const Work& work, const Share& part, const Expr& rowTile, const Expr& panel,
                    const PanelTile& tile) {
    const Expr row = rowOf(work.rowTiles.first + rowTile, tile.i, tile_.rows, rows_);
    const Point columns = columnOf(work, tile, tile.j);
    const Line left = [&](const Expr& k) {
      if (!stagesLeft_) return leftElement(work.matrix, row, part.first + k);
      return b_.load(left_, stagedAt(rowsOutside_ ? 0 : rowTile, tile.i, k));
    };
    const Line right = [&](const Expr& k) {
      if (stagesRight_) return b_.load(right_, (panel * partDepth_ + k) * tile_.columns + tile.j);
      if (!packsRight_) return orZero(columns.within(contract_.k, part.first + k), contract_.right);
      return b_.load(right_, packedAt(work.matrix, tile.panel, part.first + k) + tile.j);
    };
    const Point point = columns.within(contract_.m, row);
    const Expr isFirst = equal(part.first, 0), isLast = part.first + part.count >= depth_;
    b_.when(isLast, [&] { prefetchOutputs(b_, problem_.stage, point, tile.j); });
    const Expr sums =
        b_.tile({tile.i, tile.j}, parts_ == 1 ? point(contract_.bias) : zeroOf(type_));
    accumulate(b_, sums, part.count, left, right, lookaheadFor(work, part, rowTile, panel));
    if (parts_ > 1) {
      const Expr place =
          ((rowTile * pieceColumns_ + panel) * tile_.rows + tile.i) * tile_.columns + tile.j;
      b_.when(isFirst, [&] { b_.assign(sums, sums + point(contract_.bias)); });
      b_.when(!isFirst, [&] { b_.assign(sums, sums + b_.load(parked_, place)); });
      b_.when(!isLast, [&] { b_.store(parked_, place, sums); });
    }
    const bool down = lengthOf(tile.i) == tile_.rows && storesDown(problem_, contract_.m);
    b_.when(isLast, [&] {
      forRowsOf(b_, work.rowTiles.first + rowTile, tile_.rows, rows_, down, [&](const Line& rowAt) {
        storeTile(b_, problem_.stage, columns.within(contract_.m, rowAt(tile.i)), sums);
      });
    });
  }

  Lookahead lookaheadFor(const Work& work, const Share& part, const Expr& rowTile,
                         const Expr& panel) {
    if (stagesRight_ && block_.rows <= mostTilesThatFetch &&
        (parts_ > 1 || block_.columns < size(panels_))) {
      return fetchPanels(work, part, rowTile * block_.columns + panel);
    }
    if (rowsOutside_) {
      if (parts_ > 1) return {};
      return fetchRows(work.matrix, work.rowTiles.first + rowTile + 1, block_.columns, panel);
    }
    // Where the cache holds one panel, fetching the next evicts it. That only pays over many rows.
    if (roomFor(problem_.target, panelBytes()) == 1 && block_.rows <= 2) return {};
    const Expr next = nextPanel(b_, work.panels.first + panel, work.blockPanels, block_);
    return {b_,
            right_,
            packedAt(work.matrix, next, part.first),
            part.count,
            tile_.columns,
            block_.rows,
            work.earlierRowTiles + rowTile};
  }

  /// Whether the left operand is a plain load that runs along the depth.
  bool isReadInPlace() const {
    const Expr& left = contract_.left;
    if (left.op() != Op::Load || !isTrue(left.mask()) || collect(left, Op::Load).size() > 1 ||
        problem_.stage.buffers[left.id()].type != type_) {
      return false;
    }
    const Expr k = axis(-1, depth_);
    return deepest_ == 1 || strideOf(Point().within(contract_.k, k)(left.operand(0)), k) == 1;
  }

  /// Between the rows of one of the left operand's loads.
  std::optional<Expr> rowStride(const Expr& read) const {
    const Expr row = axis(-1, rows_);
    return strideOf(Point().within(contract_.m, row)(read.operand(0)), row);
  }

  /// Fetches a row tile of the left operand, if that is one piece of memory.
  Lookahead fetchRows(const Point& matrix, const Expr& rowTile, int64_t passes, const Expr& pass) {
    const Expr read = mainLoad(contract_.left);
    if (!read.defined() || collect(read, Op::Load).size() > 1 || rowStride(read) != depth_)
      return {};
    const Point first = matrix.within(contract_.m, rowTile * tile_.rows).within(contract_.k, 0);
    if (!b_.isDynamic() || panels_ == 1)
      return {b_, read.id(), first(read.operand(0)), depth_, tile_.rows, passes, pass};
    // One program serves any number of passes. With several, it asks for some lines twice.
    Lookahead lookahead(b_, read.id(), 0, depth_, tile_.rows, 1, 0);
    lookahead.elementsPerStep = b_.parameter(divideUp(tile_.rows, passes));
    lookahead.offset = first(read.operand(0)) + pass * depth_ * lookahead.elementsPerStep;
    return lookahead;
  }

  /// Fetches what the next copy of the right operand will read, in the order in which that lies.
  Lookahead fetchPanels(const Work& work, const Share& part, const Expr& pass) {
    const Expr read = mainLoad(contract_.right);
    if (!read.defined() || collect(read, Op::Load).size() > 1) return {};
    const int64_t width = std::min(block_.columns * tile_.columns, size(columns_));
    const int64_t run = copiesDown() ? partDepth_ : width;
    const Expr column = work.panels.first * tile_.columns + (parts_ > 1 ? 0 : width);
    const Expr step = part.first + (parts_ > 1 ? partDepth_ : 0);
    Lookahead lookahead(b_, read.id(), 0, partDepth_, width, block_.rows * block_.columns, pass);
    lookahead.place = [=, this](const Expr& element) {
      const Expr along = element % run, across = element / run;
      return work.matrix.within(contract_.n, column + (copiesDown() ? across : along))
          .within(contract_.k, step + (copiesDown() ? along : across))(read.operand(0));
    };
    return lookahead;
  }

  /// One row by weights that outgrow the L1 cache many times over, as in a decode step. Their
  /// fetching sets the pace whatever the tile.
  bool isBoundByWeights() const {
    const int64_t weights = (depth_ * columns_).integer().value_or(0);
    return packsRight_ && rows_ == 1 && weights >= 2 * problem_.target.level1Bytes;
  }

  bool hasEvenRows() const {
    const std::optional<Expr> stride = rowStride(contract_.left);
    // Rows that are a multiple of 2 KiB apart compete for the same few lines of the cache.
    return rows_.bounds().low >= mostTileRows && stride && stride->integer() &&
           *stride->integer() * bytesOf(type_) % 2048 != 0;
  }

  Block blockSize() const {
    const Target& target = problem_.target;
    const double fetch = deepest_ * bytesOf(type_) * cyclesPerFarByte;
    const int64_t room = roomFor(target, partDepth_ * tile_.rows * bytesOf(type_));
    Side rows{size(rowTiles_), rowsOutside_ ? size(rowTiles_) : std::max(room, fewestRowTiles),
              tile_.rows * fetch * (stagesLeft_ ? 2 : 1)};
    Side panels{size(panels_), packsRight_ ? size(panels_) : roomFor(target, 2 * panelBytes()),
                tile_.columns * fetch * (packsRight_ ? 1 : 3)};
    if (parts_ > 1) {
      const int64_t tiles =
          mostParkedSums * target.level2Bytes / (tile_.rows * tile_.columns * bytesOf(type_));
      Side &outer = rowsOutside_ ? rows : panels, &inner = rowsOutside_ ? panels : rows;
      outer.mostPerTask = tiles / std::min(inner.units, inner.mostPerTask);
    }
    return chooseBlock(problem_.target, sizeOf(contract_.batch, problem_.sizes), rows, panels,
                       cyclesPerCell());
  }

  double cyclesPerCell() const { return deepest_ * tile_.cyclesPerStep; }

  Expr leftElement(const Point& matrix, const Expr& row, const Expr& k) const {
    return matrix.within(contract_.m, row).within(contract_.k, k)(contract_.left);
  }

  int64_t pitch() const { return pitchFor(problem_.target, type_, partDepth_); }
  Expr stagedAt(const Expr& slot, const Expr& i, const Expr& k) const {
    return (slot * tile_.rows + i) * pitch() + k;
  }

  void stageLeft(const Point& matrix, const Expr& rowTile, const Share& part, const Expr& slot) {
    const bool down = runsAlong(problem_, contract_.left, contract_.m, contract_.k);
    const auto copy = [&](const Line& rowAt) {
      copyToScratch(
          b_, problem_.target, left_, tile_.rows, part.count, down,
          [&](const Expr& i, const Expr& k) { return stagedAt(slot, i, k); },
          [&](const Expr& i, const Expr& k) {
            return leftElement(matrix, rowAt(i), part.first + k);
          });
    };
    forRowsOf(b_, rowTile, tile_.rows, rows_, down, copy);
  }

  Expr rightElement(const Point& matrix, const Expr& panel, const Expr& k, const Expr& j) const {
    const Point point = inTiles(matrix, contract_.n, panel * tile_.columns + j, tile_.columns);
    return orZero(point.within(contract_.k, k), contract_.right);
  }

  /// The batch axes along which the right operand varies.
  Exprs rightBatch() const { return axesIn({contract_.right}, contract_.batch); }

  /// Where step `k` of a panel starts.
  Expr packedAt(const Point& matrix, const Expr& panel, const Expr& k) const {
    const Expr number = matrix(flatten(rightBatch(), extentsOf(rightBatch())));
    return ((number * panels_ + panel) * depth_ + k) * tile_.columns;
  }

  /// Gives the operand as a load that runs along the depth.
  Expr packLeft() {
    const int64_t pitch = pitchFor(problem_.target, type_, deepest_);
    const Exprs rows = joined({axesIn({contract_.left}, contract_.batch), contract_.m});
    const Expr k = b_.newAxis(pitch);
    const int packed =
        b_.pack(type_, joined({rows, {k}}), orZero(Point().at(contract_.k, k), contract_.left));
    return b_.load(packed, flat(rows) * pitch + flat(contract_.k));
  }

  int packRight() {
    const Exprs axes = b_.newAxes({panels_, depth_, tile_.columns});
    return b_.pack(type_, joined({rightBatch(), axes}),
                   rightElement({}, axes[0], axes[1], axes[2]));
  }

  bool copiesDown() const { return runsAlong(problem_, contract_.right, contract_.k, contract_.n); }

  /// Goes through the operand in the order in which it lies.
  void stageRight(const Work& work, const Share& part) {
    const auto forEachPanel = [&](const std::function<void(const Expr&, const PanelTile&)>& body) {
      b_.loop(work.panels.count, [&](const Expr& panel) {
        forPanel(b_, tile_, columns_, work.panels.first + panel, std::bind_front(body, panel));
      });
    };
    const auto placeOf = [&](const Expr& panel, const Expr& k, const Expr& j) {
      return (panel * partDepth_ + k) * tile_.columns + j;
    };
    const auto elementOf = [&](const Point& column, const Expr& k) {
      return orZero(column.within(contract_.k, part.first + k), contract_.right);
    };
    if (copiesDown()) {
      return forEachPanel([&](const Expr& panel, const PanelTile& tile) {
        copyToScratch(b_, problem_.target, right_, part.count, tile.j.extent(), true,
                      std::bind_front(placeOf, panel), [&](const Expr& k, const Expr& j) {
                        return elementOf(columnOf(work, tile, j), k);
                      });
      });
    }
    const Expr read = mainLoad(contract_.right);
    b_.loop(ceilDivide(part.count, stepsCopiedTogether), [&](const Expr& number) {
      const Share steps(part.count, stepsCopiedTogether, number);
      forEachPanel([&](const Expr& panel, const PanelTile& tile) {
        Point column = columnOf(work, tile, tile.j);
        // LLVM leaves a division by a symbol inside the loop.
        if (read.defined() && !strideOf(column(read.operand(0)), tile.j)) {
          for (Expr& index : column.to) index = contains(index, tile.j) ? b_.keep(index) : index;
        }
        b_.loop(steps.count, [&](const Expr& k) {
          b_.store(right_, placeOf(panel, steps.first + k, tile.j),
                   elementOf(column, steps.first + k));
        });
      });
    });
  }

  Point columnOf(const Work& work, const PanelTile& tile, const Expr& j) const {
    return work.matrix.within(contract_.n, tile.panel * tile_.columns + j)
        .onlyIf(substitute(tile.inside, {tile.j}, {j}));
  }

  const Problem& problem_;
  Contract contract_;
  ElementType type_;
  Expr rows_;
  Expr columns_;
  Expr depth_;
  int64_t deepest_;
  bool packsRight_;
  int64_t parts_;  ///< Of the depth, at most
  int64_t partDepth_;
  bool packsLeft_;
  bool stagesLeft_;
  RegisterTile tile_;
  Expr rowTiles_;
  Expr panels_;
  Builder b_;

  bool rowsOutside_ = false;
  bool stagesRight_ = false;
  Block block_{}, piece_{};
  Expr pieceColumns_;
  // Buffers
  int left_ = 0;    ///< Its staged rows
  int right_ = 0;   ///< Its panels
  int parked_ = 0;  ///< The sums of the earlier parts
};

}  // namespace

Program matmul(const Problem& problem, const Contract& contract) {
  return Matmul(problem, contract).write();
}

}  // namespace cpu

Candidates cpuGemmCandidates(const Problem& problem) {
  if (Candidates packed = cpu::quantisedGemm(problem); !packed.empty()) return packed;
  const Contract& contract = std::get<Contract>(problem.stage.anchor);
  if (Candidates narrow = cpu::narrowGemm(problem, contract, boolean(true)); !narrow.empty())
    return narrow;
  if (Candidates dots = cpu::dotProductGemm(problem, contract); !dots.empty()) return dots;
  return {[=] { return cpu::matmul(problem, contract); }};
}

}  // namespace smalti::internal::codegen
