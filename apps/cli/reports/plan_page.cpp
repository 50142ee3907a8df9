#include <algorithm>

#include "cli/outputs/text.h"
#include "cli/reports/reports.h"

namespace smalti::cli {
namespace {

constexpr std::string_view style = R"(
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem }
svg { width: 100%; background: #8881 }
rect { stroke: Canvas; stroke-width: .5 }
rect:hover { stroke: CanvasText; stroke-width: 1.5 }
line { stroke: CanvasText; pointer-events: none }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-top: 1px solid #8884 }
td:last-child, li { overflow-wrap: anywhere }
tr:target { background: #fc04 }
.Contract { fill: #4e79a7; color: #4e79a7 }
.Conv { fill: #59a14f; color: #59a14f }
.Attention { fill: #b07aa1; color: #b07aa1 }
.Reductions { fill: #f28e2b; color: #f28e2b }
.Pointwise { fill: #8c8c8c; color: #8c8c8c }
)";

constexpr double drawingWidth = 1200;

std::string escape(std::string_view text) {
  std::string escaped;
  for (const char letter : printable(text)) {
    const bool special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

/// The first word of its summary, which is also its class in the style sheet.
std::string kindOf(const KernelReport& kernel) {
  return escape(kernel.summary.substr(0, kernel.summary.find(' ')));
}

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

std::string tabulateKernels(const PlanReport& plan) {
  std::string rows;
  for (size_t i = 0; i < plan.kernels.size(); ++i) {
    const KernelReport& kernel = plan.kernels[i];
    rows += fmt::format(
        R"(<tr id="k{0}"><td><span class="{1}">&#9632;</span>&nbsp;{0}<td>{2}<td><code>{3}</code><br>{4})"
        "<td>{5}<td>{6}\n",
        i, kindOf(kernel), kernel.stream, escape(kernel.program), escape(kernel.summary),
        kernel.blocks, escape(fmt::to_string(fmt::join(kernel.nodes, ", "))));
  }
  return "<table>\n<tr><th>Kernel<th>Stream<th>Program<th>Blocks<th>Nodes\n" + rows + "</table>\n";
}

}  // namespace

std::string planPage(const PlanReport& plan, const std::string& title) {
  std::string refusals;
  for (const std::string& refusal : plan.refusals) refusals += "<li>" + escape(refusal) + "\n";
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{0}</title>
<style>{1}</style>
<h1>{0}</h1>
<p>{2}; {3}.
<h2>Streams</h2>
<p>Kernels in order from the left, a stream in each row. A line is a wait.</p>
{4}<h2>Arena</h2>
<p>Each tensor's bytes, from the kernel that writes it to the last that reads it.</p>
{5}<h2>Kernels</h2>
{6}<h2>Not fused</h2>
<ul>
{7}</ul>
</html>
)",
                     escape(title), style, escape(describePlan(plan)), describeMemory(plan),
                     drawStreams(plan), drawArena(plan), tabulateKernels(plan), refusals);
}

}  // namespace smalti::cli
