#include "cli/reports/budget.h"

#include <cmath>
#include <ranges>

#include "cli/inputs/inputs.h"
#include "cli/outputs/text.h"
#include "cli/reports/comparison.h"

namespace smalti::cli {
namespace {

constexpr int nodesListed = 5;

/// The share of all inputs that a kind must have, for so many samples to hold one 19 times in 20.
double leastShareSeenBy(int samples) { return 1 - std::pow(0.05, 1.0 / samples); }

void printTried(const BudgetReport& report) {
  const bool timed = report.chosen.seconds > 0;
  printLine("tried on {}, searching on {} samples and judging on {} others:", report.device,
            report.samplesSearched, report.samplesSetAside);
  printLine("  {:>8}  {:>11}{}  mix", "error", "with margin", timed ? "        ms" : "");
  for (const MixReport& mix : report.tried) {
    const std::string time = timed ? fmt::format("{:>10.4g}", mix.seconds * 1e3) : "";
    if (mix.failure.empty()) {
      printLine("  {:>8.2e}  {:>11.2e}{}  {}", mix.error, mix.bound, time, mix.summary);
    } else {
      printLine("  not {}: {}", mix.summary, mix.failure);
    }
  }
}

}  // namespace

ErrorBudget budgetOf(const Arguments& arguments, double maxError) {
  return {maxError, samplesIn(arguments.checks, arguments)};
}

void printReport(const BudgetReport& report, double maxError) {
  printTried(report);
  if (!report.nodes.empty() && report.nodes[0].sensitivity > 0)
    printLine("most sensitive, by the error if only that node were {}:", report.sensitivityTo);
  for (const auto& [node, precision, sensitivity] : report.nodes | std::views::take(nodesListed)) {
    if (sensitivity > 0) printLine("  {:.2e}  {}, now in {}", sensitivity, node, precision);
  }
  printLine("chose {}", report.chosen.summary);
  printLine("against the original, on the {} samples set aside:", report.samplesSetAside);
  for (const OutputError& error : report.errors) printLine("  {}", describeError(error));
  printLine("with a margin for other inputs the error is {:.2e}, within {:g}", report.chosen.bound,
            maxError);
  const int samples = report.samplesSearched + report.samplesSetAside;
  printLine("{} samples can miss a kind of input that is under {:.2g}% of all, and it may err more",
            samples, 100 * leastShareSeenBy(samples));
}

}  // namespace smalti::cli
