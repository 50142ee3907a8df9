#include <smalti/saved.h>
#include <smalti/session.h>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/text.h"
#include "cli/reports/budget.h"

namespace smalti::cli {

Exit build(const Arguments& arguments) {
  Options options = optionsOf(arguments);
  if (options.tune) {
    const Model model = Model::load(arguments.model, options);
    announceDevice(arguments, model);
    Session(model).run(inputsOf(arguments, model.inputs()));
    options.stepByStep = false;
  }
  BuildOptions build{arguments.targets, !arguments.compact, arguments.imageFlags};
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
