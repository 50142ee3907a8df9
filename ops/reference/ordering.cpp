// Scan, Sort, Scatter and Recurrence, one element or one step after another.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "ops/expr/expr_walk.h"
#include "ops/reference/primitives.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

using enum ElementType;

template <class Number>
Number combined(Combiner combiner, Number a, Number b) {
  // Integers wrap.
  using Ring = std::conditional_t<std::integral<Number>, uint64_t, Number>;
  if (combiner == Combiner::Sum) return static_cast<Ring>(a) + static_cast<Ring>(b);
  if (combiner == Combiner::Product) return static_cast<Ring>(a) * static_cast<Ring>(b);
  return (combiner == Combiner::Minimum ? a < b : a > b) || std::isnan(a) ? a : b;
}

/// Calls `work` with the widest type of the value's kind and a number of that type, and converts
/// the tensor that it gives to the value's type.
template <class Work>
Tensor inWidestType(const Value& value, const SymbolValues& symbols, const Work& work) {
  Tensor wide = isFloat(value.type)    ? work(Float64, double{})
                : value.type == UInt64 ? work(UInt64, uint64_t{})
                                       : work(Int64, int64_t{});
  const Exprs axes = axesOf(value.shape);
  return tabulate(value.type, axes, load(0, wide.type(), axes), [&](int) { return wide; }, symbols);
}

Exprs joined(Exprs first, const Exprs& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Runs one task at a time, with its position and its loop counters substituted.
class RecurrenceRun {
 public:
  RecurrenceRun(const Value& value, const TensorSource& source, const SymbolValues& symbols)
      : source_(
            [&source, this](int id) { return id < firstId ? source(id) : arrays_[id - firstId]; }),
        symbols_(symbols) {
    addArray(value.type, value.shape);
  }

  Tensor run(const Recurrence& recurrence) {
    for (const auto& [type, elements] : recurrence.locals) addArray(type, {elements});
    const std::vector<int64_t> sizes = evaluate(extentsOf(recurrence.tasks), symbols_);
    const Shape grid(sizes.begin(), sizes.end());
    for (int64_t task = 0, tasks = *product(grid).integer(); task < tasks; ++task) {
      from_ = recurrence.tasks;
      to_ = unflatten(task, grid);
      run(recurrence.steps);
    }
    return arrays_[0];
  }

 private:
  /// Loads with ids from this on read the arrays, and then the phase's totals.
  static constexpr int firstId = 1 << 30;

  void addArray(ElementType type, const Shape& shape) {
    arrays_.emplace_back(type, evaluate(shape, symbols_));
  }

  void run(const std::vector<Recurrence::Step>& steps) {
    for (const Recurrence::Step& step : steps) {
      const int64_t count = countOf(step.range);
      from_.push_back(step.range.axis);
      to_.push_back(axis(0, count));
      if (step.body.empty() && count > 0) runPhase(step, count);
      for (int64_t position = 0; position < count && !step.body.empty(); ++position) {
        to_.back() = position;
        run(step.body);
      }
      from_.pop_back();
      to_.pop_back();
    }
  }

  void runPhase(const Recurrence::Step& phase, int64_t points) {
    const Exprs axes{to_.back()};
    if (const auto& total = phase.total) {
      const Expr term = axis(1, countOf(total->terms));
      from_.push_back(total->terms.axis);
      to_.push_back(term);
      const Reduce reduce{total->combiner, {term}, placed(total->term)};
      from_.pop_back();
      to_.pop_back();
      arrays_.push_back(compute({total->term.type(), {points}, reduce}, source_, symbols_));
    }
    struct Pending {
      Tensor offsets, values, masks;
    };
    std::vector<Pending> pending;
    for (const auto& [element, value, mask] : phase.writes) {
      pending.push_back(
          {tabulate(Int64, axes, placed(element.operand(0)), source_, symbols_),
           tabulate(arrays_[element.id()].type(), axes, placed(value), source_, symbols_),
           tabulate(Bool, axes, placed(mask), source_, symbols_)});
    }
    if (phase.total) arrays_.pop_back();
    for (size_t write = 0; write < pending.size(); ++write) {
      const Tensor& array = arrays_[phase.writes[write].element.id()];
      const auto& [offsets, values, masks] = pending[write];
      const int bytes = bytesOf(array.type());
      for (int64_t point = 0; point < points; ++point) {
        if (masks.integerAt(point) == 0) continue;
        const int64_t offset = offsets.integerAt(point);
        SMALTI_CHECK(offset >= 0 && offset < array.elements());
        std::memcpy(array.data() + offset * bytes, values.data() + point * bytes, bytes);
      }
    }
  }

  int64_t countOf(const Recurrence::Range& range) const {
    const int64_t count = tabulate(Int64, {}, placed(range.count), source_, symbols_).integerAt(0);
    SMALTI_CHECK(count >= 0 && count <= evaluate(range.axis.extent(), symbols_));
    return count;
  }

  Expr placed(const Expr& expr) const {
    return rewrite(substitute(expr, from_, to_), [&](const Expr& node) {
      if (node.op() != Op::Variable) return node;
      if (!node.indices().empty()) return load(firstId + node.id(), node.type(), node.operands());
      return load(firstId + static_cast<int>(arrays_.size()) - 1, node.type(), {to_.back()});
    });
  }

  TensorSource source_;
  const SymbolValues& symbols_;
  std::vector<Tensor> arrays_;
  Exprs from_, to_;
};

}  // namespace

Tensor compute(const Value& value, const Scan& scan, const TensorSource& source,
               const SymbolValues& symbols) {
  const int64_t length = evaluate(scan.along.extent(), symbols);
  const int64_t stride =
      evaluate(product(std::span(value.shape).subspan(scan.along.id() + 1)), symbols);
  return inWidestType(value, symbols, [&]<class Number>(ElementType type, Number) {
    Tensor result = tabulate(type, axesOf(value.shape), scan.body, source, symbols);
    const std::span<Number> x = result.as<Number>();
    for (int64_t i = 0; i < result.elements(); ++i) {
      if (i / stride % length > 0) x[i] = combined(scan.combiner, x[i - stride], x[i]);
    }
    return result;
  });
}

Tensor compute(const Value& value, const Sort& sort, const TensorSource& source,
               const SymbolValues& symbols) {
  Exprs axes = axesOf(value.shape);
  axes.back() = sort.candidate;
  const Tensor keys = tabulate(UInt32, axes, sort.key, source, symbols);
  const Tensor result(value.type, evaluate(value.shape, symbols));
  const int64_t kept = result.shape().back();
  std::vector<int32_t> order(keys.shape().back());
  for (int64_t row = 0; row * kept < result.elements(); ++row) {
    const uint32_t* key = keys.as<uint32_t>().data() + row * order.size();
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return key[a] < key[b]; });
    std::copy_n(order.begin(), kept, &result.as<int32_t>()[row * kept]);
  }
  return result;
}

Tensor compute(const Value& value, const Scatter& it, const TensorSource& source,
               const SymbolValues& symbols) {
  const Exprs rows = joined(it.batch, {it.update});
  const Tensor places = tabulate(Int64, rows, it.place, source, symbols);
  const int64_t count = places.shape().back();
  const int64_t width = evaluate(product(extentsOf(it.slice)), symbols);
  const int64_t span = evaluate(product(std::span(value.shape).subspan(it.batch.size())), symbols);
  return inWidestType(value, symbols, [&]<class Number>(ElementType type, Number) {
    Tensor result = tabulate(type, axesOf(value.shape), it.initial, source, symbols);
    const Tensor updates = tabulate(type, joined(rows, it.slice), it.element, source, symbols);
    for (int64_t i = 0; i < updates.elements(); ++i) {
      const int64_t row = i / width;
      const Number update = updates.as<Number>()[i];
      Number& x =
          result.as<Number>()[row / count * span + places.integerAt(row) * width + i % width];
      x = it.combiner ? combined(*it.combiner, x, update) : update;
    }
    return result;
  });
}

Tensor compute(const Value& value, const Recurrence& recurrence, const TensorSource& source,
               const SymbolValues& symbols) {
  return RecurrenceRun(value, source, symbols).run(recurrence);
}

}  // namespace smalti::internal::inline ops
