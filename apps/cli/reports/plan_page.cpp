#include <algorithm>
#include <numeric>

#include "cli/outputs/text.h"
#include "cli/reports/markup.h"
#include "cli/reports/reports.h"

namespace smalti::cli {
namespace {

constexpr std::string_view style = R"(
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem }
body > svg { width: 100%; background: #8881 }
.wide { overflow-x: auto }
rect { stroke: Canvas; stroke-width: .5 }
rect:hover { stroke: CanvasText; stroke-width: 1.5 }
line { stroke: CanvasText; pointer-events: none }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-top: 1px solid #8884 }
td:last-child, li { overflow-wrap: anywhere }
tr:target { background: #fc04 }
#graph { font: 600 13px system-ui, sans-serif }
#graph text { fill: CanvasText }
#graph .node { font: 11px ui-monospace, monospace }
#graph .box { fill-opacity: .12; stroke: currentColor; stroke-width: 2 }
#graph .time { fill: #e15759; fill-opacity: .45; stroke: none }
#graph a { color: GrayText; scroll-margin: 40vh }
#graph line { stroke-dasharray: 6; opacity: .5 }
#graph path { fill: none; stroke: #888; stroke-width: 1.2; pointer-events: none }
#graph g:is(:hover, :has(:target)) :is(path, .box) { stroke: #e15759; stroke-width: 3 }
.box { fill: #8c8c8c }
.Contract { fill: #4e79a7; color: #4e79a7 }
.Conv { fill: #59a14f; color: #59a14f }
.Attention { fill: #b07aa1; color: #b07aa1 }
.Reductions { fill: #f28e2b; color: #f28e2b }
.Pointwise { fill: #8c8c8c; color: #8c8c8c }
)";

constexpr double drawingWidth = 1200;

/// Kernels are columns of equal width.
class Drawing {
 public:
  Drawing(const PlanReport& plan, double height)
      : plan_(plan),
        column_(drawingWidth / std::max<size_t>(plan.kernels.size(), 1)),
        height_(height) {}

  /// From kernel `first`, to which it links, to kernel `last`.
  void box(int first, int last, double top, double height, std::string_view tip) {
    shapes_ += fmt::format(
        R"(<a href="#k{}"><rect class="{}" x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}">)"
        "<title>{}</title></rect></a>\n",
        first, kindOf(plan_.kernels[first]), first * column_, top, (last - first + 1) * column_,
        height, escape(tip));
  }

  /// From the end of one kernel to the start of another.
  void edge(int from, double fromY, int to, double toY) {
    shapes_ += fmt::format(R"(<line x1="{:.2f}" y1="{}" x2="{:.2f}" y2="{}"/>)",
                           (from + 1) * column_, fromY, to * column_, toY);
  }

  std::string svg() const {
    return fmt::format("<svg viewBox=\"0 0 {} {}\">\n{}</svg>\n", drawingWidth, height_, shapes_);
  }

 private:
  const PlanReport& plan_;
  double column_;
  double height_;
  std::string shapes_;
};

std::string drawStreams(const PlanReport& plan) {
  constexpr double lane = 44;
  Drawing drawing(plan, lane * plan.streams);
  const auto middle = [&](int kernel) { return lane * (plan.kernels[kernel].stream + 0.5); };
  for (int i = 0; i < std::ssize(plan.kernels); ++i) {
    const KernelReport& kernel = plan.kernels[i];
    drawing.box(i, i, middle(i) - lane / 3, lane * 2 / 3,
                fmt::format("{}: {}\n{}", i, kernel.program, kernel.summary));
    for (const int earlier : kernel.after) drawing.edge(earlier, middle(earlier), i, middle(i));
  }
  return drawing.svg();
}

std::string drawArena(const PlanReport& plan) {
  constexpr double height = 320;
  Drawing drawing(plan, height);
  const double scale = height / std::max<int64_t>(plan.arenaBytes, 1);
  for (const BufferReport& buffer : plan.buffers) {
    drawing.box(
        buffer.firstKernel, buffer.lastKernel, buffer.offset * scale, buffer.bytes * scale,
        fmt::format("{} at offset {}, from kernel {} to kernel {}", describeBytes(buffer.bytes),
                    buffer.offset, buffer.firstKernel, buffer.lastKernel));
  }
  return drawing.svg();
}

double secondsOf(const PlanReport& plan) {
  double total = 0;
  for (const KernelReport& kernel : plan.kernels) total += kernel.seconds;
  return total;
}

std::string linkToBox(int kernel) { return fmt::format(R"(<a href="#g{0}">{0}</a>)", kernel); }

/// "1.20 ms, 4.5%"
std::string describeTime(const KernelReport& kernel, double total) {
  return fmt::format("{}, {:.1f}%", describeSeconds(kernel.seconds), 100 * kernel.seconds / total);
}

/// Nothing, unless the plan was profiled.
std::string listSlowest(const PlanReport& plan) {
  constexpr size_t listed = 10;
  const double total = secondsOf(plan);
  if (total == 0) return "";
  std::vector<int> order(plan.kernels.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int i) { return plan.kernels[i].seconds; });
  order.resize(std::min(order.size(), listed));
  std::string items;
  for (const int i : order) {
    items += fmt::format("<li>Kernel {}: {}; {}\n", linkToBox(i),
                         describeTime(plan.kernels[i], total), escape(plan.kernels[i].summary));
  }
  return fmt::format(
      "<h2>The slowest kernels</h2>\n<p>Each was timed alone, and they sum to {}. In the "
      "graph, a red bar is a kernel's time beside the slowest's.</p>\n<ol "
      "id=\"slowest\">\n{}</ol>\n",
      describeSeconds(total), items);
}

std::string tabulateKernels(const PlanReport& plan) {
  const double total = secondsOf(plan);
  std::string rows;
  for (int i = 0; i < std::ssize(plan.kernels); ++i) {
    const KernelReport& kernel = plan.kernels[i];
    std::string reads;
    for (const int source : kernel.reads) reads += linkToBox(source) + " ";
    rows += fmt::format(
        R"(<tr id="k{}"><td><span class="{}">&#9632;</span>&nbsp;{}{}<td>{}<td>{}<td><code>{}</code><br>{})"
        "<td>{}<td>{}\n",
        i, kindOf(kernel), linkToBox(i), total > 0 ? "<td>" + describeTime(kernel, total) : "",
        reads, kernel.stream, escape(kernel.program), escape(kernel.summary), kernel.blocks,
        escape(fmt::to_string(fmt::join(kernel.nodes, ", "))));
  }
  return fmt::format(
      "<table>\n<tr><th>Kernel{}<th>Reads<th>Stream<th>Program<th>Blocks<th>Nodes\n{}</table>\n",
      total > 0 ? "<th>Time" : "", rows);
}

}  // namespace

std::string planPage(const PlanReport& plan, const std::string& title,
                     const std::vector<InputReport>& inputs) {
  std::string refusals, given;
  for (const std::string& refusal : plan.refusals) refusals += "<li>" + escape(refusal) + "\n";
  for (const InputReport& input : inputs) given += "<br>Input " + escape(describeInput(input));
  const bool hasSegments = !plan.kernels.empty() && plan.kernels.back().segment > 0;
  return fmt::format(
      R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>{style}</style>
<h1>{title}</h1>
<p>{plan}; {memory}.{inputs}
<nav><a href="#graph">Graph</a> · <a href="#streams">Streams</a> · <a href="#arena">Arena</a> ·
<a href="#kernels">Kernels</a> · <a href="#refusals">Not fused</a></nav>
{slowest}<h2>Graph</h2>
<p>Data flows down. Point at a kernel for its nodes and its inputs' edges. {segments}</p>
<div class="wide">{graph}</div>
<h2 id="streams">Streams</h2>
<p>Kernels in order from the left, a stream in each row. A line is a wait.</p>
{streams}<h2 id="arena">Arena</h2>
<p>Each tensor's bytes, from the kernel that writes it to the last that reads it.</p>
{arena}<h2 id="kernels">Kernels</h2>
{kernels}<h2 id="refusals">Not fused</h2>
<ul>
{refusals}</ul>
</html>
)",
      fmt::arg("title", escape(title)), fmt::arg("style", style),
      fmt::arg("plan", escape(describePlan(plan))), fmt::arg("memory", describeMemory(plan)),
      fmt::arg("inputs", given), fmt::arg("slowest", listSlowest(plan)),
      fmt::arg("segments", hasSegments ? "A dashed line is a step on the host, such as a branch. "
                                         "Edges across it are not drawn."
                                       : ""),
      fmt::arg("graph", planGraph(plan)), fmt::arg("streams", drawStreams(plan)),
      fmt::arg("arena", drawArena(plan)), fmt::arg("kernels", tabulateKernels(plan)),
      fmt::arg("refusals", refusals));
}

}  // namespace smalti::cli
