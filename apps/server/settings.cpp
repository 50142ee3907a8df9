#include "settings.h"

#include <smalti/version.h>

#include <CLI/CLI.hpp>

#include "../common/flags.h"

namespace smalti::server {
namespace {

/// A file, and not a flag, since any user of a machine can read the flags.
std::string readToken(const std::string& path) {
  std::ifstream file(path);
  std::string token, more;
  file >> token >> more;
  if (token.starts_with("\xEF\xBB\xBF")) token.erase(0, 3);
  const auto isVisible = [](char letter) { return letter > ' ' && letter < 127; };
  if (token.empty() || !more.empty() || !std::ranges::all_of(token, isVisible))
    invalidInput("{}: a token file holds one word of ASCII", path);
  return token;
}

void addLimits(CLI::App& app, Limits& limits) {
  const auto bytes = [&](const char* name, int64_t& limit, const char* help) {
    app.add_option(name, limit, help)
        ->transform(CLI::AsSizeValue(false).description("SIZE, as 64MiB"))
        ->check(CLI::Range(int64_t{1}, int64_t{1} << 50).description(""))
        ->group("Limits");
  };
  const auto count = [&](const char* name, int& limit, int least, const char* help) {
    app.add_option(name, limit, help)->check(CLI::Range(least, 1'000'000))->group("Limits");
  };
  bytes("--max-body", limits.bodyBytes, "A request's body, also after it is decompressed");
  bytes("--max-tensor", limits.tensorBytes, "One input");
  bytes("--max-run-memory", limits.runBytes, "One run's outputs and intermediate tensors");
  bytes("--max-memory", limits.memoryBytes, "All the requests and responses under way");
  count("--max-queue", limits.queueLength, 1, "Requests that wait for one model");
  count("--max-connections", limits.connections, 1, "Open connections");
  count("--max-compilations", limits.compilations, 0,
        "Compilations for new shapes of one model, in a burst; 0 allows none");
  const auto time = [&](const char* name, double& limit, const char* help) {
    app.add_option(name, limit, help)->check(CLI::Range(0.01, 86400.0))->group("Limits");
  };
  time("--client-timeout", limits.clientSeconds, "Seconds to wait for a client");
  time("--request-timeout", limits.requestSeconds, "Seconds for a request to queue and run");
  time("--warm-up-timeout", limits.warmUpSeconds, "Seconds for each run that warms a model up");
}

}  // namespace

std::variant<Settings, Exit> parseSettings(int count, char** words) {
  Settings settings;
  std::string folder, tokenFile, precision;
  std::vector<std::string> shapes;
  bool deterministic = false;

  CLI::App app("Serves ONNX models over the KServe v2 HTTP protocol", "smalti-serve");
  app.set_version_flag("--version", "smalti-serve " + std::string(version()));
  app.option_defaults()->always_capture_default();
  app.add_option("DIR", folder, "Holds NAME.onnx or NAME/VERSION/model.onnx")
      ->required()
      ->check(CLI::ExistingDirectory);
  app.add_option("--host", settings.host, "The address to listen on");
  app.add_option("--port", settings.port, "0 takes a free one");
  app.add_option("--allowed-host", settings.allowedHosts,
                 "A name that requests may have in Host, such as a proxy's; * allows any")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--token-file", tokenFile, "Holds the bearer token that requests must have")
      ->check(CLI::ExistingFile);
  app.add_option("--device", settings.devices, "auto takes every GPU, or else the CPU")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--precision", precision)->check(CLI::IsMember({"fp32", "tf32", "fp16", "bf16"}));
  app.add_option("--threads", settings.options.threads,
                 "For each model on the CPU; 0 is one for each core");
  app.add_option("--shape", shapes, "MODEL/INPUT=1..64x1..512 limits an input's dimensions")
      ->allow_extra_args(false);
  app.add_option("--plugin", settings.plugins, "A shared library of custom operators")
      ->allow_extra_args(false);
  app.add_flag("--tune", settings.options.tune,
               "Time each kernel's schedules, and keep the fastest");
  app.add_option("--workers", settings.workers,
                 "Sessions for each model and device; 0 is two on a GPU and one on the CPU")
      ->check(CLI::Range(0, 256));
  app.add_option("--max-batch", settings.mostBatchRows, "The most rows to join; 1 joins none")
      ->check(CLI::Range(1, 65536));
  app.add_option("--batch-delay-us", settings.batchDelayMicroseconds,
                 "The longest that a request waits for others to join it")
      ->check(CLI::Range(0, 10'000'000));
  app.add_flag("--deterministic", deterministic,
               "The same bits for the same request: no batching, and no background compilation")
      ->excludes("--max-batch", "--batch-delay-us");
  addLimits(app, settings.limits);
  try {
    app.parse(count, words);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? Exit::Done : Exit::InvalidInput;
  }

  settings.folder = folder;
  settings.options.precision = precisionOf(precision);
  settings.options.compileInBackground = !deterministic;
  if (deterministic) settings.mostBatchRows = 1;
  if (app.count("--token-file") > 0) settings.token = readToken(tokenFile);
  for (const std::string& host : settings.allowedHosts) {
    if (host != "*" && host.find_first_of("*/") != std::string::npos)
      invalidInput("--allowed-host {}: give one whole name, such as models.example.com, or *",
                   host);
  }
  for (const std::string& shape : shapes) {
    const size_t slash = shape.find('/');
    if (slash == std::string::npos) invalidInput("--shape {}: start with MODEL/", shape);
    addShape(settings.shapes[shape.substr(0, slash)], shape.substr(slash + 1));
  }
  return settings;
}

}  // namespace smalti::server
