// Wave quantisation: 266 tiles on 132 SMs take three waves, though the third has only two tiles.
// With its last few rows peeled off, such a GEMM takes two waves. Those rows are a small GEMM of
// their own, which small tiles and split-K spread over all the SMs.

#include <algorithm>
#include <cmath>
#include <set>

#include "codegen/templates/common/access.h"
#include "codegen/templates/generate.h"
#include "engine/compiler/fusion/stages/stages.h"

namespace smalti::internal::engine {
namespace {

using namespace codegen;

/// For each SM. A wave of a smaller GEMM takes no longer than another kernel would.
constexpr int64_t fewestOperations = 60'000'000;
/// What the cost model leaves out of a second kernel: it starts with empty pipelines.
constexpr double cyclesOfStart = 4000;
/// The cost model errs by less than this.
constexpr double leastGain = 1.1;

/// With a GEMM's rows along their first axis, so that they can be cut anywhere.
Stage withFlatRows(Stage stage) {
  auto* contract = std::get_if<Contract>(&stage.anchor);
  if (!contract) return stage;
  const Exprs rows = contract->m;
  Exprs merged = mapped(rows, [](const Expr& it) { return axis(it.id(), 1); });
  merged[0] = axis(rows[0].id(), countOf(rows));
  const Point point = Point().within(rows, merged[0]);
  forEachExpression(stage, [&](Expr& expr) { expr = point(expr); });
  for (size_t n = 0; n < rows.size(); ++n) std::ranges::replace(stage.axes, rows[n], merged[n]);
  std::get<Contract>(stage.anchor).m = merged;
  return stage;
}

/// The rows of a GEMM, or the lines of a convolution's image.
Expr& rowsOf(Stage& stage) {
  auto* contract = std::get_if<Contract>(&stage.anchor);
  return contract ? contract->m[0] : std::get<Conv>(stage.anchor).windows[0].output;
}

Kernel partOf(Stage stage, int64_t first, int64_t count, const std::vector<std::string>& origins) {
  const Expr whole = rowsOf(stage), part = axis(whole.id(), count);
  forEachExpression(stage, [&](Expr& expr) { expr = substitute(expr, {whole}, {part + first}); });
  std::ranges::replace(stage.axes, whole, part);
  rowsOf(stage) = part;
  if (auto* conv = std::get_if<Conv>(&stage.anchor)) {
    Window& window = conv->windows[0];
    const Expr start = first * window.stride - window.padding;
    const Expr skipped = minimum(maximum(start, 0), window.input.extent() - 1);
    const Expr input = axis(window.input.id(), window.input.extent() - skipped);
    conv->input = substitute(conv->input, {window.input}, {input + skipped});
    window.input = input;
    window.padding = skipped - start;
  }
  return kernelOf({std::move(stage)}, origins);
}

/// Of the favourite, as if memory cost nothing.
double cyclesOf(const Candidates& schedules, const Target& target) {
  std::optional<Work> work = schedules.front().work;
  if (!work) return INFINITY;
  work->kernelBytes = 0;
  return codegen::cyclesOf(*work, target.processors);
}

bool mayGain(const Kernel& kernel, const Target& target) {
  const Stage& stage = kernel.stages[0];
  const auto* contract = std::get_if<Contract>(&stage.anchor);
  const auto* conv = std::get_if<Conv>(&stage.anchor);
  const auto isFixed = [](const Buffer& it) { return it.elements.integer().has_value(); };
  return kernel.stages.size() == 1 &&
         (contract ? !contract->m.empty() : conv && !conv->windows.empty()) &&
         arithmeticOf(kernel).integer() >= fewestOperations * target.processors &&
         std::ranges::all_of(stage.buffers, isFixed);
}

/// The kernel, or its two parts if those are faster.
std::vector<Kernel> fastestPartsOf(const Kernel& kernel, const Target& target) {
  std::vector<Kernel> best{kernel};
  if (!mayGain(kernel, target)) return best;
  const Candidates schedules = candidates(kernel, target, {});
  const std::optional<Work>& favourite = schedules.front().work;
  if (!favourite) return best;
  double fewest = cyclesOf(schedules, target) / leastGain;
  // Memory would bound the parts too.
  if (codegen::cyclesOf(*favourite, target.processors) > fewest * leastGain * leastGain)
    return best;

  Stage stage = withFlatRows(kernel.stages[0]);
  const int64_t rows = lengthOf(rowsOf(stage));
  std::set<int64_t> cuts;
  for (const Candidate& schedule : schedules) {
    const double tasks = schedule.work.value_or(Work()).tasks;
    const double spare = std::fmod(tasks, target.processors);
    if (tasks > target.processors && spare > 0 && spare * 3 <= target.processors && cuts.size() < 3)
      cuts.insert(static_cast<int64_t>(rows * (1 - spare / tasks)));
  }
  for (const int64_t cut : cuts) {
    if (cut == 0) continue;
    std::vector parts{partOf(stage, 0, cut, kernel.origins),
                      partOf(stage, cut, rows - cut, kernel.origins)};
    const double cycles = cyclesOf(candidates(parts[0], target, {}), target) +
                          cyclesOf(candidates(parts[1], target, {}), target) + cyclesOfStart;
    if (cycles >= fewest) continue;
    fewest = cycles;
    best = std::move(parts);
  }
  return best;
}

}  // namespace

void peelLastWaves(FusedModel& model, const Target& target) {
  if (!target.isGpu()) return;
  std::vector<Kernel> kernels;
  for (const Kernel& kernel : model.kernels)
    std::ranges::move(fastestPartsOf(kernel, target), std::back_inserter(kernels));
  model.kernels = std::move(kernels);
}

}  // namespace smalti::internal::engine
