#pragma once

// Which nodes to round, within a budget for the error, from few measurements.
//
// Independent roundings add their squared errors. With a budget of 0.05, and
//
//   node              a      b      c      d
//   error alone       0.01   0.03   0.02   0.06
//   seconds           4      4      1      4
//
// the order of squared error for each second is a, b, c, d, and the first one, two, three and four
// should give 0.01, 0.032, 0.037 and 0.071. So the cut comes after c. The sum only guides the
// search: each cut that it proposes is measured.

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace smalti::internal::engine {

constexpr int mostSensitivityRuns = 48;
constexpr int mostCuts = 7;

/// The error that each of `count` nodes causes alone. `errorOf` measures that of the nodes from
/// `first` up to `last`, at most mostSensitivityRuns times. Neighbours are measured together, and
/// the worst such groups are divided; the nodes of a group that remains share its error equally.
std::vector<double> findSensitivities(
    size_t count, const std::function<double(size_t first, size_t last)>& errorOf);

struct Roundable {
  std::string node;
  double sensitivity;  ///< The error if it alone is rounded
  double seconds;      ///< In proportion to what that saves
};

/// Puts first the nodes that add the least error for the time that they save, and last those that
/// alone exceed `budget`.
void rankNodes(std::vector<Roundable>& nodes, double budget);

/// How many of the `ranked` nodes can be rounded within `budget`, given that none can and all
/// cannot, and the errors of those two. `errorOf` measures that of the first so many, at most
/// mostCuts times. The answer is zero only if one was measured and failed.
size_t searchCut(std::span<const Roundable> ranked, double budget, double errorOfNone,
                 double errorOfAll, const std::function<double(size_t count)>& errorOf);

}  // namespace smalti::internal::engine
