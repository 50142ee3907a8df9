#include <algorithm>
#include <chrono>
#include <cmath>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/outputs.h"
#include "cli/outputs/text.h"
#include "cli/reports/reports.h"
#include "common/files.h"

namespace smalti::cli {
namespace {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double secondsOf(const std::function<void()>& work) {
  const double start = now();
  work();
  return now() - start;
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

/// A run's tensors, all in one kind of memory.
struct Operands {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
};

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

double timeBlocking(Session& session, const Operands& operands, double seconds) {
  const auto once = [&] {
    return secondsOf([&] { session.run(operands.inputs, operands.outputs); });
  };
  return quantile(sample(3, seconds, once), 0.5);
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

/// Leaves `host` with the outputs of a pipelined run, which is the likeliest to show a race.
void timeTransfers(Session& session, const Model& model, const Operands& host, double seconds,
                   GpuFigures& gpu) {
  std::vector<Operands> pinned, pageable{host};
  while (pinned.size() < 3) pinned.push_back(copyTo(Location::Pinned, model, host));
  while (pageable.size() < 3) pageable.push_back(copyTo(Location::Host, model, host));
  gpu.pinnedSeconds = timeBlocking(session, pinned[0], seconds);
  gpu.pinnedPipelinedSeconds = timePipelined(session, pinned, seconds);
  gpu.pipelinedSeconds = timePipelined(session, pageable, seconds);
}

void timeOnDevice(Session& session, const Operands& device, double seconds, Figures& figures) {
  const auto each = [&](int runs) {
    return [&, runs] { return timeRuns(session, device.inputs, device.outputs, runs) / runs; };
  };
  // Warming up also shows whether a round of 20 would take too long.
  constexpr double longestRound = 0.5;
  const double estimate = sample(1, 0.2 * seconds, each(1)).back();
  const int runs = static_cast<int>(std::clamp(longestRound / estimate, 1.0, 20.0));
  figures.medianSeconds = quantile(sample(5, 0.5 * seconds, each(runs)), 0.5);
  figures.p99Seconds = quantile(sample(5, 0.15 * seconds, each(1)), 0.99);
}

void printFigures(const Figures& figures) {
  printLine("{} on {}", describePlan(figures.plan), figures.device);
  printLine("median    {:.4g} ms, back to back with the data on the device",
            figures.medianSeconds * 1e3);
  printLine("p99       {:.4g} ms, one at a time", figures.p99Seconds * 1e3);
  printLine("host      {:.4g} ms, from host memory to host memory", figures.hostSeconds * 1e3);
  const std::optional<GpuFigures>& gpu = figures.gpu;
  if (gpu) {
    printLine("pinned    {:.4g} ms, the same with pinned tensors", gpu->pinnedSeconds * 1e3);
    printLine("pipelined {:.4g} ms for each of a stream of requests, and {:.4g} ms pinned",
              gpu->pipelinedSeconds * 1e3, gpu->pinnedPipelinedSeconds * 1e3);
  }
  printLine("compile   {:.2f} s", figures.compileSeconds);
  printLine("memory    {}{}", describeMemory(figures.plan),
            gpu ? ", " + describeBytes(gpu->deviceBytes) +
                      " used on the device besides inputs and outputs"
                : "");
}

}  // namespace

Exit bench(const Arguments& arguments) {
  Figures figures;
  const double start = now();
  const Model model = Model::load(arguments.model, optionsOf(arguments));
  figures.compileSeconds = now() - start;
  figures.device = model.device();
  announceDevice(arguments, model);
  Operands host{inputsOf(arguments, model.inputs())};
  const OutputFolder folder(arguments.output, model.outputs());

  Session session(model);
  std::vector<Shape> shapes;
  figures.compileSeconds += secondsOf([&] { shapes = session.outputShapes(host.inputs); });
  for (size_t i = 0; i < shapes.size(); ++i)
    host.outputs.emplace_back(model.outputs()[i].type, shapes[i]);
  const std::optional<int64_t> beforeTensors = deviceBytesUsed(model);
  const Operands device = copyTo(Location::Device, model, host);
  if (beforeTensors) figures.gpu = {.tensorBytes = *deviceBytesUsed(model) - *beforeTensors};
  // No runs at all: this tunes and records.
  figures.compileSeconds += secondsOf([&] { timeRuns(session, device.inputs, device.outputs, 0); });

  timeOnDevice(session, device, arguments.seconds, figures);
  if (figures.gpu) figures.gpu->deviceBytes = *deviceBytesUsed(model) - figures.gpu->tensorBytes;
  figures.hostSeconds = timeBlocking(session, host, 0.1 * arguments.seconds);
  if (figures.gpu) timeTransfers(session, model, host, 0.1 * arguments.seconds, *figures.gpu);
  folder.write(host.outputs);

  figures.plan = arguments.profile || !arguments.trace.empty()
                     ? profile(session, device.inputs, device.outputs)
                     : planOf(session, device.inputs);
  if (!arguments.trace.empty()) writeFile(arguments.trace, toTrace(figures.plan));
  if (arguments.json) {
    printText(toJson(figures, arguments.profile));
    return Exit::Done;
  }
  if (arguments.profile) printLine("{}", profileText(figures.plan));
  printFigures(figures);
  return Exit::Done;
}

}  // namespace smalti::cli
