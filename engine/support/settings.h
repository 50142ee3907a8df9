#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <memory>
#include <set>
#include <string>

#include "ops/types/element_type.h"

namespace smalti::internal::codegen {
struct Kernel;
}

namespace smalti::internal::engine {

class Store;

/// The nodes that a narrow precision spares, as Value::origins spells them.
struct WideNodes {
  /// Their results are stored as Float32.
  std::set<std::string> results;
  /// So are these nodes', and their matmuls do not round their operands either.
  std::set<std::string> whole;
};

/// How a graph is compiled and run. The engine calls one callback at a time.
struct Settings {
  /// As lowerGraph takes it.
  ops::ElementType precision = ops::ElementType::Float32;
  WideNodes wide;
  /// The most streams that a GPU's plan may use.
  int streams = 4;
  /// Waits for each kernel in turn, so that a failure names it.
  bool stepByStep = false;
  /// Measures each kernel's candidates, in the first run at each bucket of sizes.
  bool tune = false;
  /// Gets the tuner's measurements, a line at a time. With it, stored choices are measured afresh.
  std::function<void(const std::string& line)> tuneLog;
  /// Which of a kernel's `count` candidates to take, in place of the cost model's favourite.
  std::function<size_t(const codegen::Kernel& kernel, size_t count)> choose;
  std::function<void(const std::string& activity, int done, int total)> progress;
  std::function<void(const std::string& message)> warn;
  /// The saved engine that is being read or written, if any.
  std::shared_ptr<Store> archive;
  /// Tells one that is being read from every other.
  std::string archiveDigest;
  /// The SMs that code is scheduled for, if not the device's own.
  int processors = 0;
  /// As the API's Options have them.
  int64_t mostRunBytes = std::numeric_limits<int64_t>::max();
  std::function<bool()> mayCompile;
  bool compilesInBackground = false;

  bool readsArchive() const { return !archiveDigest.empty(); }
  bool writesArchive() const { return archive && !readsArchive(); }
};

}  // namespace smalti::internal::engine
