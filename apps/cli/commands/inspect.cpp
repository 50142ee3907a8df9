#include <smalti/tools.h>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/text.h"
#include "cli/reports/reports.h"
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

std::string portsText(const ModelInfo& model) {
  std::string text;
  for (const Port& port : model.inputs)
    text += fmt::format("input   {} {}\n", port.name, describe(port));
  for (const Port& port : model.outputs)
    text += fmt::format("output  {} {}\n", port.name, describe(port));
  for (const std::string& node : model.unsupported) text += fmt::format("unsupported  {}\n", node);
  return text;
}

PlanReport planOfRun(const Arguments& arguments, const Options& options) {
  const Model model = Model::load(arguments.model, options);
  Session session(model);
  return planOf(session, inputsOf(arguments, model.inputs()));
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
  const auto plan = [&] {
    const bool runs =
        arguments.target.empty() && (model.plannedByRuns || !arguments.inputs.empty());
    return runs ? planOfRun(arguments, options) : planModel(arguments.model, options, dryRun);
  };
  std::string text = portsText(model);
  if (!arguments.emit.empty()) {
    text = printModel(arguments.model, options, dryRun, stageOf(arguments.emit));
  } else if (arguments.output.ends_with(".html")) {
    text = planPage(plan(), arguments.model);
  } else if (arguments.plan) {
    text += "\n" + planText(plan());
  }
  if (arguments.output.empty()) {
    printText(text);
  } else {
    writeFile(arguments.output, text);
  }
  return Exit::Done;
}

}  // namespace smalti::cli
