// GEMMs. The right operand lies in panels, [panel][depth][tile columns], packed when the
// model loads if it is constant and by each task if not. The left operand is broadcast from where
// it lies. A tile stays in registers over the whole depth, so the epilogue runs on registers too.

#include "codegen/templates/cpu/matmul/gemm.h"

#include <algorithm>

#include "codegen/templates/common/traversal.h"
#include "codegen/templates/cpu/common/parts.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace cpu {
namespace {

/// A block of rows has at least this many tiles, however deep they are, to amortise each panel.
constexpr int64_t fewestRowTiles = 8;
/// Deeper sums are made in parts, since rounding errors grow with the length of a sum.
constexpr int64_t longestSum = 4096;

/// Where results are stored along the rows, as a convolution's are in NCHW, each run of rows
/// becomes a matrix of its own, so that a tile's stores are neighbours. If the left operand lies
/// that way too, the operands change places.
Contract oriented(const Problem& problem, Contract contract) {
  constexpr int64_t fewestRows = 64;
  const Expr& stored = problem.stage.outputs.front().offset;
  const Exprs rows = codegen::inMemoryOrder(contract.m, stored, problem.sizes);
  const Order order = mergeInnermost(rows, {stored});
  if (!rows.empty() && !varying(contract.n).empty() && strideOf(stored, rows.back()) == 1 &&
      typicalCount(order.columns) >= fewestRows) {
    std::erase_if(contract.m, [&](const Expr& it) { return std::ranges::count(order.rows, it); });
    contract.batch = joined({contract.batch, order.rows});
    if (runsAlong(problem, contract.left, contract.m, contract.k)) {
      std::swap(contract.m, contract.n);
      std::swap(contract.left, contract.right);
    }
  }
  return inMemoryOrder(problem, contract);
}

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
        stagesLeft_(!isReadInPlace()),
        tile_(chooseTile(problem, rows_, columns_,
                         {.evenRows = stagesLeft_ || hasEvenRows(), .narrowsLastPanel = true})),
        rowTiles_(ceilDivide(rows_, tile_.rows)),
        panels_(ceilDivide(columns_, tile_.columns)),
        b_(problem.stage, fmt::format("matmul_{}x{}", tile_.rows, tile_.columns)) {}

  Program write() {
    // The smaller operand stays in cache while the larger streams past it.
    const int64_t panelBytes = deepest_ * tile_.columns * bytesOf(type_);
    const bool rowsOutside = packsRight_ && size(rows_) > size(columns_) &&
                             size(panels_) <= roomFor(problem_.target, panelBytes);
    const Block block = blockSize(rowsOutside);
    const bool stages = !packsRight_ || (stagesLeft_ && !rowsOutside);
    const Block piece =
        stages ? block : choosePiece(problem_.target, block, rowsOutside, cyclesPerCell());
    const Exprs task =
        b_.tasks({countOf(contract_.batch), ceilDivide(rowTiles_, block.rows),
                  ceilDivide(panels_, block.columns), divideUp(block.columns, piece.columns),
                  divideUp(block.rows, piece.rows)});
    const Point matrix = Point().within(contract_.batch, task[0]);
    const Share blockPanels(panels_, block.columns, task[2]);
    const Share panels = blockPanels.part(piece.columns, task[3]);
    const Share rowTiles = Share(rowTiles_, block.rows, task[1]).part(piece.rows, task[4]);

    // Where rows are outside, a row tile is staged just before its use, and never leaves the cache.
    if (stagesLeft_)
      staged_ = b_.scratch(type_, (rowsOutside ? 1 : block.rows) * tile_.rows * pitch());
    if (stagesLeft_ && !rowsOutside) {
      b_.loop(rowTiles.count,
              [&](const Expr& slot) { stageLeft(matrix, rowTiles.first + slot, slot); });
    }
    const int right = packsRight_ ? packRight() : b_.scratch(type_, deepest_ * tile_.columns);
    const bool readsRightInPlace = !packsRight_ && block.rows == 1 &&
                                   runsAlong(problem_, contract_.right, contract_.n, contract_.k);
    const auto startOf = [&](const Expr& panel) {
      return packsRight_ ? (packedMatrix(matrix) * panels_ + panel) * depth_ * tile_.columns : 0;
    };
    // Where the cache holds one panel, fetching the next evicts it. That only pays over many rows.
    const bool fetchesPanels =
        packsRight_ && (roomFor(problem_.target, panelBytes) > 1 || block.rows > 2);
    const auto multiply = [&](const Expr& localRowTile, const Expr& localPanel) {
      const Expr rowTile = rowTiles.first + localRowTile;
      Lookahead lookahead;
      if (rowsOutside) {
        lookahead = fetchRows(matrix, rowTile + 1, block.columns, localPanel);
      } else if (fetchesPanels) {
        const Expr next = startOf(nextPanel(panels.first + localPanel, blockPanels, block));
        lookahead = {right,         next,       depth_,
                     tile_.columns, block.rows, task[4] * piece.rows + localRowTile};
      }
      forPanel(b_, tile_, columns_, panels.first + localPanel, [&](const PanelTile& tile) {
        const Expr row = rowOf(rowTile, tile.i, rows_);
        const Line leftAt = [&](const Expr& k) {
          if (!stagesLeft_) return leftElement(matrix, row, k);
          return b_.load(staged_, stagedAt(rowsOutside ? 0 : localRowTile, tile.i, k));
        };
        const Point columns =
            matrix.within(contract_.n, tile.panel * tile_.columns + tile.j).onlyIf(tile.inside);
        const Line rightAt = [&](const Expr& k) {
          if (readsRightInPlace) return orZero(columns.within(contract_.k, k), contract_.right);
          return b_.load(right, startOf(tile.panel) + k * tile_.columns + tile.j);
        };
        const Point point = columns.within(contract_.m, row);
        prefetchOutputs(b_, problem_.stage, point, tile.j);
        const Expr sums = b_.tile({tile.i, tile.j}, type_);
        b_.assign(sums, point(contract_.bias));
        sumOverDepth(sums, leftAt, rightAt, lookahead);
        storeTile(b_, problem_.stage, point, sums);
      });
    };
    forEachTile(b_, rowTiles.count, panels.count, rowsOutside, multiply, [&](const Expr& outer) {
      if (rowsOutside && stagesLeft_) stageLeft(matrix, rowTiles.first + outer, 0);
      if (!packsRight_ && !readsRightInPlace) stageRight(right, matrix, panels.first + outer);
    });
    return b_.finish(problem_.sizes);
  }

 private:
  int64_t size(const Expr& extent) const { return mostOf(extent, problem_.sizes); }

  void sumOverDepth(const Expr& sums, const Line& left, const Line& right,
                    const Lookahead& lookahead) {
    if (deepest_ <= longestSum) return accumulate(b_, sums, depth_, left, right, lookahead);
    b_.loop(ceilDivide(depth_, longestSum), [&](const Expr& step) {
      const Share part(depth_, longestSum, step);
      const Expr partial = b_.tile(sums.operands(), zeroOf(type_));
      accumulate(
          b_, partial, part.count, [&](const Expr& k) { return left(part.first + k); },
          [&](const Expr& k) { return right(part.first + k); }, lookahead.after(part.first));
      b_.assign(sums, sums + partial);
    });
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
  Lookahead fetchRows(const Point& matrix, const Expr& rowTile, int64_t passes,
                      const Expr& pass) const {
    const Expr read = mainLoad(contract_.left);
    if (!read.defined() || collect(read, Op::Load).size() > 1 || rowStride(read) != depth_)
      return {};
    const Point first = matrix.within(contract_.m, rowTile * tile_.rows).within(contract_.k, 0);
    return {read.id(), first(read.operand(0)), depth_, tile_.rows, passes, pass};
  }

  bool hasEvenRows() const {
    const std::optional<Expr> stride = rowStride(contract_.left);
    // Rows that are a multiple of 2 KiB apart compete for the same few lines of the cache.
    return rows_.bounds().low >= mostTileRows && stride && stride->integer() &&
           *stride->integer() * bytesOf(type_) % 2048 != 0;
  }

  Block blockSize(bool rowsOutside) const {
    const double fetch = deepest_ * bytesOf(type_) * cyclesPerFarByte;
    const int64_t room = roomFor(problem_.target, deepest_ * tile_.rows * bytesOf(type_));
    const Side rows{size(rowTiles_), rowsOutside ? size(rowTiles_) : std::max(room, fewestRowTiles),
                    tile_.rows * fetch * (stagesLeft_ ? 2 : 1)};
    const Side panels{size(panels_), size(panels_), tile_.columns * fetch * (packsRight_ ? 1 : 3)};
    return chooseBlock(problem_.target, sizeOf(contract_.batch, problem_.sizes), rows, panels,
                       cyclesPerCell());
  }

  double cyclesPerCell() const { return deepest_ * tile_.cyclesPerStep; }

  Expr leftElement(const Point& matrix, const Expr& row, const Expr& k) const {
    return matrix.within(contract_.m, row).within(contract_.k, k)(contract_.left);
  }

  int64_t pitch() const { return pitchFor(problem_.target, type_, deepest_); }
  Expr stagedAt(const Expr& slot, const Expr& i, const Expr& k) const {
    return (slot * tile_.rows + i) * pitch() + k;
  }

  void stageLeft(const Point& matrix, const Expr& rowTile, const Expr& slot) {
    copyToScratch(
        b_, problem_.target, staged_, tile_.rows, depth_,
        runsAlong(problem_, contract_.left, contract_.m, contract_.k),
        [&](const Expr& i, const Expr& k) { return stagedAt(slot, i, k); },
        [&](const Expr& i, const Expr& k) {
          return leftElement(matrix, rowOf(rowTile, i, tile_.rows, rows_), k);
        });
  }

  Expr rightElement(const Point& matrix, const Expr& panel, const Expr& k, const Expr& j) const {
    const Point point = inTiles(matrix, contract_.n, panel * tile_.columns + j, tile_.columns);
    return orZero(point.within(contract_.k, k), contract_.right);
  }

  /// The batch axes along which the right operand varies.
  Exprs rightBatch() const { return axesIn({contract_.right}, contract_.batch); }

  Expr packedMatrix(const Point& matrix) const {
    return matrix(flatten(rightBatch(), extentsOf(rightBatch())));
  }

  int packRight() {
    const Exprs axes = b_.newAxes({panels_, depth_, tile_.columns});
    return b_.pack(type_, joined({rightBatch(), axes}),
                   rightElement({}, axes[0], axes[1], axes[2]));
  }

  void stageRight(int buffer, const Point& matrix, const Expr& panel) {
    copyToScratch(
        b_, problem_.target, buffer, depth_, tile_.columns,
        runsAlong(problem_, contract_.right, contract_.k, contract_.n),
        [&](const Expr& k, const Expr& j) { return k * tile_.columns + j; },
        [&](const Expr& k, const Expr& j) { return rightElement(matrix, panel, k, j); });
  }

  const Problem& problem_;
  Contract contract_;
  ElementType type_;
  Expr rows_;
  Expr columns_;
  Expr depth_;
  int64_t deepest_;
  bool packsRight_;
  bool stagesLeft_;
  RegisterTile tile_;
  Expr rowTiles_;
  Expr panels_;
  Builder b_;
  int staged_ = 0;  ///< The left operand's scratch buffer
};

}  // namespace

Contract inMemoryOrder(const Problem& problem, Contract contract) {
  const Expr& stored = problem.stage.outputs.front().offset;
  const Expr read = mainLoad(contract.left);
  const auto order = [&](Exprs& axes, const Expr& offset) {
    const Exprs moving = codegen::inMemoryOrder(axes, offset, problem.sizes);
    std::erase_if(axes, [](const Expr& position) { return position.extent().integer() != 1; });
    axes.insert(axes.end(), moving.begin(), moving.end());
  };
  order(contract.n, stored);
  order(contract.m, read.defined() ? read.operand(0) : stored);
  if (read.defined()) order(contract.k, read.operand(0));
  return contract;
}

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
