// Attention on a GPU, in one pass over the keys. A task keeps a tile of queries, and for each of
// its rows the largest score so far, the sum of the weights and the weighted sum of the values;
// the last two are rescaled whenever the first grows. While the threads turn one tile of scores
// into weights, the MMA unit applies the previous tile's to the values.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "codegen/backends/gpu/distribution.h"
#include "codegen/templates/common/templates.h"
#include "codegen/templates/gpu/common/operand.h"
#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

struct Schedule {
  int64_t queries;
  int64_t keys;
  int warps;
  int stages = 1;
  bool persistent = false;
  /// More than one only if a task has a single tile of keys; each consumer then has its own stages.
  int consumers = 1;
};

int queryStagesOf(const Schedule& schedule) {
  return schedule.consumers > 1 ? schedule.stages : schedule.persistent ? 2 : 1;
}

struct Operands {
  explicit Operands(const Attention& anchor)
      : queries{anchor.queries, anchor.batch, {anchor.query}, {anchor.depth}},
        keys{anchor.keys, anchor.batch, {anchor.key}, {anchor.depth}},
        values{anchor.values, anchor.batch, {anchor.key}, {anchor.feature}} {}
  Operand queries, keys, values;
};

int64_t paddedExtent(const Expr& position) { return roundUp(*position.extent().integer(), 16); }

/// The score as `core` times a positive constant, which then costs nothing: it joins the constant
/// that turns exp into exp2.
struct Score {
  Expr core;
  double scale = 1;
};

Score factorScore(const Expr& score) {
  const bool scales = score.op() == Op::Multiply || score.op() == Op::Divide;
  for (int side = score.op() == Op::Divide ? 1 : 0; scales && side < 2; ++side) {
    const double factor = score.operand(side).real().value_or(0);
    if (!(factor > 0) || !std::isfinite(factor)) continue;
    Score inner = factorScore(score.operand(1 - side));
    inner.scale *= score.op() == Op::Divide ? 1 / factor : factor;
    // Scores that a larger one would spread are not yet far apart, as `softmax` needs huge ones to
    // be.
    return inner.scale <= 1 ? inner : Score{score};
  }
  return {score};
}

bool isMasked(const Attention& anchor) { return factorScore(anchor.score).core != anchor.product; }

bool masksOnlyKeys(const Attention& anchor) {
  return isMasked(anchor) && !contains(anchor.score, anchor.query);
}

Program attention(const Problem& problem, const Schedule& schedule) {
  const Kernel& kernel = problem.kernel;
  const auto& anchor = std::get<Attention>(kernel.anchor);
  const Operands operands(anchor);
  const Expr& length = anchor.key.extent();
  Builder b(
      kernel,
      fmt::format("attention_{}x{}_s{}_consumers{}{}", schedule.queries, schedule.keys,
                  schedule.stages, schedule.consumers, schedule.persistent ? "_persistent" : ""),
      {.warps = schedule.warps,
       .consumers = schedule.consumers,
       .persistent = schedule.persistent});

  const Exprs task =
      b.tasks({countOf(anchor.batch), ceilDivide(anchor.query.extent(), schedule.queries)});
  const Point head = Point().within(anchor.batch, task[0]);
  const Expr firstQuery = task[1] * schedule.queries;
  const auto [i, j] = b.arange(schedule.queries, schedule.keys);
  const Expr d = b.newAxis(paddedExtent(anchor.depth));
  const Expr f = b.arange(paddedExtent(anchor.feature));
  const Point row = head.at({anchor.query}, firstQuery + i);

  const bool onePass = mostOf(length, problem.sizes) <= schedule.keys;
  const auto pipelineAlongKeys = [&, j = j](const Operand& operand, const Expr& columns) {
    const Expr step = b.newAxis(onePass ? 1 : ceilDivide(length, schedule.keys));
    return pipelineTiles(b, kernel, operand, {head, step * schedule.keys, 0}, j, columns, step,
                         schedule.stages);
  };
  const Expr queries = pipelineTiles(b, kernel, operands.queries, {head, firstQuery, 0}, i, d,
                                     b.newAxis(1), queryStagesOf(schedule));
  const Expr keys = pipelineAlongKeys(operands.keys, d);
  const Expr values = pipelineAlongKeys(operands.values, f);

  const ElementType type = kernel.result.type();
  const Expr minusInfinity = realConstant(type, -INFINITY);
  const Expr zero = realConstant(type, 0);
  const Expr largest = b.tile({i}, minusInfinity);
  const Expr total = b.tile({i}, zero);
  const Expr mixed = b.tile({i, f}, zero);
  const Expr scores = b.tile({i, j}, type);
  const auto [core, scale] = factorScore(anchor.score);
  const double toExponent = scale * std::numbers::log2e;

  const Expr shrink = b.tile({i}, type);
  const Expr lostBefore = b.tile({i}, zero);
  const bool hasSpareRegisters = length.integer() && problem.target.mmaUnit == MmaUnit::Warpgroup &&
                                 kernel.operandType != type;

  const auto startScores = [&] { b.dot(scores, queries, keys, d, boolean(false)); };
  // Where the scores of a tile of keys are. A mask of keys is fetched now, ahead of the product.
  const auto placeScores = [&, j = j, core = core](const Expr& firstKey, const Expr& inside) {
    // Rows past the last query only need to read in bounds, which most masks do anyway.
    Point point = (contains(core, anchor.query) ? row : head).within({anchor.key}, firstKey + j);
    point.valid = point.valid & inside;
    return masksOnlyKeys(anchor) && hasSpareRegisters ? keepLoads(b, kernel, {core}, point) : point;
  };
  // Waits for all but the last `pending` products, and turns the scores into weights.
  const auto softmax = [&, j = j, core = core](const Point& point, const Expr& inside,
                                               int pending) {
    b.waitForDots(pending);
    b.release(keys);
    b.assign(scores, where(inside, point.with(anchor.product, scores)(core), minusInfinity));

    const Expr grown = b.keep(maximum(largest, b.reduce(Combiner::Maximum, scores, {j})));
    const Expr shift = b.keep(where(equal(grown, minusInfinity), zero, grown));
    // One multiply-add shifts and scales. What rounding `offset` loses multiplies all of a row's
    // weights alike, and cancels. A row that is all mask so far, perhaps the lowest float, would
    // lose too much; it is left unscaled, as its scores are equal or far apart.
    const Expr factor = b.keep(
        where(apply(Op::Abs, {shift}) < 0x1p26 / toExponent, realConstant(type, toExponent), 1));
    // CDNA 2's MFMA flushes subnormal Float16s, so weights are scaled up, if the offset is fine
    // enough to keep them in range.
    const Expr boost =
        problem.target.mmaUnit == MmaUnit::Cdna && kernel.operandType == ElementType::Float16
            ? where(apply(Op::Abs, {shift}) < 0x1p20 / toExponent, realConstant(type, 14), 0)
            : zero;
    const Expr offset =
        b.keep(boost == zero ? -shift * factor : multiplyAdd(-shift, factor, boost));
    const Expr lost = b.keep(multiplyAdd(shift, factor, offset));
    b.assign(scores, apply(Op::Exp2, {multiplyAdd(scores, factor, offset)}));
    b.assign(shrink,
             apply(Op::Exp2, {multiplyAdd(largest - shift, toExponent, lost - lostBefore)}));
    b.assign(lostBefore, lost);
    b.assign(largest, grown);
    b.assign(total, multiplyAdd(total, shrink, b.reduce(Combiner::Sum, scores, {j})));
  };
  const auto attend = [&, j = j](const Expr& tile, const Expr& inside) {
    const Point point = placeScores(tile * schedule.keys, inside);
    const Expr weights = b.keep(scores);
    b.advance(keys);
    b.advance(values);
    startScores();
    b.dot(mixed, weights, values, j, boolean(true));
    softmax(point, inside, 1);
    b.waitForDots();
    b.release(values);
    b.assign(mixed, mixed * shrink);
  };

  const Point first = placeScores(0, j < length);
  b.advance(queries);
  b.advance(keys);
  startScores();
  softmax(first, j < length, 0);
  if (!onePass) {
    const Expr whole = length / schedule.keys;
    const Expr rest = length % schedule.keys;
    b.loop(whole - 1, [&](const Expr& before) { attend(before + 1, boolean(true)); });
    b.when((whole > 0) & (rest > 0), [&, j = j] { attend(whole, j < rest); });
  }
  b.release(queries);
  b.advance(values);
  b.dot(mixed, scores, values, j, boolean(true));
  b.waitForDots();
  b.release(values);

  const Expr zeroed = b.keep(row(anchor.isZeroed(total)));
  if (anchor.mayZeroRows()) {
    // Weights of zero still carry a NaN in the values to the result, but NaN weights hide whether
    // there is one. Only such rows go through the values again.
    const Expr spoilt = zeroed & !equal(total, total);
    b.when(spoilt, [&] {
      b.assign(mixed, where(spoilt, zero, mixed));
      b.loop(length, [&](const Expr& key) {
        const Point value = head.with(anchor.key, key).at({anchor.feature}, f);
        b.assign(mixed, where(spoilt, mixed + value.orZero(anchor.values) * zero, mixed));
      });
    });
  }
  const Expr result = mixed * b.keep(where(zeroed, zero, 1.0 / total));
  const Point point = row.at({anchor.feature}, f).with(kernel.result, result);
  for (const Output& output : kernel.outputs) storeOutput(b, output, point);
  return b.finish(problem.sizes);
}

/// The share of a thread's registers that tiles of `keys` scores need, among `groups` warpgroups.
double registerLoad(const Attention& anchor, int64_t keys, int groups) {
  const int64_t needed = keys * 3 / 4 + paddedExtent(anchor.feature) / 2 +
                         (masksOnlyKeys(anchor) ? keys / 4 + 20
                          : isMasked(anchor)    ? 32
                                                : 16);
  return static_cast<double>(needed) / (groups == 4 ? 80 : groups == 3 ? 160 : 224);
}

/// In clock cycles, for the busiest processor. The constants are fitted to timings on an H100.
double estimate(const Problem& problem, const Schedule& schedule) {
  const auto& anchor = std::get<Attention>(problem.kernel.anchor);
  const int64_t tasks = sizeOf(anchor.batch, problem.sizes) *
                        divideUp(sizeOf({anchor.query}, problem.sizes), schedule.queries);
  const int64_t steps = divideUp(sizeOf({anchor.key}, problem.sizes), schedule.keys);
  const int64_t rounds = divideUp(tasks, problem.target.processors);
  // A warpgroup alone leaves units idle at every wait; others fill the gaps.
  const int groups = schedule.warps / 4;
  const double together = groups * std::min<double>(rounds, schedule.consumers);
  const double crowding = registerLoad(anchor, schedule.keys, groups) > 0.85 ? 1.05 : 1;
  const double tile =
      (schedule.keys + (isMasked(anchor) ? 32 : 12)) * groups * (5 + 5.5 / together) * crowding;
  constexpr double start = 5000;
  return rounds * (steps * tile + (schedule.persistent ? 300 * groups : start)) +
         (schedule.persistent ? start : 0);
}

std::vector<Schedule> matrixSchedules(const Problem& problem) {
  const auto& [kernel, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(kernel.anchor);
  const Operands operands(anchor);
  const bool copied = target.copyEngine != CopyEngine::None &&
                      isCopyable(kernel, operands.queries) && isCopyable(kernel, operands.keys) &&
                      isCopyable(kernel, operands.values);
  const int64_t depth = paddedExtent(anchor.depth), features = paddedExtent(anchor.feature);
  const int64_t length = sizeOf({anchor.key}, sizes);

  std::vector<Schedule> found;
  const auto add = [&](const Schedule& schedule) {
    const int64_t elements = schedule.queries * depth * queryStagesOf(schedule) +
                             schedule.stages * schedule.keys * (depth + features);
    const bool fits = 2 * elements + 4096 <= problem.target.sharedBytes;
    if (fits) found.push_back(schedule);
    return fits;
  };
  std::vector<int64_t> widths = {roundUp(length, 16)};
  for (const int64_t width : {128, 96, 64, 32}) {
    if (width < widths[0]) widths.push_back(width);
  }
  for (const int64_t keys : widths) {
    for (const int groups : {1, 2, 3, 4}) {
      if (registerLoad(anchor, keys, groups) > 1 || keys > 256) continue;
      if (groups > 1 && !copied) continue;
      if (groups > 1 && keys >= length && !add({64, keys, 4, groups * 2, true, groups})) {
        add({64, keys, 4, groups, true, groups});
      }
      if ((groups - 1) * 64 >= sizeOf({anchor.query}, sizes)) continue;
      const int stages = groups > 1 && keys < length ? 3 : 2;
      add({groups * 64, keys, groups * 4, keys >= length ? 1 : stages});
      if (groups > 1) add({groups * 64, keys, groups * 4, stages, true});
    }
  }
  std::stable_sort(found.begin(), found.end(), [&](const Schedule& left, const Schedule& right) {
    return estimate(problem, left) < estimate(problem, right);
  });
  found.resize(std::min(found.size(), shortList));
  return found;
}

/// Where the consumer fetches for itself. Several blocks on a processor hide each other's softmax.
std::vector<Schedule> warpSchedules(const Problem& problem) {
  const auto& [kernel, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(kernel.anchor);
  const bool matrix = usesMma(target, kernel.operandType);
  const int64_t depth = paddedExtent(anchor.depth), features = paddedExtent(anchor.feature);
  const int64_t length = roundUp(sizeOf({anchor.key}, sizes), 16);
  const int64_t bytes = bytesOf(kernel.operandType), sumBytes = bytesOf(kernel.result.type());

  const int64_t registers = isMasked(anchor) ? 160 : 180;

  const auto fits = [&](const Schedule& schedule) {
    const int64_t padding = matrix ? 0 : bufferAlignment;
    const int64_t tile = schedule.keys * ((depth + features) * bytes + 2 * padding);
    const int64_t weights = matrix ? 0 : schedule.queries * (schedule.keys * sumBytes + padding);
    const int64_t shared =
        schedule.queries * (depth * bytes + padding) + schedule.stages * tile + weights + 512;
    const int64_t scores = schedule.keys * (schedule.keys < length ? 7 : 5) / 4;
    const int64_t held = schedule.queries * (scores + features) * sumBytes +
                         (target.asynchronousCopies ? 0 : 2 * tile);
    return shared <= target.sharedBytes &&
           held / 4 / (schedule.warps * target.warpThreads) <= registers;
  };
  // In multiply-adds of the busiest warp. Taller tiles load the keys less often for each query.
  const auto cost = [&](const Schedule& schedule) {
    const int64_t tasks =
        sizeOf(anchor.batch, sizes) * divideUp(sizeOf({anchor.query}, sizes), schedule.queries);
    const int64_t steps = divideUp(length, schedule.keys);
    const double together = divideUp(tasks, target.processors) * schedule.warps / 4.0;
    const double rows = 1.0 * schedule.queries / schedule.warps + 4 + 8.0 / schedule.warps;
    return (together + 1) * rows * (steps * (schedule.keys + 16) + 64);
  };

  const auto warpsOf = [&](int threads) { return threads / problem.target.warpThreads; };
  const std::vector<Schedule> shapes =
      matrix ? std::vector<Schedule>{{128, 64, 4}, {128, 48, 4}, {128, 32, 4}, {64, 256, 4},
                                     {64, 128, 4}, {64, 64, 4},  {64, 32, 4},  {32, 256, 2},
                                     {32, 64, 2},  {16, 32, 1}}
             : std::vector<Schedule>{{64, 64, warpsOf(256)}, {32, 32, warpsOf(128)}};
  std::vector<Schedule> found;
  for (Schedule schedule : shapes) {
    schedule.keys = std::min(schedule.keys, length);
    schedule.stages = schedule.keys < length ? 2 : 1;
    if (!fits(schedule)) schedule.stages = 1;
    const auto isSame = [&](const Schedule& other) {
      return other.queries == schedule.queries && other.keys == schedule.keys;
    };
    if (fits(schedule) && std::none_of(found.begin(), found.end(), isSame))
      found.push_back(schedule);
  }
  if (found.empty()) found.push_back({16, 16, matrix ? 1 : warpsOf(128)});
  std::stable_sort(found.begin(), found.end(), [&](const Schedule& left, const Schedule& right) {
    return cost(left) < cost(right);
  });
  return found;
}

}  // namespace

Candidates attentionCandidates(const Problem& problem) {
  const std::vector<Schedule> schedules = usesWarpgroups(problem.target, problem.kernel.operandType)
                                              ? matrixSchedules(problem)
                                              : warpSchedules(problem);
  Candidates found;
  for (const Schedule& schedule : schedules) {
    found.push_back([=] { return attention(problem, schedule); });
  }
  return found;
}

}  // namespace smalti::internal::codegen
