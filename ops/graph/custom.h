#pragma once

// What a user's operator is traced into (see smalti/kernel.h). A Routine means the same on every
// device and knows none: it has no streams, crews or registers, and any of its axes may meet.
//
//   a softmax over the rows of operand 0, with the task t < rows and the tile axis j < 512:
//     peak  = Fold Maximum over j of where(j < n, %0[t,j], -infinity)
//     e[j]  = where(j < n, exp(%0[t,j] - peak), 0)
//     total = Fold Sum over j of e[j]
//     store output 0 at [t,j] = e[j] / total if j < n
//
// A step acts at every point of the tile axes that it contains. A tile is a Variable, and is always
// indexed by its own axes.

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "ops/graph/primitives.h"

namespace smalti::internal::inline ops {

struct Routine {
  /// The ids of axes and tiles start here, and operand k is the Load `firstId + k`. No graph,
  /// kernel or program has such ids, so their expressions can be mixed with these.
  static constexpr int firstId = 1 << 28;

  struct Step;
  using Steps = std::vector<Step>;

  struct Assign {
    Expr tile;
    Expr value;
  };
  struct Fold {
    Expr tile;
    Combiner combiner;
    Expr value;
    Expr over;
  };
  /// The sum over `depth` of left * right. Neither contains `tile`.
  struct Product {
    Expr tile;
    Expr rows, columns, depth;
    Expr left;   ///< Has the tile axes `rows` and `depth`
    Expr right;  ///< Has `depth` and `columns`
    /// One that holds the values of both exactly: it may be a 16-bit float.
    ElementType operandType;
    bool accumulates = false;
  };
  struct Store {
    int output;
    Exprs indices;  ///< In range where `mask` is true
    Expr value;
    Expr mask;
  };
  struct Loop {
    Expr counter;  ///< An Axis, whose extent is over symbols, tasks and outer counters
    Steps body;
  };
  struct When {
    Expr condition;  ///< Contains no tile axis
    Steps body;
  };
  struct Step : std::variant<Assign, Fold, Product, Store, Loop, When> {
    using variant::variant;
    const variant& kind() const { return *this; }
    variant& kind() { return *this; }
  };

  /// What Kernel::choose gave.
  std::vector<int64_t> choices;
  Exprs tasks;
  /// The tile axes. Their extents are powers of two, above one.
  Exprs axes;
  Steps body;
};

/// One node's use of a user's operator.
struct CustomCall {
  struct Array {
    ElementType type;
    Shape shape;
    bool operator==(const Array&) const = default;
  };
  std::string name;
  std::vector<Array> operands;
  std::vector<Array> outputs;
  /// Ways to compute the same outputs, the preferred first.
  std::vector<Routine> routines;
  /// Unless it is proved that every element of every output is stored.
  bool leavesGaps = false;
};

/// Whether `indices` name an element. A Load's mask includes this.
Expr isInside(std::span<const Expr> indices, const Shape& shape);

/// A proof that, as their axes take all their positions, `indices` name each element of `shape`
/// with `mask` true. The axes' extents must not depend on one another.
bool reachesEveryElement(const Exprs& indices, const Shape& shape, const Expr& mask);

/// The steps nested in one, if it nests any.
const Routine::Steps* bodyOf(const Routine::Step& step);

/// Calls `visitor` on every step, a nesting one before its body.
void forEachStep(const Routine::Steps& steps,
                 const std::function<void(const Routine::Step&)>& visitor);

/// What a step itself evaluates, and the tile that it writes, if any.
Exprs readsOf(const Routine::Step& step);
Expr tileOf(const Routine::Step& step);

/// Those of `axes` that occur in `roots`.
Exprs axesIn(const Exprs& roots, const Exprs& axes);

/// Drops each copy of a tile that could be read in its place, and makes `t = x + product` an
/// accumulating Product.
void simplify(Routine& routine);

/// Roughly, over symbols alone, with a multiply-add as two.
Expr arithmeticOf(const Routine& routine);

/// Each line starts with a newline.
std::string toString(const Routine& routine);

}  // namespace smalti::internal::inline ops
