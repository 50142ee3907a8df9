#pragma once

#include <smalti/model.h>

#include <chrono>
#include <variant>

#include "../common/errors.h"

namespace smalti::server {

using Clock = std::chrono::steady_clock;

constexpr int64_t mebibyte = 1 << 20;

inline Clock::duration seconds(double count) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(count));
}

/// What clients may cost. docs/reference/server.md gives the answer to going over each.
struct Limits {
  static constexpr int headerBytes = 16 << 10;
  static constexpr int jsonDepth = 32;
  static constexpr int rank = 16;
  /// Each so many bytes of a body add a second to `clientSeconds`.
  static constexpr double slowestBytesPerSecond = 100e3;
  static constexpr std::chrono::seconds betweenCompilations{15};

  int64_t bodyBytes = 128 * mebibyte;
  int64_t tensorBytes = 256 * mebibyte;
  int64_t runBytes = 8192 * mebibyte;
  /// For all the requests and responses under way.
  int64_t memoryBytes = 4096 * mebibyte;
  int queueLength = 1024;
  int connections = 1024;
  /// For each model, in a burst.
  int compilations = 256;
  double clientSeconds = 30;
  /// From a request's arrival to its outputs.
  double requestSeconds = 300;
  /// For each run before a model is ready, with what that compiles.
  double warmUpSeconds = 120;
};

struct Settings {
  std::filesystem::path folder;
  std::string host = "127.0.0.1";
  uint16_t port = 8000;
  /// For the Host header, besides loopback's. With none, only a server on loopback checks it.
  std::vector<std::string> allowedHosts;
  /// Empty if none is needed.
  std::string token;

  std::vector<std::string> plugins;
  std::vector<std::string> devices = {"auto"};
  Options options;  ///< Those that are the same for every model
  /// By model, and then by input.
  std::map<std::string, std::map<std::string, std::vector<Range>>> shapes;

  /// For each model and device. Zero takes two on a GPU and one on the CPU.
  int workers = 0;
  int64_t mostBatchRows = 64;
  int64_t batchDelayMicroseconds = 0;

  Limits limits;
};

/// The settings, or the exit status if help, the version or an error has been printed instead.
std::variant<Settings, Exit> parseSettings(int count, char** words);

}  // namespace smalti::server
