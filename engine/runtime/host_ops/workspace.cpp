#include "engine/runtime/host_ops/workspace.h"

#include <algorithm>
#include <bit>

#include "engine/support/text.h"

namespace smalti::internal::engine {
namespace {

// What the host spends on each beyond its bytes: alignment, shared pointers and a table's entry. A
// loop may keep millions of small ones.
constexpr int64_t tensorOverhead = 192;
constexpr int64_t stringOverhead = 96;

[[noreturn]] void refuse(std::string_view wanted, const Content& content) {
  constexpr std::string_view kinds[] = {"an empty optional", "a tensor", "a sequence"};
  invalidInput("{} is needed, and {} is given", wanted, kinds[content.index()]);
}

}  // namespace

const Datum& datumOf(const Content& content) {
  if (!std::holds_alternative<Datum>(content)) refuse("a tensor", content);
  return std::get<Datum>(content);
}

Sequence& sequenceOf(Content& content) {
  if (!std::holds_alternative<Sequence>(content)) refuse("a sequence", content);
  return std::get<Sequence>(content);
}

Datum scalarOf(ElementType type, int64_t value) {
  Datum scalar{Tensor(type, {})};
  scalar.tensor.set(0, static_cast<double>(value));
  return scalar;
}

Workspace::Workspace(std::shared_ptr<const Device> device, const importers::StringTable& constants,
                     int64_t mostBytes)
    : device_(std::move(device)),
      queue_(device_->createQueue()),
      strings_(&constants),
      mostBytes_(mostBytes) {}

void Workspace::admitTotal(double bytes) const {
  if (!isLimited() || bytes <= static_cast<double>(mostBytes_)) return;
  invalidInput("these inputs need at least {:.0f} bytes of memory, and a run's limit is {}", bytes,
               mostBytes_);
}

void Workspace::beginRun() {
  strings_.clear();
  textBytes_ = lastText_ = 0;
}

void Workspace::trim() {
  spare_.clear();
  spareBytes_ = 0;
}

Tensor Workspace::adopt(const Tensor& tensor) {
  if (!isLimited()) return tensor;
  const int64_t cost = tensor.bytes() + tensorOverhead;
  admit(static_cast<double>(cost));
  heldBytes_ += cost;
  const Memory lent(tensor.data(), [this, tensor, cost](std::byte*) { heldBytes_ -= cost; });
  return {tensor.type(), tensor.shape(), lent};
}

Datum Workspace::allocate(ElementType type, Integers shape, bool onDevice) {
  if (!onDevice && !device_->usesHostMemory()) return {adopt(Tensor(type, std::move(shape)))};
  const int64_t needed = std::max(Tensor(type, shape, nullptr).bytes(), memoryAlignment);
  const int64_t cost = needed + tensorOverhead;
  admit(static_cast<double>(cost));
  const auto bytes = static_cast<int64_t>(std::bit_ceil<uint64_t>(needed));
  Memory memory;
  if (auto spare = spare_.extract(bytes)) {
    memory = std::move(spare.mapped());
    spareBytes_ -= bytes + tensorOverhead;
  } else {
    if (heldBytes_ + spareBytes_ > mostBytes_ - cost) trim();
    memory = device_->allocate(bytes, MemoryKind::Device);
  }
  heldBytes_ += cost;
  const Memory lent(memory.get(), [this, memory, bytes, cost](std::byte*) {
    heldBytes_ -= cost;
    spareBytes_ += bytes + tensorOverhead;
    spare_.emplace(bytes, memory);
  });
  return {{type, std::move(shape), lent}, !device_->usesHostMemory()};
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

std::vector<std::string> Workspace::stringsOf(const Datum& text) const {
  const Tensor numbers = onHost(text);
  if (isLimited() && numbers.type() == ElementType::Int64) {
    double bytes = 0;
    for (const int64_t number : numbers.as<int64_t>())
      bytes += static_cast<double>(sizeof(std::string) + strings_[number].size());
    admit(bytes);
  }
  return importers::stringsOf(numbers, strings_);
}

Tensor Workspace::onHost(const Datum& datum) const {
  if (!datum.onDevice) return datum.tensor;
  Tensor copy(datum.tensor.type(), datum.tensor.shape());
  device_->copy(copy.data(), datum.tensor.data(), copy.bytes());
  return copy;
}

Datum Workspace::onDevice(const Datum& datum) {
  if (datum.onDevice || device_->usesHostMemory()) return datum;
  Datum copy = allocate(datum.tensor.type(), datum.tensor.shape(), true);
  copy.provenance = datum.provenance;
  device_->copy(copy.tensor.data(), datum.tensor.data(), copy.tensor.bytes());
  return copy;
}

int64_t Workspace::integerOf(const Content& content) const {
  const Datum& datum = datumOf(content);
  if (datum.tensor.elements() != 1 || isFloat(datum.tensor.type())) {
    invalidInput("one integer or condition is needed, and {}{} is given",
                 nameOf(datum.tensor.type()), listOf(datum.tensor.shape()));
  }
  return onHost(datum).integerAt(0);
}

void Workspace::copyRows(std::byte* to, int64_t toStride, const std::byte* from, int64_t fromStride,
                         int64_t rows, int64_t bytes) {
  for (int64_t row = 0; row < rows && bytes > 0; ++row)
    queue_->copy(to + row * toStride, from + row * fromStride, bytes);
}

}  // namespace smalti::internal::engine
