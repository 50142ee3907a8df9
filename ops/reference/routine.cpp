// A Routine, one task and one step after another. This is also where the author of an operator
// learns that an element is stored twice, or never.

#include "ops/graph/routine.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_map>

#include "ops/expr/expr_queries.h"
#include "ops/reference/primitives.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;

/// Tasks and counters become symbols, and tiles and arrays tensors, so that each step is a
/// primitive.
class RoutineRun {
 public:
  RoutineRun(const Value& value, const RoutineCall& call, const TensorSource& source,
             SymbolValues symbols)
      : call_(call),
        shape_(value.shape),
        symbols_(std::move(symbols)),
        source_([&](int id) { return id < Routine::firstId ? source(id) : tensors_.at(id); }) {
    for (int k = 0; k < std::ssize(call.operands); ++k) {
      const auto& [type, shape] = call.callee->operands[k];
      tensors_[Routine::firstId + k] =
          tabulate(computeType(type), axesOf(shape), call.operands[k], source, symbols_);
    }
    int id = firstVariable + call.output;
    result_ = tensors_[id] = Tensor(value.type, evaluate(shape_, symbols_));
    for (const auto& [type, shape] : call.routine().locals)
      tensors_[++id] = Tensor(type, evaluate(shape, symbols_));
    if (!call.isBuiltIn()) stored_.resize(result_.elements());
  }

  Tensor run() {
    runTasks(call_.routine().tasks);
    const auto missing = std::find(stored_.begin(), stored_.end(), false);
    if (missing != stored_.end()) refuse(missing - stored_.begin(), "never stored");
    return result_;
  }

 private:
  /// The Loads with ids from this on read tiles and arrays.
  static constexpr int firstVariable = 2 * Routine::firstId;

  /// A Store that has been evaluated.
  struct Pending {
    Tensor array, offsets, values, masks;
  };

  static std::string symbolOf(const Expr& position) { return fmt::format("\n{}", position.id()); }
  static int tensorOf(const Expr& variable) { return firstVariable + variable.id(); }

  [[noreturn]] void refuse(int64_t offset, std::string_view fault) const {
    const Shape shape(result_.shape().begin(), result_.shape().end());
    invalidInput("element {} of output {} is {}", toString(unflatten(offset, shape)), call_.output,
                 fault);
  }

  /// `axes` numbered from zero, each as long as it now is.
  Exprs numbered(const Exprs& axes) const {
    return axesOf(mapped(
        axes, [&](const Expr& it) { return counts_.contains(it) ? counts_.at(it) : it.extent(); }));
  }

  /// `expr` as the rest of the interpreter takes it, over numbered(axes).
  Expr plain(const Expr& expr, const Exprs& axes) {
    Expr& known = plain_[expr];
    if (!known.defined()) {
      known = rewrite(expr, [&](const Expr& node) {
        if (node.op() == Op::Variable) {
          return load(tensorOf(node), node.type(),
                      isTile(node) ? joined({phase_, node.operands()}) : node.operands());
        }
        if (node.op() != Op::Axis || !symbols_.contains(symbolOf(node))) return node;
        return symbol(symbolOf(node), {0, Bounds::unbounded});
      });
    }
    return substitute(known, axes, numbered(axes));
  }

  Tensor valueOf(ElementType type, const Exprs& axes, const Expr& body) {
    return tabulate(type, numbered(axes), plain(body, axes), source_, symbols_);
  }

  int64_t countOf(const Routine::Range& range) {
    const int64_t most = evaluate(plain(range.axis.extent(), {}), symbols_);
    if (range.count == range.axis.extent()) return most;
    const int64_t count = valueOf(Int64, {}, range.count).integerAt(0);
    SMALTI_CHECK(count >= 0 && count <= most);
    return count;
  }

  void repeat(const Routine::Range& range, const std::function<void()>& body) {
    for (int64_t position = 0, count = countOf(range); position < count; ++position) {
      symbols_[symbolOf(range.axis)] = position;
      body();
    }
  }

  void runTasks(std::span<const Expr> tasks) {
    if (tasks.empty()) return run(call_.routine().body);
    repeat({tasks[0], tasks[0].extent()}, [&] { runTasks(tasks.subspan(1)); });
  }

  void run(const Routine::Steps& steps) {
    for (const auto& step : steps) std::visit([&](const auto& kind) { run(kind); }, step.kind());
  }

  void run(const Routine::Assign& it) {
    tensors_[tensorOf(it.tile)] = valueOf(it.tile.type(), it.tile.operands(), it.value);
  }

  void run(const Routine::Fold& it) {
    counts_[it.range.axis] = countOf(it.range);
    const Exprs kept = joined({phase_, it.tile.operands()}), axes = joined({kept, {it.range.axis}});
    const Reduce reduce{it.combiner, {numbered(axes).back()}, plain(it.value, axes)};
    tensors_[tensorOf(it.tile)] =
        compute({it.tile.type(), extentsOf(numbered(kept)), reduce}, source_, symbols_);
  }

  void run(const Routine::Dot& it) {
    const ElementType type = it.tile.type();
    const auto matrix = [&](const Expr& side, const Expr& operand) {
      return valueOf(type, {axis(0, 1), side, it.k}, operand);
    };
    constexpr int sums = firstVariable - 1;
    tensors_[sums] = multiplyMatrices(matrix(it.m, it.left), matrix(it.n, it.right));
    const Expr sum = load(sums, type, {0, it.m, it.n});
    run(Routine::Assign{it.tile, it.accumulates ? it.tile + sum : sum});
  }

  void run(const Routine::Store& it) {
    const auto array = tensors_.find(tensorOf(it.element));
    if (array == tensors_.end()) return;  // Another value is that output.
    const Exprs axes = joined({phase_, axesIn(readsOf(it), call_.routine().axes)});
    const Exprs& indices = it.element.operands();
    const Expr offset = indices.size() == 1 ? indices[0] : flatten(indices, shape_);
    pending_.push_back({array->second, valueOf(Int64, axes, offset),
                        valueOf(array->second.type(), axes, it.value),
                        valueOf(Bool, axes, it.mask)});
    if (phase_.empty()) commit();
  }

  void run(const Routine::Phase& it) {
    counts_[it.range.axis] = countOf(it.range);
    if (counts_[it.range.axis] == 0) return;
    phase_ = {it.range.axis};
    run(it.body);
    phase_.clear();
    commit();
  }

  void run(const Routine::Loop& it) {
    repeat(it.range, [&] { run(it.body); });
  }

  void run(const Routine::When& it) {
    if (valueOf(Bool, {}, it.condition).integerAt(0) != 0) run(it.body);
  }

  void commit() {
    for (const auto& [array, offsets, values, masks] : pending_) {
      const int bytes = bytesOf(array.type());
      for (int64_t point = 0; point < offsets.elements(); ++point) {
        if (masks.integerAt(point) == 0) continue;
        const int64_t offset = offsets.integerAt(point);
        SMALTI_CHECK(offset >= 0 && offset < array.elements());
        if (!call_.isBuiltIn()) {
          if (stored_[offset]) refuse(offset, "stored twice");
          stored_[offset] = true;
        }
        std::memcpy(array.data() + offset * bytes, values.data() + point * bytes, bytes);
      }
    }
    pending_.clear();
  }

  const RoutineCall& call_;
  Shape shape_;
  SymbolValues symbols_;
  TensorSource source_;
  std::map<int, Tensor> tensors_;
  Tensor result_;
  std::vector<bool> stored_;
  /// The axis of the Phase that is running, if one is. Its tile has an element for each point, and
  /// its stores are pending until it ends.
  Exprs phase_;
  std::vector<Pending> pending_;
  std::unordered_map<Expr, Expr> counts_;  ///< By the axis of a Phase or a Fold
  std::unordered_map<Expr, Expr> plain_;
};

}  // namespace

Tensor compute(const Value& value, const RoutineCall& call, const TensorSource& source,
               const SymbolValues& symbols) {
  return RoutineRun(value, call, source, symbols).run();
}

}  // namespace smalti::internal::inline ops
