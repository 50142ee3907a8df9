#include <smalti/quantize.h>
#include <smalti/tools.h>

#include "cli/arguments/options.h"
#include "cli/commands/commands.h"
#include "cli/inputs/inputs.h"
#include "cli/outputs/text.h"
#include "cli/reports/budget.h"
#include "cli/reports/comparison.h"
#include "common/flags.h"
#include "common/progress.h"

namespace smalti::cli {
namespace {

/// On the inputs of --check, with the nodes where the error grows, or else on those of --samples.
void printAgainstOriginal(const Arguments& arguments, Options options, const Samples& checks) {
  const bool isChecked = !checks.empty();
  const Samples& samples = isChecked ? checks : options.samples;
  if (samples.empty()) {
    printLine("its error is not known: give inputs with --samples or --check");
    return;
  }
  const auto names = sampleNamesIn(isChecked ? arguments.checks : arguments.samples, arguments);
  options.wideNodes.clear();
  ModelComparison comparison(arguments.model, arguments.output, options);
  for (size_t i = 0; i < samples.size(); ++i) {
    try {
      comparison.add(names.at(i), samples[i]);
    } catch (const Error& error) {
      throw Error(error.kind(), fmt::format("{}: {}", names[i], error.what()));
    }
    Progress::count("comparing", static_cast<int64_t>(i) + 1, samples.size());
  }
  const ComparisonReport report = std::move(comparison).finish(/*withNodes=*/isChecked);
  printLine("against the original, on {}{}:",
            countOf(samples.size(), isChecked ? "other sample" : "sample"),
            isChecked ? "" : " that it was calibrated on");
  printComparison(report);
}

}  // namespace

Exit quantize(const Arguments& arguments) {
  const QuantizedType type = quantizedTypeOf(arguments.format);
  if (arguments.samples.empty() && type != QuantizedType::Int4)
    invalidInput("--to {} needs --samples DIR, to find the activations' ranges", arguments.format);
  const Options options = optionsOf(arguments);
  if (const std::optional<double> maxError = arguments.maxError) {
    const ErrorBudget budget = budgetOf(arguments, *maxError);
    printReport(quantizeModel(arguments.model, arguments.output, type, options, budget), *maxError);
    printLine("{}: {}", arguments.output,
              describeBytes(std::filesystem::file_size(arguments.output)));
    if (!budget.checks.empty()) printAgainstOriginal(arguments, options, budget.checks);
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
  printAgainstOriginal(arguments, options, checks);
  return Exit::Done;
}

}  // namespace smalti::cli
