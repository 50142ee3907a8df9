#pragma once

// The sizes of register tiles and of tasks, from a model of what they cost in cycles.

#include "codegen/templates/common/templates.h"
#include "codegen/tile/builder.h"

namespace smalti::internal::codegen::cpu {

constexpr int64_t cacheLineBytes = 64;
constexpr int64_t mostTileRows = 14;
/// What it costs to bring a byte from beyond the second-level cache, when it is prefetched.
constexpr double cyclesPerFarByte = 0.06;

/// The elements in a vector register.
int64_t lanesOf(const Target& target, ElementType type);

/// Accumulators. At each step of the depth, `rows` broadcast scalars meet `columns` adjacent
/// elements of a panel.
struct RegisterTile {
  int64_t rows;
  int64_t columns;
  int64_t lanes;  ///< The last panel may be narrower by a multiple of this
  double cyclesPerStep;
};

struct TileNeeds {
  /// The rows are a constant distance apart, and need no address register each.
  bool evenRows = false;
  /// The template goes through forPanel.
  bool narrowsLastPanel = false;
  /// For products that are not added by the instruction that makes them.
  int64_t spareRegisters = 0;
  /// The width is that for any number of rows, so that other graphs share the packed weights.
  bool suitsAnyRows = false;
  int64_t vectors = 0;  ///< Across the tile; zero for any number
};

/// The fastest tile for a product of that many rows and columns. Its width does not depend on
/// `problem.sizes`, so neither do weights that are packed for it.
RegisterTile chooseTile(const Problem& problem, const Expr& rows, const Expr& columns,
                        const TileNeeds& needs);

/// One side of a grid of work.
struct Side {
  int64_t units;
  int64_t mostPerTask;   ///< What the cache has room for
  double cyclesPerUnit;  ///< Paid by every task that has the unit: fetching or staging it
};

/// The units of each side that one task takes.
struct Block {
  int64_t rows;
  int64_t columns;
  double cycles;  ///< Until the last thread ends
  /// Whether a thread that ends a task usually goes on to the columns that follow.
  bool runsOn;
};

/// Cuts each of `grids` equal grids into blocks, so that the threads end soonest.
Block chooseBlock(const Target& target, int64_t grids, const Side& rows, const Side& columns,
                  double cyclesPerCell);

/// The part of a block that makes one task, where a block has nothing to stage and so can be cut
/// for free. A thread goes through its block's pieces in order, and one that ends early takes
/// pieces from the others: threads that share cores differ in speed by a third or more. A piece is
/// whole along the inner loop unless it is one step of the outer.
Block choosePiece(const Target& target, const Block& block, bool rowsOutside, double cyclesPerCell);

/// How many things of `bytes` each may stay in the second-level cache while others stream past.
int64_t roomFor(const Target& target, int64_t bytes);

/// The units of one side that fall to one task.
struct Share {
  Share(Expr first, Expr count) : first(std::move(first)), count(std::move(count)) {}
  /// Block number `block` of `units`, in blocks of `size`.
  Share(const Expr& units, const Expr& size, const Expr& block);
  /// The same within this share. It may be empty.
  Share part(const Expr& size, const Expr& number) const;

  Expr first;
  Expr count;
};

/// One side of a grid, cut into blocks of at most `most` units. For a dynamic stage the blocks are
/// Parameters, and a run below its bucket's limit gets smaller ones, so that no thread is idle.
struct Cut {
  Cut(Builder& b, const Problem& problem, Expr units, int64_t most);

  Share operator[](const Expr& block) const { return {units, size, block}; }

  Expr units;
  Expr size;  ///< Of a block
  Expr blocks;
};

}  // namespace smalti::internal::codegen::cpu
