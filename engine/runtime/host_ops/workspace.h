#pragma once

// What slots hold during a run, and the memory for it.

#include <optional>
#include <variant>

#include "engine/devices/common/device.h"
#include "importers/files/context.h"
#include "importers/onnx/control_flow/script.h"

namespace smalti::internal::engine {

using importers::inContext;
using importers::Instruction;
using importers::noSlot;
using importers::Opcode;
using importers::Script;
using importers::SlotId;

/// What the maker of a tensor knew about it, beyond its type and shape.
struct Provenance {
  /// A bit for each dimension, and for each of the first elements, that another run may change.
  uint64_t varyingSizes = ~uint64_t{0};
  uint64_t varyingElements = ~uint64_t{0};
  const SmallFormat* format = nullptr;
};

/// A tensor that is never written again.
struct Datum {
  Tensor tensor;  ///< Its data may be a device's
  bool onDevice = false;
  Provenance provenance;
};

using Sequence = std::vector<Datum>;
using Content = std::variant<std::monostate, Datum, Sequence>;
using Contents = std::vector<Content>;

/// These throw an InvalidInput error for any other kind of content.
const Datum& datumOf(const Content& content);
Sequence& sequenceOf(Content& content);

/// A host tensor of one element.
Datum scalarOf(ElementType type, int64_t value);

/// One session's. It outlives the data that it allocates, and counts their memory: whatever would
/// take a run past `mostBytes` throws an InvalidInput error.
class Workspace {
 public:
  Workspace(std::shared_ptr<const Device> device, const importers::StringTable& constants,
            int64_t mostBytes);

  const Device& device() const { return *device_; }
  importers::StringTable& strings() { return strings_; }

  bool isLimited() const { return mostBytes_ < INT64_MAX; }
  /// Throws unless the run may take so much more than it holds. A double cannot overflow.
  void admit(double bytes) const {
    admitTotal(static_cast<double>(heldBytes_ + textBytes_) + bytes);
  }
  void admitTotal(double bytes) const;
  /// Counts a host tensor that was allocated elsewhere, for as long as the result lives.
  Tensor adopt(const Tensor& tensor);
  /// Between a tensor of strings' numbers and the strings themselves.
  Datum textOf(const Integers& shape, std::span<const std::string> strings);
  std::vector<std::string> stringsOf(const Datum& text) const;
  /// Forgets the strings of the last run.
  void beginRun();
  /// Frees the memory that is kept for reuse.
  void trim();

  /// With no defined contents. Memory is kept for reuse, since a GPU's is slow to allocate.
  Datum allocate(ElementType type, Integers shape, bool onDevice);
  /// The datum itself if it is there already, and else a copy.
  Tensor onHost(const Datum& datum) const;
  Datum onDevice(const Datum& datum);
  /// The only element of a tensor.
  int64_t integerOf(const Content& content) const;

  /// Copies `rows` runs of `bytes`, which start `toStride` and `fromStride` apart. The copies are
  /// done when `finish` returns.
  void copyRows(std::byte* to, int64_t toStride, const std::byte* from, int64_t fromStride,
                int64_t rows, int64_t bytes);
  void finish() { queue_->finish(); }

 private:
  std::shared_ptr<const Device> device_;
  std::unique_ptr<Queue> queue_;
  importers::StringTable strings_;
  std::multimap<int64_t, Memory> spare_;  ///< By size

  int64_t mostBytes_;
  int64_t heldBytes_ = 0;
  int64_t spareBytes_ = 0;
  int64_t textBytes_ = 0;
  int64_t lastText_ = 0;  ///< The highest number among the strings that are counted
};

}  // namespace smalti::internal::engine
