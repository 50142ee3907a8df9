#include "importers/onnx/control_flow/script_writer.h"

#include <onnx/defs/schema.h>

#include <algorithm>
#include <set>

#include "importers/onnx/control_flow/tracer.h"
#include "ops/library/common/support.h"
#include "ops/library/operators.h"

namespace smalti::internal::importers {
namespace {

/// Messages name the calls and subgraphs round a node only this far in.
constexpr int deepestNamed = 4;

/// For a name that is read and not yet defined. `nodes` may be null.
void checkNotProducedLater(const std::string& name, const NodeList* nodes) {
  if (nodes == nullptr || name.empty()) return;
  for (const auto& node : *nodes) {
    if (std::count(node.output().begin(), node.output().end(), name) == 0) continue;
    invalidInput(
        "\"{}\" is read before {} produces it: the graph has a cycle, or its nodes are out of "
        "order",
        name, describe(node));
  }
}

SlotId find(const std::string& name, const Frame& innermost) {
  for (const Frame* frame = &innermost; frame != nullptr; frame = frame->parent) {
    if (const auto found = frame->names.find(name); found != frame->names.end())
      return found->second;
  }
  for (const Frame* frame = &innermost; frame != nullptr; frame = frame->parent)
    checkNotProducedLater(name, frame->nodes);
  invalidInput("\"{}\" is not an input, an initializer or the output of an earlier node", name);
}

SlotId result(const std::string& name, const Frame& frame) {
  const SlotId slot = find(name, frame);
  if (slot == noSlot) invalidInput("output \"{}\" is an omitted input", name);
  return slot;
}

void define(Frame& frame, const std::string& name, SlotId slot) {
  if (!name.empty() && !frame.names.emplace(name, slot).second)
    invalidInput("\"{}\" is defined twice", name);
}

/// The results of a data-dependent operator, padded, and then their true extent.
Arrays compact(const std::string& name, const Instruction& call, Arrays inputs) {
  inputs.resize(5);
  const auto axis =
      call["axis"].integers.empty() ? std::nullopt : std::optional(call.integer("axis"));
  Padded padded =
      name == "NonZero"    ? nonZero(inputs[0])
      : name == "Compress" ? compress(inputs[0], inputs[1], axis)
      : name == "Unique"
          ? unique(inputs[1] ? inputs[1] : inputs[0], axis, call.integer("sorted", 1) != 0)
          : nonMaxSuppression(inputs[0], inputs[1], inputs[2], inputs[3], inputs[4],
                              call.integer("center_point_box") != 0);
  if (name == "Unique" && inputs[1]) {
    // That was of the strings' ranks.
    const Array strings = axis ? inputs[0] : reshape(inputs[0], {product(inputs[0].shape)});
    padded.results[0] = gather(strings, padded.results[1], axis.value_or(0));
  }
  padded.results.push_back(padded.count);
  return padded.results;
}

}  // namespace

Instruction Call::instruction(Opcode opcode) const {
  Instruction made{opcode, inputs, {}, describe(node)};
  for (const auto& [name, attribute] : attributes) {
    Parameter& parameter = made.parameters[name];
    parameter = {{attribute->ints().begin(), attribute->ints().end()},
                 {attribute->floats().begin(), attribute->floats().end()},
                 {attribute->strings().begin(), attribute->strings().end()}};
    if (attribute->type() == onnx::AttributeProto::INT) parameter.integers = {attribute->i()};
    if (attribute->type() == onnx::AttributeProto::FLOAT) parameter.reals = {attribute->f()};
    if (attribute->type() == onnx::AttributeProto::STRING) parameter.texts = {attribute->s()};
  }
  return made;
}

std::string Call::context() const {
  return frame.depth < deepestNamed ? frame.within + describe(node) + ": " : frame.within;
}

const onnx::GraphProto& subgraphOf(const Call& call, const std::string& attribute) {
  const auto found = call.attributes.find(attribute);
  if (found == call.attributes.end()) invalidInput("attribute {} is missing", attribute);
  return found->second->g();
}

SlotId ScriptWriter::newSlot(bool isText) {
  isBeyondGraphs_ |= isText;
  isText_.push_back(isText);
  script_.slots.emplace_back();
  return static_cast<SlotId>(script_.slots.size()) - 1;
}

int ScriptWriter::append(Instruction instruction) {
  instruction.within = within_;
  script_.instructions.push_back(std::move(instruction));
  return here() - 1;
}

Slots ScriptWriter::emit(Instruction instruction, const std::vector<bool>& areText) {
  for (const bool isText : areText) instruction.outputs.push_back(newSlot(isText));
  return script_.instructions[append(std::move(instruction))].outputs;
}

SlotId ScriptWriter::constant(Build build) {
  const SlotId slot = newSlot();
  script_.slots[slot].constant = static_cast<int>(script_.constants.size());
  script_.constants.push_back(
      {.opcode = Opcode::Compute, .outputs = {slot}, .build = std::move(build)});
  return slot;
}

SlotId ScriptWriter::constant(const Tensor& tensor) {
  return constant(
      [tensor](GraphBuilder& builder, const Arrays&) { return Arrays{builder.constant(tensor)}; });
}

SlotId ScriptWriter::constant(const onnx::TensorProto& tensor) {
  if (tensor.data_type() == onnx::TensorProto::STRING)
    return constant({tensor.dims().begin(), tensor.dims().end()}, tensor.string_data());
  return constant([&tensor, &model = model_](GraphBuilder& builder, const Arrays&) {
    Array array = inContext(fmt::format("initializer \"{}\"", tensor.name()), [&] {
      return builder.constant(model.tensors.read(tensor, model.proto));
    });
    array.format = formatOf(tensor.data_type());
    return Arrays{array};
  });
}

SlotId ScriptWriter::constant(const Integers& shape,
                              const google::protobuf::RepeatedPtrField<std::string>& texts) {
  isBeyondGraphs_ = true;
  const SlotId slot = constant(
      numberStrings(shape, std::vector<std::string>(texts.begin(), texts.end()), script_.strings));
  isText_[slot] = true;
  return slot;
}

SlotId ScriptWriter::scalar(ElementType type, int64_t value) {
  Tensor tensor(type, {});
  tensor.set(0, static_cast<double>(value));
  return constant(tensor);
}

void ScriptWriter::addInitializers(Frame& frame) {
  for (const auto& sparse : frame.graph->sparse_initializer())
    frame.names[sparse.values().name()] = constant(model_.tensors.read(sparse));
  for (const auto& tensor : frame.graph->initializer())
    frame.names[tensor.name()] = constant(tensor);
}

void ScriptWriter::writeModel() {
  const onnx::GraphProto& graph = model_.proto->graph();
  Frame frame{model_.opsets, std::make_shared<Attributes>(), 0, "", nullptr, &graph, &graph.node()};
  Declarations inputs = model_.declaredInputs();
  for (const Declaration& input : inputs) {
    isBeyondGraphs_ |= !input.isPlain();
    define(frame, input.name, newSlot(input.text));
  }
  if (model_.generator) {
    generator_ = newSlot();
    inputs.push_back(*model_.generator);
  }
  addInitializers(frame);
  for (const auto& node : graph.node()) writeNode(node, frame);
  for (const auto& output : graph.output()) {
    const SlotId slot = script_.outputs.emplace_back(result(output.name(), frame));
    if (!hasType(output)) continue;
    const Declaration declared = declarationOf(output, "output");
    isBeyondGraphs_ |= !declared.isPlain();
    if (isText(slot) != declared.text) {
      invalidInput("output \"{}\" is declared as {}, but is not", output.name(),
                   declared.text ? "string" : nameOf(declared.type));
    }
  }
  if (model_.generator) script_.outputs.push_back(generator_);
  analyseScript(script_, inputs, isBeyondGraphs_);
  if (badBranch_ && !script_.isOneGraph) throw Error(*badBranch_);
}

void ScriptWriter::writeNode(const onnx::NodeProto& node, Frame& frame) {
  if (++nodes_ > nodeLimit) unsupported("the model has more than {} nodes", nodeLimit);
  if (frame.depth > nestingLimit)
    unsupported("functions and subgraphs nest more than {} deep", nestingLimit);
  inContext(frame.depth < deepestNamed ? describe(node) : "", [&] {
    Call call{node, frame, model_.calleeOf(node, frame.opsets),
              attributesOf(node, *frame.attributes)};
    const std::string outer = std::exchange(within_, frame.within);
    for (const auto& name : node.input())
      call.inputs.push_back(name.empty() ? noSlot : find(name, frame));
    const Slots outputs =
        call.callee.function != nullptr ? writeFunction(call) : writeOperator(call);
    if (std::ssize(outputs) < node.output_size())
      invalidInput("it lists {} outputs, and has {}", node.output_size(), outputs.size());
    for (int k = 0; k < node.output_size(); ++k) define(frame, node.output(k), outputs[k]);
    within_ = outer;
  });
}

Slots ScriptWriter::writeFunction(const Call& call) {
  const onnx::FunctionProto& function = *call.callee.function;
  if (call.node.input_size() > function.input_size() ||
      call.node.output_size() > function.output_size()) {
    invalidInput("the function has only {} inputs and {} outputs", function.input_size(),
                 function.output_size());
  }
  const auto attributes = std::make_shared<Attributes>(call.attributes);
  for (const auto& fallback : function.attribute_proto())
    attributes->emplace(fallback.name(), &fallback);
  const Opsets opsets = model_.opsetsIn(function);
  Frame frame{opsets, attributes, call.frame.depth + 1, call.context()};
  frame.nodes = &function.node();
  for (int k = 0; k < function.input_size(); ++k) define(frame, function.input(k), call[k]);
  for (const auto& node : function.node()) writeNode(node, frame);
  Slots outputs;
  for (int k = 0; k < call.node.output_size(); ++k)
    outputs.push_back(call.node.output(k).empty() ? noSlot : result(function.output(k), frame));
  return outputs;
}

Slots ScriptWriter::writeSubgraph(const Call& call, const std::string& attribute,
                                  const Slots& inputs) {
  const onnx::GraphProto& graph = subgraphOf(call, attribute);
  Frame frame{call.frame.opsets, call.frame.attributes, call.frame.depth + 1,
              call.context(),    &call.frame,           &graph,
              &graph.node()};
  addInitializers(frame);
  // Old models list initializers as further inputs.
  const auto isGiven = [&](const auto& input) { return !frame.names.contains(input.name()); };
  const int64_t count = std::count_if(graph.input().begin(), graph.input().end(), isGiven);
  if (count != std::ssize(inputs))
    invalidInput("{} has {} inputs, and is given {}", attribute, count, inputs.size());
  for (int k = 0; k < count; ++k) define(frame, graph.input(k).name(), inputs[k]);
  for (const auto& node : graph.node()) writeNode(node, frame);
  return mapped(graph.output(), [&](const auto& output) { return result(output.name(), frame); });
}

Slots ScriptWriter::writeOperator(const Call& call) {
  // A user's operator may have any name, but its row has none, so it is none of those below.
  const std::string_view name = call.callee.row->name;
  const auto* segments = std::get_if<BySegments>(&call.callee.row->rule);
  // Only the signature, since types are known only in a run.
  if (segments || name == "Identity")
    checkSignature(*call.callee.schema, call.node, [&](int k) { return call[k] != noSlot; });
  if (segments) {
    isBeyondGraphs_ |= name != "If";
    if (name == "If") return writeIf(call);
    if (name == "Loop") return writeLoop(call);
    if (name == "Scan") return writeScan(call);
    if (name == "SequenceMap") return writeSequenceMap(call);
    if (name == "LinearAttention") return writeLinearAttention(call);
    if (segments->hostStep) return writeHostStep(call, *segments->hostStep);
    if (!name.starts_with("Optional")) return writeCompaction(call);
    if (call[0] != noSlot) return {call[0]};
    if (!call.attributes.contains("type")) invalidInput("it has neither an input nor a type");
    onnx::ValueInfoProto empty;
    *empty.mutable_type() = call.attributes.at("type")->tp();
    return emit({Opcode::Move, {noSlot}}, {declarationOf(empty, "type").text});
  }
  if (name == "Identity") return call.inputs;
  if (name == "Constant" && call.attributes.size() == 1) {
    const auto& [kind, value] = *call.attributes.begin();
    if (value->t().data_type() == onnx::TensorProto::STRING) return {constant(value->t())};
    if (kind == "value_strings") return {constant({value->strings_size()}, value->strings())};
    if (kind == "value_string") return {constant({}, {&value->s(), &value->s() + 1})};
  }
  if (name == "Cast" || name == "CastLike") {
    if (Slots outputs = writeCast(call); !outputs.empty()) return outputs;
  }
  return writeByRule(call);
}

Slots ScriptWriter::writeByRule(const Call& call) {
  int version = call.callee.schema->since_version();
  if (call.callee.custom != nullptr) {
    const auto opset = call.frame.opsets.find(call.node.domain());
    if (opset == call.frame.opsets.end())
      invalidInput("the model imports no opset for the domain {}", call.node.domain());
    version = static_cast<int>(opset->second);
  }
  OperatorCall use{model_, script_, call.node, call.callee, version, call.frame.attributes};
  use.draws = model_.generator && mayDraw(call.node);
  Instruction instruction{Opcode::Compute, call.inputs, {}, describe(call.node)};
  const auto& known = call.callee.row->knownInputs;
  for (int k = 0; k < std::ssize(call.inputs) && !known.empty(); ++k) {
    const std::string& formal = formalAt(call.callee.schema->inputs(), k).GetName();
    if (call[k] != noSlot && std::ranges::count(known, formal) > 0)
      instruction.known.push_back(call[k]);
  }
  writeBodies(call, use, instruction.known);
  const bool draws = use.draws;
  if (draws) use.captures.push_back(generator_);
  instruction.inputs.insert(instruction.inputs.end(), use.captures.begin(), use.captures.end());
  instruction.flow = draws ? Flow::Chance : call.callee.row->flow;
  instruction.build = std::move(use);
  Slots outputs = emit(std::move(instruction), textOutputs(call));
  if (draws) script_.instructions.back().outputs.push_back(generator_);
  return outputs;
}

/// Writes each subgraph of a call into a list of its own. `known` gains the captures that they need
/// by value.
void ScriptWriter::writeBodies(const Call& call, OperatorCall& use, Slots& known) {
  const auto firstInner = static_cast<SlotId>(script_.slots.size());
  for (const auto& [name, attribute] : call.attributes) {
    if (attribute->type() != onnx::AttributeProto::GRAPH) continue;
    Body& body = use.bodies[name];
    for (const auto& input : attribute->g().input()) {
      const auto isIt = [&](const auto& tensor) { return tensor.name() == input.name(); };
      if (std::ranges::none_of(attribute->g().initializer(), isIt))
        body.inputs.push_back(newSlot());
    }
    const int start = here();
    body.outputs = writeSubgraph(call, name, body.inputs);
    body.code.assign(script_.instructions.begin() + start, script_.instructions.end());
    script_.instructions.resize(start);

    std::set<SlotId> read(body.outputs.begin(), body.outputs.end());
    for (Instruction& inner : body.code) {
      if (inner.target > 0) inner.target -= start;
      inner.within.erase(0, call.context().size());  // The call's own instruction says that
      read.insert(inner.inputs.begin(), inner.inputs.end());
    }
    const std::vector<bool> needed = slotsNeededByValue(script_, body.code);
    for (const SlotId slot : read) {
      if (slot == noSlot || slot >= firstInner) continue;
      use.draws |= slot == generator_;
      if (slot != generator_) use.captures.push_back(slot);
      if (needed[slot]) known.push_back(slot);
    }
  }
}

/// An output holds strings if the schema gives it the type of an input that does.
std::vector<bool> ScriptWriter::textOutputs(const Call& call) const {
  std::vector<bool> outputs(call.node.output_size());
  if (std::ranges::none_of(call.inputs, [&](SlotId slot) { return isText(slot); })) return outputs;
  const onnx::OpSchema& schema = *call.callee.schema;
  std::map<std::string, bool> byConstraint;
  for (int k = 0; k < std::ssize(call.inputs); ++k) {
    if (call[k] == noSlot) continue;
    const auto& formal = formalAt(schema.inputs(), k);
    const auto isString = [](onnx::DataType type) { return *type == "tensor(string)"; };
    if ((isText(call[k]) && std::ranges::none_of(formal.GetTypes(), isString)) ||
        byConstraint.emplace(formal.GetTypeStr(), isText(call[k])).first->second != isText(call[k]))
      invalidInput("input {} cannot {} strings", formal.GetName(),
                   isText(call[k]) ? "be" : "but be");
  }
  const Instruction options = call.instruction(Opcode::Compute);
  if (call.attributes.contains("reduction") && options.text("reduction") != "none")
    unsupported("it cannot combine strings");
  for (size_t k = 0; k < outputs.size(); ++k)
    outputs[k] = byConstraint[formalAt(schema.outputs(), k).GetTypeStr()];
  return outputs;
}

/// Nothing, unless the cast is from or to strings.
Slots ScriptWriter::writeCast(const Call& call) {
  const auto to = call.attributes.find("to");
  const bool isLike = to == call.attributes.end();
  const bool toText = isLike ? isText(call[1]) : to->second->i() == onnx::TensorProto::STRING;
  if (isText(call[0]) == toText) return toText ? Slots{call[0]} : Slots{};
  const SlotId like = toText   ? noSlot
                      : isLike ? call[1]
                               : constant(Tensor(elementTypeOf(to->second->i()), {}));
  return emit({toText ? Opcode::Print : Opcode::Parse, {call[0], like}, {}, describe(call.node)},
              {toText});
}

Slots ScriptWriter::writeCompaction(const Call& call) {
  const std::string& name = call.node.op_type();
  Instruction instruction = call.instruction(Opcode::Compute);
  const int64_t axis = name == "NonZero" ? 1 : instruction.integer("axis");
  instruction.build = [options = instruction, &node = call.node, &schema = *call.callee.schema](
                          GraphBuilder&, const Arrays& inputs) {
    checkCall(schema, node, inputs);
    return compact(node.op_type(), options, inputs);
  };
  if (name == "Unique" && isText(call[0]))
    instruction.inputs.push_back(emit(call.instruction(Opcode::Rank), {false})[0]);
  std::vector<bool> areText = textOutputs(call);
  areText.resize(name == "Unique" ? 5 : 2);
  Slots outputs = emit(std::move(instruction), areText);
  const SlotId count = outputs.back();
  outputs.resize(call.node.output_size());
  constexpr int inverseOfUnique = 2;
  for (int k = 0; k < std::ssize(outputs); ++k) {
    if (k == inverseOfUnique || call.node.output(k).empty()) continue;
    Instruction narrow{Opcode::Compute, {outputs[k], count}, {}, describe(call.node)};
    narrow.known = {count};
    narrow.parameters[cutsToCount].integers = {1};
    narrow.build = [axis = k == 0 ? axis : 0](GraphBuilder& builder, const Arrays& inputs) {
      const Array& padded = inputs[0];
      const Shape shape = replaced(padded.shape, checkedAxis(axis, padded.rank()),
                                   builder.sizesOf(inputs[1], "the count")[0]);
      return Arrays{builder.map(padded.type, shape, padded)};
    };
    outputs[k] = emit(std::move(narrow), {areText[k]})[0];
  }
  return outputs;
}

Slots ScriptWriter::writeHostStep(const Call& call, Opcode opcode) {
  using enum Opcode;
  Instruction instruction = call.instruction(opcode);
  const bool onText = isText(call[0]) || instruction.integer("dtype") == onnx::TensorProto::STRING;
  if (opcode == TfIdfVectorizer) {
    if (onText == instruction["pool_strings"].texts.empty())
      invalidInput("the input and the pool must both be strings, or both integers");
    for (const std::string& text : instruction["pool_strings"].texts)
      instruction.parameters["pool_int64s"].integers.push_back(script_.strings.numberOf(text));
  } else if (opcode >= StringConcat && onText == (opcode == ImageDecoder)) {
    invalidInput("it takes {} strings", onText ? "no" : "only");
  }
  if (opcode == StringConcat || opcode == SequenceConstruct || opcode == SequenceInsert) {
    for (int k = 1; k < (opcode == SequenceInsert ? 2 : std::ssize(call.inputs)); ++k) {
      if (isText(call[k]) != onText) invalidInput("it is given both strings and numbers");
    }
  }
  if (opcode == StringSplit) return emit(std::move(instruction), {true, false});
  const bool givesNumbers = opcode == OptionalHasElement || opcode == SequenceLength ||
                            opcode == RegexFullMatch || opcode == TfIdfVectorizer;
  return emit(std::move(instruction), {onText && !givesNumbers});
}

std::shared_ptr<Script> writeScript(const Model& model) {
  auto script = std::make_shared<Script>();
  ScriptWriter(model, *script).writeModel();
  return script;
}

}  // namespace smalti::internal::importers
