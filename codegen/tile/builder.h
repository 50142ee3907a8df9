#pragma once

// The tile language. This adds up each row of a matrix, sixteen rows to a task:
//
//   Builder b(kernel, "row_sums");
//   Expr task = b.tasks({ceilDivide(rows, 16)})[0];
//   auto [i, j] = b.arange(16, 64);
//   Expr row = task * 16 + i;
//   Expr sums = b.tile({i, j}, realConstant(ElementType::Float32, 0));
//   b.loop(ceilDivide(columns, 64), [&](const Expr& step) {
//     Expr column = step * 64 + j;
//     b.assign(sums, sums + b.load(0, row * columns + column, (row < rows) & (column < columns)));
//   });
//   b.store(1, row, b.reduce(Combiner::Sum, sums, {j}), row < rows);
//
// Elementwise work is an ordinary Expr over tile axes, computed where a statement uses it. The
// author never names a thread or a lane. On a GPU the axes of one `arange` are spread over the
// consumer's threads; on a CPU the last runs along vector registers and the others are unrolled.
// Axes of different `arange` calls may meet in a statement only if a `dot` relates them.

#include <array>
#include <functional>

#include "codegen/tile/program.h"
#include "ops/expr/index_algebra.h"

namespace smalti::internal::codegen {

class Builder {
 public:
  /// The program's first buffers are the kernel's, so its expressions can be used as they are.
  Builder(const Stage& stage, std::string name, BlockConfig config = {});

  /// Declares a grid of independent tasks, once, and gives this task's position in it. Tasks that
  /// differ in the last position run close together.
  Exprs tasks(const Shape& grid);
  /// This block's position in its cluster.
  Expr rank() const { return program_.rank; }

  /// See Program::works.
  void skipTasksUnless(Expr works) { program_.works = std::move(works); }
  /// An integer from zero to `most` as an Index, which pipelines may use too: see TaskValue.
  Expr perTask(const Expr& value, const Expr& most);

  /// New tile axes.
  Exprs arange(const std::vector<int64_t>& extents);
  Expr arange(int64_t extent);
  std::array<Expr, 2> arange(int64_t rows, int64_t columns);
  /// A new axis that no statement ranges over: for `pack`, or a pipeline's step or tile.
  Expr newAxis(Expr extent);
  Exprs newAxes(const Shape& extents);

  /// Whether some size of the stage is a symbol, so that it may be scheduled for several buckets.
  bool isDynamic() const { return isDynamic_; }
  /// If so, a new Parameter, of which the program knows only the `bounds`; else `value` itself.
  Expr parameter(const Expr& value, Bounds bounds = {1, Bounds::unbounded});

  /// A new constant buffer with one dimension per axis, filled with `body` when the model loads.
  /// It is shared between sizes only if this call does not depend on them.
  int pack(ElementType type, Exprs axes, Expr body);
  /// Makes the elements of such a buffer UInt32s, with the same bytes.
  void readAsWords(int packed) { program_.buffers.at(packed).type = ElementType::UInt32; }
  int scratch(ElementType type, int64_t elements);
  /// Lets a task load from one of the kernel's outputs, and store to an element of it again unless
  /// it is `storedOnce`.
  void keepInOrder(int buffer, bool storedOnce = false);
  Expr load(int buffer, Expr offset, Expr mask = boolean(true)) const;
  /// `offset` must differ at each point of the tile axes that the statement contains.
  void store(int buffer, Expr offset, Expr value, Expr mask = boolean(true), bool joinsRun = false);
  void prefetch(int buffer, Expr offset);

  /// A tile in registers over `axes`, which may be none.
  Expr tile(Exprs axes, Expr initial);
  /// The same, with no value yet.
  Expr tile(Exprs axes, ElementType type);
  /// Computes `value` now, as a tile over the tile axes that it contains.
  Expr keep(const Expr& value);
  void assign(const Expr& tile, Expr value);
  Expr reduce(Combiner combiner, const Expr& value, const Exprs& over);

  void loop(const Expr& count, const std::function<void(const Expr& counter)>& body);
  void when(const Expr& condition, const std::function<void()>& body);

  /// Declares a Pipeline and gives its tile, through which the three calls after it name it.
  Expr pipeline(ElementType type, Expr rows, Expr columns, Expr step, int stages,
                std::variant<Expr, Box, Patches> source);
  void advance(const Expr& pipeline);
  void release(const Expr& pipeline);
  void dot(const Expr& tile, Expr left, Expr right, Expr k, Expr accumulate, Expr selection = {});
  void waitForDots(int pending = 0);
  void sumAcrossCluster(const Expr& share, const Expr& whole, Exprs totals = {});
  void gatherAcrossCluster(int buffer, Expr first, int64_t elements);
  void pingPong(const std::function<void()>& body);

  /// The verified program, valid while no symbol exceeds its entry in `limits`.
  Program finish(const SymbolValues& limits);

 private:
  Statements record(const std::function<void()>& body);

  Program program_;
  Statements statements_;
  int nextId_;
  bool isDynamic_ = false;
};

}  // namespace smalti::internal::codegen
