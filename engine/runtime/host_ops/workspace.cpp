#include "engine/runtime/host_ops/workspace.h"

#include <algorithm>
#include <bit>

#include "engine/support/text.h"
#include "ops/types/checked_bytes.h"

namespace smalti::internal::engine {
namespace {

// What the host spends on each beyond its bytes: alignment, shared pointers and a table's entry. A
// loop may keep millions of small ones.
constexpr int64_t tensorOverhead = 192;
constexpr int64_t stringOverhead = 96;

/// For the counters and sizes that pass between the host and a GPU.
constexpr int64_t stagingBytes = 256 << 10;

}  // namespace

Workspace::Workspace(Flights& flights, const importers::StringTable& constants, int64_t mostBytes)
    : flights_(flights), strings_(&constants), mostBytes_(mostBytes) {}

void Workspace::forgetStrings() {
  strings_.clear();
  textBytes_ = lastText_ = 0;
}

void Workspace::trim() {
  if (!spare_.empty()) flights_.queue().finish();
  spare_.clear();
  spareBytes_ = 0;
  recycler_.clear();
}

void Workspace::release() {
  trim();
  staging_ = nullptr;
  stagedBytes_ = 0;
}

Tensor Workspace::adopt(const Tensor& tensor) {
  if (!isLimited()) return tensor;
  const int64_t cost = tensor.bytes() + tensorOverhead;
  admit(static_cast<double>(cost));
  heldBytes_ += cost;
  const Memory lent(tensor.data(), [this, tensor, cost](std::byte*) { heldBytes_ -= cost; });
  return {tensor.type(), tensor.shape(), lent};
}

Datum Workspace::allocate(ElementType type, std::span<const int64_t> shape) {
  const int64_t needed = std::max(checkedBytes(type, shape), memoryAlignment);
  const int64_t cost = needed + tensorOverhead;
  admit(static_cast<double>(cost));
  const auto bytes = static_cast<int64_t>(std::bit_ceil<uint64_t>(needed));
  Memory memory;
  if (auto spare = spare_.extract(bytes)) {
    memory = std::move(spare.mapped());
    spareBytes_ -= bytes + tensorOverhead;
  } else {
    if (heldBytes_ + spareBytes_ > mostBytes_ - cost) trim();
    memory = device().allocate(bytes, MemoryKind::Device);
  }
  heldBytes_ += cost;
  const auto keep = [this, memory, bytes, cost](std::byte*) {
    heldBytes_ -= cost;
    spareBytes_ += bytes + tensorOverhead;
    spare_.emplace(bytes, memory);
  };
  return {{type, shape, {memory.get(), keep, Recycled<std::byte>()}}, !device().usesHostMemory()};
}

Datum Workspace::textOf(const Integers& shape, std::span<const std::string> strings) {
  const Tensor numbers = importers::numberStrings(shape, strings, strings_);
  for (const int64_t number : numbers.as<int64_t>()) {
    if (number <= lastText_) continue;  // The table numbers new strings in order
    lastText_ = number;
    textBytes_ += std::ssize(strings_[number]) + stringOverhead;
  }
  admit(0);
  return {numbers};
}

std::vector<std::string> Workspace::stringsOf(const Datum& text) {
  const Tensor numbers = onHost(text);
  if (isLimited() && numbers.type() == ElementType::Int64) {
    double bytes = 0;
    for (const int64_t number : numbers.as<int64_t>())
      bytes += static_cast<double>(sizeof(std::string) + strings_[number].size());
    admit(bytes);
  }
  return importers::stringsOf(numbers, strings_);
}

std::byte* Workspace::stage(int64_t bytes) {
  if (bytes > stagingBytes) return nullptr;
  if (!staging_) staging_ = device().allocate(stagingBytes, MemoryKind::Pinned);
  if (stagedBytes_ + bytes > stagingBytes) {
    flights_.settle();
    stagedBytes_ = 0;
  }
  constexpr int64_t line = 64;
  return staging_.get() +
         std::exchange(stagedBytes_, (stagedBytes_ + bytes + line - 1) / line * line);
}

SlotTensor Workspace::onHost(const Datum& datum) {
  if (!datum.onDevice) return datum.tensor;
  SlotTensor copy(datum.tensor.type(), datum.tensor.shape());
  std::byte* staged = stage(copy.bytes());
  if (staged != nullptr) flights_.queue().copy(staged, datum.tensor.data(), copy.bytes());
  flights_.settle();
  stagedBytes_ = 0;
  if (staged != nullptr) {
    std::copy_n(staged, copy.bytes(), copy.data());
  } else {
    device().copy(copy.data(), datum.tensor.data(), copy.bytes());
  }
  return copy;
}

void Workspace::copy(std::byte* to, const Datum& from) {
  const SlotTensor& tensor = from.tensor;
  if (from.onDevice || device().usesHostMemory()) {
    flights_.queue().copy(to, tensor.data(), tensor.bytes());
  } else if (std::byte* staged = stage(tensor.bytes())) {
    std::copy_n(tensor.data(), tensor.bytes(), staged);
    flights_.queue().copy(to, staged, tensor.bytes());
  } else {
    flights_.settle();
    device().copy(to, tensor.data(), tensor.bytes());
  }
}

Datum Workspace::onDevice(const Datum& datum) {
  const bool isThere = datum.onDevice || device().usesHostMemory();
  if (isThere && suitsKernels(datum.tensor.data())) return datum;
  Datum moved = allocate(datum.tensor.type(), datum.tensor.shape());
  moved.provenance = datum.provenance;
  copy(moved.tensor.data(), datum);
  return moved;
}

int64_t Workspace::integerOf(const Content& content) {
  const Datum& datum = datumOf(content);
  if (datum.tensor.elements() != 1 || isFloat(datum.tensor.type())) {
    invalidInput("one integer or condition is needed, and {}{} is given",
                 nameOf(datum.tensor.type()), listOf(datum.tensor.shape()));
  }
  return onHost(datum).element(0).integerAt(0);
}

void Workspace::copyRows(std::byte* to, int64_t toStride, const std::byte* from, int64_t fromStride,
                         int64_t rows, int64_t bytes) {
  for (int64_t row = 0; row < rows && bytes > 0; ++row)
    flights_.queue().copy(to + row * toStride, from + row * fromStride, bytes);
}

}  // namespace smalti::internal::engine
