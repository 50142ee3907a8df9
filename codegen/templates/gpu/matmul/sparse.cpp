// A matmul whose weights have two zeros in every four along the depth. Only the MMA unit's left
// operand can be sparse, so a task computes its tile transposed: rows of weights by rows of inputs.

#include <map>

#include "codegen/templates/gpu/matmul/tiling.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

constexpr int64_t tileK = 64;
/// The depths that 16 bits of a selection cover.
constexpr int64_t wordDepth = 16;
constexpr int64_t features = sparseTileColumns;

struct Schedule {
  int64_t inputs;
  int multicast;  ///< Blocks of a cluster that take neighbouring features and share the inputs
};

/// The MMA unit gives a thread four rows that lie apart. Weights are packed with their features
/// shuffled, so that those are neighbours; this is the feature at a place.
Expr featureAt(const Expr& place) {
  return place / 128 * 128 + place / 16 % 4 * 32 + place % 8 * 4 + place / 64 % 2 * 2 +
         place / 8 % 2;
}

/// Four weights along the depth.
class Quad {
 public:
  Quad(const Gemm& gemm, const Expr& feature, const Expr& firstK) {
    const Point column = Point().within(gemm.batch, 0).at(gemm.n, feature);
    for (int next = 0; next < 4; ++next) {
      weights_[next] = column.at(gemm.k, firstK + next).orZero(gemm.right);
    }
  }

  /// Of the first or the second that is kept, as a UInt32. They differ, and cover all but zeros.
  Expr position(int which) const {
    const auto number = [](int value) { return integerConstant(ElementType::UInt32, value); };
    if (which == 0) return where(isZero(0), where(isZero(1), number(2), number(1)), number(0));
    const Expr third = isZero(3) & !(isZero(0) & isZero(1));
    return where(third, where(isZero(0) | isZero(1), number(2), number(1)), number(3));
  }

  Expr kept(int which) const {
    const Expr at = position(which);
    return where(equal(at, which), weights_[which],
                 where(equal(at, which + 1), weights_[which + 1], weights_[which + 2]));
  }

 private:
  Expr isZero(int position) const { return equal(weights_[position], 0); }

  std::array<Expr, 4> weights_;
};

/// As [step][place][kept depth].
View packKept(Builder& b, const Stage& stage, const Gemm& gemm, const Expr& steps,
              const Expr& places) {
  const Exprs axes = b.newAxes({steps, places, tileK / 4, 2});
  const Quad quad(gemm, featureAt(axes[1]), axes[0] * tileK + axes[2] * 4);
  const int buffer =
      b.pack(stage.operandType, axes, where(axes[3] < 1, quad.kept(0), quad.kept(1)));
  return {buffer, 0, {steps, places, tileK / 2}, {places * tileK / 2, tileK / 2, 1}};
}

/// As [step][four features][word][pair of features], so that a thread loads its own at once.
int packSelections(Builder& b, const Gemm& gemm, const Expr& steps, const Expr& places) {
  const Exprs axes = b.newAxes({steps, places / 4, tileK / wordDepth, 2});
  Expr pair = integerConstant(ElementType::UInt32, 0);
  for (int next = 0; next < 8; ++next) {
    const Quad quad(gemm, axes[1] * 4 + axes[3] * 2 + next / 4,
                    axes[0] * tileK + axes[2] * wordDepth + next % 4 * 4);
    pair = pair + (quad.position(0) + quad.position(1) * 4) * (1 << 4 * next);
  }
  return b.pack(ElementType::UInt32, axes, pair);
}

Program multiply(const Problem& problem, const Gemm& gemm, const Schedule& schedule) {
  const Stage& stage = problem.stage;
  const int stages = static_cast<int>((problem.target.sharedBytes - 3072) /
                                      ((features + 2 * schedule.inputs) * tileK));
  Builder b(stage,
            fmt::format("sparse_{}x{}_s{}_multicast{}", schedule.inputs, features, stages,
                        schedule.multicast),
            {8, 1, schedule.multicast, true});
  const Expr places = ceilDivide(countOf(gemm.n), features) * features;
  const Expr steps = ceilDivide(countOf(gemm.k), tileK);
  const Exprs task = b.tasks(
      {ceilDivide(countOf(gemm.m), schedule.inputs), places / (features * schedule.multicast)});
  const Expr firstRow = task[0] * schedule.inputs;
  const Expr firstPlace = (task[1] * schedule.multicast + b.rank()) * features;
  const auto [f, i] = b.arange(features, schedule.inputs);
  const Expr k = b.newAxis(tileK), word = b.arange(tileK / wordDepth);
  const Expr feature = firstPlace + featureAt(f);

  const Expr step = b.newAxis(steps);
  const Point matrix = Point().within(gemm.batch, 0);
  const Expr weights =
      b.pipeline(stage.operandType, f, b.newAxis(tileK / 2), step, stages,
                 Box{packKept(b, stage, gemm, steps, places), {step, firstPlace, 0}, 1});
  const Expr inputs = pipelineTiles(b, stage, {gemm.left, gemm.batch, gemm.m, gemm.k},
                                    {matrix, firstRow, step * tileK}, i, k, step, stages);
  const int selections = packSelections(b, gemm, steps, places);
  const auto pairAt = [&](const Expr& position, const Expr& which) {
    return b.load(selections, ((position * places / 4 + feature / 4) * word.extent() + which) * 2 +
                                  feature / 2 % 2);
  };
  const auto bitsOf = [](const Expr& pair, const Expr& first) {
    return apply(Op::ShiftRight, {pair, cast(first, pair.type())});
  };

  const Point column = matrix.at(gemm.n, feature);
  const Expr sums = b.tile({f, i}, column.orZero(gemm.bias));
  const Expr ahead = b.keep(pairAt(0, word));
  b.loop(steps, [&](const Expr& position) {
    // Nothing touches what is fetched ahead until the next step.
    const Expr selection = b.keep(cast(bitsOf(ahead, feature % 2 * 16), ElementType::UInt16));
    b.assign(ahead, pairAt(minimum(position + 1, steps - 1), word));
    b.advance(weights);
    b.advance(inputs);
    b.dot(sums, weights, inputs, k, boolean(true), selection);
    b.waitForDots();  // The next step would overwrite this one's selection
    b.release(weights);
    b.release(inputs);
  });

  // A skipped weight is a zero, and zero times a NaN or an infinity is NaN. Some feature of the
  // tile keeps each depth, so the sums show whether there is such an input.
  const Expr zero = realConstant(sums.type(), 0),
             probe = b.reduce(Combiner::Sum, sums * zero, {f, i});
  b.when(!equal(probe, probe), [&, i = i] {
    b.loop(countOf(gemm.k), [&](const Expr& depth) {
      const Expr quad = bitsOf(pairAt(depth / tileK, depth % tileK / wordDepth),
                               feature % 2 * 16 + depth % wordDepth / 4 * 4);
      const Expr within = cast(depth % 4, quad.type());
      const Expr kept = b.keep(equal(quad & 3, within) | equal(bitsOf(quad, 2) & 3, within));
      const Point input =
          matrix.within(gemm.k, depth).within(gemm.m, minimum(firstRow + i, countOf(gemm.m) - 1));
      b.assign(sums, where(kept, sums, multiplyAdd(input(gemm.left), zero, sums)));
    });
  });
  const Point result = column.at(gemm.m, firstRow + i).with(stage.result, sums);
  for (const Output& output : gemm.outputs) storeOutput(b, output, result);
  return b.finish(problem.sizes);
}

}  // namespace

Candidates sparseCandidates(const Problem& problem, const Gemm& gemm) {
  const Sizes sizes = sizesOf(problem, gemm);
  const int64_t across = divideUp(sizes.n, features);
  std::multimap<double, Schedule> rated;
  for (const int64_t inputs : {176, 160, 128}) {
    const double waves = divideUp(divideUp(sizes.m, inputs) * across, problem.target.processors);
    if (across % 2 == 0) rated.emplace(waves * (inputs + 32), Schedule{inputs, 2});
    rated.emplace(waves * (inputs + 40), Schedule{inputs, 1});
  }
  Candidates found;
  for (const auto& [time, schedule] : rated) {
    found.push_back([=, schedule = schedule] { return multiply(problem, gemm, schedule); });
  }
  return found;
}

bool isSparseFaster(const Problem& problem, const Gemm& gemm) {
  // Its epilogue is not hidden, and it does not split the depth.
  const Sizes sizes = sizesOf(problem, gemm);
  return sizes.steps >= 24 && sizes.m * sizes.n >= problem.target.processors * features * 96;
}

}  // namespace smalti::internal::codegen
