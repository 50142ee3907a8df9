#include <algorithm>

#include "cli/outputs/text.h"
#include "cli/reports/reports.h"

namespace smalti::cli {
namespace {

std::string firstNodesOf(const KernelReport& kernel) {
  const auto shown = std::span(kernel.nodes).first(std::min<size_t>(kernel.nodes.size(), 2));
  const size_t more = kernel.nodes.size() - shown.size();
  return fmt::format("{}{}", fmt::join(shown, ", "),
                     more > 0 ? fmt::format(" and {} more", more) : "");
}

}  // namespace

std::string describePlan(const PlanReport& plan) {
  std::vector<std::string> sizes;
  for (const auto& [name, size] : plan.sizes) sizes.push_back(fmt::format("{}={}", name, size));
  return fmt::format("{} in {} for {}{}{}", countOf(plan.kernels.size(), "kernel"),
                     countOf(plan.streams, "stream"), plan.target, sizes.empty() ? "" : " at ",
                     fmt::join(sizes, ", "));
}

std::string describeMemory(const PlanReport& plan) {
  return fmt::format("weights {}, arena {} for {} live at the peak",
                     describeBytes(plan.weightBytes), describeBytes(plan.arenaBytes),
                     describeBytes(plan.peakLiveBytes));
}

std::string planText(const PlanReport& plan) {
  std::string text;
  for (size_t i = 0; i < plan.kernels.size(); ++i) {
    const KernelReport& kernel = plan.kernels[i];
    text += fmt::format("{:4}  {}, {}", i, kernel.program, countOf(kernel.blocks, "block"));
    if (plan.streams > 1) text += fmt::format(", stream {}", kernel.stream);
    for (const int earlier : kernel.after) text += fmt::format(", after {}", earlier);
    text += fmt::format("\n      {}\n      {}\n", kernel.summary, fmt::join(kernel.nodes, ", "));
  }
  if (!plan.refusals.empty())
    text += fmt::format("\nNot fused:\n  {}\n", fmt::join(plan.refusals, "\n  "));
  return fmt::format("{}\n{}\n{}\n", text, describePlan(plan), describeMemory(plan));
}

std::string profileText(const PlanReport& plan) {
  size_t width = 0;
  double total = 0;
  for (const KernelReport& kernel : plan.kernels) {
    width = std::max(width, kernel.program.size());
    total += kernel.seconds;
  }
  std::string text =
      fmt::format("{:>4} {:>9} {:>6} {:>9} {:>7} {:>8} {:>7} {:>6}  {:<{}}  kernel\n", "#", "us",
                  "time", "GFLOP/s", "GB/s", "roofline", "blocks", "stream", "program", width);
  for (size_t i = 0; i < plan.kernels.size(); ++i) {
    const KernelReport& kernel = plan.kernels[i];
    const std::string roofline =
        kernel.rooflineSeconds > 0
            ? fmt::format("{:.0f}%", 100 * kernel.rooflineSeconds / kernel.seconds)
            : "-";
    text += fmt::format("{:4} {:9.2f} {:5.1f}% {:9.1f} {:7.1f} {:>8} {:7} {:6}  {:<{}}  {}; {}\n",
                        i, kernel.seconds * 1e6, 100 * kernel.seconds / total,
                        kernel.operations / kernel.seconds / 1e9,
                        kernel.bytes / kernel.seconds / 1e9, roofline, kernel.blocks, kernel.stream,
                        kernel.program, width, kernel.summary, firstNodesOf(kernel));
  }
  return text + fmt::format(" sum {:9.2f}\n", total * 1e6);
}

}  // namespace smalti::cli
