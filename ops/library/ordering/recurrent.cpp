// RNN, GRU and LSTM. The matmuls of the input are one Contract over all of time. The rest is a
// Routine with a task for each direction and sequence, in which a step is a matmul of the hidden
// state by the recurrent weights, with the gates as its epilogue.

#include <utility>

#include "ops/graph/routine_builder.h"
#include "ops/library/common/support.h"
#include "ops/library/operators.h"

namespace smalti::internal::inline ops {
namespace {

using Direction = RecurrentOptions::Direction;

int gatesOf(Cell cell) { return cell == Cell::Lstm ? 4 : cell == Cell::Gru ? 3 : 1; }

/// Writes [rows, directions, batch, units]. The rows are each hidden state, the last one and the
/// last cell state.
class CellWriter {
 public:
  /// `projected` is [steps, batch, directions * gates * units].
  CellWriter(Cell cell, const Array& projected, const Array& weight,
             const RecurrentOptions& options)
      : cell_(cell),
        projected_(projected),
        weight_(weight),
        options_(options),
        resetsFirst_(cell == Cell::Gru && !options.linearBeforeReset),
        steps_(projected.shape[0]),
        units_(weight.shape[2]),
        shape_{steps_ + 2, weight.shape[0], projected.shape[1], units_},
        r_(weight.type, {shape_[1], shape_[2]}),
        direction_(r_.task(0)),
        hidden_(r_.local(weight.type, units_)),
        memory_(r_.local(weight.type, units_)) {}

  Array write() {
    r_.promiseToStoreOnce();
    r_.phase(units_, [&](const Expr& unit) {
      r_.write(hidden_[unit], initial(options_.initialHidden, unit));
      r_.write(memory_[unit], initial(options_.initialCell, unit));
    });
    // All sequences take every step, so that they can share matmuls. One that has ended writes
    // zeros.
    const Array& lengths = options_.lengths;
    const Expr length = lengths ? checkedIndex(lengths({r_.task(1)}), steps_ + 1) : steps_;
    const Expr reversed = boolean(options_.direction == Direction::Reverse) | (direction_ > 0);
    r_.loop(steps_, [&](const Expr& step) {
      running_ = step < length;
      time_ = where(reversed & running_, length - 1 - step, step);
      writeStep();
    });
    r_.phase(units_, [&](const Expr& unit) {
      const Expr ran = lengths ? length > 0 : boolean(true);
      r_.write(result(steps_, unit), where(ran, hidden_[unit], 0));
      r_.write(result(steps_ + 1, unit), where(ran, memory_[unit], 0));
    });
    return weight_.builder->add(weight_.type, shape_, r_.finish());
  }

 private:
  /// A matmul reads all the units, so its vector is a copy that its own phase leaves alone.
  void writeStep() {
    FlatArray vector = r_.local(weight_.type, units_);
    r_.phase(units_, [&](const Expr& unit) { r_.write(vector[unit], hidden_[unit]); });
    if (resetsFirst_) {
      const FlatArray previous = std::exchange(vector, r_.local(weight_.type, units_));
      r_.phase(units_, [&](const Expr& unit) {
        const Expr update = gate(0, previous, unit), reset = gate(1, previous, unit);
        r_.write(memory_[unit], activated(0, update));
        r_.write(vector[unit], activated(0, reset) * hidden_[unit]);
      });
    }
    r_.phase(units_, [&](const Expr& unit) {
      const Expr next = cell_ == Cell::Lstm  ? lstmStep(vector, unit)
                        : cell_ == Cell::Gru ? gruStep(vector, unit)
                                             : activated(0, gate(0, vector, unit));
      r_.write(hidden_[unit], next, running_);
      r_.write(result(time_, unit), where(running_, next, 0));
    });
  }

  /// The gates are input, output, forget and cell.
  Expr lstmStep(const FlatArray& vector, const Expr& unit) {
    Exprs sums;
    for (int which = 0; which < 4; ++which) sums.push_back(gate(which, vector, unit));
    const auto opened = [&](int which, const Expr& state) {
      const Array& peepholes = options_.peepholes;
      const Expr& sum = sums[which];
      return activated(
          0, peepholes ? sum + peepholes({direction_, units_ * which + unit}) * state : sum);
    };
    const Expr input = opened(0, memory_[unit]);
    const Expr forget = options_.coupleInputAndForget ? 1 - input : opened(2, memory_[unit]);
    const Expr state = forget * memory_[unit] + input * activated(1, sums[3]);
    r_.write(memory_[unit], state, running_);
    return opened(1, state) * function(2, state);
  }

  /// The gates are update, reset and hidden.
  Expr gruStep(const FlatArray& vector, const Expr& unit) {
    const Expr update = resetsFirst_ ? memory_[unit] : activated(0, gate(0, vector, unit));
    Expr sum = ofState(2, vector, unit);
    if (!resetsFirst_) {
      if (options_.bias) sum = sum + options_.bias({direction_, units_ * 5 + unit});
      sum = activated(0, gate(1, vector, unit)) * sum;
    }
    return (1 - update) * activated(1, ofInput(2, unit) + sum) + update * hidden_[unit];
  }

  Expr ofInput(int which, const Expr& unit) const {
    return projected_({time_, r_.task(1), (direction_ * gatesOf(cell_) + which) * units_ + unit});
  }

  /// A gate's recurrent matmul.
  Expr ofState(int which, const FlatArray& vector, const Expr& unit) {
    return r_.total(Combiner::Sum, units_, [&](const Expr& k) {
      return weight_({direction_, units_ * which + unit, k}) * vector[k];
    });
  }

  Expr gate(int which, const FlatArray& vector, const Expr& unit) {
    return ofInput(which, unit) + ofState(which, vector, unit);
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
  bool resetsFirst_;
  Expr steps_, units_;
  Shape shape_;
  RoutineBuilder r_;
  Expr direction_, time_, running_;
  /// Unrounded. `memory_` is an LSTM's cell state, or a GRU's update gate.
  FlatArray hidden_, memory_;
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
