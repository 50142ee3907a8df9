// RNN, GRU and LSTM. The matmuls of the input are one Contract over all of time. The rest is a
// Routine with a task for each direction and sequence, whose state stays in its locals.

#include "ops/graph/routine_builder.h"
#include "ops/library/common/support.h"
#include "ops/library/operators.h"

namespace smalti::internal::inline ops {
namespace {

using Direction = RecurrentOptions::Direction;

int gatesOf(Cell cell) { return cell == Cell::Lstm ? 4 : cell == Cell::Gru ? 3 : 1; }

/// Writes [steps + 2, directions, batch, units]: each hidden state, then the last hidden state and
/// the last cell state.
class CellWriter {
 public:
  /// `projected` is [steps, batch, directions * gates * units].
  CellWriter(Cell cell, const Array& projected, const Array& weight,
             const RecurrentOptions& options)
      : cell_(cell),
        projected_(projected),
        weight_(weight),
        options_(options),
        steps_(projected.shape[0]),
        units_(weight.shape[2]),
        shape_{steps_ + 2, weight.shape[0], projected.shape[1], units_},
        r_(weight.type, {shape_[1], shape_[2]}),
        direction_(r_.task(0)),
        hidden_(r_.local(weight.type, units_)),
        memory_(r_.local(weight.type, units_)),
        sums_(r_.local(weight.type, weight.shape[1])) {}

  Array write() {
    r_.phase(units_, [&](const Expr& unit) {
      r_.write(hidden_[unit], initial(options_.initialHidden, unit));
      r_.write(memory_[unit], initial(options_.initialCell, unit));
    });
    const Array& lengths = options_.lengths;
    const Expr length = lengths ? checkedIndex(lengths({r_.task(1)}), steps_ + 1) : steps_;
    const Expr reversed = boolean(options_.direction == Direction::Reverse) | (direction_ > 0);
    r_.loop({length, steps_}, [&](const Expr& step) {
      time_ = where(reversed, length - 1 - step, step);
      writeStep();
    });
    if (lengths) {
      r_.loop({steps_ - length, steps_}, [&](const Expr& step) {
        r_.phase(units_, [&](const Expr& unit) { r_.write(result(length + step, unit), 0); });
      });
    }
    r_.phase(units_, [&](const Expr& unit) {
      const Expr ran = lengths ? length > 0 : boolean(true);
      r_.write(result(steps_, unit), where(ran, hidden_[unit], 0));
      r_.write(result(steps_ + 1, unit), where(ran, memory_[unit], 0));
    });
    return weight_.builder->add(weight_.type, shape_, r_.finish());
  }

 private:
  void writeStep() {
    if (cell_ == Cell::Gru && !options_.linearBeforeReset) {
      multiply(0, 2, hidden_);
      r_.phase(units_, [&](const Expr& unit) {
        r_.write(memory_[unit], activated(0, gate(1, unit)) * hidden_[unit]);
      });
      multiply(2, 1, memory_);
    } else {
      multiply(0, gatesOf(cell_), hidden_);
    }
    r_.phase(units_, [&](const Expr& unit) {
      const Expr next = cell_ == Cell::Lstm  ? lstmStep(unit)
                        : cell_ == Cell::Gru ? gruStep(unit)
                                             : activated(0, gate(0, unit));
      r_.write(hidden_[unit], next);
      r_.write(result(time_, unit), next);
    });
  }

  /// The recurrent matmuls of `count` gates.
  void multiply(int first, int count, const FlatArray& operand) {
    r_.phase(units_ * count, [&](const Expr& position) {
      const Expr row = units_ * first + position;
      r_.write(sums_[row], r_.total(Combiner::Sum, units_, [&](const Expr& k) {
        return weight_({direction_, row, k}) * operand[k];
      }));
    });
  }

  /// The gates are input, output, forget and cell.
  Expr lstmStep(const Expr& unit) {
    const auto opened = [&](int which, const Expr& state) {
      const Array& peepholes = options_.peepholes;
      const Expr sum = gate(which, unit);
      return activated(
          0, peepholes ? sum + peepholes({direction_, units_ * which + unit}) * state : sum);
    };
    const Expr input = opened(0, memory_[unit]);
    const Expr forget = options_.coupleInputAndForget ? 1 - input : opened(2, memory_[unit]);
    const Expr state = forget * memory_[unit] + input * activated(1, gate(3, unit));
    r_.write(memory_[unit], state);
    return opened(1, state) * function(2, state);
  }

  /// The gates are update, reset and hidden.
  Expr gruStep(const Expr& unit) const {
    Expr sum = gate(2, unit);
    if (options_.linearBeforeReset) {
      const Expr bias = options_.bias ? options_.bias({direction_, units_ * 5 + unit}) : Expr(0);
      sum = ofInput(2, unit) + activated(0, gate(1, unit)) * (sums_[units_ * 2 + unit] + bias);
    }
    const Expr update = activated(0, gate(0, unit));
    return (1 - update) * activated(1, sum) + update * hidden_[unit];
  }

  Expr ofInput(int which, const Expr& unit) const {
    return projected_({time_, r_.task(1), (direction_ * gatesOf(cell_) + which) * units_ + unit});
  }

  Expr gate(int which, const Expr& unit) const {
    return ofInput(which, unit) + sums_[units_ * which + unit];
  }

  Expr function(int which, const Expr& x) const {
    const auto& all = options_.activations;
    if (options_.direction != Direction::Both) return all[which](x);
    return where(direction_ < 1, all[which](x), all[all.size() / 2 + which](x));
  }

  Expr activated(int which, const Expr& x) const {
    return function(which, options_.clip ? clamp(x, -*options_.clip, *options_.clip) : x);
  }

  Expr initial(const Array& state, const Expr& unit) const {
    if (!state) return 0;
    return options_.batchFirst ? state({r_.task(1), direction_, unit})
                               : state({direction_, r_.task(1), unit});
  }

  Expr result(const Expr& time, const Expr& unit) const {
    return r_.result()[flatten(Exprs{time, direction_, r_.task(1), unit}, shape_)];
  }

  Cell cell_;
  const Array& projected_;
  const Array& weight_;
  const RecurrentOptions& options_;
  Expr steps_, units_;
  Shape shape_;
  RoutineBuilder r_;
  Expr direction_, time_;
  /// `memory_` is an LSTM's cell state, and a GRU's hidden state after its reset gate.
  FlatArray hidden_, memory_, sums_;
};

}  // namespace

Arrays recurrent(Cell cell, const Array& input, const Array& weight, const Array& recurrence,
                 const RecurrentOptions& options) {
  GraphBuilder& builder = *input.builder;
  checkRank(input, "X", 3, 3);
  checkRank(recurrence, "R", 3, 3);
  const Array sequence = options.batchFirst ? transpose(input, {1, 0, 2}) : input;
  const Expr &steps = sequence.shape[0], &batch = sequence.shape[1], &units = recurrence.shape[2];
  const Expr rows = units * gatesOf(cell);
  const int directions = options.direction == Direction::Both ? 2 : 1;
  const Shape state =
      options.batchFirst ? Shape{batch, directions, units} : Shape{directions, batch, units};
  requireShape(weight, "W", {directions, rows, input.shape[2]});
  requireShape(recurrence, "R", {directions, rows, units});
  if (options.bias) requireShape(options.bias, "B", {directions, rows * 2});
  if (options.lengths) requireShape(options.lengths, "sequence_lens", {batch});
  if (options.initialHidden) requireShape(options.initialHidden, "initial_h", state);
  if (options.initialCell) requireShape(options.initialCell, "initial_c", state);
  if (options.peepholes) requireShape(options.peepholes, "P", {directions, units * 3});

  const Array matrix = transpose(reshape(weight, {rows * directions, weight.shape[2]}), {});
  Array projected = matmul(sequence, matrix, computeType(input.type));
  if (const Array& bias = options.bias) {
    const Array both = builder.map(projected.type, {rows * directions}, [&](const Exprs& i) {
      const Expr direction = i[0] / rows, row = i[0] % rows;
      const Expr afterReset = boolean(options.linearBeforeReset) & (row >= units * 2);
      return bias({direction, row}) + where(afterReset, 0, bias({direction, rows + row}));
    });
    projected = sumOf({projected, both});
  }

  const Array states = CellWriter(cell, projected, recurrence, options).write();
  const Array all = slice(states, {0}, {steps}, {}, {});
  Arrays results{options.batchFirst ? transpose(all, {2, 0, 1, 3}) : all};
  for (int which = 0; which < (cell == Cell::Lstm ? 2 : 1); ++which) {
    results.push_back(builder.map(input.type, state, [&](const Exprs& i) {
      return states(
          {steps + which, i[options.batchFirst ? 1 : 0], i[options.batchFirst ? 0 : 1], i[2]});
    }));
  }
  return results;
}

}  // namespace smalti::internal::inline ops
