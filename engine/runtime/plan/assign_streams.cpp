#include <algorithm>

#include "engine/runtime/plan/plan.h"

namespace smalti::internal::engine {
namespace {

/// What a kernel loses when it cannot start early: 0.34 us of launch, measured on an H100, and a
/// guess at the prefetching that it would have done meanwhile.
constexpr double crossingMicroseconds = 1.2;

/// Places the steps in order, each where a simulation says that it can start soonest.
class Scheduler {
 public:
  Scheduler(const Plan& plan, int streams)
      : dependencies_(dependenciesOf(plan)), before_(streams), lastOnStream_(streams, -1) {}

  void place(Step step, const StepLoad& load) {
    // It continues the chain that ends last, unless a move also pays for the way back.
    const std::vector<int>& needed = dependencies_[steps_.size()];
    const auto endOf = [&](int earlier) { return ends_[earlier]; };
    int stream = needed.empty() ? 0 : steps_[std::ranges::max(needed, {}, endOf)].stream;
    double start = startOn(stream);
    if (load.leavesRoom) {
      double toBeat = start - crossingMicroseconds;
      for (int other = 0; other < std::ssize(lastOnStream_); ++other) {
        if (const double there = startOn(other); there < toBeat) {
          toBeat = start = there;
          stream = other;
        }
      }
    } else {
      start = std::max(start, end_);
      roomFrom_ = start + load.microseconds;
    }

    step.stream = stream;
    step.after = waitsOn(stream);
    before_.add(step);
    lastOnStream_[stream] = static_cast<int>(steps_.size());
    steps_.push_back(std::move(step));
    ends_.push_back(start + load.microseconds);
    end_ = std::max(end_, ends_.back());
  }

  double end() const { return end_; }
  const std::vector<Step>& steps() const { return steps_; }

 private:
  /// The next step's dependencies that neither `stream` nor another of them already follows.
  std::vector<int> waitsOn(int stream) const {
    const std::vector<int>& needed = dependencies_[steps_.size()];
    const int last = lastOnStream_[stream];
    std::vector<int> waits;
    for (auto earlier = needed.rbegin(); earlier != needed.rend(); ++earlier) {
      const auto follows = [&](int step) { return step == *earlier || before_(*earlier, step); };
      if (last >= 0 && follows(last)) continue;
      if (std::ranges::none_of(waits, follows)) waits.push_back(*earlier);
    }
    return waits;
  }

  double startOn(int stream) const {
    const int last = lastOnStream_[stream];
    double start = std::max(roomFrom_, last >= 0 ? ends_[last] : 0);
    const std::vector<int> waits = waitsOn(stream);
    for (const int earlier : waits) start = std::max(start, ends_[earlier]);
    return waits.empty() ? start : start + crossingMicroseconds;
  }

  std::vector<std::vector<int>> dependencies_;
  HappensBefore before_;
  std::vector<int> lastOnStream_;
  std::vector<Step> steps_;
  std::vector<double> ends_;
  double end_ = 0;
  double roomFrom_ = 0;  ///< When the last step that fills the device ends
};

}  // namespace

void assignStreams(Plan& plan, std::span<const StepLoad> loads, int mostStreams) {
  Scheduler scheduler(plan, mostStreams);
  double serial = 0;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    scheduler.place(plan.steps[i], loads[i]);
    serial += loads[i].microseconds;
  }
  constexpr double leastGain = 0.03;  // The loads are guesses
  if (scheduler.end() > serial * (1 - leastGain)) return;
  plan.steps = scheduler.steps();
  for (const Step& step : plan.steps) plan.streams = std::max(plan.streams, step.stream + 1);
}

}  // namespace smalti::internal::engine
