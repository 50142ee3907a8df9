#include "engine/runtime/plan/plan.h"

#include <algorithm>
#include <set>

#include "engine/devices/common/device.h"
#include "engine/support/text.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {
namespace {

using ops::internalError;

void verifyOrder(const Plan& plan, const HappensBefore& before) {
  const std::vector<std::vector<int>> dependencies = dependenciesOf(plan);
  for (int step = 0; step < std::ssize(plan.steps); ++step) {
    for (const int needed : dependencies[step]) {
      if (!before(needed, step)) internalError("plan: step {} races with step {}", step, needed);
    }
  }
}

void verifyArena(const Plan& plan, const HappensBefore& before) {
  std::vector<std::vector<int>> users(plan.buffers.size());
  for (int step = 0; step < std::ssize(plan.steps); ++step) {
    for (const int buffer : plan.steps[step].reads) {
      if (plan.buffers[buffer].inArena && plan.buffers[buffer].bytes > 0 && users[buffer].empty()) {
        internalError("plan: step {} reads %{}, which nothing wrote", step,
                      plan.buffers[buffer].value);
      }
      users[buffer].push_back(step);
    }
    for (const int buffer : plan.steps[step].writes) users[buffer].push_back(step);
  }
  const auto allBefore = [&](size_t first, size_t second) {
    for (const int earlier : users[first]) {
      for (const int later : users[second]) {
        if (!before(earlier, later)) return false;
      }
    }
    return true;
  };
  std::vector<int> order;
  for (int i = 0; i < std::ssize(plan.buffers); ++i) {
    const PlanBuffer& buffer = plan.buffers[i];
    if (!buffer.inArena) continue;
    if (buffer.offset < 0 || buffer.offset % memoryAlignment != 0 ||
        buffer.offset + buffer.bytes > plan.arenaBytes) {
      internalError("plan: %{} is misplaced at offset {}", buffer.value, buffer.offset);
    }
    if (buffer.bytes > 0 && !users[i].empty()) order.push_back(i);
  }
  std::ranges::sort(order, [&](int a, int b) { return users[a][0] < users[b][0]; });

  // Happening before is transitive, so a buffer need only follow the last owners of its bytes.
  std::map<int64_t, int> ownerFrom{{0, -1}};
  const auto cutAt = [&](int64_t offset) {
    return ownerFrom.emplace(offset, std::prev(ownerFrom.upper_bound(offset))->second).first;
  };
  for (const int i : order) {
    const PlanBuffer& buffer = plan.buffers[i];
    const auto first = cutAt(buffer.offset);
    const auto last = cutAt(buffer.offset + buffer.bytes);
    for (auto range = first; range != last; ++range) {
      if (range->second < 0 || allBefore(range->second, i)) continue;
      internalError("plan: %{} and %{} share bytes while both are live",
                    plan.buffers[range->second].value, buffer.value);
    }
    ownerFrom.erase(std::next(first), last);
    first->second = i;
  }
}

}  // namespace

HappensBefore::HappensBefore(const Plan& plan) : HappensBefore(plan.streams) {
  for (const Step& step : plan.steps) add(step);
}

void HappensBefore::add(const Step& step) {
  SMALTI_CHECK(step.stream >= 0 && step.stream < std::ssize(lastOnStream_));
  const int position = static_cast<int>(clocks_.size());
  std::vector<int> clock(lastOnStream_.size(), -1);
  const auto follow = [&](int earlier) {
    SMALTI_CHECK(earlier >= 0 && earlier < position);
    for (size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], clocks_[earlier][i]);
    clock[streams_[earlier]] = std::max(clock[streams_[earlier]], earlier);
  };
  if (lastOnStream_[step.stream] >= 0) follow(lastOnStream_[step.stream]);
  for (const int earlier : step.after) follow(earlier);
  clocks_.push_back(std::move(clock));
  streams_.push_back(step.stream);
  lastOnStream_[step.stream] = position;
}

std::vector<std::vector<int>> dependenciesOf(const Plan& plan) {
  std::vector<std::vector<int>> readers(plan.buffers.size()), writers(plan.buffers.size());
  std::vector<std::vector<int>> dependencies;
  for (int position = 0; position < std::ssize(plan.steps); ++position) {
    const Step& step = plan.steps[position];
    std::set<int> needed;
    for (const int buffer : step.reads)
      needed.insert(writers[buffer].begin(), writers[buffer].end());
    for (const int buffer : step.writes) {
      needed.insert(readers[buffer].begin(), readers[buffer].end());
      if (step.overwrites) needed.insert(writers[buffer].begin(), writers[buffer].end());
    }
    for (const int buffer : step.reads) readers[buffer].push_back(position);
    for (const int buffer : step.writes) writers[buffer].push_back(position);
    dependencies.emplace_back(needed.begin(), needed.end());
  }
  return dependencies;
}

void verify(const Plan& plan) {
  const HappensBefore before(plan);
  verifyOrder(plan, before);
  verifyArena(plan, before);
}

std::string toString(const Plan& plan) {
  std::string text = fmt::format("plan: {} streams, an arena of {} bytes, {} live at the peak",
                                 plan.streams, plan.arenaBytes, plan.peakLiveBytes);
  for (const auto& [name, value] : plan.symbols) text += fmt::format(", {}={}", name, value);
  const auto buffers = [&](const std::vector<int>& positions) {
    std::vector<std::string> names;
    for (const int position : positions) {
      const PlanBuffer& buffer = plan.buffers[position];
      names.push_back(buffer.inArena
                          ? fmt::format("%{}@{}+{}", buffer.value, buffer.offset, buffer.bytes)
                          : fmt::format("%{}", buffer.value));
    }
    return join(names);
  };
  for (size_t position = 0; position < plan.steps.size(); ++position) {
    const Step& step = plan.steps[position];
    text += fmt::format("\n  {}: stream {}", position, step.stream);
    for (const int earlier : step.after) text += fmt::format(" after {}", earlier);
    text += fmt::format(": {} = kernel {} x{} ({})", buffers(step.writes), step.kernel, step.blocks,
                        buffers(step.reads));
  }
  return text + "\n";
}

}  // namespace smalti::internal::engine
