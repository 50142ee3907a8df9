#include "engine/runtime/runner/slots.h"

#include <algorithm>

#include "engine/support/text.h"

namespace smalti::internal::engine {
namespace {

/// Tensors so small are likely to be read by the host, and are cheap to send again.
constexpr int64_t mostHostElements = GraphBuilder::symbolicLimit;

void checkShape(const Declaration& declared, std::span<const int64_t> shape) {
  const auto admits = [](const Expr& size, int64_t given) {
    const Bounds bounds = size.bounds();
    return bounds.high >= Bounds::unbounded || (given >= bounds.low && given <= bounds.high);
  };
  if (!declared.ranked || std::ranges::equal(declared.shape, shape, admits)) return;
  invalidInput("it has shape {}, but the model takes {}", listOf(shape), toString(declared.shape));
}

/// Only the sizes that the declaration leaves open may vary.
Provenance provenanceFrom(const Declaration& declared) {
  Provenance provenance{.format = declared.format};
  const size_t rank = declared.ranked ? declared.shape.size() : 0;
  for (size_t k = 0; k < std::min<size_t>(rank, GraphBuilder::rankLimit); ++k) {
    if (declared.shape[k].integer()) provenance.varyingSizes &= ~(uint64_t{1} << k);
  }
  return provenance;
}

}  // namespace

void checkKind(const Declaration& declared, const Content& content) {
  if (declared.optional && std::holds_alternative<std::monostate>(content)) return;
  const std::span<const Datum> data = declared.sequence
                                          ? std::span<const Datum>(sequenceOf(content))
                                          : std::span(&datumOf(content), 1);
  for (const Datum& datum : data) {
    if (datum.tensor.type() != declared.type) {
      invalidInput("it is {}, and the model's is {}", nameOf(datum.tensor.type()),
                   nameOf(declared.type));
    }
  }
}

Slots::Slots(const ModelCode& model, Flights& flights, Workspace& workspace)
    : model_(model),
      outline_(model.outline()),
      flights_(flights),
      workspace_(workspace),
      places_(outline_.inputs.size()) {}

void Slots::begin(TensorViews inputs, const Contents& others) {
  clear();
  inputs_ = inputs;
  hasPlaces_ = false;
  if (outline_.script->isOneGraph) return;  // The guard of its segment asks at least as much
  auto other = others.begin();
  for (SlotId slot = 0; slot < std::ssize(inputs); ++slot) {
    const Declaration& declared = outline_.inputs[slot];
    atPort("input", declared, [&] {
      if (!declared.isTensor()) {
        SMALTI_CHECK(other != others.end());
        Content content = *other++;
        checkKind(declared, content);
        if (auto* datum = std::get_if<Datum>(&content))
          datum->provenance = provenanceFrom(declared);
        write(slot, std::move(content));
      }
      if (const std::optional<TensorView> view = viewOf(slot)) checkShape(declared, view->shape);
    });
  }
}

bool Slots::isSettled(const TensorView& input) const {
  const Device& device = flights_.device();
  return device.usesHostMemory() || !(input.onDevice || input.pinned || device.reachesHostMemory());
}

Provenance Slots::provenanceOf(SlotId slot) const {
  if (isCallers(slot)) return provenanceFrom(outline_.inputs[slot]);
  return contents_.empty() ? datumOf({}).provenance : datumOf(contents_[slot]).provenance;
}

SlotTensor Slots::elementsOf(SlotId slot) {
  if (isCallers(slot)) {
    const TensorView& input = inputs_[slot];
    if (isSettled(input)) return SlotTensor(input);
    if (!input.onDevice) flights_.settle();
    SlotTensor copy = workspace_.onHost({SlotTensor(input), input.onDevice});
    if (!outline_.script->isOneGraph && copy.elements() <= mostHostElements)
      write(slot, Datum{copy, false, provenanceOf(slot)});
    return copy;
  }
  const Datum& datum = datumOf(read(slot));
  SlotTensor elements = workspace_.onHost(datum);
  if (datum.onDevice && elements.elements() <= mostHostElements)
    write(slot, Datum{elements, false, datum.provenance});
  return elements;
}

int64_t Slots::integerOf(SlotId slot) {
  if (const auto view = slot == noSlot ? std::nullopt : viewOf(slot);
      view && (view->onDevice || isCallers(slot)))
    return workspace_.integerOf(Datum{elementsOf(slot)});
  return workspace_.integerOf(read(slot));
}

std::byte* Slots::placeOfInput(SlotId slot) {
  if (!std::exchange(hasPlaces_, true)) flights_.lane().bringIn(inputs_, places_);
  return places_[slot];
}

std::byte* Slots::placeOf(SlotId slot, Sequence& held) {
  if (isCallers(slot)) return placeOfInput(slot);
  Datum& datum = std::get<Datum>(contents_[slot]);
  // A large one moves once, however many trips of a loop read it.
  Datum& moved = datum.tensor.elements() > mostHostElements ? datum : held.emplace_back();
  moved = workspace_.onDevice(datum);
  return moved.tensor.data();
}

const Content& Slots::read(SlotId slot) {
  static const Content nothing;
  if (slot == noSlot) return nothing;
  if (outline_.script->isConstant(slot)) return model_.constant(slot);
  if (isCallers(slot)) {
    TensorView input = inputs_[slot];
    // Strings are read by the host, whatever their size.
    const bool isForHost = input.bytes() <= mostHostElements * bytesOf(input.type) ||
                           outline_.inputs[slot].text || flights_.device().usesHostMemory();
    input.onDevice = !(isForHost && isSettled(input));
    if (input.onDevice) input.data = placeOfInput(slot);
    write(slot, Datum{SlotTensor(input), input.onDevice, provenanceOf(slot)});
  }
  return contents_.empty() ? nothing : contents_[slot];
}

Content Slots::take(SlotId slot) {
  read(slot);
  return contents_.empty() ? Content() : std::exchange(contents_[slot], {});
}

void Slots::write(SlotId slot, Content content) {
  contents_.resize(outline_.script->slots.size());
  contents_[slot] = std::move(content);
}

}  // namespace smalti::internal::engine
