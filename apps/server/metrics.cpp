#include "documents.h"

namespace smalti::server {
namespace {

std::string labelsOf(const ServedModel& model) {
  std::string name;
  for (const char letter : model.name()) {
    if (letter == '\\' || letter == '"' || letter == '\n') name += '\\';
    name += letter == '\n' ? 'n' : letter;
  }
  return fmt::format(R"(model="{}",version="{}")", name, model.version());
}

double secondsOf(const Tally& tally) { return static_cast<double>(tally.nanoseconds) / 1e9; }

}  // namespace

std::string metricsText(const ServedModels& models, const std::map<int, int64_t>& responses,
                        int64_t heldBytes) {
  std::vector<std::pair<std::string, Statistics>> snapshots;
  for (const ServedModel* model : models)
    snapshots.emplace_back(labelsOf(*model), model->statistics());

  std::string text;
  std::string_view family;
  const auto declare = [&](std::string_view name, std::string_view type, std::string_view help) {
    family = name;
    text += fmt::format("# HELP smalti_{0} {1}\n# TYPE smalti_{0} {2}\n", name, help, type);
  };
  const auto sample = [&](std::string_view suffix, const std::string& labels, auto value) {
    text += fmt::format("smalti_{}{}{{{}}} {}\n", family, suffix, labels, value);
  };
  const auto forEachModel = [&](const auto& valueOf) {
    for (const auto& [labels, statistics] : snapshots)
      sample("", labels, std::invoke(valueOf, statistics));
  };

  declare("http_responses_total", "counter", "Responses of every kind.");
  for (const auto& [status, count] : responses)
    sample("", fmt::format("status=\"{}\"", status), count);
  declare("held_bytes", "gauge", "Memory of the requests and responses under way.");
  sample("", "", heldBytes);
  declare("request_failures_total", "counter",
          "Requests that failed in a run, timed out or were dropped.");
  forEachModel([](const Statistics& it) { return it.failure.count; });
  declare("rows_total", "counter", "Rows computed.");
  forEachModel(&Statistics::rows);
  declare("runs_total", "counter", "Runs, each of one batch.");
  forEachModel(&Statistics::runs);
  declare("compilations_total", "counter", "Compilations since the model was loaded.");
  forEachModel(&Statistics::compilations);
  declare("queue_length", "gauge", "Requests that wait.");
  forEachModel(&Statistics::waiting);
  declare("queue_seconds_total", "counter", "Time that successful requests waited.");
  forEachModel([](const Statistics& it) { return secondsOf(it.queue); });

  declare("request_seconds", "histogram", "Time of successful requests in the queue and the run.");
  for (const auto& [labels, statistics] : snapshots) {
    int64_t count = 0;
    for (size_t i = 0; i < Statistics::latencyBounds.size(); ++i) {
      count += statistics.latencies[i];
      sample("_bucket", fmt::format("{},le=\"{}\"", labels, Statistics::latencyBounds[i]), count);
    }
    sample("_bucket", labels + ",le=\"+Inf\"", statistics.success.count);
    sample("_sum", labels, secondsOf(statistics.success));
    sample("_count", labels, statistics.success.count);
  }
  return text;
}

}  // namespace smalti::server
