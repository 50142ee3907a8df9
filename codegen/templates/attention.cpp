// Attention on a GPU, in one pass over the keys. A task keeps a tile of queries, and for each of
// its rows the largest score so far, the sum of the weights and the weighted sum of the values;
// the last two are rescaled whenever the first grows.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "codegen/gpu/distribution.h"
#include "codegen/templates/operand.h"
#include "codegen/templates/templates.h"
#include "ops/error.h"
#include "ops/expr_walk.h"

namespace smalti::codegen {
namespace {

struct Schedule {
  int64_t queries;
  int64_t keys;
  int warps;
  int stages = 1;
  bool persistent = false;
};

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
    return inner;
  }
  return {score};
}

Program attention(const Problem& problem, const Schedule& schedule) {
  const Kernel& kernel = problem.kernel;
  const auto& anchor = std::get<Attention>(kernel.anchor);
  const Operands operands(anchor);
  const Expr& length = anchor.key.extent();
  Builder b(kernel,
            fmt::format("attention_{}x{}_s{}{}", schedule.queries, schedule.keys, schedule.stages,
                        schedule.persistent ? "_persistent" : ""),
            {.warps = schedule.warps, .persistent = schedule.persistent});

  const Exprs task = b.tasks(
      {product(extentsOf(anchor.batch)), ceilDivide(anchor.query.extent(), schedule.queries)});
  const Point head = Point().within(anchor.batch, task[0]);
  const Expr firstQuery = task[1] * schedule.queries;
  const auto [i, j] = b.arange(schedule.queries, schedule.keys);
  const Expr d = b.newAxis(paddedExtent(anchor.depth));
  const Expr f = b.arange(paddedExtent(anchor.feature));
  const Point row = head.at({anchor.query}, firstQuery + i);

  const bool onePass = evaluate(length, problem.sizes) <= schedule.keys;
  const Expr step = b.newAxis(onePass ? 1 : ceilDivide(length, schedule.keys));
  const Placement atStep{head, step * schedule.keys, 0};
  const Expr queries = streamTiles(b, kernel, operands.queries, {head, firstQuery, 0}, i, d,
                                   b.newAxis(1), schedule.persistent ? 2 : 1);
  const Expr keys = streamTiles(b, kernel, operands.keys, atStep, j, d, step, schedule.stages);
  const Expr values = streamTiles(b, kernel, operands.values, atStep, j, f, step, schedule.stages);

  const ElementType type = kernel.result.type();
  const Expr minusInfinity = realConstant(type, -INFINITY);
  const Expr zero = realConstant(type, 0);
  const Expr largest = b.tile({i}, minusInfinity);
  const Expr total = b.tile({i}, zero);
  const Expr mixed = b.tile({i, f}, zero);
  const Expr scores = b.tile({i, j}, type);
  const auto [core, scale] = factorScore(anchor.score);
  const double toExponent = scale * std::numbers::log2e;

  const auto attend = [&, i = i, j = j, core = core](const Expr& firstKey, const Expr& inside) {
    // Rows past the last query only need to read in bounds, which most masks do anyway.
    Point point = (contains(core, anchor.query) ? row : head).within({anchor.key}, firstKey + j);
    point.valid = point.valid & inside;
    b.advance(keys);
    b.dot(scores, queries, keys, d, boolean(false));
    if (!contains(core, anchor.query)) point = keepLoads(b, kernel, {core}, point);
    b.waitForDots();
    b.release(keys);
    b.assign(scores, where(inside, point.with(anchor.product, scores)(core), minusInfinity));

    const Expr grown = b.keep(maximum(largest, b.reduce(Combiner::Maximum, scores, {j})));
    const Expr shift = b.keep(where(equal(grown, minusInfinity), zero, grown));
    // A mask may be the lowest float, which would overflow if it were scaled before the shift.
    const auto weightOf = [&](const Expr& score) {
      const bool unmasked = core == anchor.product && kernel.operandType == ElementType::Float16;
      return apply(Op::Exp2, {unmasked ? multiplyAdd(score, toExponent, shift * -toExponent)
                                       : (score - shift) * toExponent});
    };
    b.assign(scores, weightOf(scores));
    if (!onePass) {
      const Expr shrink = b.keep(apply(Op::Exp2, {(largest - shift) * toExponent}));
      b.assign(total, total * shrink);
      b.assign(mixed, mixed * shrink);
      b.assign(largest, grown);
    }
    b.assign(total, total + b.reduce(Combiner::Sum, scores, {j}));
    b.advance(values);
    b.dot(mixed, scores, values, j, boolean(true));
    b.waitForDots();
    b.release(values);
  };

  b.advance(queries);
  if (onePass) {
    attend(0, j < length);
  } else {
    const Expr whole = length / schedule.keys;
    b.loop(whole, [&](const Expr& tile) { attend(tile * schedule.keys, boolean(true)); });
    b.when(length % schedule.keys > 0,
           [&, j = j] { attend(whole * schedule.keys, j < length % schedule.keys); });
  }
  b.release(queries);

  Expr result = mixed * b.keep(1.0 / total);
  if (anchor.zeroUndefinedRows || length.integer() == 0) result = where(total > zero, result, zero);
  const Point point = row.at({anchor.feature}, f).with(kernel.result, result);
  for (const Output& output : kernel.outputs) storeOutput(b, output, point);
  return b.finish(problem.sizes);
}

/// In clock cycles of an H100, roughly: the slowest processor's share of the padded scores.
double estimate(const Problem& problem, const Schedule& schedule) {
  const auto& anchor = std::get<Attention>(problem.kernel.anchor);
  const int64_t tasks = sizeOf(anchor.batch, problem.sizes) *
                        divideUp(sizeOf({anchor.query}, problem.sizes), schedule.queries);
  const int64_t steps = divideUp(sizeOf({anchor.key}, problem.sizes), schedule.keys);
  const int64_t rounds = divideUp(tasks, problem.target.processors);
  // A warpgroup alone leaves the matrix unit idle during its softmax; others fill the gaps.
  const double groups = schedule.warps / 4.0;
  const double together = schedule.persistent || groups > 1 ? groups : std::min<double>(rounds, 2);
  const double tile = (schedule.keys + 32) * groups * (5 + 7 / together);
  return rounds * (steps * tile + (schedule.persistent ? 600 : 1500));
}

std::vector<Schedule> matrixSchedules(const Problem& problem) {
  const auto& [kernel, target, sizes] = problem;
  const auto& anchor = std::get<Attention>(kernel.anchor);
  const Operands operands(anchor);
  const bool copied = target.copyEngine != CopyEngine::None &&
                      isCopyable(kernel, operands.queries) && isCopyable(kernel, operands.keys) &&
                      isCopyable(kernel, operands.values);
  const int64_t depth = paddedExtent(anchor.depth), features = paddedExtent(anchor.feature);
  const int64_t length = std::max<int64_t>(sizeOf({anchor.key}, sizes), 1);
  const bool masked = !collect(anchor.score, Op::Load).empty();

  std::vector<Schedule> found;
  std::vector<int64_t> widths = {roundUp(length, 16)};
  for (const int64_t width : {128, 96, 64, 32}) {
    if (width < widths[0]) widths.push_back(width);
  }
  for (const int64_t keys : widths) {
    for (const int groups : {1, 2, 3, 4}) {
      const int64_t registers = keys * (masked ? 7 : 6) / 8 + features / 2 + 16;
      if (registers > (groups == 4 ? 112 : groups == 3 ? 160 : 224) || keys > 256) continue;
      if (groups > 1 && (!copied || (groups - 1) * 64 >= sizeOf({anchor.query}, sizes))) continue;
      for (const bool persistent : {false, true}) {
        const int stages = keys >= length && !persistent ? 1 : groups > 1 && keys < length ? 3 : 2;
        const int64_t bytes =
            2 * (groups * 64 * depth * (persistent ? 2 : 1) + stages * keys * (depth + features));
        if (bytes + 4096 > target.sharedBytes || (persistent && groups == 1)) continue;
        found.push_back({groups * 64, keys, groups * 4, stages, persistent});
      }
    }
  }
  std::stable_sort(found.begin(), found.end(), [&](const Schedule& left, const Schedule& right) {
    return estimate(problem, left) < estimate(problem, right);
  });
  found.resize(std::min<size_t>(found.size(), 20));
  return found;
}

}  // namespace

Candidates attentionCandidates(const Problem& problem) {
  const auto& anchor = std::get<Attention>(problem.kernel.anchor);
  const int64_t rowBytes = (paddedExtent(anchor.depth) + paddedExtent(anchor.feature)) *
                           bytesOf(problem.kernel.operandType);
  const std::vector<Schedule> schedules =
      usesMatrixUnit(problem.target, problem.kernel.operandType)
          ? matrixSchedules(problem)
          : std::vector<Schedule>{rowBytes <= 512 ? Schedule{64, 64, 8} : Schedule{16, 16, 4}};
  Candidates found;
  for (const Schedule& schedule : schedules) {
    found.push_back([=] { return attention(problem, schedule); });
  }
  return found;
}

}  // namespace smalti::codegen
