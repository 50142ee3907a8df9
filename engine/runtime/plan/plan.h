#pragma once

// A Plan says, for one set of sizes, which kernels run on which streams and where their buffers
// lie.
//
//   step 0  stream 0            writes a         arena:  a at 0, b at 256, c at 512, d at 0
//   step 1  stream 0            reads a, writes b
//   step 2  stream 1, after 0   reads a, writes c
//   step 3  stream 0, after 2   reads b and c, writes d
//
// d may take a's bytes, since steps 0, 1 and 2 all happen before step 3. Had step 3 not waited for
// step 2, it could not: coming later in the list is not enough.

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace smalti::internal::engine {

/// A buffer that is not a constant.
struct PlanBuffer {
  int value;  ///< In the fused graph
  int64_t bytes;
  bool inArena = true;  ///< Otherwise it is an input or an output, and the caller places it
  int64_t offset = 0;
};

struct Step {
  int kernel;               ///< In the fused model
  std::vector<int> reads;   ///< Buffers
  std::vector<int> writes;  ///< Buffers
  int64_t blocks = 1;
  int stream = 0;
  std::vector<int> after;   ///< Earlier steps, on other streams, that it waits for
  bool overwrites = false;  ///< Whether it may write what an earlier step wrote
  int64_t work = 0;         ///< As Launch has it
};

struct Plan {
  std::map<std::string, int64_t> symbols;
  std::vector<PlanBuffer> buffers;
  /// Each also follows the earlier ones on its stream. To run them in this order is always right.
  std::vector<Step> steps;
  int streams = 1;
  int64_t arenaBytes = 0;
  /// The most arena bytes in use at once when the steps run in order: no arena can be smaller.
  int64_t peakLiveBytes = 0;
};

/// Which steps are sure to have ended when another starts, as a vector clock for each step.
class HappensBefore {
 public:
  explicit HappensBefore(int streams) : lastOnStream_(streams, -1) {}
  explicit HappensBefore(const Plan& plan);

  /// Appends the next step.
  void add(const Step& step);

  /// The last step on `stream` that happens before `step`, or -1.
  int latestBefore(int step, int stream) const { return clocks_[step][stream]; }
  bool operator()(int earlier, int later) const {
    return earlier <= latestBefore(later, streams_[earlier]);
  }

 private:
  std::vector<std::vector<int>> clocks_;
  std::vector<int> streams_;
  std::vector<int> lastOnStream_;
};

/// For each step, the earlier ones that write a buffer that it reads, or read a buffer that it
/// writes. Steps that write the same buffer write different parts of it, so they need no order,
/// unless the later one overwrites.
std::vector<std::vector<int>> dependenciesOf(const Plan& plan);

/// A guess at how a step runs on a GPU.
struct StepLoad {
  double microseconds;
  bool leavesRoom;  ///< Whether another step could run beside it without slowing either
};

/// Moves independent small steps to other streams, up to `mostStreams` in all, and adds the waits
/// that this needs. An edge between streams cannot be a dependent launch, so a plan stays on one
/// stream unless the overlap is worth more than that.
void assignStreams(Plan& plan, std::span<const StepLoad> loads, int mostStreams);

/// Sets the buffers' offsets, the arena's size and the peak of live bytes. Two buffers share bytes
/// only if every access to one happens before the first write to the other.
void placeBuffers(Plan& plan);

/// Throws an Internal error unless every dependency happens before its step, and two buffers share
/// bytes only if every access to one happens before every access to the other.
void verify(const Plan& plan);

std::string toString(const Plan& plan);

}  // namespace smalti::internal::engine
