// The kernels as boxes in rows, from the top down, with each below all that it reads. An edge to
// the next row is direct. A longer one leaves the boxes for a lane on their left, which all the
// long edges from one kernel share, so that no edge passes behind a box:
//
//          [0]
//       .--' |
//       |   [1]
//       |    |
//       |   [2]   [3]
//       '--. |  .--'
//          [4]
//
// A row holds a few boxes, and the rest go below, so a graph of any width is read by scrolling
// down.

#include <algorithm>

#include "cli/outputs/text.h"
#include "cli/reports/markup.h"

namespace smalti::cli {
namespace {

constexpr size_t boxesInRow = 4;
constexpr int boxWidth = 230, boxHeight = 44, columnWidth = 244, rowHeight = 76, margin = 8;
constexpr double laneWidth = 10, mostLanesWidth = 200;
constexpr size_t lettersInBox = 32;

struct Place {
  int row = 0;
  int column = 0;
  int lastReaderRow = 0;
  int lane = 0;  ///< If a reader is further than the next row
};

/// The first row that is below its sources and the earlier segments, and has room.
std::vector<std::vector<int>> assignRows(const PlanReport& plan, std::vector<Place>& places) {
  std::vector<std::vector<int>> rows;
  size_t segmentRow = 0;
  for (int i = 0; i < std::ssize(places); ++i) {
    const KernelReport& kernel = plan.kernels[i];
    if (i > 0 && kernel.segment != plan.kernels[i - 1].segment) segmentRow = rows.size();
    size_t row = segmentRow;
    for (const int source : kernel.reads) row = std::max<size_t>(row, places[source].row + 1);
    while (row < rows.size() && rows[row].size() == boxesInRow) ++row;
    if (row == rows.size()) rows.emplace_back();
    rows[row].push_back(i);
    places[i].row = static_cast<int>(row);
    for (const int source : kernel.reads)
      places[source].lastReaderRow = std::max(places[source].lastReaderRow, places[i].row);
  }
  return rows;
}

/// Each row in the order of its sources' mean column, which keeps edges from crossing.
void assignColumns(const PlanReport& plan, std::vector<std::vector<int>> rows,
                   std::vector<Place>& places) {
  const auto pullOf = [&](int kernel) {
    const std::vector<int>& reads = plan.kernels[kernel].reads;
    double sum = 0;
    for (const int source : reads)
      sum += places[source].row + 1 == places[kernel].row ? places[source].column : -1;
    return reads.empty() ? double{boxesInRow} : sum / reads.size();
  };
  for (std::vector<int>& row : rows) {
    std::ranges::stable_sort(row, {}, pullOf);
    for (int column = 0; const int kernel : row) places[kernel].column = column++;
  }
}

/// In the order in which they end, so that short edges lie inside long ones. Returns how many.
int assignLanes(std::vector<Place>& places) {
  std::vector<Place*> users;
  for (Place& place : places) {
    if (place.lastReaderRow > place.row + 1) users.push_back(&place);
  }
  std::ranges::stable_sort(
      users, {}, [](const Place* place) { return std::pair(place->lastReaderRow, -place->row); });
  std::vector<int> ends;
  for (Place* place : users) {
    const auto free = std::ranges::find_if(ends, [&](int end) { return end <= place->row; });
    place->lane = static_cast<int>(free - ends.begin());
    (free == ends.end() ? ends.emplace_back() : *free) = place->lastReaderRow;
  }
  return static_cast<int>(ends.size());
}

/// Its end, which is where exporters' names differ. It starts at a whole UTF-8 letter.
std::string endOf(std::string_view name, size_t bytes) {
  if (name.size() <= bytes) return std::string(name);
  name.remove_prefix(name.size() - bytes + 1);
  while (!name.empty() && (name[0] & 0xC0) == 0x80) name.remove_prefix(1);
  return "…" + std::string(name);
}

class Graph {
 public:
  explicit Graph(const PlanReport& plan) : plan_(plan), places_(plan.kernels.size()) {
    const std::vector<std::vector<int>> rows = assignRows(plan, places_);
    assignColumns(plan, rows, places_);
    const int lanes = assignLanes(places_);
    laneWidth_ = std::min(laneWidth, mostLanesWidth / std::max(lanes, 1));
    left_ = margin + static_cast<int>(laneWidth_ * (lanes + 1));
    for (const std::vector<int>& row : rows)
      width_ = std::max(width_, left_ + static_cast<int>(row.size()) * columnWidth);
    height_ = static_cast<int>(rows.size()) * rowHeight;
    for (const KernelReport& kernel : plan.kernels) slowest_ = std::max(slowest_, kernel.seconds);
  }

  std::string svg() const {
    std::string shapes;
    for (int i = 0; i < std::ssize(places_); ++i) {
      if (i > 0 && plan_.kernels[i].segment != plan_.kernels[i - 1].segment) {
        shapes += fmt::format(R"(<line x2="100%" y1="{0}" y2="{0}"/>)",
                              topOf(i) - (rowHeight - boxHeight) / 2);
      }
      shapes += "<g>";
      for (const int source : plan_.kernels[i].reads) shapes += edge(source, i);
      shapes += box(i) + "</g>\n";
    }
    return fmt::format("<svg id=\"graph\" width=\"{}\" height=\"{}\">\n{}</svg>\n", width_, height_,
                       shapes);
  }

 private:
  int leftOf(int kernel) const { return left_ + places_[kernel].column * columnWidth; }
  int topOf(int kernel) const { return places_[kernel].row * rowHeight + margin; }

  std::string edge(int from, int to) const {
    constexpr int gap = rowHeight - boxHeight, inset = 24, middle = boxWidth / 2;
    const int start = topOf(from) + boxHeight, end = topOf(to);
    // Across the gap between two rows, starting and ending straight down.
    const auto cross = [](double fromX, double toX, int top) {
      return fmt::format("C{0:.1f} {2} {1:.1f} {2} {1:.1f} {3}", fromX, toX, top + gap / 2,
                         top + gap);
    };
    std::string path;
    if (end - start == gap) {
      const int x = leftOf(from) + middle;
      path = fmt::format("M{} {}{}", x, start, cross(x, leftOf(to) + middle, start));
    } else {
      const int x = leftOf(from) + inset;
      const double lane = left_ - laneWidth_ * (places_[from].lane + 1);
      path = fmt::format("M{} {}{}V{}{}", x, start, cross(x, lane, start), end - gap,
                         cross(lane, leftOf(to) + inset, end - gap));
    }
    return fmt::format(R"(<path d="{}"/>)", path);
  }

  /// The inner drawing clips any text that is too wide.
  std::string box(int i) const {
    const KernelReport& kernel = plan_.kernels[i];
    std::string time;
    if (slowest_ > 0) {
      time = fmt::format(
          R"(<rect class="time" width="{:.1f}" height="100%"/><text x="{}" y="18" text-anchor="end">{}</text>)",
          boxWidth * kernel.seconds / slowest_, boxWidth - 6, describeSeconds(kernel.seconds));
    }
    const std::string more =
        kernel.nodes.size() > 1 ? fmt::format(" +{}", kernel.nodes.size() - 1) : "";
    const std::string first = kernel.nodes.empty() ? kernel.program : kernel.nodes[0];
    return fmt::format(
        R"(<a id="g{0}" href="#k{0}"><svg x="{1}" y="{2}" width="{3}" height="{4}"><title>{5}</title>)"
        R"(<rect class="box {6}" width="100%" height="100%"/>{7}<text x="6" y="18">{0} {6}</text>)"
        R"(<text class="node" x="6" y="36">{8}</text></svg></a>)",
        i, leftOf(i), topOf(i), boxWidth, boxHeight,
        escape(fmt::format("{}\n{}\n{}", kernel.program, kernel.summary,
                           fmt::join(kernel.nodes, "\n"))),
        kindOf(kernel), time, escape(endOf(first, lettersInBox - more.size()) + more));
  }

  const PlanReport& plan_;
  std::vector<Place> places_;
  double laneWidth_ = 0, slowest_ = 0;
  int left_ = 0, width_ = 0, height_ = 0;
};

}  // namespace

std::string planGraph(const PlanReport& plan) { return Graph(plan).svg(); }

}  // namespace smalti::cli
