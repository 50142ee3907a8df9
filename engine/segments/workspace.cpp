#include "engine/segments/workspace.h"

#include <algorithm>
#include <bit>

#include "engine/support/text.h"

namespace smalti::engine {
namespace {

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

Workspace::Workspace(std::shared_ptr<const Device> device, const importers::StringTable& constants)
    : device_(std::move(device)), queue_(device_->createQueue()), strings_(&constants) {}

Datum Workspace::allocate(ElementType type, Integers shape, bool onDevice) {
  if (!onDevice && !device_->usesHostMemory()) return {Tensor(type, std::move(shape))};
  const int64_t needed = std::max(Tensor(type, shape, nullptr).bytes(), memoryAlignment);
  const auto bytes = static_cast<int64_t>(std::bit_ceil<uint64_t>(needed));
  auto spare = spare_.find(bytes);
  if (spare == spare_.end())
    spare = spare_.emplace(bytes, device_->allocate(bytes, MemoryKind::Device));
  const Memory memory = spare_.extract(spare).mapped();
  const Memory lent(memory.get(), [=, this](std::byte*) { spare_.emplace(bytes, memory); });
  return {{type, std::move(shape), lent}, !device_->usesHostMemory()};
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

}  // namespace smalti::engine
