// If, Loop, Scan, SequenceMap and LinearAttention, as jumps. script.h opens with an example.

#include <onnx/defs/schema.h>

#include <algorithm>

#include "importers/onnx/control_flow/script_writer.h"
#include "ops/library/common/support.h"

namespace smalti::internal::importers {
namespace {

Slots joined(Slots first, std::span<const SlotId> second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Zero for each of `count` tensors unless the attribute is there.
Integers oneEach(const Call& call, std::string_view attribute, int64_t count) {
  Integers values = call.instruction(Opcode::Compute)[attribute].integers;
  if (values.empty()) values.resize(count);
  if (std::ssize(values) != count)
    invalidInput("{} has {} entries for {} tensors", attribute, values.size(), count);
  return values;
}

/// What the graph round a node says about one of its outputs, if that includes a type.
const onnx::ValueInfoProto* infoOf(const Call& call, int output) {
  const onnx::GraphProto* graph = call.frame.graph;
  if (graph == nullptr || output >= call.node.output_size()) return nullptr;
  for (const auto* infos : {&graph->output(), &graph->value_info()}) {
    for (const auto& info : *infos) {
      if (info.name() == call.node.output(output) && info.type().tensor_type().elem_type() != 0)
        return &info;
    }
  }
  return nullptr;
}

/// Of the first six of `inputs`, which are the node's.
LinearAttention linearAttentionOf(const Instruction& call, const Arrays& inputs) {
  const std::vector<double>& scale = call["scale"].reals;
  return {inputs[0],
          inputs[1],
          inputs[2],
          inputs[4],
          inputs[5],
          call.integer("q_num_heads"),
          call.integer("kv_num_heads"),
          scale.empty() || scale[0] == 0 ? std::nullopt : std::optional(scale[0])};
}

void checkUpdateRule(const Call& call) {
  const std::string rule = call.attributes.contains("update_rule")
                               ? call.attributes.at("update_rule")->s()
                               : "gated_delta";
  const bool decays = rule == "gated" || rule == "gated_delta",
             corrects = rule == "delta" || rule == "gated_delta";
  if (!decays && !corrects && rule != "linear") invalidInput("update_rule cannot be \"{}\"", rule);
  if (decays != (call[4] != noSlot))
    invalidInput("update_rule \"{}\" {} decay", rule, decays ? "needs" : "takes no");
  if (corrects != (call[5] != noSlot))
    invalidInput("update_rule \"{}\" {} beta", rule, corrects ? "needs" : "takes no");
}

}  // namespace

/// Sizes or constants may rule a branch out, so what is wrong with it is an error only in a graph
/// that takes it.
Slots ScriptWriter::writeBranch(const Call& call, const std::string& attribute) {
  const int start = here();
  try {
    Slots results = writeSubgraph(call, attribute, {});
    if (std::ssize(results) != call.node.output_size()) {
      invalidInput("a branch has {} outputs, and the node {}", results.size(),
                   call.node.output_size());
    }
    return results;
  } catch (const Error& error) {
    if (isBeyondGraphs_ || nodes_ > nodeLimit) throw;
    if (!badBranch_) badBranch_.emplace(error.kind(), call.context() + error.what());
    script_.instructions.resize(start);
    within_ = call.frame.within;
    Instruction refusal{Opcode::Compute, {}, {}, describe(call.node)};
    refusal.build = [error](GraphBuilder&, const Arrays&) -> Arrays { throw Error(error); };
    return emit(std::move(refusal), std::vector<bool>(call.node.output_size()));
  }
}

Slots ScriptWriter::writeIf(const Call& call) {
  const int branch = append({Opcode::Branch, call.inputs, {}, describe(call.node)});
  Slots outputs;
  const auto take = [&](const Slots& results) {
    for (size_t k = 0; k < results.size(); ++k) {
      if (k == outputs.size()) outputs.push_back(newSlot(isText(results[k])));
      if (isText(outputs[k]) != isText(results[k])) invalidInput("only one branch gives strings");
    }
    append({Opcode::Move, results, outputs});
  };
  take(writeBranch(call, "then_branch"));
  const int jump = append({Opcode::Jump});
  script_.instructions[branch].target = here();
  take(writeBranch(call, "else_branch"));
  script_.instructions[jump].target = here();
  return outputs;
}

Slots ScriptWriter::writeRepetition(const Call& call, const Repetition& repetition) {
  const std::string origin = describe(call.node);
  const SlotId zero = scalar(ElementType::Int64, 0);
  const bool hasCondition = repetition.condition != noSlot;
  const Slots initial =
      joined(hasCondition ? Slots{repetition.condition} : Slots{}, repetition.initial);
  const SlotId counter = emit({Opcode::Move, {zero}}, {false})[0];
  Slots state, collected;
  for (const SlotId slot : initial) state.push_back(newSlot(isText(slot)));
  append({Opcode::Move, initial, state});
  for (size_t k = 0; k < repetition.reversed.size(); ++k)
    collected.push_back(emit({Opcode::SequenceConstruct}, {false})[0]);
  const SlotId condition = hasCondition ? state[0] : noSlot;
  const Slots carried(state.begin() + (hasCondition ? 1 : 0), state.end());

  const int test = append({Opcode::Test, {counter, repetition.limit, condition}, {}, origin});
  Slots results = repetition.body(counter, condition, carried);
  SMALTI_CHECK(results.size() == state.size() + collected.size());
  for (size_t k = 0; k < collected.size(); ++k) {
    const SlotId element = results[state.size() + k];
    isText_[collected[k]] = isText(element);
    const SlotId position = repetition.reversed[k] ? zero : noSlot;
    append({Opcode::SequenceInsert, {collected[k], element, position}, {collected[k]}, origin});
  }
  results.resize(state.size());
  for (size_t k = 0; k < state.size(); ++k) {
    if (isText(results[k]) != isText(state[k])) invalidInput("the body changes a carried type");
  }
  append({Opcode::Move, results, state});
  append({Opcode::Repeat, {counter}, {counter}, origin, test});
  script_.instructions[test].target = here();
  return joined(carried, collected);
}

SlotId ScriptWriter::stack(const Call& call, SlotId sequence, int64_t axis,
                           const onnx::ValueInfoProto& declared, int output) {
  // With no trips there is only the model's word for the type and the shape.
  SlotId empty = noSlot;
  const bool hasType = declared.type().tensor_type().elem_type() != 0;
  if (const onnx::ValueInfoProto* info = hasType ? &declared : infoOf(call, output)) {
    const Declaration element = declarationOf(*info, "output");
    Integers shape;
    for (const Expr& size : element.shape) shape.push_back(size.integer().value_or(0));
    if (hasType || shape.empty()) {
      const int64_t rank = std::ssize(shape);
      shape.insert(shape.begin() + std::clamp<int64_t>(axis < 0 ? axis + rank + 1 : axis, 0, rank),
                   0);
    } else {
      shape[checkedAxis(axis, static_cast<int>(shape.size()))] = 0;
    }
    empty = constant(Tensor(element.type, shape));
  }
  return stack(call, sequence, axis, empty);
}

SlotId ScriptWriter::stack(const Call& call, SlotId sequence, int64_t axis, SlotId empty) {
  Instruction join{Opcode::Join, {sequence, empty}, {}, describe(call.node)};
  join.parameters = {{"axis", {{axis}}}, {"new_axis", {{1}}}};
  return emit(std::move(join), {isText(sequence)})[0];
}

/// A loop's counter and first condition have the rank that the body declares, as in ONNX Runtime.
SlotId ScriptWriter::asDeclared(const Call& call, SlotId single,
                                const onnx::ValueInfoProto& declared) {
  const int rank = declared.type().tensor_type().shape().dim_size();
  if (rank == 0) return single;
  Instruction instruction{Opcode::Compute, {single}, {}, describe(call.node)};
  instruction.flow = Flow::Arithmetic;
  instruction.build = [shape = Shape(rank, 1)](GraphBuilder&, const Arrays& inputs) {
    return Arrays{reshape(inputs[0], shape)};
  };
  return emit(std::move(instruction), {false})[0];
}

Slots ScriptWriter::writeLoop(const Call& call) {
  const onnx::GraphProto& body = subgraphOf(call, "body");
  const Slots initial(call.inputs.begin() + std::min<int64_t>(std::ssize(call.inputs), 2),
                      call.inputs.end());
  const int carried = static_cast<int>(initial.size());
  if (body.output_size() <= carried)
    invalidInput("the body has {} outputs, and needs {}", body.output_size(), carried + 1);
  if (body.input_size() < carried + 2)
    invalidInput("body has {} inputs, and is given {}", body.input_size(), carried + 2);
  const SlotId first =
      asDeclared(call, call[1] == noSlot ? scalar(ElementType::Bool, 1) : call[1], body.input(1));
  const auto trip = [&](SlotId counter, SlotId condition, const Slots& state) {
    return writeSubgraph(call, "body",
                         joined({asDeclared(call, counter, body.input(0)), condition}, state));
  };
  Slots outputs = writeRepetition(
      call, {call[0], first, initial, std::vector<bool>(body.output_size() - 1 - carried), trip});
  for (int k = carried; k < std::ssize(outputs); ++k)
    outputs[k] = stack(call, outputs[k], 0, body.output(k + 1), k);
  return outputs;
}

SlotId ScriptWriter::commonExtent(const Call& call, const Slots& tensors, const Integers& axes) {
  Instruction instruction{Opcode::Compute, tensors, {}, describe(call.node)};
  instruction.flow = Flow::Sizes;
  instruction.build = [axes](GraphBuilder& builder, const Arrays& inputs) {
    Expr extent;
    for (size_t k = 0; k < inputs.size(); ++k) {
      const Expr& size = inputs[k].shape[checkedAxis(axes[k], inputs[k].rank())];
      extent = sameSize(builder, k == 0 ? size : extent, size,
                        [] { return std::string("the scanned inputs differ in length"); });
    }
    return Arrays{builder.literal(ElementType::Int64, {}, {extent})};
  };
  return emit(std::move(instruction), {false})[0];
}

SlotId ScriptWriter::sliceAt(const Call& call, SlotId tensor, int64_t axis, SlotId counter,
                             bool backwards) {
  Instruction instruction{Opcode::Compute, {tensor, counter}, {}, describe(call.node)};
  instruction.build = [=](GraphBuilder&, const Arrays& inputs) {
    // Gather counts a negative position from the end.
    const auto position = [=](const Exprs& x) { return backwards ? -x[0] - 1 : x[0]; };
    return Arrays{gather(inputs[0], elementwise({inputs[1]}, position), axis)};
  };
  return emit(std::move(instruction), {isText(tensor)})[0];
}

Slots ScriptWriter::scanOnce(const Call& call, const Slots& inputs) {
  const onnx::GraphProto& body = subgraphOf(call, "body");
  const int64_t count = call.instruction(Opcode::Compute).integer("num_scan_inputs");
  if (count < 1 || count > std::ssize(inputs))
    invalidInput("it cannot scan {} of {} inputs", count, inputs.size());
  const int carried = static_cast<int>(inputs.size() - count);
  const int collected = body.output_size() - carried;
  if (collected < 0)
    invalidInput("the body has {} outputs, and needs {}", body.output_size(), carried);
  const Slots scanned(inputs.begin() + carried, inputs.end());
  const Integers axes = oneEach(call, "scan_input_axes", count);
  const Integers backwards = oneEach(
      call, call.attributes.contains("directions") ? "directions" : "scan_input_directions", count);
  const Integers outputAxes = oneEach(call, "scan_output_axes", collected);
  const Integers reversed = oneEach(call, "scan_output_directions", collected);
  const auto trip = [&](SlotId counter, SlotId, Slots arguments) {
    for (int k = 0; k < count; ++k)
      arguments.push_back(sliceAt(call, scanned[k], axes[k], counter, backwards[k] != 0));
    return writeSubgraph(call, "body", arguments);
  };
  Slots outputs = writeRepetition(call, {commonExtent(call, scanned, axes),
                                         noSlot,
                                         {inputs.begin(), inputs.begin() + carried},
                                         {reversed.begin(), reversed.end()},
                                         trip});
  for (int k = carried; k < body.output_size(); ++k)
    outputs[k] = stack(call, outputs[k], outputAxes[k - carried], body.output(k), k);
  return outputs;
}

/// Scans the first `length` steps, and pads what it collects with zeros.
Slots ScriptWriter::scanPrefix(const Call& call, Slots inputs, SlotId length) {
  const std::string origin = describe(call.node);
  const auto resized = [&](SlotId tensor, SlotId steps, bool shortens) {
    Instruction instruction{Opcode::Compute, {tensor, steps}, {}, origin};
    instruction.known = {steps};
    instruction.build = [=](GraphBuilder& builder, const Arrays& operands) {
      const Array& whole = operands[0];
      checkRank(whole, "a scanned input", 1);
      onlyElement(operands[1], "an entry of sequence_lens");
      const Expr size = builder.sizesOf(operands[1], "sequence_lens")[0];
      if (shortens) {
        builder.require(within(size, whole.shape[0] + 1), "sequence_lens does not fit the inputs");
      }
      return Arrays{pad(whole, {0, size - whole.shape[0]}, {0}, PadMode::Constant, {})};
    };
    return emit(std::move(instruction), {isText(tensor)})[0];
  };
  const int64_t count = call.instruction(Opcode::Compute).integer("num_scan_inputs");
  if (count < 1 || count > std::ssize(inputs)) return scanOnce(call, inputs);  // Which refuses it
  const Slots scanned(inputs.end() - count, inputs.end());
  const size_t carried = inputs.size() - count;
  const SlotId longest = commonExtent(call, scanned, Integers(count));
  for (size_t k = carried; k < inputs.size(); ++k) inputs[k] = resized(inputs[k], length, true);
  Slots outputs = scanOnce(call, inputs);
  for (size_t k = carried; k < outputs.size(); ++k)
    outputs[k] = resized(outputs[k], longest, false);
  return outputs;
}

Slots ScriptWriter::writeScan(const Call& call) {
  if (call.callee.schema->since_version() > 8) return scanOnce(call, call.inputs);
  // In opset 8 every input and output has a batch axis.
  const Slots inputs(call.inputs.begin() + 1, call.inputs.end());
  const auto scanRow = [&](SlotId counter, SlotId, const Slots&) {
    Slots row;
    for (const SlotId input : inputs) row.push_back(sliceAt(call, input, 0, counter, false));
    if (call[0] == noSlot) return scanOnce(call, row);
    return scanPrefix(call, row, sliceAt(call, call[0], 0, counter, false));
  };
  const std::vector<bool> reversed(subgraphOf(call, "body").output_size());
  Slots outputs = writeRepetition(
      call, {commonExtent(call, inputs, Integers(inputs.size())), noSlot, {}, reversed, scanRow});
  for (int k = 0; k < std::ssize(outputs); ++k) outputs[k] = stack(call, outputs[k], 0, {}, k);
  return outputs;
}

Slots ScriptWriter::writeSequenceMap(const Call& call) {
  const auto trip = [&](SlotId counter, SlotId, const Slots&) {
    Slots arguments;
    for (const SlotId input : call.inputs) {
      Instruction element{Opcode::SequenceAt, {input, counter}, {}, describe(call.node)};
      element.parameters = {{"broadcast", {{1}}}};
      arguments.push_back(emit(std::move(element), {isText(input)})[0]);
    }
    return writeSubgraph(call, "body", arguments);
  };
  const SlotId length = emit(call.instruction(Opcode::SequenceLength), {false})[0];
  const std::vector<bool> reversed(subgraphOf(call, "body").output_size());
  return writeRepetition(call, {length, noSlot, {}, reversed, trip});
}

Slots ScriptWriter::writeLinearAttention(const Call& call) {
  checkUpdateRule(call);
  Instruction options = call.instruction(Opcode::Compute);
  options.inputs.resize(6, noSlot);
  // A Compute of the node's inputs and `more`.
  const auto compute = [&](const Slots& more, int outputs, const auto& work) {
    Instruction instruction{Opcode::Compute, joined(options.inputs, more), {}, options.origin};
    instruction.build = [options, work](GraphBuilder&, const Arrays& inputs) {
      return work(linearAttentionOf(options, inputs), inputs);
    };
    return emit(std::move(instruction), std::vector<bool>(outputs));
  };
  const Slots start = compute({}, 2,
                              [&node = call.node, &schema = *call.callee.schema](
                                  const LinearAttention& layer, const Arrays& inputs) {
                                checkCall(schema, node, inputs);
                                return startLinearAttention(layer, inputs[3]);
                              });
  const auto trip = [&](SlotId counter, SlotId, const Slots& state) {
    return compute({state[0], counter}, 2, [](const LinearAttention& layer, const Arrays& inputs) {
      return stepLinearAttention(layer, inputs[6], inputs[7]);
    });
  };
  const Slots last = writeRepetition(
      call, {commonExtent(call, {call[0]}, {1}), noSlot, {start[0]}, {false}, trip});
  const Slots present = compute({last[0]}, 1, [](const LinearAttention&, const Arrays& inputs) {
    return Arrays{convert(inputs[6], inputs[inputs[3] ? 3 : 0].type)};
  });
  return {stack(call, last[1], 1, start[1]), present[0]};
}

}  // namespace smalti::internal::importers
