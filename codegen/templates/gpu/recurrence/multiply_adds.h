#pragma once

// A phase's matmuls by multiply-adds. A few threads, its lanes, share each row of the weights, and
// take its runs of four in turn. With two lanes:
//
//   k       0 1 2 3   4 5 6 7   8 9 10 11   12 13 14 15
//   lane    0         1         0           1
//   chunk   0                   1
//
// No other thread needs those weights, so they wait as near to it as there is room: the first
// chunks in its registers, the next in shared memory, and the rest in the L2 cache.

#include "codegen/templates/common/access.h"
#include "codegen/templates/gpu/recurrence/schedule.h"

namespace smalti::internal::codegen {

/// The tile axes. After the sums, the lanes of a row divide its sequences between them.
struct LaneAxes {
  LaneAxes(Builder& b, const RecurrenceSchedule& schedule);
  /// Neighbouring threads take the two rows of a pair, since shared memory then serves them the
  /// vector twice as fast.
  Expr row() const { return pair * 2 + twin; }
  Expr ownSequence() const { return own * lane.extent() + lane; }

  Expr pair, lane, twin, own, term, sequence;
};

class LaneMatmuls {
 public:
  /// Gives an element of the vector.
  using Vector = std::function<Expr(const Expr& sequence, const Expr& k)>;

  /// Fetches the weights that stay. `matrices` are the axes that choose between weights, `unit` is
  /// that of their rows, and `block` counts the blocks of all the matrices.
  LaneMatmuls(Builder& b, ElementType type, const RecurrenceSchedule& schedule, LaneAxes axes,
              const Matmuls& matmuls, const Exprs& matrices, const Expr& unit, Expr block);

  /// Each Fold's sums, for a thread's own sequences.
  Exprs multiply(const Expr& turn, const Vector& vector);

 private:
  /// Each Fold's weights, at a chunk that counts on through the block's turns.
  Exprs load(int buffer, const Expr& chunk) const;
  Exprs loadPacked(const Expr& chunk) const;
  Expr offsetOf(const Expr& chunk, int64_t fold) const;

  Builder& b_;
  RecurrenceSchedule::Lanes lanes_;
  int64_t turns_, folds_;
  LaneAxes axes_;
  Expr block_;
  int packed_ = 0, scratch_ = 0;
  std::vector<Exprs> held_, ahead_;  ///< By chunk
};

}  // namespace smalti::internal::codegen
