#include "codegen/templates/gpu/recurrence/multiply_adds.h"

#include <algorithm>

namespace smalti::internal::codegen {

constexpr int64_t run = RecurrenceSchedule::Lanes::run;

LaneAxes::LaneAxes(Builder& b, const RecurrenceSchedule& schedule) {
  const int64_t lanes = schedule.lanes.value().count;
  // The first three take all the threads.
  const Exprs axes = b.arange(
      {schedule.rows / 2, lanes, 2, divideUp(schedule.sequences, lanes), run, schedule.sequences});
  pair = axes[0];
  lane = axes[1];
  twin = axes[2];
  own = axes[3];
  term = axes[4];
  sequence = axes[5];
}

LaneMatmuls::LaneMatmuls(Builder& b, ElementType type, const RecurrenceSchedule& schedule,
                         LaneAxes axes, const Matmuls& matmuls, const Exprs& matrices,
                         const Expr& unit, Expr block)
    : b_(b),
      lanes_(schedule.lanes.value()),
      turns_(schedule.turns),
      folds_(std::ssize(matmuls.weights)),
      axes_(std::move(axes)),
      block_(std::move(block)) {
  // As [matrix][tile of points][chunk][fold][pair][lane][twin][term].
  const Exprs at = b.newAxes({countOf(matrices), schedule.cluster * turns_, lanes_.chunks(), folds_,
                              schedule.rows / 2, lanes_.count, 2, run});
  const Point source = Point()
                           .within(matrices, at[0])
                           .at({unit}, at[1] * schedule.rows + at[4] * 2 + at[6])
                           .at({matmuls.k}, (at[2] * lanes_.count + at[5]) * run + at[7]);
  packed_ = b.pack(type, at, weightOfFold(matmuls, source, at[3]));

  const auto inRegisters = [&](int64_t chunk) {
    return mapped(loadPacked(chunk), [&](const Expr& it) { return b.keep(it); });
  };
  for (int64_t chunk = 0; chunk < lanes_.held; ++chunk) held_.push_back(inRegisters(chunk));
  for (int64_t chunk = 0; chunk < lanes_.ahead; ++chunk)
    ahead_.push_back(inRegisters(lanes_.held + lanes_.kept + chunk));
  if (lanes_.kept == 0) return;
  scratch_ = b.scratch(type, lanes_.kept * folds_ * schedule.rows * lanes_.count * run);
  b.loop(lanes_.kept, [&](const Expr& chunk) {
    const Exprs weights = loadPacked(lanes_.held + chunk);
    for (int64_t fold = 0; fold < folds_; ++fold)
      b.store(scratch_, offsetOf(chunk, fold), weights[fold], boolean(true), fold > 0);
  });
}

Expr LaneMatmuls::offsetOf(const Expr& chunk, int64_t fold) const {
  const Exprs inChunk = {axes_.pair, axes_.lane, axes_.twin, axes_.term};
  return (chunk * folds_ + fold) * countOf(inChunk) + flat(inChunk);
}

Exprs LaneMatmuls::load(int buffer, const Expr& chunk) const {
  Exprs weights;
  for (int64_t fold = 0; fold < folds_; ++fold)
    weights.push_back(b_.load(buffer, offsetOf(chunk, fold)));
  return weights;
}

Exprs LaneMatmuls::loadPacked(const Expr& chunk) const {
  return load(packed_, block_ * (turns_ * lanes_.chunks()) + chunk);
}

Exprs LaneMatmuls::multiply(const Expr& turn, const Vector& vector) {
  const Expr &lane = axes_.lane, &term = axes_.term, &sequence = axes_.sequence;
  Exprs parts;
  for (int64_t fold = 0; fold < folds_; ++fold)
    parts.push_back(
        b_.tile({axes_.pair, lane, axes_.twin, sequence}, zeroOf(ElementType::Float32)));
  const auto add = [&](const Exprs& weights, const Expr& chunk) {
    const Expr factors = b_.keep(vector(sequence, (chunk * lanes_.count + lane) * run + term));
    for (int64_t fold = 0; fold < folds_; ++fold) {
      Expr sum = parts[fold];
      for (int64_t next = 0; next < run; ++next) {
        sum = multiplyAdd(substitute(weights[fold], {term}, {next}),
                          substitute(factors, {term}, {next}), sum);
      }
      b_.assign(parts[fold], sum);
    }
  };

  for (int64_t chunk = 0; chunk < lanes_.held; ++chunk) add(held_[chunk], chunk);
  // Streamed chunks come more slowly than they are multiplied, so kept ones fill the gaps.
  const int64_t rounds = lanes_.streamed > 0 ? lanes_.streamed / lanes_.ahead : 0;
  const int64_t between = rounds > 0 ? std::min(lanes_.kept / rounds, lanes_.ahead) : 0;
  const auto addKept = [&](const Expr& chunk) { add(load(scratch_, chunk), lanes_.held + chunk); };
  if (const int64_t rest = lanes_.kept - rounds * between; rest > 0)
    b_.loop(rest, [&](const Expr& chunk) { addKept(rounds * between + chunk); });
  if (rounds > 0) {
    // The last loads are for the next turn, or the next step.
    const int64_t first = lanes_.held + lanes_.kept;
    b_.loop(rounds, [&](const Expr& round) {
      const Expr next =
          where(round + 1 < rounds, turn * lanes_.chunks() + (round + 1) * lanes_.ahead,
                (turn + 1) % turns_ * lanes_.chunks());
      for (int64_t chunk = 0; chunk < lanes_.ahead; ++chunk) {
        add(ahead_[chunk], first + round * lanes_.ahead + chunk);
        const Exprs weights = loadPacked(first + next + chunk);
        for (int64_t fold = 0; fold < folds_; ++fold) b_.assign(ahead_[chunk][fold], weights[fold]);
        if (chunk < between) addKept(round * between + chunk);
      }
    });
  }

  return mapped(parts, [&](const Expr& part) {
    const Expr sums = lanes_.count > 1 ? b_.reduce(Combiner::Sum, part, {lane}) : part;
    Expr own = substitute(sums, {sequence}, {0});
    for (int64_t next = 1; next < lengthOf(sequence); ++next)
      own = where(equal(axes_.ownSequence(), next), substitute(sums, {sequence}, {next}), own);
    return b_.keep(own);
  });
}

}  // namespace smalti::internal::codegen
