#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <numeric>

#include "engine/devices/common/device.h"
#include "engine/runtime/plan/plan.h"

namespace smalti::internal::engine {
namespace {

/// When a buffer of the arena is in use.
struct Lifetime {
  int buffer;
  int64_t bytes;
  int firstStep = std::numeric_limits<int>::max();
  int lastStep = -1;
  std::vector<int> lastAccess;  ///< On each stream, or -1
  std::vector<int> knownEnded;  ///< On each stream, the last step that happens before all accesses

  bool precedes(const Lifetime& later) const {
    return std::equal(lastAccess.begin(), lastAccess.end(), later.knownEnded.begin(),
                      std::less_equal());
  }
};

std::vector<Lifetime> lifetimesOf(const Plan& plan) {
  std::vector<Lifetime> lifetimes;
  for (int buffer = 0; buffer < std::ssize(plan.buffers); ++buffer) {
    lifetimes.push_back(
        {.buffer = buffer,
         .bytes = alignUp(plan.buffers[buffer].bytes),
         .lastAccess = std::vector<int>(plan.streams, -1),
         .knownEnded = std::vector<int>(plan.streams, std::numeric_limits<int>::max())});
  }
  const HappensBefore before(plan);
  for (int position = 0; position < std::ssize(plan.steps); ++position) {
    const Step& step = plan.steps[position];
    const auto access = [&](Lifetime& life) {
      life.firstStep = std::min(life.firstStep, position);
      life.lastStep = life.lastAccess[step.stream] = position;
      for (int stream = 0; stream < plan.streams; ++stream) {
        life.knownEnded[stream] =
            std::min(life.knownEnded[stream], before.latestBefore(position, stream));
      }
    };
    for (const int buffer : step.reads) access(lifetimes[buffer]);
    for (const int buffer : step.writes) access(lifetimes[buffer]);
  }
  std::erase_if(lifetimes, [&](const Lifetime& life) {
    return !plan.buffers[life.buffer].inArena || life.bytes == 0 || life.lastStep < 0;
  });
  std::ranges::stable_sort(lifetimes, {}, &Lifetime::firstStep);
  return lifetimes;
}

/// For each lifetime, the position from which on it precedes them all.
std::vector<int> horizonsOf(const std::vector<Lifetime>& lifetimes) {
  std::vector<Lifetime> rest = lifetimes;  // Each stands for itself and all that follow
  for (int life = std::ssize(rest) - 2; life >= 0; --life) {
    std::vector<int>& ended = rest[life].knownEnded;
    std::ranges::transform(ended, rest[life + 1].knownEnded, ended.begin(), std::ranges::min);
  }
  std::vector<int> horizons;
  for (int life = 0; life < std::ssize(rest); ++life) {
    const auto mayMeet = [&](const Lifetime& later) { return !lifetimes[life].precedes(later); };
    horizons.push_back(std::partition_point(rest.begin() + life + 1, rest.end(), mayMeet) -
                       rest.begin());
  }
  return horizons;
}

int64_t peakOf(const std::vector<Lifetime>& lifetimes, size_t steps) {
  std::vector<int64_t> live(steps + 1);
  for (const Lifetime& life : lifetimes) {
    live[life.firstStep] += life.bytes;
    live[life.lastStep + 1] -= life.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return *std::ranges::max_element(live);
}

struct Placement {
  std::vector<int64_t> offsets;  ///< By lifetime
  int64_t bytes = 0;
  int highest = 0;  ///< The lifetime that ends at `bytes`
};

/// Puts each lifetime in turn at the lowest offset where it meets none that it overlaps in time.
Placement placeInOrder(const std::vector<Lifetime>& lifetimes,
                       const std::vector<std::vector<int>>& rivals, const std::vector<int>& order) {
  Placement placement{std::vector<int64_t>(lifetimes.size(), -1)};
  std::vector<std::pair<int64_t, int64_t>> taken;
  for (const int life : order) {
    taken.clear();
    for (const int rival : rivals[life]) {
      const int64_t start = placement.offsets[rival];
      if (start >= 0) taken.emplace_back(start, start + lifetimes[rival].bytes);
    }
    std::ranges::sort(taken);
    int64_t offset = 0;
    for (const auto& [start, end] : taken) {
      if (offset + lifetimes[life].bytes <= start) break;
      offset = std::max(offset, end);
    }
    placement.offsets[life] = offset;
    if (offset + lifetimes[life].bytes > placement.bytes) {
      placement.bytes = offset + lifetimes[life].bytes;
      placement.highest = life;
    }
  }
  return placement;
}

/// Searches for the smallest arena, in time proportional to the pairs that may be live together.
Placement placeTightly(const std::vector<Lifetime>& lifetimes, const std::vector<int>& horizons,
                       int64_t peak) {
  std::vector<std::vector<int>> rivals(lifetimes.size());
  for (int i = 0; i < std::ssize(lifetimes); ++i) {
    for (int j = i + 1; j < horizons[i]; ++j) {
      if (lifetimes[i].precedes(lifetimes[j])) continue;
      rivals[i].push_back(j);
      rivals[j].push_back(i);
    }
  }

  // Largest first is usually perfect. Where it is not, the buffer that stuck out goes first next
  // time.
  std::vector<int> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int life) { return lifetimes[life].bytes; });
  Placement best = placeInOrder(lifetimes, rivals, order);
  constexpr int mostAttempts = 64;
  for (int attempt = 0, highest = best.highest; attempt < mostAttempts && best.bytes > peak;
       ++attempt) {
    const auto moved = std::ranges::find(order, highest);
    std::rotate(order.begin(), moved, moved + 1);
    Placement placement = placeInOrder(lifetimes, rivals, order);
    highest = placement.highest;
    if (placement.bytes < best.bytes) best = std::move(placement);
  }
  return best;
}

/// Gives each lifetime in turn the smallest free block that holds it, or else a new one.
Placement placeQuickly(const std::vector<Lifetime>& lifetimes, const std::vector<int>& horizons) {
  Placement placement;
  using Blocks = std::multimap<int64_t, int64_t>;  // Offsets by size
  Blocks free;
  std::vector<Blocks> freedAt(lifetimes.size() + 1);
  for (size_t life = 0; life < lifetimes.size(); ++life) {
    free.merge(freedAt[life]);
    auto block = free.lower_bound(lifetimes[life].bytes);
    if (block == free.end()) {
      block = free.emplace(lifetimes[life].bytes, placement.bytes);
      placement.bytes += lifetimes[life].bytes;
    }
    placement.offsets.push_back(block->second);
    freedAt[horizons[life]].insert(free.extract(block));
  }
  return placement;
}

}  // namespace

void placeBuffers(Plan& plan) {
  const std::vector<Lifetime> lifetimes = lifetimesOf(plan);
  plan.peakLiveBytes = peakOf(lifetimes, plan.steps.size());

  // With thousands of buffers live at once, the search would take quadratic time.
  constexpr int64_t mostRivalsEach = 256;
  const std::vector<int> horizons = horizonsOf(lifetimes);
  int64_t pairs = 0;
  for (int life = 0; life < std::ssize(horizons); ++life) pairs += horizons[life] - life - 1;
  const Placement best = pairs <= mostRivalsEach * std::ssize(lifetimes)
                             ? placeTightly(lifetimes, horizons, plan.peakLiveBytes)
                             : placeQuickly(lifetimes, horizons);

  for (PlanBuffer& buffer : plan.buffers) buffer.offset = 0;
  for (size_t i = 0; i < lifetimes.size(); ++i) {
    plan.buffers[lifetimes[i].buffer].offset = best.offsets[i];
  }
  plan.arenaBytes = best.bytes;
}

}  // namespace smalti::internal::engine
