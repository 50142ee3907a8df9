// The tools that run a model.

#include <algorithm>
#include <chrono>
#include <set>

#include "engine/api/bridge.h"

namespace smalti {

using namespace detail;

namespace {

double rooflineOf(const KernelReport& report, ops::ElementType operandType,
                  const engine::Ceilings& ceilings) {
  const double rate =
      ops::bytesOf(operandType) == 2 ? ceilings.float16Operations : ceilings.float32Operations;
  if (rate == 0 || ceilings.bytes == 0) return 0;
  return std::max(report.operations / rate, report.bytes / ceilings.bytes);
}

PlanReport planOf(engine::Executor& executor, engine::TensorViews inputs) {
  const auto schedule = executor.scheduleFor(inputs);
  const engine::CompiledGraph& graph = executor.graph();
  return reportOf(graph.model(), graph.device().target(), *schedule->bucket, schedule->plan);
}

PlanReport profile(engine::Executor& executor, engine::TensorViews inputs,
                   engine::TensorViews outputs) {
  const std::vector<double> seconds = executor.timeSteps(inputs, outputs);
  PlanReport report = planOf(executor, inputs);
  const auto schedule = executor.scheduleFor(inputs);
  const engine::Ceilings ceilings = executor.graph().device().ceilings();
  for (size_t i = 0; i < seconds.size(); ++i) {
    const codegen::Kernel& kernel =
        executor.graph().model().kernels[schedule->plan.steps[i].kernel];
    report.kernels[i].seconds = seconds[i];
    report.kernels[i].rooflineSeconds = rooflineOf(report.kernels[i], kernel.operandType, ceilings);
  }
  return report;
}

/// The segments of a run one after another, each as it first ran.
PlanReport reportOnSegments(Session& session, const std::vector<Tensor>& inputs, bool timed) {
  PlanReport whole;
  std::set<const engine::Executor*> seen;
  const auto add = [&](engine::Executor& executor, engine::TensorViews in,
                       engine::TensorViews out) {
    if (!seen.insert(&executor).second) return;
    const PlanReport part = timed ? profile(executor, in, out) : planOf(executor, in);
    const int first = static_cast<int>(whole.kernels.size());
    for (const KernelReport& kernel : part.kernels) {
      for (int& earlier : whole.kernels.emplace_back(kernel).after) earlier += first;
    }
    for (const auto& [offset, bytes, from, to] : part.buffers)
      whole.buffers.push_back({whole.arenaBytes + offset, bytes, first + from, first + to});
    whole.refusals.insert(whole.refusals.end(), part.refusals.begin(), part.refusals.end());
    whole.target = part.target;
    whole.streams = std::max(whole.streams, part.streams);
    whole.arenaBytes += part.arenaBytes;
    whole.peakLiveBytes = std::max(whole.peakLiveBytes, part.peakLiveBytes);
    whole.weightBytes += part.weightBytes;
  };
  Access::stateOf(session).runSegments({inputs.begin(), inputs.end()}, add);
  return whole;
}

}  // namespace

PlanReport planOf(Session& session, const std::vector<Tensor>& inputs) try {
  auto& state = Access::stateOf(session);
  if (state.hasSegments()) return reportOnSegments(session, inputs, false);
  engine::Executor& executor = state.executorFor(inputs);
  return planOf(executor, state.inputs);
} catch (...) {
  rethrowPublicly();
}

PlanReport profile(Session& session, const std::vector<Tensor>& inputs,
                   const std::vector<Tensor>& outputs) try {
  auto& state = Access::stateOf(session);
  if (state.hasSegments()) return reportOnSegments(session, inputs, true);
  engine::Executor& executor = state.executorFor(inputs);
  return profile(executor, state.inputs, state.viewOutputs(outputs));
} catch (...) {
  rethrowPublicly();
}

double timeRuns(Session& session, const std::vector<Tensor>& inputs,
                const std::vector<Tensor>& outputs, int runs) try {
  auto& state = Access::stateOf(session);
  if (state.hasSegments()) {
    // The host's part counts too.
    const auto start = std::chrono::steady_clock::now();
    for (int run = 0; run < runs; ++run) state.runSegments({inputs.begin(), inputs.end()});
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  engine::Executor& executor = state.executorFor(inputs);
  return executor.time(state.inputs, state.viewOutputs(outputs), runs);
} catch (...) {
  rethrowPublicly();
}

std::optional<int64_t> deviceBytesUsed(const Model& model) try {
  const auto& state = Access::stateOf(model);
  if (!state.deviceBytesBefore) return std::nullopt;
  return *state.compiled.device()->bytesInUse() - *state.deviceBytesBefore;
} catch (...) {
  rethrowPublicly();
}

Comparison compareWithReference(const std::filesystem::path& path, const Options& options,
                                const std::vector<Tensor>& inputs, double tolerance) try {
  const auto device = engine::openDevice(options.device, options.threads);
  const engine::Source source =
      engine::openSource(path, limitsOf(options), settingsOf(options), device);
  const engine::Specialiser specialiser(source.model, source.limits);
  std::vector<ops::Tensor> tensors;
  std::vector<engine::TensorView> views;
  for (const Tensor& input : inputs) {
    tensors.push_back(hostTensorOf(input));
    views.push_back(viewOf(input, *device));
  }
  ops::Graph graph;
  specialiser.specialise(views, *device, [&](const auto& specialisation) -> const ops::Graph& {
    return graph = specialiser.model().toGraph(specialisation);
  });
  engine::Divergence found =
      engine::findDivergence(graph, source.device, tensors, source.settings, tolerance);
  return {std::move(found.errors), std::move(found.origins), found.error};
} catch (...) {
  rethrowPublicly(path);
}

}  // namespace smalti
