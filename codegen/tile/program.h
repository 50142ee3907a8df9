#pragma once

// The tile IR. A Program runs its body once for each task. A statement acts at every point of the
// tile axes that its expressions contain, so broadcasting goes by the identity of axes. A tile held
// in registers is a Variable indexed by tile axes. builder.h is how one writes these.

#include <string>
#include <variant>
#include <vector>

#include "codegen/kernel/kernel.h"

namespace smalti::internal::codegen {

struct Statement;
using Statements = std::vector<Statement>;

struct Assign {
  Expr tile;
  Expr value;  ///< Computed whole before the tile changes
};

struct Store {
  int buffer;
  Expr offset;
  Expr value;
  Expr mask;
  /// A promise that it touches no element which another point stores in the Stores just before it,
  /// back to one that makes no such promise. A GPU then needs no barrier between them.
  bool joinsRun = false;
};

/// Combines `value` over the tile axes `over`, in a fixed order.
struct ReduceTile {
  Expr tile;
  Combiner combiner;
  Expr value;
  Exprs over;
};

struct Loop {
  Expr counter;  ///< An Axis; its extent may depend on the task and on outer counters
  Statements body;
};

/// On a GPU the condition may vary within a tile, to guard rare work. A thread then runs the body
/// if it holds for any of its elements, so the body may only assign, and must leave the others
/// alone.
struct When {
  Expr condition;
  Statements body;
};

/// A hint that an element, which need not exist, will soon be read.
struct Prefetch {
  int buffer;
  Expr offset;
};

/// A strided array inside a buffer, outermost dimension first. Only `offset` may not be assumed
/// to be zero; all three are over symbols alone.
struct View {
  int buffer = 0;
  Expr offset;
  Exprs extents;
  Exprs strides;
};

/// A tile of a view, zero outside it: columns run along its last dimension and rows along
/// `rowDimension`, from `origin`.
struct Box {
  View view;
  Exprs origin;
  int rowDimension = 0;
  /// If not zero, the tile is made of parts of so many rows, as a paged KV cache's is. Each has its
  /// own origin, which is then over the tile's axis of rows too, and may load.
  int64_t partRows = 0;
};

/// One filter tap of a convolution over a view [image, windows..., channel]. Rows are successive
/// output pixels, running on across lines and images; columns are channels.
struct Patches {
  View view;
  std::vector<Window> windows;
  Expr firstPixel;
  Exprs taps;
  Expr firstChannel;
};

/// A sequence of two-dimensional tiles that is fetched ahead of its use into a ring of `stages` in
/// on-chip memory. Each task takes every tile, in order, with Advance, and gives it back with
/// Release, which one that is computed on demand does not need.
struct Pipeline {
  Expr tile;  ///< A Variable over (rows, columns): the tile taken last
  ElementType type;
  /// An Axis that counts a task's tiles: the same number in every task, if consumers are several.
  Expr step;
  int stages;
  /// Over the task and `step`. An Expr, over the tile's axes too, is computed element by element;
  /// and not ahead of its Advance, if it reads an ordered buffer or, on warpgroups, another
  /// pipeline.
  std::variant<Expr, Box, Patches> source;
};

struct Advance {
  int pipeline;
};

/// Gives back the oldest tile held. Every Dot that reads it must have been waited for.
struct Release {
  int pipeline;
};

/// Starts tile(m, n) = the sum over k of left * right, added to the tile's old value where
/// `accumulate` is true. `right` is a pipeline's tile; `left` is one too, or any expression. The
/// tile may not be touched, except by further Dots, until a WaitForDots. Bytes have Int32 sums, or
/// are float8e4m3fn codes and have Float32 sums. On warpgroups, a left pipeline may have more rows
/// than m, and be indexed by m plus a constant; and a Dot may take only some of a pipeline's
/// columns, from a constant on.
struct Dot {
  Expr tile;
  Expr left;
  Expr right;
  Expr k;
  Expr accumulate;
  /// For 2:4 sparsity, if Target::hasSparseMma. `left` then holds two of every four elements along
  /// K, and these UInt16s, over m and an axis of sixteens along K, say which: two bits for each,
  /// the first lowest.
  Expr selection;

  const Expr& m() const { return tile.operand(0); }
  const Expr& n() const { return tile.operand(1); }
};

/// Waits until only the latest `pending` Dots may still be running.
struct WaitForDots {
  int pending;
};

/// Adds up `whole`, a Dot's tile, over the blocks of a cluster. Each block gets its own share of
/// the columns, in rank order, in `share`. If that is `whole` itself, each gets all of them.
struct SumAcrossCluster {
  Expr share;
  Expr whole;
  Exprs totals;  ///< Tiles over the same rows, which are added up in place for every block
};

/// Each block of a cluster has stored `elements` of a Scratch, from `first + rank * elements`, and
/// gets those of the others. These are whole runs of 16 bytes. Another block may be one gather
/// ahead, so successive ones must fill different elements.
struct GatherAcrossCluster {
  int buffer;
  Expr first;
  int64_t elements;
};

/// The part of a task that consumers run one at a time, in the order of their tasks.
struct PingPong {
  Statements body;
};

struct Statement : std::variant<Assign, Store, ReduceTile, Loop, When, Prefetch, Advance, Release,
                                Dot, WaitForDots, SumAcrossCluster, GatherAcrossCluster, PingPong> {
  using variant::variant;
  const variant& kind() const { return *this; }
  variant& kind() { return *this; }
};

/// A constant that the engine computes once, when it loads the model: tabulate(type, axes, body),
/// with `body` loading from the kernel's constant buffers.
struct Packed {
  ElementType type;  ///< The buffer's own, unless the program reads it as words
  Exprs axes;
  Expr body;
};

/// Memory private to a task, with no defined contents at its start. On a GPU it is shared memory.
struct Scratch {
  int64_t elements;
  /// In a program with Parameters, one of them: its place in a thread's memory, in cache lines.
  Expr start;
};

/// One of the kernel's own buffers, at the same position.
struct Bound {};

struct ProgramBuffer {
  ElementType type;
  bool constant = false;
  std::variant<Bound, Packed, Scratch> kind;
  /// A task's statements see what its earlier ones stored, whichever threads of a block ran them.
  /// Scratch is ordered, and each block has its own. Any other buffer is only loaded, or has each
  /// element stored once.
  bool ordered = false;
  bool mayOverflow = false;  ///< Whatever Program::checksStores says
  bool storedOnce = false;   ///< Although it is ordered; so no store has to wait
};

/// The pieces as which tensor cores multiply Float32 operands: see split_products.h.
enum class Split : uint8_t { None, TensorFloat, BFloat };

/// How a GPU gives threads to tasks. A CPU runs each task on one thread and ignores this.
struct BlockConfig {
  int warps = 4;            ///< That work on one task together
  int consumers = 1;        ///< Sets of such warps in a block, which take its tasks in rotation
  int cluster = 1;          ///< Blocks that run each task together, told apart by Program::rank
  bool persistent = false;  ///< One block per SM loops over tasks, prefetching across them
  int residents = 1;        ///< The blocks that must fit on an SM, and that a persistent grid has
  /// Whether tf32 Dots run on warpgroups, as narrower ones always do; needs
  /// Target::hasWarpgroupTf32. TMA then rounds whatever it fetches, and the columns of a Dot's
  /// pipelines must run along K. If K is another Dot's n, the right one must be computed.
  bool tensorFloatGroups = false;
  /// Whether the warpgroups of the one consumer start their Dots in turn, so that the MMA unit
  /// works for one while the others compute something else. Every pipeline must then be fetched by
  /// TMA.
  bool staggered = false;
  /// With `tensorFloatGroups`, that the program splits Float32 operands into pieces itself. It then
  /// needs only Target::warpgroupMma, its pipelines may be of any kind, and nothing is rounded.
  Split split = Split::None;
};

/// An integer that every thread of a GPU's block computes as it starts a task, producers too.
struct TaskValue {
  Expr axis;   ///< Stands for it, and bounds it
  Expr value;  ///< Over the task and earlier such axes; it may load
};

/// A number in a CPU's schedule, such as the rows of a task, that is an argument and not part of
/// the code. Buckets whose schedules differ only in such numbers then share one compiled program.
struct Parameter {
  Expr symbol;  ///< Stands for it
  Expr value;   ///< Over the kernel's symbols
};

struct Program {
  /// The template and its schedule, as an identifier: "matmul_128x256x64".
  std::string name;
  std::vector<ProgramBuffer> buffers;
  Expr task;  ///< An Axis, whose extent is the number of tasks
  Expr rank;  ///< An Axis over the blocks of a cluster
  /// Over the task; it may load. A GPU skips the tasks for which it is false, and their TaskValues,
  /// of which there must then be some.
  Expr works = boolean(true);
  std::vector<TaskValue> taskValues;
  std::vector<Parameter> parameters;
  BlockConfig config;
  /// The tile axes, as they were declared together; the last of each set varies fastest.
  std::vector<Exprs> tileShapes;
  std::vector<Pipeline> pipelines;
  Statements body;
  /// Whether an Index needs 64 bits.
  bool wideIndices = true;
  /// Whether every float result is rounded to 16 bits, so that functions need only be that good.
  bool narrowResults = false;
  /// Whether Float32 Dots keep their operands whole, even if the target allows tf32.
  bool wideOperands = false;
  /// Whether it is a Fault for a finite number to become infinite as it is stored in Float16, and
  /// as a Dot rounds its left operand so.
  bool checksStores = false, checksOperands = false;
};

/// What a launch passes, in this order: the buffers' addresses, the fault word's if `faults`, then
/// the symbols as 64-bit integers. On a GPU, Geometry::tensorMaps follow.
struct Signature {
  std::vector<int> buffers;  ///< Positions in Program::buffers: those in use, without Scratch
  /// The program writes a Fault to a 32-bit word when the data is bad, and otherwise leaves it.
  bool faults = false;
  Exprs symbols;
  Exprs values;  ///< Of those, over the kernel's symbols: a Parameter's, or the symbol itself

  int addresses() const { return static_cast<int>(buffers.size()) + (faults ? 1 : 0); }
};

enum class Fault : uint32_t { None, IndexOutOfRange, DivisionByZero, Overflow };

Signature signatureOf(const Program& program);

/// `size` with the values of the program's Parameters.
Expr withParameters(const Program& program, const Expr& size);

/// In bytes. A CPU's scratch buffers each start on a cache line.
constexpr int scratchAlignment = 64;
/// Where each buffer starts in a thread's scratch memory, in bytes, and then the end of them all.
std::vector<int64_t> scratchOffsetsOf(const Program& program);

/// Calls `visitor` on every statement, a nesting one before its body.
void forEachStatement(const Statements& statements,
                      const std::function<void(const Statement&)>& visitor);

/// The expressions that a statement itself evaluates or defines.
Exprs expressionsOf(const Statement& statement);

/// Throws an Internal error if `program` breaks a rule of this file.
void verify(const Program& program);

std::string toString(const Program& program);
/// Bytes with everything that affects the machine code: equal ones mean equal code on one target.
std::string identityOf(const Program& program);

}  // namespace smalti::internal::codegen
