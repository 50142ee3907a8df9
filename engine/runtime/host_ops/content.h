#pragma once

// What slots hold during a run.

#include <variant>

#include "engine/runtime/host_ops/slot_tensor.h"
#include "importers/script/script.h"
#include "ops/support/error.h"

namespace smalti::internal::engine {

using importers::Declaration;
using importers::Declarations;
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
  /// A bit for each of its sizes, and then of its first elements, that follows from a count such as
  /// NonZero's. Those are as likely to be 0 or 1 as anything else.
  uint64_t counts = 0;
};

/// A tensor that is never written again.
struct Datum {
  SlotTensor tensor;  ///< Its data may be a device's
  bool onDevice = false;
  Provenance provenance;
};

using Sequence = RecycledList<Datum>;
using Content = std::variant<std::monostate, Datum, Sequence>;
using Contents = RecycledList<Content>;

/// Throws an InvalidInput error for any other kind of content than the one that is `wanted`.
template <class Kind>
auto& checkedGet(auto& content, std::string_view wanted) {
  if (auto* found = std::get_if<Kind>(&content)) return *found;
  constexpr std::string_view kinds[] = {"an empty optional", "a tensor", "a sequence"};
  invalidInput("{} is needed, and {} is given", wanted, kinds[content.index()]);
}
inline const Datum& datumOf(const Content& content) {
  return checkedGet<Datum>(content, "a tensor");
}
auto& sequenceOf(auto& content) { return checkedGet<Sequence>(content, "a sequence"); }

/// A host tensor of one element.
inline Datum scalarOf(ElementType type, int64_t value) {
  Datum scalar{SlotTensor(type, {})};
  scalar.tensor.element(0).set(0, static_cast<double>(value));
  return scalar;
}

}  // namespace smalti::internal::engine
