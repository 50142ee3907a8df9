#pragma once

#include <map>

#include "codegen/templates/common/access.h"
#include "codegen/templates/common/templates.h"

namespace smalti::internal::codegen {

/// What tasks may count on finding in the L2 cache: under half of an H100's or an A100's, each half
/// of which may hold its own copy.
constexpr int64_t cachedBytes = 20 << 20;

template <class Schedule>
struct Rated {
  Schedule schedule;
  Work work;
};

/// The candidates for those of the schedules that the cost model finds fastest.
template <class Schedule, class Write>
Candidates fastestOf(const Problem& problem, std::vector<Rated<Schedule>> all, const Write& write) {
  double bytes = 0;
  for (const Buffer& buffer : problem.stage.buffers) {
    if (!buffer.onChip)
      bytes += 1.0 * mostOf(buffer.elements, problem.sizes) * bytesOf(buffer.type);
  }
  std::multimap<double, const Rated<Schedule>*> byTime;
  for (Rated<Schedule>& each : all) {
    byTime.emplace(cyclesOf(each.work, problem.target.processors), &each);
    each.work.kernelBytes = bytes;  // The same for all, so it would only blur their order
  }
  Candidates found;
  for (const auto& [cycles, each] : byTime) {
    if (found.size() == shortList) break;
    found.emplace_back([write, schedule = each->schedule] { return write(schedule); }, each->work);
  }
  return found;
}

/// Of candidates with multiply-adds and with split products, those that the cost model finds
/// fastest, and at least one of each.
Candidates fastestOfBoth(const Target& target, Candidates plain, Candidates split);

/// Work::ahead for a pipeline of `stages`.
inline double aheadOf(int stages, int64_t steps, bool persistent = false) {
  return persistent || stages < steps ? std::max(stages - 1, 1) : 0;
}

}  // namespace smalti::internal::codegen
