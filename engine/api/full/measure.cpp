// The tools that run a model.

#include <algorithm>
#include <cmath>
#include <set>

#include "engine/api/common/session_state.h"
#include "engine/api/full/compiling.h"
#include "engine/tensors/tensors.h"
#include "ops/reference/interpreter.h"

namespace smalti {

using namespace detail;

namespace {

double rooflineOf(const KernelReport& report, ops::ElementType operandType,
                  const engine::Ceilings& ceilings) {
  // Tensor cores multiply bytes twice as fast.
  const int bytes = ops::bytesOf(operandType);
  const double rate =
      bytes <= 2 ? ceilings.float16Operations * 2 / bytes : ceilings.float32Operations;
  if (rate == 0 || ceilings.bytes == 0) return 0;
  return std::max(report.operations / rate, report.bytes / ceilings.bytes);
}

/// Of the sizes that the executor has selected. If it is `timed`, it has just run.
PlanReport reportOn(engine::Executor& executor, const engine::Device& device, bool timed) {
  const engine::Plan plan = executor.plan();
  const engine::Bucket& bucket = executor.bucket();
  PlanReport report = reportOf(device.target(), bucket, plan);
  const std::vector<double> seconds = timed ? executor.timeSteps() : std::vector<double>();
  const engine::Ceilings ceilings = device.ceilings();
  for (size_t i = 0; i < seconds.size(); ++i) {
    const engine::KernelOutline& kernel = bucket.fusion->kernels[plan.steps[i].kernel];
    report.kernels[i].seconds = seconds[i];
    report.kernels[i].rooflineSeconds = rooflineOf(report.kernels[i], kernel.operandType, ceilings);
  }
  return report;
}

/// Puts the segments of a run in `whole` one after another, each as it first ran.
engine::Observer reporter(const Model& model, PlanReport& whole, bool timed) {
  const engine::ModelOutline& outline = Access::stateOf(model).compiled->outline();
  return [&whole, &outline, timed, seen = std::set<const engine::Executor*>()](
             const engine::Segment&, engine::Executor& executor, engine::TensorViews,
             engine::TensorViews) mutable {
    if (!seen.insert(&executor).second) return;
    const PlanReport part = reportOn(executor, *outline.device, timed);
    const int first = static_cast<int>(whole.kernels.size());
    const int segment = first == 0 ? 0 : whole.kernels.back().segment + 1;
    for (KernelReport kernel : part.kernels) {
      kernel.segment = segment;
      for (int& earlier : kernel.after) earlier += first;
      for (int& earlier : kernel.reads) earlier += first;
      whole.kernels.push_back(std::move(kernel));
    }
    for (const auto& [offset, bytes, from, to] : part.buffers)
      whole.buffers.push_back({offset, bytes, first + from, first + to});
    whole.refusals.insert(whole.refusals.end(), part.refusals.begin(), part.refusals.end());
    whole.target = part.target;
    // Only a whole model's symbols have names that the caller knows.
    if (outline.script->isOneGraph) whole.sizes = part.sizes;
    whole.streams = std::max(whole.streams, part.streams);
    whole.arenaBytes = std::max(whole.arenaBytes, part.arenaBytes);
    whole.peakLiveBytes = std::max(whole.peakLiveBytes, part.peakLiveBytes);
    whole.weightBytes += part.weightBytes;
  };
}

/// The reference is a run in which the interpreter's results replace each segment's.
Comparison compareSegments(const Model& model, const std::vector<Tensor>& inputs,
                           const engine::Settings& settings, double tolerance) {
  const auto& device = Access::stateOf(model).compiled->outline().device;
  const auto fetch = [&](const engine::TensorView& view) {
    ops::Tensor copy(view.type, {view.shape.begin(), view.shape.end()});
    device->copy(copy.data(), view.data, copy.bytes());
    return copy;
  };
  engine::Divergence first;
  const auto interpret = [&](const engine::Segment& segment, engine::Executor&,
                             engine::TensorViews in, engine::TensorViews out) {
    const auto given = ops::mapped(in, [&](const engine::TensorView& view) { return fetch(view); });
    const std::vector<ops::Tensor> expected = ops::interpret(segment.source, given);
    for (size_t i = 0; i < out.size(); ++i) {
      if (first.errors.empty() && engine::relativeError(fetch(out[i]), expected[i]) > tolerance)
        first = engine::findDivergence(segment.source, device, given, settings, tolerance);
      device->copy(out[i].data, expected[i].data(), expected[i].bytes());
    }
  };
  Session session(model), twin(model);
  if (const auto& generator = Access::stateOf(session).generator)
    model.copy(*generator, *Access::stateOf(twin).generator);
  const std::vector<Tensor> actual = session.run(inputs);
  const std::vector<Tensor> expected = Access::stateOf(twin).runForNew(inputs, interpret);
  Comparison comparison;
  for (size_t i = 0; i < actual.size(); ++i) {
    const Tensor &got = actual[i], &wanted = expected[i];
    double error = got.shape() == wanted.shape() ? 0 : INFINITY;
    if (error == 0 && got.type() != ElementType::String) {
      error = engine::relativeError(hostTensorOf(got), hostTensorOf(wanted));
    } else if (error == 0 && !std::ranges::equal(got.strings(), wanted.strings())) {
      error = INFINITY;
    }
    comparison.divergence = std::max(comparison.divergence, comparison.errors.emplace_back(error));
  }
  if (comparison.divergence <= tolerance) return comparison;
  if (first.origins.empty())
    first = {{}, {"no one segment: small errors add up"}, comparison.divergence};
  return {comparison.errors, first.origins, first.error};
}

}  // namespace

PlanReport planOf(Session& session, const std::vector<Tensor>& inputs) try {
  auto& state = Access::stateOf(session);
  const ops::ThreadLimit limit = state.enter();
  PlanReport report;
  state.take(inputs);
  state.extras.observe = reporter(state.model, report, false);
  state.runner.outputShapes(state.inputs, state.extras);
  return report;
} catch (...) {
  rethrowPublicly();
}

PlanReport profile(Session& session, const std::vector<Tensor>& inputs,
                   const std::vector<Tensor>& outputs) try {
  auto& state = Access::stateOf(session);
  const ops::ThreadLimit limit = state.enter();
  PlanReport report;
  state.take(inputs, outputs);
  state.extras.observe = reporter(state.model, report, true);
  state.runner.rehearse(state.inputs, state.outputs, state.extras);
  return report;
} catch (...) {
  rethrowPublicly();
}

double timeRuns(Session& session, const std::vector<Tensor>& inputs,
                const std::vector<Tensor>& outputs, int runs) try {
  auto& state = Access::stateOf(session);
  const ops::ThreadLimit limit = state.enter();
  state.take(inputs, outputs);
  return state.runner.time(state.inputs, state.outputs, runs, state.extras);
} catch (...) {
  rethrowPublicly();
}

std::optional<int64_t> deviceBytesUsed(const Model& model) try {
  const auto& state = Access::stateOf(model);
  if (!state.deviceBytesBefore) return std::nullopt;
  return *state.device().bytesInUse() - *state.deviceBytesBefore;
} catch (...) {
  rethrowPublicly();
}

Comparison compareWithReference(const std::filesystem::path& path, const Options& options,
                                const std::vector<Tensor>& inputs, double tolerance) try {
  const ops::ThreadLimit limit(options.threads);
  if (!options.state.empty())
    ops::unsupported("a comparison is of one run, without Options::state: give states as inputs");
  engine::Source source = sourceOf(path, options, deviceOf(options));
  source.model.digest.clear();  // The segments must be traced, to be interpreted
  source.state.clear();         // The inputs are all the file's
  const auto device = source.device;
  widen(source, options);
  const engine::Specialiser specialiser(source.model, source.limits);
  if (!specialiser.script()->isOneGraph)
    return compareSegments(compile(source, {.device = device->name()}), inputs, source.settings,
                           tolerance);
  const std::vector<ops::Tensor> tensors = referenceInputs(specialiser, inputs);
  engine::HostOperands operands(tensors);
  const ops::Graph graph = specialiser.specialise(operands, {}).source;
  engine::Divergence found =
      engine::findDivergence(graph, source.device, tensors, source.settings, tolerance);
  if (tensors.size() > inputs.size()) found.errors.pop_back();  // The generator's
  return {std::move(found.errors), std::move(found.origins), found.error};
} catch (...) {
  rethrowPublicly(path);
}

}  // namespace smalti
