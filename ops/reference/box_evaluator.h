#pragma once

// Evaluates an expression on a box of positions at a time, one lane per position.
//
// Every index is split into a part that is linear in the axes and a rest. Within boxes of one size
// the linear part is a base plus a fixed table. So for %0[j,i] * %1[j], with %0 of [512,768],
//
//   step 0  load %0 at  i + 768 * j     table 0, 768, 1536, ..., 1, 769, ...    depends on i, j
//   step 1  load %1 at  j               table 0, 1, 2, ..., 0, 1, ...           depends on j
//   step 2  multiply 0, 1                                                       depends on i, j
//
// and a step is repeated only when an axis that it depends on has moved since the previous box. One
// that is the same all over a box is computed in one lane.

#include <array>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ops/reference/interpreter.h"

namespace smalti::internal::inline ops {

using Sizes = std::vector<int64_t>;

/// A range of each axis. Its lanes are in row-major order.
struct Box {
  Sizes origin;
  Sizes size;

  int lanes() const;
};

/// constant + the sum of strides * axes, on the lanes of a box.
struct LinearIndex {
  int64_t constant = 0;
  Sizes strides;
  /// The value in each lane, less that in the first.
  Sizes table;
  /// The table rises by one within each run of this many lanes.
  int run = 1;
  /// The lanes along the smallest stride first. Rows that lie a power of two apart evict each other
  /// from the cache, so each line must be finished with before the next is read.
  std::vector<int> order;

  void resize(const Box& box);
  int64_t firstIn(const Box& box) const;
};

/// One thread's evaluator. Copy it for another thread.
class BoxEvaluator {
 public:
  BoxEvaluator(const Exprs& axes, const Expr& body, const TensorSource& source,
               const SymbolValues& symbols);

  /// How far each axis moves through the largest tensor that is read; empty if none is.
  const Sizes& dominantStrides() const { return dominantStrides_; }

  /// The body's lanes (see lanes.h), valid until the next call.
  const void* evaluate(const Box& box);

 private:
  static constexpr int none = -1;

  struct Step {
    enum class Kind : uint8_t { Real, Linear, Load, Operation } kind;
    Expr node;
    /// Earlier steps. A Load's are the rest of its offset, and its mask.
    std::array<int, 3> operands{none, none, none};
    LinearIndex linear;
    Tensor tensor;
    uint64_t dependsOn = 0;
    Sizes lanes;
    /// For a Bool: how many lanes are true.
    int trueLanes = 0;
    bool uniform = false;    ///< It depends on no axis along which the box extends
    bool readWhole = false;  ///< By the caller, or by a step that is not uniform
  };

  int add(Step step);
  int stepFor(const Expr& node);
  Step loadStep(const Expr& node, const Expr& offset);
  /// Moves the terms of `index` that are linear in the axes to `linear`, and returns the others.
  Exprs splitLinear(const Expr& index, LinearIndex& linear) const;
  /// Combines `first`, unless it is `none`, and `rest` two at a time, as `node` does.
  int chain(const Expr& node, int first, const Exprs& rest);

  void resize(const Box& box);
  void run(Step& step, const Box& box, int count);
  void runLoad(Step& step, const Box& box, int count);
  const int64_t* lanesOf(int step) const {
    return step == none ? nullptr : steps_[step].lanes.data();
  }

  Exprs axes_;
  std::unordered_map<int, Tensor> tensors_;
  std::unordered_map<Expr, int> stepOf_;
  std::vector<Step> steps_;
  int result_ = none;
  Sizes dominantStrides_;
  int64_t dominantElements_ = -1;
  std::optional<Box> previous_;
  Sizes offsets_, elements_;  // Scratch
};

}  // namespace smalti::internal::inline ops
