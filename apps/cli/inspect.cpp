#include <smalti/tools.h>

#include "commands.h"
#include "inputs.h"
#include "options.h"
#include "plan_page.h"
#include "plan_text.h"
#include "text.h"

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

}  // namespace

Status inspect(const Arguments& arguments) {
  const Options options = optionsOf(arguments);
  const ModelInfo model = readModelInfo(arguments.model, options);
  if (!model.unsupported.empty()) {
    fmt::print("{}", printable(portsText(model)));
    return Status::Unsupported;
  }
  const DryRun dryRun{arguments.target, typicalSizes(model.inputs)};
  std::string text = portsText(model);
  if (!arguments.emit.empty()) {
    text = printModel(arguments.model, options, dryRun, stageOf(arguments.emit));
  } else if (arguments.output.ends_with(".html")) {
    text = planPage(planModel(arguments.model, options, dryRun), arguments.model);
  } else if (arguments.plan) {
    text += "\n" + planText(planModel(arguments.model, options, dryRun));
  }
  if (arguments.output.empty()) {
    fmt::print("{}", printable(text));
  } else {
    writeFile(arguments.output, text);
  }
  return Status::Done;
}

}  // namespace smalti::cli
