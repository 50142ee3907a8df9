#include <smalti/saved.h>
#include <smalti/session.h>
#include <smalti/tools.h>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/labels.h"
#include "cli/outputs/text.h"
#include "cli/reports/budget.h"

namespace smalti::cli {

Exit build(const Arguments& arguments) {
  Options options = optionsOf(arguments);
  BuildOptions build{arguments.targets, !arguments.compact, arguments.imageFlags};
  build.pins = pinsOf(arguments);
  if (!arguments.labels.empty()) {
    const Labels labels(arguments);
    const ModelInfo model = readModelInfo(arguments.model, options);
    if (model.unsupported.empty()) labels.check(model.outputs);
    labels.keepIn(build.notes);
  }
  if (options.tune) {
    const Model model = Model::load(arguments.model, options);
    announceDevice(arguments, model);
    Arguments given = arguments;
    given.inputs.insert(given.inputs.end(), arguments.pins.begin(), arguments.pins.end());
    Session(model).run(inputsOf(given, model.inputs()));
    options.stepByStep = false;
  }
  if (arguments.forGenerator) build.generator = arguments.generator;
  if (const std::optional<double> maxError = arguments.maxError) {
    const ErrorBudget budget = budgetOf(arguments, *maxError);
    printReport(buildEngine(arguments.model, arguments.output, options, build, budget), *maxError);
  } else {
    buildEngine(arguments.model, arguments.output, options, build);
  }
  printLine("{}: {}, for {}", arguments.output,
            describeBytes(std::filesystem::file_size(arguments.output)),
            fmt::join(arguments.targets, ", "));
  return Exit::Done;
}

}  // namespace smalti::cli
