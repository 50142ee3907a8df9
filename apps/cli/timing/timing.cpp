#include "cli/timing/timing.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <future>
#include <sstream>

namespace smalti::cli {
namespace {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// At least `least` measurements, and more while `seconds` last.
std::vector<double> sample(size_t least, double seconds, const std::function<double()>& measure) {
  constexpr size_t most = 1000000;
  std::vector<double> samples;
  const double end = now() + seconds;
  while (samples.size() < least || (now() < end && samples.size() < most))
    samples.push_back(measure());
  return samples;
}

double quantile(std::vector<double> samples, double share) {
  std::sort(samples.begin(), samples.end());
  return samples[static_cast<size_t>(std::ceil(share * (samples.size() - 1)))];
}

std::vector<double> blockingRuns(Session& session, const Operands& operands, double seconds) {
  return sample(3, seconds,
                [&] { return secondsOf([&] { session.run(operands.inputs, operands.outputs); }); });
}

/// Of runs that took `seconds` from the start of the first to the end of the last.
Load loadOf(int threads, const std::vector<double>& runs, double seconds) {
  return {threads, runs.size() / seconds, quantile(runs, 0.5), quantile(runs, 0.99)};
}

/// A request's share of a stream of them, each with outputs of its own.
double timePipelined(Session& session, const std::vector<Operands>& requests, double seconds) {
  constexpr int runs = 30;
  const auto stream = [&] {
    for (int run = 0; run < runs; ++run) {
      const Operands& request = requests[run % requests.size()];
      session.submit(request.inputs, request.outputs);
    }
    session.finish();
  };
  return quantile(sample(3, seconds, [&] { return secondsOf(stream) / runs; }), 0.5);
}

}  // namespace

double secondsOf(const std::function<void()>& work) {
  const double start = now();
  work();
  return now() - start;
}

Operands hostOperands(Session& session, const Model& model, std::vector<Tensor> inputs) {
  Operands host{std::move(inputs)};
  for (const Shape& shape : session.outputShapes(host.inputs))
    host.outputs.emplace_back(model.outputs()[host.outputs.size()].type, shape);
  return host;
}

Operands copyTo(Location location, const Model& model, const Operands& host) {
  Operands copy;
  for (const Tensor& input : host.inputs) {
    model.copy(input,
               copy.inputs.emplace_back(model.allocate(input.type(), input.shape(), location)));
  }
  for (const Tensor& output : host.outputs) {
    copy.outputs.push_back(model.allocate(output.type(), output.shape(), location));
  }
  return copy;
}

WarmUp warmUp(Session& session, const Operands& device, std::optional<int> runs, double seconds) {
  const auto once = [&] { return timeRuns(session, device.inputs, device.outputs, 1); };
  const double first = once();
  const std::vector<double> rest = sample(runs.value_or(0), runs ? 0 : seconds - first, once);
  return {first, std::ssize(rest), rest.empty() ? first : rest.back()};
}

void timeOnDevice(Session& session, const Operands& device, double seconds, Figures& figures) {
  const auto each = [&](int runs) {
    return [&, runs] { return timeRuns(session, device.inputs, device.outputs, runs) / runs; };
  };
  constexpr double longestRound = 0.5;
  const int runs =
      static_cast<int>(std::clamp(longestRound / figures.warmUp.lastSeconds, 1.0, 20.0));
  figures.medianSeconds = quantile(sample(5, 0.5 * seconds, each(runs)), 0.5);
  figures.p99Seconds = quantile(sample(5, 0.15 * seconds, each(1)), 0.99);
}

Load timeBlocking(Session& session, const Operands& operands, double seconds) {
  const double start = now();
  const std::vector<double> runs = blockingRuns(session, operands, seconds);
  return loadOf(1, runs, now() - start);
}

Load timeConcurrently(const Model& model, const Operands& host, int threads, double seconds) {
  std::vector<std::pair<Session, Operands>> clients;
  while (std::ssize(clients) < threads) {
    auto& [session, own] = clients.emplace_back(model, copyTo(Location::Host, model, host));
    session.run(own.inputs, own.outputs);  // A session's first run allocates its memory
  }
  const double start = now();
  std::vector<std::future<std::vector<double>>> results;
  for (auto& client : clients) {
    results.push_back(std::async(std::launch::async, [&client, seconds] {
      return blockingRuns(client.first, client.second, seconds);
    }));
  }
  for (const auto& result : results) result.wait();
  const double elapsed = now() - start;
  std::vector<double> runs;
  for (auto& result : results) std::ranges::copy(result.get(), std::back_inserter(runs));
  return loadOf(threads, runs, elapsed);
}

void timeTransfers(Session& session, const Model& model, const Operands& host, double seconds,
                   GpuFigures& gpu) {
  std::vector<Operands> pinned, pageable{host};
  while (pinned.size() < 3) pinned.push_back(copyTo(Location::Pinned, model, host));
  while (pageable.size() < 3) pageable.push_back(copyTo(Location::Host, model, host));
  gpu.pinnedSeconds = timeBlocking(session, pinned[0], seconds).medianSeconds;
  gpu.pinnedPipelinedSeconds = timePipelined(session, pinned, seconds);
  gpu.pipelinedSeconds = timePipelined(session, pageable, seconds);
}

std::optional<HostMemory> hostMemory() {
  // getrusage's peak would include that of the program that started this one.
  std::ifstream status("/proc/self/status");
  HostMemory memory;
  for (std::string line; std::getline(status, line);) {
    std::string key;
    int64_t kibibytes = 0;
    std::istringstream(line) >> key >> kibibytes;
    if (key == "VmRSS:") memory.residentBytes = kibibytes * 1024;
    if (key == "VmHWM:") memory.peakBytes = kibibytes * 1024;
  }
  return memory.peakBytes > 0 ? std::optional(memory) : std::nullopt;
}

}  // namespace smalti::cli
