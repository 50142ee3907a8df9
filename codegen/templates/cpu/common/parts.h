#pragma once

// What the CPU's templates are assembled from.

#include "codegen/templates/common/access.h"
#include "codegen/templates/cpu/common/schedule.h"

namespace smalti::internal::codegen::cpu {

/// The longest stride at which a matmul or a convolution reads a vector of its operand. The vector
/// is then shuffled out of as many whole ones.
constexpr int64_t longestShuffledStride = 4;

/// An operand as a function of one position, or of two.
using Line = std::function<Expr(const Expr&)>;
using Plane = std::function<Expr(const Expr&, const Expr&)>;

/// Fetches the next panel of the streamed operand while this one is in use. Each of the `passes`
/// over this panel fetches a part, so that memory is busy all the time and the multiply-adds never
/// wait.
struct Lookahead {
  /// For a dynamic stage, one program serves this and every larger number of passes, and asks for
  /// some lines twice.
  static constexpr int64_t manyPasses = 4;

  Lookahead() = default;
  /// The next panel starts at `next` in `buffer`, and has `depth` rows of `columns`.
  Lookahead(Builder& b, int buffer, const Expr& next, const Expr& depth, int64_t columns,
            int64_t passes, const Expr& pass);
  Lookahead after(const Expr& steps) const;
  /// Asks for the part that falls to `steps` steps from `first` on. The buffer holds `type`.
  void fetch(Builder& b, const Expr& first, int64_t steps, ElementType type) const;

  int buffer = 0;
  Expr offset;
  Expr elementsPerStep;
  int64_t mostPerStep = 0;
  /// Where each element of the panel is in `buffer`, if they are not one after another.
  Line place = std::identity();
};

/// The panel to fetch during `panel`, one of a task's `panels`: itself, if the next is another
/// thread's.
Expr nextPanel(Builder& b, const Expr& panel, const Share& panels, const Block& block);

/// The micro-kernel: adds left(k) * right(k) to the tile `sums`, for each k below `depth`.
void accumulate(Builder& b, const Expr& sums, const Expr& depth, const Line& left,
                const Line& right, const Lookahead& lookahead = {});

/// Weights for the instructions of dot.h: [depth / group][columns][group] from `start` on.
struct DotPanel {
  int buffer;
  ElementType type;
  Expr start;
  int64_t depth;
  int64_t columns;
  int64_t group;
};

/// The micro-kernel for narrow operands: sets `sums` to those of left(k) * the weights at k,
/// `step` of the depth at a time.
void sumDots(Builder& b, const Expr& sums, const Line& left, const DotPanel& right, int64_t step,
             const Lookahead& lookahead);

/// Runs `body` if the tile `values` holds an infinity or a NaN, or its sum overflows.
void unlessFinite(Builder& b, const Expr& values, const std::function<void()>& body);

/// Row `i` of tile number `tile`. A tile that would overhang the end of `rows` repeats earlier
/// rows instead, so it needs no mask, and stores what is already there.
Expr rowOf(const Expr& tile, const Expr& i, const Expr& rows);
Expr rowOf(const Expr& tile, const Expr& i, const Expr& height, const Expr& rows);

/// Calls `body` with that row as a function of `i`. For an access that `runsDown` the rows, a whole
/// tile gets code of its own, since rows that may repeat the last would be taken one by one.
void forRowsOf(Builder& b, const Expr& tile, int64_t height, const Expr& rows, bool runsDown,
               const std::function<void(const Line& rowAt)>& body);

/// Whether the first output is stored along `rows`.
bool storesDown(const Problem& problem, const Exprs& rows);

/// The tile axes for one panel.
struct PanelTile {
  Expr i;
  Expr j;
  Expr panel;
  Expr inside;  ///< Whether column `j` exists
};

/// Calls `body` for panel number `panel` of `columns`. A last panel that is known to be partial has
/// code of its own, with only the vectors that it needs, so the others have no masks.
void forPanel(Builder& b, const RegisterTile& tile, const Expr& columns, const Expr& panel,
              const std::function<void(const PanelTile&)>& body);

/// `point` at `position` of `axes`, which are walked in whole tiles of `width`: masked only if
/// the last tile can overhang.
Point inTiles(const Point& point, const Exprs& axes, const Expr& position, int64_t width);

/// `value` at `point`, and zero where the point is not valid.
Expr orZero(const Point& point, const Expr& value);

/// Loops over row tiles and panels, in either order. `enter` runs first at each step of the outer
/// loop.
void forEachTile(Builder& b, const Expr& rowTiles, const Expr& panels, bool rowsOutside,
                 const std::function<void(const Expr& rowTile, const Expr& panel)>& body,
                 const std::function<void(const Expr& outer)>& enter);

/// Stores source(row, column) at place(row, column) of `buffer`. Vectors run along the rows'
/// index if `down`, else along the columns'.
void copyToScratch(Builder& b, const Target& target, int buffer, const Expr& rows,
                   const Expr& columns, bool down, const Plane& place, const Plane& source);

/// The load of `operand` that varies along the most axes; nothing if it has no load.
Expr mainLoad(const Expr& operand);

/// Whether that load moves less along `position` than along `other`.
bool runsAlong(const Problem& problem, const Expr& operand, const Exprs& position,
               const Exprs& other);

/// The distance between rows of `elements` in scratch memory: whole vectors, and never so round a
/// number that the rows of a tile fall into one set of the cache.
int64_t pitchFor(const Target& target, ElementType type, int64_t elements);

/// Asks for the lines that the epilogue will load and store at `point`, so that they arrive while
/// the tile is computed. `column` is the tile axis that runs along registers.
void prefetchOutputs(Builder& b, const Stage& stage, const Point& point, const Expr& column);

/// The fused epilogue, given the anchor's value at `point`.
void storeOutputs(Builder& b, const Stage& stage, const Point& point, const Expr& result);

/// The same for a tile of accumulators over (rows, columns).
void storeTile(Builder& b, const Stage& stage, const Point& point, const Expr& sums);

/// The same for the sums plus `addend`, if there is one, by way of scratch memory and a few rows at
/// a time.
void storeThroughScratch(Builder& b, const Stage& stage, const Point& point, const Expr& sums,
                         const Expr& addend);

}  // namespace smalti::internal::codegen::cpu
