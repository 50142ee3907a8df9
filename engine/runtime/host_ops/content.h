#pragma once

// What slots hold during a run.

#include <variant>

#include "importers/files/context.h"
#include "importers/script/script.h"

namespace smalti::internal::engine {

using importers::Declaration;
using importers::Declarations;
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
const Sequence& sequenceOf(const Content& content);
Sequence& sequenceOf(Content& content);

/// A host tensor of one element.
Datum scalarOf(ElementType type, int64_t value);

}  // namespace smalti::internal::engine
