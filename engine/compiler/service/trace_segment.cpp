#include "engine/compiler/service/trace_segment.h"

#include <algorithm>

#include "importers/onnx/control_flow/tracer.h"
#include "ops/library/common/support.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// Integers that a later instruction will need are read early, if they are so few.
constexpr int64_t mostReadEarly = 16;
constexpr int64_t mostRead = 4096;

constexpr int mostMarks = 64;

void markAsCount(Provenance& provenance, int position) {
  if (position < mostMarks) provenance.counts |= uint64_t{1} << position;
}

bool isCount(const Provenance& provenance, int position) {
  return position < mostMarks && (provenance.counts >> position & 1) != 0;
}

/// Whether a number is zero when some count is.
bool followsCount(const Expr& number) {
  return number.bounds().low == 0 && !importers::countsIn(number).empty();
}

/// What a segment is to assume about a slot. It makes the symbols that the assumption has.
using Describe = std::function<Assumption(SlotId slot, bool byValue)>;

/// The slots as they were in the run that made a segment, as far as its trace read them.
class Examples final : public Operands {
 public:
  explicit Examples(const Segment& segment) {
    for (const Assumption& it : segment.operands) {
      if (it.byValue || !slots_.contains(it.slot)) slots_[it.slot] = {exampleOf(it), it.format};
    }
  }

  std::optional<TensorView> viewOf(SlotId slot) const override {
    return engine::viewOf(slots_.at(slot).first);
  }
  SlotTensor elementsOf(SlotId slot) override { return slots_.at(slot).first; }
  Provenance provenanceOf(SlotId slot) const override { return {.format = slots_.at(slot).second}; }

 private:
  std::map<SlotId, std::pair<Tensor, const SmallFormat*>> slots_;
};

class SegmentTracer final : public importers::Tracer {
 public:
  SegmentTracer(const Script& script, GraphBuilder& builder, int start, Operands& given,
                Describe describe, const SymbolValues& symbols)
      : Tracer(script, script.instructions, builder, start),
        given_(given),
        describe_(std::move(describe)),
        symbols_(symbols) {}

  Segment run(const Declarations& outputs) {
    while (step()) {
    }
    const bool isLast = next_ == std::ssize(code_);
    segment_.next = next_;
    segment_.givesOutputs = isLast && computesAll(outputs);
    if (segment_.givesOutputs) {
      for (size_t k = 0; k < outputs.size(); ++k)
        builder_.output(outputs[k].name, arrayOf(script_.outputs[k]));
    } else {
      addResults();
    }
    for (const std::string& name : unbound_) {
      builder_.input(name, Bool, {symbolNamed(name), 0});
      segment_.inputs.push_back(noSlot);
    }
    segment_.source = builder_.finish();
    segment_.requirements = segment_.source.requirements;
    // What a later segment does with a result is not known yet, so it may decide something.
    for (const Port& port : segment_.source.outputs)
      segment_.source[port.value].numerics.exact = !isLast;
    verify(segment_.source);
    return std::move(segment_);
  }

 private:
  Array operand(SlotId source, SlotId slot, bool byValue) override {
    const Provenance provenance = given_.provenanceOf(source);
    const TensorView view = *given_.viewOf(source);
    const int64_t count = view.bytes() / bytesOf(view.type);
    const bool isFew = view.type == Bool
                           ? count == 1
                           : (view.type == Int32 || view.type == Int64) && count <= mostReadEarly;
    byValue |= script_.slots[slot].holdsSizes && isFew && view.shape.size() <= 1;
    if (byValue && count > mostRead)
      unsupported("at most {} elements can decide a shape, not {}", mostRead, count);
    Array& array = operands_[{source, byValue}];
    if (array) return array;

    Assumption& described = segment_.operands.emplace_back(describe_(source, byValue));
    described.format = provenance.format;
    const Shape shape = part(described.pattern, 0, described.rank);
    const Exprs elements = part(described.pattern, described.rank);
    if (!byValue) {
      array = builder_.input(fmt::format("slot {}", source), described.type, shape);
      segment_.inputs.push_back(source);
    } else if (staticSizes(elements)) {
      array = builder_.constant(lastingCopyOf(given_, source));
    } else {
      array = withSymbols(given_.elementsOf(source), shape, elements);
    }
    array.format = provenance.format;
    return array;
  }

  Array withSymbols(const Tensor& tensor, const Shape& shape, Exprs elements) {
    for (int64_t i = 0; i < std::ssize(elements); ++i) {
      for (const Expr& size : collect(elements[i], Op::Symbol)) unbound_.insert(size.name());
      if (elements[i].integer() && isFloat(tensor.type())) elements[i] = tensor.realAt(i);
    }
    return builder_.literal(tensor.type(), shape, elements);
  }

  bool isKnown(SlotId slot) override {
    if (script_.isConstant(slot) || itemOf(slot).source != noSlot) return true;
    const Array array = arrayOf(slot);
    if (!isFloat(array.type)) return elementsOf(array).has_value();
    const Definition& definition = builder_.graph()[array.id].definition;
    const bool isFormula =
        std::holds_alternative<Map>(definition) && operandsOf(definition).empty();
    return isFormula || builder_.constantOf(array);
  }

  /// A condition on sizes is decided as in this run, and becomes a requirement.
  std::optional<bool> decide(const Array& array) override {
    const auto condition = elementsOf(array);
    if (!condition || condition->size() != 1) return std::nullopt;
    const Expr isFalse = equal(condition->front(), 0);
    const bool holds = evaluate(isFalse, symbols_) == 0;
    builder_.require(holds ? !isFalse : isFalse, "the other branch is taken");
    return holds;
  }

  Expr symbolNamed(const std::string& name) const {
    for (const Assumption& operand : segment_.operands) {
      for (const Expr& size : nodesOf(operand.pattern, Op::Symbol)) {
        if (size.name() == name) return size;
      }
    }
    internalError("no operand has the symbol {}", name);
  }

  /// Whether each output is an array of its declared type, and one at least needs a kernel.
  bool computesAll(const Declarations& outputs) {
    bool needsKernel = false;
    for (size_t k = 0; k < outputs.size(); ++k) {
      const auto found = items_.find(script_.outputs[k]);
      if (!outputs[k].isPlain() || found == items_.end()) return false;
      const Item& item = found->second;
      if (item.isSequence || item.arrays.empty() || item.arrays[0].type != outputs[k].type)
        return false;
      needsKernel |= !hostsPieceOf(item.arrays[0]);
    }
    return needsKernel;
  }

  void addResults() {
    for (const auto& [slot, item] : items_) {
      if (!script_.slots[slot].isLiveAt(next_)) continue;
      Result& result = segment_.results.emplace_back(Result{slot, item.source, item.isSequence});
      for (const Array& array : item.arrays) result.pieces.push_back(pieceOf(array));
      if (!result.pieces.empty() && next_ < std::ssize(code_) &&
          importers::slotOfCount(code_[next_]) == slot)
        markAsCount(result.pieces[0].provenance, 0);
    }
    for (const SlotId slot : touched_) {
      if (!script_.slots[slot].isLiveAt(next_)) segment_.consumed.push_back(slot);
    }
  }

  /// A bit for each element of a small array, unless it is a constant behind a few views.
  uint64_t varyingElements(const Array& array, int64_t count) const {
    constexpr int mostViews = 8;
    const Graph& graph = builder_.graph();
    const auto lookThrough = [&](const Expr& node) {
      if (node.op() != Op::Load || !isTrue(node.mask())) return node;
      const Value& value = graph[node.id()];
      if (std::holds_alternative<Map>(value.definition)) return inlineLoad(graph, node);
      return builder_.at({nullptr, node.id(), value.type, value.shape}, indicesOf(node));
    };
    uint64_t varying = 0;
    for (int64_t i = 0; i < count; ++i) {
      Expr element = array(unflatten(i, array.shape));
      for (int view = 0; view < mostViews; ++view) element = rewrite(element, lookThrough);
      if (element.op() != Op::Constant) varying |= uint64_t{1} << i;
    }
    return varying;
  }

  /// Nothing unless the host can make it without the graph.
  std::optional<Leftover> hostsPieceOf(const Array& array) {
    if (const auto* constant = std::get_if<Constant>(&builder_.graph()[array.id].definition))
      return Leftover{.constant = constant->tensor};
    const int64_t count = product(array.shape).integer().value_or(INT64_MAX);
    const auto elements =
        count > 0 && count <= GraphBuilder::symbolicLimit ? elementsOf(array) : std::nullopt;
    return elements ? std::optional(Leftover{.elements = *elements}) : std::nullopt;
  }

  Leftover pieceOf(const Array& array) {
    const std::optional<Leftover> known = hostsPieceOf(array);
    Leftover piece = known.value_or(Leftover());
    if (!known) {
      const auto [entry, isNew] = outputs_.emplace(array.id, outputs_.size());
      if (isNew) builder_.output(fmt::format("result {}", entry->second), array);
      piece.output = entry->second;
    }
    piece.type = array.type;
    piece.shape = array.shape;
    const int64_t count = product(array.shape).integer().value_or(INT64_MAX);
    const bool isSmall = count <= GraphBuilder::symbolicLimit;
    piece.provenance = {0, isSmall ? varyingElements(array, count) : ~uint64_t{0}, array.format};
    for (int k = 0; k < array.rank(); ++k)
      piece.provenance.varyingSizes |= uint64_t{!array.shape[k].integer()} << k;
    const Exprs numbers = join(array.shape, piece.elements);
    for (int k = 0; k < std::ssize(numbers); ++k) {
      if (followsCount(numbers[k])) markAsCount(piece.provenance, k);
    }
    return piece;
  }

  Operands& given_;
  Describe describe_;
  const SymbolValues& symbols_;
  Segment segment_;
  std::map<std::pair<SlotId, bool>, Array> operands_;  ///< As data, and by value
  std::set<std::string> unbound_;                      ///< The symbols among elements
  std::map<ValueId, int> outputs_;
};

}  // namespace

void Experience::beginAttempt(Generality generality) {
  generality_ = generality;
  symbols_.clear();
  values_.clear();
}

Assumption Experience::describe(Operands& operands, SlotId slot, bool byValue) {
  const Provenance provenance = operands.provenanceOf(slot);
  const TensorView view = *operands.viewOf(slot);
  const ElementType type = view.type;
  Assumption operand{slot, type, static_cast<int>(view.shape.size()), byValue};
  spell(operands, slot, byValue, operand.example);
  const int64_t elements = std::ssize(operand.example) - operand.rank;
  const bool isWidest = generality_ == Generality::Widest;
  const bool holdsSizes = elements <= GraphBuilder::symbolicLimit &&
                          (type == Int32 || type == Int64 || (type == Float32 && isWidest));
  for (int i = 0; i < std::ssize(operand.example); ++i) {
    const int64_t number = operand.example[i];
    const bool isElement = i >= operand.rank;
    const bool mayBeSymbol =
        generality_ != Generality::Exact &&
        (isElement ? holdsSizes && number > -largestSize && number < largestSize : !byValue);
    Expr& term = operand.pattern.emplace_back(number);
    if (!mayBeSymbol) continue;

    Record& record = records_[{slot, operand.rank, i}];
    if (record.run != run_) {
      record = {number, record.history * 0x9e3779b97f4a7c15 + std::abs(number), run_,
                record.changed || (record.run != 0 && record.latest != number)};
    }
    const uint64_t hints = isElement ? provenance.varyingElements >> (i - operand.rank)
                                     : provenance.varyingSizes >> std::min(i, 63);
    // Zero and minus one have meanings of their own, and a size of one may broadcast.
    const bool varies = std::abs(number) > 1 ? record.changed || (hints & 1) != 0
                                             : number == 1 && record.changed && isWidest;
    const bool counts = isWidest && number >= 0 && isCount(provenance, i);
    if (!varies && !counts) continue;
    const Expr fresh =
        symbol(fmt::format("size{}", symbols_.size()), {counts ? 0 : 1, Bounds::unbounded});
    // A count that equals another size does so by chance.
    const uint64_t history = counts ? ~record.history : record.history;
    const Expr& size = symbols_.emplace(std::pair(history, std::abs(number)), fresh).first->second;
    values_[size.name()] = std::abs(number);
    term = number < 0 ? -size : size;
  }
  return operand;
}

Segment traceSegment(const Script& script, const Declarations& outputs, int start,
                     Operands& operands, Experience& experience) {
  GraphBuilder builder;
  const auto describe = [&](SlotId slot, bool byValue) {
    return experience.describe(operands, slot, byValue);
  };
  return SegmentTracer(script, builder, start, operands, describe, experience.symbols())
      .run(outputs);
}

Graph retraceSegment(const Script& script, const Declarations& outputs, int start,
                     const Segment& segment) {
  Examples operands(segment);
  SymbolValues symbols;
  SMALTI_CHECK(segment.admits(operands, symbols));
  const auto describe = [&, next = size_t{0}](SlotId slot, bool byValue) mutable {
    const Assumption& operand = segment.operands.at(next++);
    SMALTI_CHECK(operand.slot == slot && operand.byValue == byValue);
    return operand;
  };
  GraphBuilder builder;
  return SegmentTracer(script, builder, start, operands, describe, symbols).run(outputs).source;
}

Tensor lastingCopyOf(Operands& operands, SlotId slot) {
  const Tensor elements = operands.elementsOf(slot);
  Tensor copy(elements.type(), elements.shape());
  std::copy_n(elements.data(), copy.bytes(), copy.data());
  return copy;
}

Datum constantOf(const Script& script, SlotId slot) {
  GraphBuilder builder;
  const Array array = importers::Tracer(script, {}, builder).arrayOf(slot);
  const std::optional<Tensor> tensor = builder.constantOf(array);
  SMALTI_CHECK(tensor.has_value());
  return {*tensor, false, {0, 0, array.format}};
}

}  // namespace smalti::internal::engine
