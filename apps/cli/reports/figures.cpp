#include <nlohmann/json.hpp>

#include "cli/reports/reports.h"

namespace smalti::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Names in a model need not be UTF-8.
std::string dump(const Json& json) {
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

Json toJson(const KernelReport& kernel) {
  return {
      {"program", kernel.program},
      {"summary", kernel.summary},
      {"nodes", kernel.nodes},
      {"blocks", kernel.blocks},
      {"stream", kernel.stream},
      {"reads", kernel.reads},
      {"operations", kernel.operations},
      {"bytes", kernel.bytes},
      {"us", kernel.seconds * 1e6},
      {"roofline_us", kernel.rooflineSeconds > 0 ? Json(kernel.rooflineSeconds * 1e6) : Json()}};
}

Json toJson(const InputReport& input) {
  return {{"name", input.name},     {"type", nameOf(input.type)},
          {"shape", input.shape},   {"made_up", input.isMadeUp},
          {"source", input.source}, {"made_up_sizes", input.madeUpSizes}};
}

}  // namespace

std::string toJson(const Figures& figures, bool withKernels) {
  const PlanReport& plan = figures.plan;
  Json json{{"device", figures.device},
            {"sizes", plan.sizes},
            {"inputs", Json::array()},
            {"states", figures.states},
            {"first_ms", figures.warmUp.firstSeconds * 1e3},
            {"warm_up_runs", figures.warmUp.runs},
            {"median_ms", figures.medianSeconds * 1e3},
            {"p99_ms", figures.p99Seconds * 1e3},
            {"host_ms", figures.hostSeconds * 1e3},
            {"concurrency", figures.load.threads},
            {"runs_per_s", figures.load.runsPerSecond},
            {"latency_ms", figures.load.medianSeconds * 1e3},
            {"latency_p99_ms", figures.load.p99Seconds * 1e3},
            {"compile_s", figures.compileSeconds},
            {"kernels", plan.kernels.size()},
            {"streams", plan.streams},
            {"arena_bytes", plan.arenaBytes},
            {"peak_live_bytes", plan.peakLiveBytes},
            {"weight_bytes", plan.weightBytes}};
  for (const InputReport& input : figures.inputs) json["inputs"].push_back(toJson(input));
  if (const auto& memory = figures.hostMemory) {
    json["resident_bytes"] = memory->residentBytes;
    json["peak_resident_bytes"] = memory->peakBytes;
  }
  if (const auto& gpu = figures.gpu) {
    json["device_bytes"] = gpu->deviceBytes;
    json["tensor_bytes"] = gpu->tensorBytes;
    json["pinned_ms"] = gpu->pinnedSeconds * 1e3;
    json["pipelined_ms"] = gpu->pipelinedSeconds * 1e3;
    json["pinned_pipelined_ms"] = gpu->pinnedPipelinedSeconds * 1e3;
  }
  if (withKernels) {
    Json& kernels = json["profile"] = Json::array();
    for (const KernelReport& kernel : plan.kernels) kernels.push_back(toJson(kernel));
  }
  return dump(json);
}

std::string toTrace(const PlanReport& plan) {
  Json events = Json::array();
  for (int stream = 0; stream < plan.streams; ++stream) {
    events.push_back({{"ph", "M"},
                      {"name", "thread_name"},
                      {"pid", 1},
                      {"tid", stream + 1},
                      {"args", {{"name", "stream " + std::to_string(stream)}}}});
  }
  // In whole nanoseconds, or rounding would make neighbours overlap.
  std::vector<int64_t> streamEnds(plan.streams), kernelEnds;
  for (const KernelReport& kernel : plan.kernels) {
    int64_t start = streamEnds[kernel.stream];
    for (const int earlier : kernel.after) start = std::max(start, kernelEnds[earlier]);
    const int64_t duration = std::llround(kernel.seconds * 1e9);
    kernelEnds.push_back(streamEnds[kernel.stream] = start + duration + 1);
    events.push_back({{"ph", "X"},
                      {"name", kernel.program},
                      {"pid", 1},
                      {"tid", kernel.stream + 1},
                      {"ts", start / 1e3},
                      {"dur", duration / 1e3},
                      {"args", toJson(kernel)}});
  }
  return dump({{"traceEvents", events}, {"displayTimeUnit", "ns"}});
}

}  // namespace smalti::cli
