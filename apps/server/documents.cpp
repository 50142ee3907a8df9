#include "documents.h"

#include <nlohmann/json.hpp>

#include "datatypes.h"

namespace smalti::server {
namespace {

using Json = nlohmann::json;

constexpr const char* platform = "onnx_onnxv1";

std::string textOf(const Json& document) {
  return document.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// A free dimension is -1.
Json shapeOf(const Port& port, size_t first = 0) {
  Json shape = Json::array();
  for (size_t i = first; i < port.shape.size(); ++i) {
    const Range& sizes = port.shape[i].sizes;
    shape.push_back(sizes.low == sizes.high ? sizes.low : -1);
  }
  return shape;
}

Json metadataOf(const std::vector<Port>& ports) {
  Json tensors = Json::array();
  for (const Port& port : ports) {
    tensors.push_back(
        {{"name", port.name}, {"datatype", datatypeOf(port.type)}, {"shape", shapeOf(port)}});
  }
  return tensors;
}

/// A batched model's configuration leaves the first dimension out.
Json configurationOf(const std::vector<Port>& ports, bool batched) {
  Json tensors = Json::array();
  for (const Port& port : ports) {
    const std::string type(port.type == ElementType::String ? "STRING" : datatypeOf(port.type));
    tensors.push_back(
        {{"name", port.name}, {"data_type", "TYPE_" + type}, {"dims", shapeOf(port, batched)}});
  }
  return tensors;
}

Json jsonOf(const Tally& tally) { return {{"count", tally.count}, {"ns", tally.nanoseconds}}; }

Json jsonOf(const Phases& phases) {
  return {{"compute_input", jsonOf(phases.input)},
          {"compute_infer", jsonOf(phases.infer)},
          {"compute_output", jsonOf(phases.output)}};
}

Json statisticsOf(const ServedModel& model) {
  const Statistics statistics = model.statistics();
  Json requests = jsonOf(statistics.phases);
  requests["success"] = jsonOf(statistics.success);
  requests["fail"] = jsonOf(statistics.failure);
  requests["queue"] = jsonOf(statistics.queue);
  requests["cache_hit"] = requests["cache_miss"] = jsonOf(Tally());
  Json batches = Json::array();
  for (const auto& [rows, phases] : statistics.runsByRows)
    batches.emplace_back(jsonOf(phases))["batch_size"] = rows;
  return {{"name", model.name()},
          {"version", model.version()},
          {"last_inference", statistics.lastRunMilliseconds},
          {"inference_count", statistics.rows},
          {"execution_count", statistics.runs},
          {"inference_stats", requests},
          {"batch_stats", batches}};
}

}  // namespace

bool isUtf8(std::string_view text) try {
  return !Json(text).dump().empty();
} catch (const Json::type_error&) {
  return false;
}

std::string jsonString(std::string_view text) { return textOf(text); }

std::string serverMetadata() {
  return textOf({{"name", "smalti"},
                 {"version", version()},
                 {"extensions",
                  {"binary_tensor_data", "classification", "model_configuration", "statistics"}}});
}

std::string modelMetadata(const ServedModel& model, const ServedModels& versions) {
  Json numbers = Json::array();
  for (const ServedModel* version : versions) numbers.push_back(version->version());
  return textOf({{"name", model.name()},
                 {"versions", numbers},
                 {"platform", platform},
                 {"inputs", metadataOf(model.inputs())},
                 {"outputs", metadataOf(model.outputs())}});
}

std::string modelConfiguration(const ServedModel& model, const Settings& settings) {
  const bool batched = model.mostBatchRows() > 0;
  std::map<std::string, int> workers;
  for (const std::string& device : model.workerDevices()) ++workers[device];
  Json groups = Json::array();
  for (const auto& [device, count] : workers) {
    groups.push_back(
        {{"name", device}, {"kind", device == "cpu" ? "KIND_CPU" : "KIND_GPU"}, {"count", count}});
  }
  Json configuration = {{"name", model.name()},
                        {"platform", platform},
                        {"backend", "smalti"},
                        {"max_batch_size", model.mostBatchRows()},
                        {"input", configurationOf(model.inputs(), batched)},
                        {"output", configurationOf(model.outputs(), batched)},
                        {"instance_group", groups}};
  if (model.mostBatchRows() > 1) {
    configuration["dynamic_batching"]["max_queue_delay_microseconds"] =
        settings.batchDelayMicroseconds;
  }
  return textOf(configuration);
}

std::string modelStatistics(const ServedModels& models) {
  Json document;
  for (const ServedModel* model : models) document["model_stats"].push_back(statisticsOf(*model));
  return textOf(document);
}

std::string repositoryIndex(const ServedModels& models) {
  Json index = Json::array();
  for (const ServedModel* model : models) {
    const std::string failure = model->failure();
    index.push_back({{"name", model->name()},
                     {"version", model->version()},
                     {"state", failure.empty() ? "READY" : "UNAVAILABLE"}});
    if (!failure.empty()) index.back()["reason"] = failure;
  }
  return textOf(index);
}

}  // namespace smalti::server
