// A user's operator, one task and one step after another. This is also where its author learns
// that an element is stored twice, or never.

#include "ops/graph/custom.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_map>

#include "ops/expr/expr_walk.h"
#include "ops/reference/primitives.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

/// Tasks and counters become symbols, and tiles tensors, so that each step is a primitive.
class RoutineRun {
 public:
  RoutineRun(const Custom& custom, const TensorSource& source, SymbolValues symbols)
      : routine_(custom.call->routines[0]),
        output_(custom.output),
        symbols_(std::move(symbols)),
        shape_(custom.call->outputs[output_].shape),
        result_(custom.call->outputs[output_].type, evaluate(shape_, symbols_)),
        stored_(result_.elements()) {
    for (int k = 0; k < std::ssize(custom.operands); ++k) {
      const auto& [type, shape] = custom.call->operands[k];
      tensors_[Routine::firstId + k] =
          tabulate(computeType(type), axesOf(shape), custom.operands[k], source, symbols_);
    }
  }

  Tensor run() {
    runTasks(routine_.tasks);
    const auto missing = std::find(stored_.begin(), stored_.end(), false);
    if (missing != stored_.end()) refuse(missing - stored_.begin(), "never stored");
    return result_;
  }

 private:
  static std::string symbolOf(const Expr& position) { return fmt::format("\n{}", position.id()); }
  static int tensorOf(const Expr& tile) { return tile.id() - Routine::firstId; }

  [[noreturn]] void refuse(int64_t offset, std::string_view fault) const {
    const Shape shape(result_.shape().begin(), result_.shape().end());
    invalidInput("element {} of output {} is {}", toString(unflatten(offset, shape)), output_,
                 fault);
  }

  /// `expr` as the rest of the interpreter takes it, with `axes` numbered from zero.
  Expr plain(const Expr& expr, const Exprs& axes = {}) {
    Expr& known = plain_[expr];
    if (!known.defined()) {
      known = rewrite(expr, [&](const Expr& node) {
        if (node.op() == Op::Variable) return load(tensorOf(node), node.type(), node.operands());
        if (node.op() != Op::Axis || std::ranges::count(routine_.axes, node) > 0) return node;
        return symbol(symbolOf(node), {0, Bounds::unbounded});
      });
    }
    return substitute(known, axes, axesOf(extentsOf(axes)));
  }

  Tensor valueOf(ElementType type, const Exprs& axes, const Expr& body) {
    return tabulate(type, axesOf(extentsOf(axes)), plain(body, axes), source_, symbols_);
  }

  void repeat(const Expr& counter, const std::function<void()>& body) {
    const int64_t count = evaluate(plain(counter.extent()), symbols_);
    for (int64_t position = 0; position < count; ++position) {
      symbols_[symbolOf(counter)] = position;
      body();
    }
  }

  void runTasks(std::span<const Expr> tasks) {
    if (tasks.empty()) return run(routine_.body);
    repeat(tasks[0], [&] { runTasks(tasks.subspan(1)); });
  }

  void run(const Routine::Steps& steps) {
    for (const auto& step : steps) std::visit([&](const auto& kind) { run(kind); }, step.kind());
  }

  void run(const Routine::Assign& it) {
    tensors_[tensorOf(it.tile)] = valueOf(it.tile.type(), it.tile.operands(), it.value);
  }

  void run(const Routine::Fold& it) {
    Exprs axes = it.tile.operands();
    const Shape shape = extentsOf(axes);
    axes.push_back(it.over);
    const Reduce reduce{it.combiner, {axesOf(extentsOf(axes)).back()}, plain(it.value, axes)};
    tensors_[tensorOf(it.tile)] = compute({it.tile.type(), shape, reduce}, source_, symbols_);
  }

  void run(const Routine::Product& it) {
    const ElementType type = it.tile.type();
    const auto matrix = [&](const Expr& side, const Expr& operand) {
      return valueOf(type, {axis(0, 1), side, it.depth}, operand);
    };
    constexpr int sums = Routine::firstId - 1;
    tensors_[sums] = multiplyMatrices(matrix(it.rows, it.left), matrix(it.columns, it.right));
    const Expr sum = load(sums, type, {0, it.rows, it.columns});
    run(Routine::Assign{it.tile, it.accumulates ? it.tile + sum : sum});
  }

  void run(const Routine::Store& it) {
    if (it.output != output_) return;
    const Exprs axes = axesIn(readsOf(it), routine_.axes);
    const Expr offset = cast(flatten(it.indices, shape_), ElementType::Int64);
    const Tensor offsets = valueOf(ElementType::Int64, axes, where(it.mask, offset, -1));
    const Tensor values = valueOf(result_.type(), axes, it.value);
    const int bytes = bytesOf(result_.type());
    for (int64_t point = 0; point < offsets.elements(); ++point) {
      const int64_t place = offsets.as<int64_t>()[point];
      if (place < 0) continue;
      if (stored_[place]) refuse(place, "stored twice");
      stored_[place] = true;
      std::memcpy(result_.data() + place * bytes, values.data() + point * bytes, bytes);
    }
  }

  void run(const Routine::Loop& it) {
    repeat(it.counter, [&] { run(it.body); });
  }

  void run(const Routine::When& it) {
    if (valueOf(ElementType::Bool, {}, it.condition).integerAt(0) != 0) run(it.body);
  }

  const Routine& routine_;
  int output_;
  SymbolValues symbols_;
  Shape shape_;
  Tensor result_;
  std::vector<bool> stored_;
  std::map<int, Tensor> tensors_;
  TensorSource source_ = [this](int id) { return tensors_.at(id); };
  std::unordered_map<Expr, Expr> plain_;
};

}  // namespace

Tensor compute(const Value&, const Custom& custom, const TensorSource& source,
               const SymbolValues& symbols) {
  return RoutineRun(custom, source, symbols).run();
}

}  // namespace smalti::internal::inline ops
