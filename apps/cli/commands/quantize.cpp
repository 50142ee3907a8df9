#include <smalti/quantize.h>
#include <smalti/tools.h>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/text.h"
#include "cli/reports/budget.h"
#include "common/flags.h"

namespace smalti::cli {

Exit quantize(const Arguments& arguments) {
  const QuantizedType type = quantizedTypeOf(arguments.format);
  if (arguments.samples.empty() && type != QuantizedType::Int4)
    invalidInput("--to {} needs --samples DIR, to find the activations' ranges", arguments.format);
  Options options = optionsOf(arguments);
  if (const std::optional<double> maxError = arguments.maxError) {
    const ErrorBudget budget = budgetOf(arguments, *maxError);
    printReport(quantizeModel(arguments.model, arguments.output, type, options, budget), *maxError);
    printLine("{}: {}", arguments.output,
              describeBytes(std::filesystem::file_size(arguments.output)));
    return Exit::Done;
  }
  // Before the long part, so that a bad folder is refused at once.
  const Samples checks = samplesIn(arguments.checks, arguments);

  const QuantizeReport report = quantizeModel(arguments.model, arguments.output, type, options);
  printLine("{}: {}, with {} of {} nodes in {}", arguments.output,
            describeBytes(std::filesystem::file_size(arguments.output)),
            report.quantizedNodes.size(), report.quantizedNodes.size() + report.keptNodes.size(),
            arguments.format);
  for (const std::string& node : report.keptNodes) printLine("  kept {}", node);

  if (!checks.empty()) options.samples = checks;
  if (options.samples.empty()) {
    printLine("its error is not known: give inputs with --samples or --check");
    return Exit::Done;
  }
  options.wideNodes.clear();
  const std::vector<OutputError> errors = compareModels(arguments.model, arguments.output, options);
  printLine("against the original, on {} {}:", options.samples.size(),
            checks.empty() ? "samples that it was calibrated on" : "other samples");
  printErrors(errors);
  return Exit::Done;
}

}  // namespace smalti::cli
