#include "cli/reports/comparison.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "cli/outputs/text.h"
#include "common/inputs.h"

namespace smalti::cli {
namespace {

constexpr size_t linesListed = 5;

void printOutput(const OutputComparison& output) {
  if (output.error) printLine("  {}", describeError(*output.error));
  const auto [same, total] = output.agreement;
  if (total == 0) return;
  // Rounded down, so that only full agreement is 100%.
  const double percent = std::floor(1000.0 * same / total) / 10;
  if (isFloat(output.type)) {
    printLine("  {}: top-1 agrees in {} of {} ({}%)", output.name, same, countOf(total, "row"),
              percent);
  } else {
    printLine("  {}: equal in {} of {} ({}%)", output.name, same, countOf(total, "element"),
              percent);
  }
}

void printSamples(const std::string& heading, auto&& samples) {
  if (samples.empty()) return;
  printLine("{}:", heading);
  for (const auto& [name, error, change] : samples | std::views::take(linesListed))
    printLine("  {:.2e}  {}{}{}", error, name, change.empty() ? "" : ": ", change);
}

void printNodes(const ComparisonReport& report) {
  if (!report.whyNoNodes.empty()) printLine("the nodes were not compared: {}", report.whyNoNodes);
  if (report.nodes.empty()) return;
  printLine("where the error grows most on the worst sample, by what a node adds to exact inputs:");
  printLine("  {:<8}  {:<8}  {:<8}  node", "adds", "before", "after");
  for (const auto& [node, added, before, after] : report.nodes | std::views::take(linesListed))
    printLine("  {:<8.2e}  {:<8.2e}  {:<8.2e}  {}", added, before, after, node);
}

}  // namespace

std::string describeError(const OutputError& error) {
  return fmt::format("{}: relative L2 error {:.1e}, lowest cosine {:.4f}", error.name,
                     error.relativeError, error.cosine);
}

void printComparison(const ComparisonReport& report) {
  for (const OutputComparison& output : report.outputs) printOutput(output);
  const auto errs = [](const SampleComparison& sample) { return sample.relativeError > 0; };
  const auto hasChanged = [](const SampleComparison& sample) { return !sample.change.empty(); };
  printSamples("the worst samples, by their error", report.samples | std::views::filter(errs));
  printSamples(fmt::format("the answer changed in {} of {}; the worst",
                           std::ranges::count_if(report.samples, hasChanged),
                           countOf(report.samples.size(), "sample")),
               report.samples | std::views::filter(hasChanged));
  printNodes(report);
}

}  // namespace smalti::cli
