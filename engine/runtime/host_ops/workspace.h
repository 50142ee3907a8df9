#pragma once

#include "engine/runtime/code/graph_code.h"
#include "engine/runtime/executor/flights.h"
#include "engine/runtime/host_ops/content.h"

namespace smalti::internal::engine {

/// The memory for one session's slots. It outlives the data that it allocates, and counts their
/// memory: whatever would take a run past `mostBytes` throws an InvalidInput error.
///
/// All that it does on the device is in the order of the session's queue, so memory may be lent
/// again while the kernels that used it last are yet to run.
class Workspace {
 public:
  Workspace(Flights& flights, const importers::StringTable& constants, int64_t mostBytes);

  const Device& device() const { return flights_.device(); }
  importers::StringTable& strings() { return strings_; }

  bool isLimited() const { return mostBytes_ < INT64_MAX; }
  /// Throws unless the run may take so much more than it holds. A double cannot overflow.
  void admit(double bytes) const {
    admitTotal(static_cast<double>(heldBytes_ + textBytes_) + bytes);
  }
  void admitTotal(double bytes) const { admitBytes(bytes, mostBytes_); }
  /// Counts a host tensor that was allocated elsewhere, for as long as the result lives.
  Tensor adopt(const Tensor& tensor);
  /// Between a tensor of strings' numbers and the strings themselves.
  Datum textOf(const Integers& shape, std::span<const std::string> strings);
  std::vector<std::string> stringsOf(const Datum& text);
  /// Forgets the strings of the last run.
  void forgetStrings();
  /// Frees the memory that is kept for reuse.
  void trim();
  /// The same and the pinned buffer, once every run is complete.
  void release();
  /// For the small things that a run makes on the host.
  Recycler& recycler() { return recycler_; }

  /// On the device, with no defined contents. Its memory is then kept for reuse.
  Datum allocate(ElementType type, std::span<const int64_t> shape);
  /// The datum itself if it is there already, and else a copy. The first waits for the queue.
  SlotTensor onHost(const Datum& datum);
  Datum onDevice(const Datum& datum);
  /// The only element of a tensor.
  int64_t integerOf(const Content& content);

  /// Enqueues a copy to the device's memory.
  void copy(std::byte* to, const Datum& from);
  /// The same within that memory, of `rows` runs of `bytes` that start `toStride` and `fromStride`
  /// apart.
  void copyRows(std::byte* to, int64_t toStride, const std::byte* from, int64_t fromStride,
                int64_t rows, int64_t bytes);

 private:
  /// Pinned memory that no queued copy uses; null for too many bytes.
  std::byte* stage(int64_t bytes);

  Flights& flights_;
  Recycler recycler_;
  Memory staging_;
  int64_t stagedBytes_ = 0;
  importers::StringTable strings_;
  /// By size.
  std::multimap<int64_t, Memory, std::less<>, Recycled<std::pair<const int64_t, Memory>>> spare_;

  int64_t mostBytes_;
  int64_t heldBytes_ = 0;
  int64_t spareBytes_ = 0;
  int64_t textBytes_ = 0;
  int64_t lastText_ = 0;  ///< The highest number among the strings that are counted
};

}  // namespace smalti::internal::engine
