#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/outputs.h"
#include "cli/outputs/text.h"
#include "cli/reports/reports.h"
#include "cli/timing/timing.h"
#include "common/files.h"

namespace smalti::cli {
namespace {

void printFigures(const Figures& figures) {
  printLine("{} on {}", describePlan(figures.plan), figures.device);
  for (const InputReport& input : figures.inputs) printLine("input     {}", describeInput(input));
  for (const std::string& state : figures.states) printLine("state     {}, from zeros", state);
  printLine("first run {:.4g} ms, and then {} to warm up", figures.warmUp.firstSeconds * 1e3,
            countOf(figures.warmUp.runs, "run"));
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
  const Load& load = figures.load;
  printLine("rate      {:.{}f} runs a second from {}, each run in {:.4g} ms, and p99 {:.4g} ms",
            load.runsPerSecond, load.runsPerSecond < 100 ? 2 : 0, countOf(load.threads, "caller"),
            load.medianSeconds * 1e3, load.p99Seconds * 1e3);
  printLine("compile   {:.2f} s", figures.compileSeconds);
  printLine("memory    {}{}", describeMemory(figures.plan),
            gpu ? ", " + describeBytes(gpu->deviceBytes) +
                      " used on the device besides inputs and outputs"
                : "");
  if (const std::optional<HostMemory>& memory = figures.hostMemory) {
    printLine("process   {} resident after the runs, and {} at the peak, which includes loading",
              describeBytes(memory->residentBytes), describeBytes(memory->peakBytes));
  }
}

void measure(const Arguments& arguments, const Model& model, const std::vector<Tensor>& inputs,
             Figures& figures) {
  const OutputFolder folder(arguments.output, model.outputs());
  Session session(model);
  Operands host;
  figures.compileSeconds += secondsOf([&] { host = hostOperands(session, model, inputs); });
  const std::optional<int64_t> beforeTensors = deviceBytesUsed(model);
  const Operands device = copyTo(Location::Device, model, host);
  if (beforeTensors) figures.gpu = {.tensorBytes = *deviceBytesUsed(model) - *beforeTensors};
  // No runs at all: this tunes and records.
  figures.compileSeconds += secondsOf([&] { timeRuns(session, device.inputs, device.outputs, 0); });

  figures.warmUp = warmUp(session, device, arguments.warmUpRuns, 0.2 * arguments.seconds);
  timeOnDevice(session, device, arguments.seconds, figures);
  if (figures.gpu) figures.gpu->deviceBytes = *deviceBytesUsed(model) - figures.gpu->tensorBytes;
  figures.load = timeBlocking(session, host, 0.1 * arguments.seconds);
  figures.hostSeconds = figures.load.medianSeconds;
  if (figures.gpu) timeTransfers(session, model, host, 0.1 * arguments.seconds, *figures.gpu);
  if (arguments.concurrency > 1)
    figures.load = timeConcurrently(model, host, arguments.concurrency, arguments.seconds);
  figures.hostMemory = hostMemory();
  folder.write(host.outputs);

  figures.plan = arguments.profile || !arguments.trace.empty()
                     ? profile(session, device.inputs, device.outputs)
                     : planOf(session, device.inputs);
}

}  // namespace

Exit bench(const Arguments& arguments) {
  Figures figures;
  const Options options = optionsOf(arguments);
  std::optional<Model> loaded;
  figures.compileSeconds = secondsOf([&] { loaded = Model::load(arguments.model, options); });
  const Model& model = *loaded;
  figures.device = model.device();
  announceDevice(arguments, model);
  const std::vector<Tensor> inputs = inputsToTime(arguments, model);
  figures.inputs = reportInputs(arguments, model.inputs(), inputs);
  for (const Port& state : model.states())
    figures.states.push_back(state.name + " " + describe(state));
  try {
    measure(arguments, model, inputs, figures);
  } catch (const Error& error) {
    std::string message = error.what();
    for (const InputReport& input : figures.inputs) {
      if (input.isMadeUp) message += "\n  with input " + describeInput(input);
    }
    throw Error(error.kind(), message);
  }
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
