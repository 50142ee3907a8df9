#include <smalti/tools.h>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/text.h"
#include "cli/reports/model_text.h"
#include "cli/reports/reports.h"
#include "cli/timing/timing.h"
#include "common/files.h"

namespace smalti::cli {
namespace {

Stage stageOf(const std::string& name) {
  const std::map<std::string, Stage> stages{{"imported", Stage::Imported}, {"graph", Stage::Graph},
                                            {"kernels", Stage::Kernels},   {"tile", Stage::Tile},
                                            {"llvm", Stage::Llvm},         {"asm", Stage::Assembly},
                                            {"plan", Stage::Plan}};
  return stages.at(name);
}

/// Also tells what the inputs were.
PlanReport planOfRun(const Arguments& arguments, const Options& options,
                     std::vector<InputReport>& report) {
  const Model model = Model::load(arguments.model, options);
  const std::vector<Tensor> inputs =
      arguments.profile ? inputsToTime(arguments, model) : inputsOf(arguments, model.inputs());
  report = reportInputs(arguments, model.inputs(), inputs);
  Session session(model);
  if (!arguments.profile) return planOf(session, inputs);
  announceDevice(arguments, model);
  const Operands device = copyTo(Location::Device, model, hostOperands(session, model, inputs));
  warmUp(session, device, std::nullopt, /*seconds=*/0.2);
  return profile(session, device.inputs, device.outputs);
}

}  // namespace

Exit inspect(const Arguments& arguments) {
  const Options options = optionsOf(arguments);
  const ModelInfo model = readModelInfo(arguments.model, options);
  if (!model.unsupported.empty()) {
    printText(portsText(model));
    return Exit::Unsupported;
  }
  const DryRun dryRun{arguments.target, typicalSizes(model.inputs)};
  std::string text = portsText(model);
  if (!arguments.emit.empty()) {
    text = printModel(arguments.model, options, dryRun, stageOf(arguments.emit));
  } else if (const bool isPage = arguments.output.ends_with(".html");
             isPage || arguments.plan || arguments.profile) {
    const bool runs = arguments.target.empty() &&
                      (model.plannedByRuns || arguments.profile || !arguments.inputs.empty());
    std::vector<InputReport> inputs;
    const PlanReport plan =
        runs ? planOfRun(arguments, options, inputs) : planModel(arguments.model, options, dryRun);
    text += "\n";
    for (const InputReport& input : inputs)
      text += fmt::format("run on  {}\n", describeInput(input));
    text += planText(plan) + (arguments.profile ? "\n" + profileText(plan) : "");
    if (isPage) text = planPage(plan, arguments.model, inputs);
  } else {
    text += "\n" + detailsText(model, readEngineInfo(arguments.model));
  }
  if (arguments.output.empty()) {
    printText(text);
  } else {
    writeFile(arguments.output, text);
  }
  return Exit::Done;
}

}  // namespace smalti::cli
