#include "engine/compiler/service/trace.h"

#include <algorithm>
#include <set>

#include "engine/runtime/host_ops/host_steps.h"
#include "ops/library/common/support.h"

namespace smalti::internal::engine {
namespace {

using enum ElementType;

/// A loop is unrolled if it has so few trips, while all that one trace unrolls has so few
/// instructions.
constexpr int64_t mostUnrolledTrips = 8;
constexpr int64_t mostUnrolledInstructions = 1024;
/// Longer sequences are left to the host.
constexpr int64_t longestTracedSequence = 64;
/// Integers that a later instruction will need are read early, if they are so few.
constexpr int64_t mostReadEarly = 16;
constexpr int64_t mostRead = 4096;

Arrays build(const Instruction& instruction, GraphBuilder& builder, const Arrays& inputs) {
  builder.setOrigin(instruction.origin);
  return instruction.build(builder, inputs);
}

/// Makes a script's constants in one graph, each once.
class Constants {
 public:
  Constants(const Script& script, GraphBuilder& builder) : script_(script), builder_(builder) {}

  Array operator[](SlotId slot) {
    if (slot == noSlot) return {};
    if (!made_.contains(slot)) {
      const Instruction& instruction = script_.constants[script_.slots[slot].constant];
      Arrays inputs;
      for (const SlotId input : instruction.inputs) inputs.push_back((*this)[input]);
      Arrays outputs = build(instruction, builder_, inputs);
      outputs.resize(instruction.outputs.size());
      for (size_t k = 0; k < outputs.size(); ++k) made_[instruction.outputs[k]] = outputs[k];
    }
    return made_.at(slot);
  }

 private:
  const Script& script_;
  GraphBuilder& builder_;
  std::map<SlotId, Array> made_;
};

class Tracer {
 public:
  Tracer(const Script& script, const Contents& slots, const Workspace& workspace,
         Experience& experience)
      : script_(script), slots_(slots), workspace_(workspace), experience_(experience) {}

  Segment run(int start) {
    next_ = start;
    while (next_ < std::ssize(script_.instructions)) {
      const int position = next_++;
      if (follow(script_.instructions[position])) continue;
      next_ = position;
      break;
    }
    segment_.next = next_;
    for (const auto& [slot, item] : items_) {
      if (!script_.slots[slot].isLiveAt(next_)) continue;
      Result& result = segment_.results.emplace_back(Result{slot, item.source, item.isSequence});
      for (const Array& array : item.arrays) result.pieces.push_back(pieceOf(array));
    }
    for (const SlotId slot : touched_) {
      if (!script_.slots[slot].isLiveAt(next_)) segment_.consumed.push_back(slot);
    }
    for (const std::string& name : unbound_) {
      builder_.input(name, Bool, {symbol(name), 0});
      segment_.inputs.push_back(noSlot);
    }
    segment_.source = builder_.finish();
    // What a later segment does with a result is not known yet, so it may decide something.
    for (const Port& port : segment_.source.outputs)
      segment_.source[port.value].numerics.exact = next_ < std::ssize(script_.instructions);
    verify(segment_.source);
    return std::move(segment_);
  }

 private:
  /// What a slot holds: what `source` held before the trace, arrays of the graph, or nothing.
  struct Item {
    SlotId source = noSlot;
    Arrays arrays;
    bool isSequence = false;
  };

  Item itemOf(SlotId slot) {
    if (slot == noSlot) return {};
    if (const auto found = items_.find(slot); found != items_.end()) return found->second;
    if (script_.isConstant(slot)) return {noSlot, {constants_[slot]}};
    touched_.insert(slot);
    return {slot};
  }

  void set(SlotId slot, const Array& array) { items_[slot] = {noSlot, {array}}; }

  Array arrayOf(SlotId slot, bool byValue = false) {
    if (slot == noSlot) return {};
    const Item item = itemOf(slot);
    if (item.source != noSlot) return operand(item.source, byValue, script_.slots[slot].holdsSizes);
    if (item.isSequence || item.arrays.empty())
      datumOf(item.isSequence ? Content(Sequence()) : Content());  // Refuses it
    return item.arrays[0];
  }

  Array operand(SlotId source, bool byValue, bool holdsSizes) {
    const Datum& datum = datumOf(slots_[source]);
    const Tensor& tensor = datum.tensor;
    const bool isFew = tensor.type() == Bool ? tensor.elements() == 1
                                             : (tensor.type() == Int32 || tensor.type() == Int64) &&
                                                   tensor.elements() <= mostReadEarly;
    byValue |= holdsSizes && isFew && tensor.shape().size() <= 1;
    if (byValue && tensor.elements() > mostRead)
      unsupported("at most {} elements can decide a shape, not {}", mostRead, tensor.elements());
    Array& array = operands_[{source, byValue}];
    if (array) return array;

    const Assumption& described =
        segment_.operands.emplace_back(experience_.describe(source, datum, byValue, workspace_));
    const Shape shape = part(described.pattern, 0, described.rank);
    const Exprs elements = part(described.pattern, described.rank);
    if (!byValue) {
      array = builder_.input(fmt::format("slot {}", source), tensor.type(), shape);
      segment_.inputs.push_back(source);
    } else if (staticSizes(elements)) {
      const Tensor copy(tensor.type(), tensor.shape());  // It outlives the run
      workspace_.device().copy(copy.data(), tensor.data(), copy.bytes());
      array = builder_.constant(copy);
    } else {
      array = withSymbols(workspace_.onHost(datum), shape, elements);
    }
    array.format = datum.provenance.format;
    return array;
  }

  Array withSymbols(const Tensor& tensor, const Shape& shape, Exprs elements) {
    for (int64_t i = 0; i < std::ssize(elements); ++i) {
      for (const Expr& size : collect(elements[i], Op::Symbol)) unbound_.insert(size.name());
      if (elements[i].integer() && isFloat(tensor.type())) elements[i] = tensor.realAt(i);
    }
    return builder_.literal(tensor.type(), shape, elements);
  }

  /// The elements of an integer or Bool array, if they follow from the symbols.
  std::optional<Exprs> elementsOf(const Array& array) {
    try {
      if (!isFloat(array.type)) return builder_.sizesOf(array, "it");
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Unsupported) throw;
    }
    return std::nullopt;
  }

  bool isKnown(SlotId slot) {
    if (script_.isConstant(slot) || itemOf(slot).source != noSlot) return true;
    const Array array = arrayOf(slot);
    if (!isFloat(array.type)) return elementsOf(array).has_value();
    const Definition& definition = builder_.graph()[array.id].definition;
    const bool isFormula =
        std::holds_alternative<Map>(definition) && operandsOf(definition).empty();
    return isFormula || builder_.constantOf(array);
  }

  /// The one integer in a slot, if it is the same in every run that the segment will do.
  std::optional<int64_t> constantIn(SlotId slot) {
    const Item item = itemOf(slot);
    if (item.isSequence || item.arrays.empty()) return std::nullopt;
    const auto elements = elementsOf(item.arrays[0]);
    return elements && elements->size() == 1 ? elements->front().integer() : std::nullopt;
  }

  /// Does an instruction, or returns false if it is for the host.
  bool follow(const Instruction& instruction) {
    const std::vector<SlotId>& inputs = instruction.inputs;
    if (instruction.opcode == Opcode::Compute) return compute(instruction);
    return inContext(instruction.origin, [&] {
      switch (instruction.opcode) {
        case Opcode::Move: {
          std::vector<Item> moved;
          for (const SlotId input : inputs) moved.push_back(itemOf(input));
          for (size_t k = 0; k < moved.size(); ++k) items_[instruction.outputs[k]] = moved[k];
          return true;
        }
        case Opcode::Jump: next_ = instruction.target; return true;
        case Opcode::Branch: return branch(instruction);
        case Opcode::Test: return test(instruction);
        case Opcode::Repeat: {
          const auto counter = constantIn(inputs[0]);
          if (!counter) return false;
          set(inputs[0], builder_.literal(Int64, {}, {*counter + 1}));
          next_ = instruction.target;
          return true;
        }
        default: builder_.setOrigin(instruction.origin); return followSequence(instruction);
      }
    });
  }

  bool compute(const Instruction& instruction) {
    const std::vector<SlotId>& known = instruction.known;
    Arrays inputs;
    const bool isReady = inContext(instruction.origin, [&] {
      if (!std::all_of(known.begin(), known.end(), [&](SlotId slot) { return isKnown(slot); }))
        return false;
      for (const SlotId slot : instruction.inputs)
        inputs.push_back(arrayOf(slot, std::count(known.begin(), known.end(), slot) > 0));
      return true;
    });
    if (!isReady) return false;
    const Arrays outputs = build(instruction, builder_, inputs);
    for (size_t k = 0; k < std::min(outputs.size(), instruction.outputs.size()); ++k) {
      if (outputs[k]) set(instruction.outputs[k], outputs[k]);
    }
    return true;
  }

  /// A condition on sizes is decided as in this run, and becomes a requirement.
  bool branch(const Instruction& instruction) {
    const auto condition = elementsOf(arrayOf(instruction.inputs[0], true));
    if (!condition || condition->size() != 1) return false;
    const Expr isFalse = equal(condition->front(), 0);
    const bool jumps = evaluate(isFalse, experience_.symbols()) != 0;
    builder_.require(jumps ? isFalse : !isFalse, "the other branch is taken");
    if (jumps) next_ = instruction.target;
    return true;
  }

  bool test(const Instruction& instruction) {
    const std::vector<SlotId>& inputs = instruction.inputs;
    const auto counter = constantIn(inputs[0]), limit = constantIn(inputs[1]);
    const auto goesOn = inputs[2] == noSlot ? 1 : constantIn(inputs[2]);
    if (!counter || !limit || !goesOn) return false;
    if (*goesOn == 0 || *counter >= *limit) {
      next_ = instruction.target;
      return true;
    }
    if (*counter > 0) return true;
    if (*limit > mostUnrolledTrips) return false;
    unrolled_ += *limit * (instruction.target - next_);
    return unrolled_ <= mostUnrolledInstructions;
  }

  bool followSequence(const Instruction& instruction) {
    using enum Opcode;
    std::vector<SlotId> inputs = instruction.inputs;
    const Opcode opcode = instruction.opcode;
    const SlotId output = instruction.outputs[0];
    if (opcode == SequenceConstruct && std::ssize(inputs) <= longestTracedSequence) {
      Item sequence{.isSequence = true};
      for (const SlotId input : inputs) sequence.arrays.push_back(arrayOf(input));
      return setSequence(output, sequence.arrays);
    }
    inputs.resize(3, noSlot);
    if (opcode == Split) return splitUp(instruction, inputs);
    Item item = itemOf(inputs[0]);
    Arrays& arrays = item.arrays;
    const int64_t size = std::ssize(arrays);
    if (!item.isSequence) return false;
    if (opcode == SequenceLength && instruction.inputs.size() == 1) {
      set(output, builder_.literal(Int64, {}, {size}));
      return true;
    }
    if (opcode == Join && size > 0) {
      const int64_t axis = instruction.integer("axis");
      for (Array& array : arrays) {
        if (instruction.integer("new_axis") != 0) array = unsqueeze(array, {axis});
      }
      set(output, concat(arrays, axis));
      return true;
    }
    if (opcode != SequenceAt && opcode != SequenceErase && opcode != SequenceInsert) return false;
    const int64_t count = size + (opcode == SequenceInsert ? 1 : 0);
    const SlotId given = inputs[opcode == SequenceInsert ? 2 : 1];
    const auto position = given == noSlot ? count - 1 : constantIn(given);
    if (!position) return false;
    const auto place = arrays.begin() + placeOf(*position, size, count);
    if (opcode == SequenceAt) {
      set(output, *place);
      return true;
    }
    if (opcode == SequenceErase) arrays.erase(place);
    if (opcode == SequenceInsert) arrays.insert(place, arrayOf(inputs[1]));
    return setSequence(output, arrays);
  }

  /// What it refuses, the host reports.
  bool setSequence(SlotId slot, const Arrays& arrays) {
    const auto differs = [&](const Array& array) { return array.type != arrays[0].type; };
    if (std::ssize(arrays) > longestTracedSequence ||
        std::any_of(arrays.begin(), arrays.end(), differs))
      return false;
    items_[slot] = {noSlot, arrays, true};
    return true;
  }

  bool splitUp(const Instruction& instruction, const std::vector<SlotId>& inputs) {
    if (inputs[1] != noSlot && !script_.isConstant(inputs[1])) return false;
    const Array whole = arrayOf(inputs[0]);
    const int axis = checkedAxis(instruction.integer("axis"), whole.rank());
    if (!whole.shape[axis].integer()) return false;
    const auto given = inputs[1] == noSlot ? std::nullopt : builder_.constantOf(arrayOf(inputs[1]));
    const Integers sizes = partsOf(*whole.shape[axis].integer(), given);
    if (sizes.empty() || std::ssize(sizes) > longestTracedSequence) return false;
    Arrays parts = split(whole, axis, {sizes.begin(), sizes.end()});
    for (Array& piece : parts) {
      if (!given && instruction.integer("keepdims", 1) == 0) piece = squeeze(piece, Integers{axis});
    }
    return setSequence(instruction.outputs[0], parts);
  }

  /// A bit for each element of a small array, unless it is a constant behind a few views.
  uint64_t varyingElements(const Array& array, int64_t count) const {
    constexpr int mostViews = 8;
    const Graph& graph = builder_.graph();
    const auto lookThrough = [&](const Expr& node) {
      if (node.op() != Op::Load || !isTrue(node.mask())) return node;
      const Value& value = graph[node.id()];
      if (std::holds_alternative<Map>(value.definition)) return inlineLoad(graph, node);
      return builder_.at({nullptr, node.id(), value.type, value.shape},
                         {node.indices().begin(), node.indices().end()});
    };
    uint64_t varying = 0;
    for (int64_t i = 0; i < count; ++i) {
      Expr element = array(unflatten(i, array.shape));
      for (int view = 0; view < mostViews; ++view) element = rewrite(element, lookThrough);
      if (element.op() != Op::Constant) varying |= uint64_t{1} << i;
    }
    return varying;
  }

  Leftover pieceOf(const Array& array) {
    Leftover piece{.type = array.type, .shape = array.shape, .provenance = {0, 0, array.format}};
    for (int k = 0; k < array.rank(); ++k)
      piece.provenance.varyingSizes |= uint64_t{!array.shape[k].integer()} << k;
    const int64_t count = product(array.shape).integer().value_or(INT64_MAX);
    const bool isSmall = count <= GraphBuilder::symbolicLimit;
    piece.provenance.varyingElements = isSmall ? varyingElements(array, count) : ~uint64_t{0};
    if (const auto* constant = std::get_if<Constant>(&builder_.graph()[array.id].definition)) {
      piece.constant = constant->tensor;
    } else if (const auto elements = isSmall && count > 0 ? elementsOf(array) : std::nullopt) {
      piece.elements = *elements;
    } else {
      const auto [entry, isNew] = outputs_.emplace(array.id, outputs_.size());
      if (isNew) builder_.output(fmt::format("result {}", entry->second), array);
      piece.output = entry->second;
    }
    return piece;
  }

  const Script& script_;
  const Contents& slots_;
  const Workspace& workspace_;
  Experience& experience_;

  GraphBuilder builder_;
  Constants constants_{script_, builder_};
  Segment segment_;
  int next_ = 0;
  int64_t unrolled_ = 0;
  std::map<SlotId, Item> items_;                       ///< Of the slots that the trace has written
  std::set<SlotId> touched_;                           ///< Those whose old contents it has used
  std::map<std::pair<SlotId, bool>, Array> operands_;  ///< As data, and by value
  std::set<std::string> unbound_;                      ///< The symbols among elements
  std::map<ValueId, int> outputs_;
};

}  // namespace

Segment trace(const Script& script, int start, const Contents& slots, const Workspace& workspace,
              Experience& experience) {
  return Tracer(script, slots, workspace, experience).run(start);
}

Datum constantOf(const Script& script, SlotId slot) {
  GraphBuilder builder;
  const Array array = Constants(script, builder)[slot];
  const std::optional<Tensor> tensor = builder.constantOf(array);
  SMALTI_CHECK(tensor.has_value());
  return {*tensor, false, {0, 0, array.format}};
}

}  // namespace smalti::internal::engine
