#pragma once

// The device-free kernel form: a grid of independent tasks, each of which runs a list of steps. It
// means the same on every device, and has no pipelines, threads or registers.
//
// A user's operator (smalti/kernel.h) is traced into tile steps, whose sizes its author chose. Such
// a step acts at every point of the tile axes that it contains. This is a softmax over the rows of
// operand 0, with the task t < rows and the tile axis j < 512:
//
//   peak  = Maximum over j of where(j < n, operand0[t,j], -infinity)
//   e[j]  = where(j < n, exp(operand0[t,j] - peak), 0)
//   total = Sum over j of e[j]
//   array0[t,j] = e[j] / total if j < n
//
// The built-in scans, sorts, scatters and RNNs (routine_builder.h) are written in phases, which the
// compiler tiles. This is an RNN, whose hidden state is the local array 1:
//
//   loop s < steps
//     phase u < units
//       array2[u] = array1[u]
//     phase u < units
//       total = Sum over k < units of %0[u,k] * array2[k]
//       array0[s*units + u] = array1[u] = tanh(total + %1[s,u])

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "ops/graph/primitives.h"

namespace smalti::internal::inline ops {

/// Tiles and arrays are Variables. A tile is always indexed by its own tile axes, and an array by
/// any indices. The arrays have the ids from zero: first the outputs, then `locals`. An element is
/// undefined until it is stored, and no task touches one that another task stores.
struct Routine {
  /// The ids of tiles and of a user's axes start here, and operand k is the Load `firstId + k`. No
  /// graph, kernel or program has such ids, so their expressions can be mixed with these.
  static constexpr int firstId = 1 << 28;

  struct Array {
    ElementType type;
    Shape shape;
    bool operator==(const Array&) const = default;
  };
  /// The first `count` positions of an axis. Only in a built-in routine may that be fewer than all
  /// of them, or depend on data.
  struct Range {
    Expr axis;
    Expr count;
  };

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
    Range range;
  };
  /// The sum over `k` of left * right. Neither contains `tile`.
  struct Dot {
    Expr tile;
    Expr m, n, k;
    Expr left;   ///< Has the tile axes `m` and `k`
    Expr right;  ///< Has `k` and `n`
    /// One that holds the values of both exactly: it may be a 16-bit float.
    ElementType operandType;
    bool accumulates = false;
  };
  /// All three are evaluated whatever the mask. Where it is false the element may be out of range.
  struct Store {
    Expr element;  ///< Of an array
    Expr value;
    Expr mask;
  };
  /// A parallel loop, whose body is Folds and then Stores. The Folds have one count, the same at
  /// every point, and their tiles have no axes. A point reads before it stores, and touches no
  /// element that another point stores.
  struct Phase {
    Range range;
    Steps body;
  };
  struct Loop {
    Range range;  ///< Its count contains no tile axis
    Steps body;
  };
  struct When {
    Expr condition;  ///< Contains no tile axis
    Steps body;
  };
  struct Step : std::variant<Assign, Fold, Dot, Store, Phase, Loop, When> {
    using variant::variant;
    const variant& kind() const { return *this; }
    variant& kind() { return *this; }
  };

  Exprs tasks;
  /// The tile axes. Their extents are powers of two, above one.
  Exprs axes;
  /// Private to a task, and of one dimension.
  std::vector<Array> locals;
  Steps body;
  /// What Kernel::choose gave.
  std::vector<int64_t> choices;
  /// A built-in routine's promise to store no element of its output twice.
  bool storesOnce = false;
};

/// What a RoutineCall runs.
///
/// A user's operator is closed to the passes: it loads only its operands, and stores each element
/// of an output once, so its readers can be its epilogue. A built-in callee has one routine and
/// leaves the other fields empty. It loads the graph's values as any primitive does, and its one
/// output is the calling value itself, which it loads and stores at row-major offsets at will.
struct Callee {
  /// Ways to compute the same outputs, the preferred first.
  std::vector<Routine> routines;
  std::string name;
  std::vector<Routine::Array> operands;
  std::vector<Routine::Array> outputs;
  /// Unless it is proved that every element of every output is stored.
  bool leavesGaps = false;
};

/// Whether it is a tile's Variable, rather than an array's element or anything else.
bool isTile(const Expr& expr);

/// A proof that, as their axes take all their positions, `indices` name each element of `shape`
/// with `mask` true. The axes' extents must not depend on one another.
bool reachesEveryElement(const Exprs& indices, const Shape& shape, const Expr& mask);

/// The steps nested in one, if it nests any.
const Routine::Steps* bodyOf(const Routine::Step& step);

/// That of a Fold, a Phase or a Loop.
const Routine::Range* rangeOf(const Routine::Step& step);

std::vector<const Routine::Fold*> foldsOf(const Routine::Phase& phase);

/// Calls `visitor` on every step, a nesting one before its body.
void forEachStep(const Routine::Steps& steps,
                 const std::function<void(const Routine::Step&)>& visitor);

/// What a step itself evaluates, and the tile that it writes, if any.
Exprs readsOf(const Routine::Step& step);
Expr tileOf(const Routine::Step& step);

/// What all the steps evaluate.
std::vector<Expr*> bodiesOf(Routine& routine);

/// Drops each copy of a tile that could be read in its place, and makes `t = x + dot` an
/// accumulating Dot.
void simplify(Routine& routine);

/// Roughly, over symbols alone, with a multiply-add as two.
Expr arithmeticOf(const Routine& routine);

/// Each line starts with a newline.
std::string toString(const Routine& routine);

}  // namespace smalti::internal::inline ops
