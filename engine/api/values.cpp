// Sequences, optionals and strings, and the runs of models that have segments.

#include <algorithm>

#include "engine/api/bridge.h"

namespace smalti {

using namespace detail;

namespace {

Tensor textOf(const Shape& shape, std::vector<std::string> strings) {
  Tensor text(ElementType::String, shape);
  std::move(strings.begin(), strings.end(), text.strings().begin());
  return text;
}

engine::Content contentOf(const Value& value, const Port& port, engine::Workspace& workspace) {
  const auto datumOf = [&](const Tensor& tensor) -> engine::Datum {
    if (tensor.type() != port.type) {
      ops::invalidInput("input \"{}\" is {}, and the model's is {}", port.name,
                        nameOf(tensor.type()), nameOf(port.type));
    }
    if (port.type == ElementType::String)
      return {importers::numberStrings(tensor.shape(), tensor.strings(), workspace.strings())};
    return {Access::unwrap(tensor), viewOf(tensor, workspace.device()).onDevice};
  };
  if (const auto* tensor = std::get_if<Tensor>(&value)) return datumOf(*tensor);
  if (std::holds_alternative<std::monostate>(value)) return {};
  engine::Sequence sequence;
  for (const Tensor& tensor : std::get<Sequence>(value)) sequence.push_back(datumOf(tensor));
  return sequence;
}

/// In new host memory.
Value valueOf(const engine::Content& content, const Port& port, engine::Workspace& workspace) {
  const auto tensorOf = [&](const engine::Datum& datum) {
    if (port.type == ElementType::String)
      return textOf(datum.tensor.shape(), workspace.stringsOf(datum));
    Tensor copy(port.type, datum.tensor.shape());
    workspace.device().copy(static_cast<std::byte*>(copy.data()), datum.tensor.data(),
                            copy.bytes());
    return copy;
  };
  if (const auto* datum = std::get_if<engine::Datum>(&content)) return tensorOf(*datum);
  if (std::holds_alternative<std::monostate>(content)) return {};
  Sequence sequence;
  double bytes = 0;  // The run may have held one tensor for all of them
  for (const engine::Datum& datum : std::get<engine::Sequence>(content)) {
    workspace.admitTotal(bytes += static_cast<double>(datum.tensor.bytes()));
    sequence.push_back(tensorOf(datum));
  }
  return sequence;
}

std::vector<Tensor> tensorsOf(const std::vector<Value>& values, const std::vector<Port>& ports,
                              std::string_view role) {
  if (values.size() != ports.size())
    ops::invalidInput("the model has {} {}s, and {} were given", ports.size(), role, values.size());
  std::vector<Tensor> tensors;
  for (const Value& value : values) {
    if (!std::holds_alternative<Tensor>(value)) {
      ops::invalidInput("{} \"{}\" is a sequence or an empty optional, where a tensor is needed",
                        role, ports[tensors.size()].name);
    }
    tensors.push_back(std::get<Tensor>(value));
  }
  return tensors;
}

void addStates(engine::Contents& contents, engine::StateKeeper& keeper,
               const engine::StateBindings& bindings) {
  if (bindings.empty()) return;
  std::vector<engine::TensorView> views(contents.size());  // The keeper needs only their shapes
  for (size_t i = 0; i < contents.size(); ++i) {
    if (const auto* datum = std::get_if<engine::Datum>(&contents[i]))
      views[i].shape = datum->tensor.shape();
  }
  keeper.addInputs(views);
  for (const engine::StateBinding& binding : bindings) {
    const engine::TensorView& view = views[binding.input];
    const ops::Tensor held(view.type, {view.shape.begin(), view.shape.end()},
                           {engine::Memory(), view.data});
    contents.insert(contents.begin() + binding.input, engine::Datum{held, view.onDevice});
  }
}

}  // namespace

Value detail::readProto(const std::filesystem::path& path, bool sequence, bool optional) {
  importers::StringTable table;
  const importers::StoredValue stored = importers::readValueProto(path, sequence, optional, table);
  Sequence tensors;
  for (const auto& [tensor, isText] : stored.tensors)
    tensors.push_back(isText ? textOf(tensor.shape(), importers::stringsOf(tensor, table))
                             : Access::wrap(tensor));
  return stored.isSequence ? Value(tensors) : tensors.empty() ? Value() : Value(tensors[0]);
}

Value readValue(const std::filesystem::path& path, const Port& port) try {
  if (!engine::hasEnding(path.native(), ".pb")) return Tensor::read(path);
  return readProto(path, port.sequence, port.optional);
} catch (...) {
  rethrowPublicly(path);
}

bool Session::State::hasSegments() const {
  return Access::stateOf(model).compiled.segmented() != nullptr;
}

engine::Contents Session::State::runSegments(const std::vector<Value>& values,
                                             const engine::Runner::Observer& observer) {
  const std::vector<Port>& ports = model.inputs();
  if (values.size() != ports.size())
    ops::invalidInput("the model has {} inputs, and {} were given", ports.size(), values.size());
  if (!runner) runner.emplace(*Access::stateOf(model).compiled.segmented());
  runner->workspace().beginRun();
  engine::Contents contents;
  for (const Value& value : values)
    contents.push_back(contentOf(value, ports[contents.size()], runner->workspace()));
  if (generator) {
    contents.emplace_back(
        engine::Datum{Access::unwrap(*generator), generator->location() == Location::Device});
  }
  const engine::StateBindings& bindings = Access::stateOf(model).compiled.states();
  addStates(contents, states, bindings);
  contents = runner->run(std::move(contents), observer);
  for (size_t which = 0; which < bindings.size(); ++which)
    states.copyOutput(which, engine::datumOf(contents[bindings[which].output]).tensor);
  if (!bindings.empty())
    contents = withoutStates(contents, bindings, &engine::StateBinding::output);
  if (!generator) return contents;

  const ops::Tensor& words = Access::unwrap(*generator);
  const std::byte* advanced = engine::datumOf(contents.back()).tensor.data();
  if (advanced != words.data())
    runner->workspace().device().copy(words.data(), advanced, words.bytes());
  contents.pop_back();
  return contents;
}

std::vector<Value> Session::State::runValues(const std::vector<Value>& values,
                                             const engine::Runner::Observer& observer) {
  std::vector<Value> made;
  for (const engine::Content& content : runSegments(values, observer))
    made.push_back(valueOf(content, model.outputs()[made.size()], runner->workspace()));
  return made;
}

std::vector<Tensor> Session::State::runTensors(const std::vector<Tensor>& tensors,
                                               const engine::Runner::Observer& observer) {
  return tensorsOf(runValues({tensors.begin(), tensors.end()}, observer), model.outputs(),
                   "output");
}

void Session::State::runInto(const std::vector<Tensor>& tensors, const std::vector<Tensor>& into) {
  const std::vector<Port>& ports = model.outputs();
  if (into.size() != ports.size())
    ops::invalidInput("the model has {} outputs, and {} were given", ports.size(), into.size());
  engine::Contents made = runSegments({tensors.begin(), tensors.end()});
  engine::Workspace& workspace = runner->workspace();
  // An input may come out as it went in, while another output is to lie over it.
  for (size_t i = 0; i < into.size(); ++i) {
    const ops::Tensor& result = engine::datumOf(made[i]).tensor;
    if (into[i].type() != ports[i].type || into[i].shape() != result.shape()) {
      ops::invalidInput("output \"{}\" is {}{}, and these inputs give {}{}", ports[i].name,
                        nameOf(into[i].type()), engine::listOf(into[i].shape()),
                        nameOf(ports[i].type), engine::listOf(result.shape()));
    }
    const auto isResult = [&](const Tensor& input) { return input.data() == result.data(); };
    if (std::none_of(tensors.begin(), tensors.end(), isResult)) continue;
    const engine::Datum copy = workspace.allocate(result.type(), result.shape(), true);
    workspace.device().copy(copy.tensor.data(), result.data(), result.bytes());
    made[i] = copy;
  }
  for (size_t i = 0; i < into.size(); ++i) {
    const engine::Datum& result = engine::datumOf(made[i]);
    if (ports[i].type == ElementType::String) {
      std::ranges::move(workspace.stringsOf(result), into[i].strings().begin());
    } else {
      workspace.device().copy(viewOf(into[i], workspace.device()).data, result.tensor.data(),
                              result.tensor.bytes());
    }
  }
  states.advance();
}

std::vector<Value> Session::runValues(const std::vector<Value>& inputs,
                                      const RunOptions& options) try {
  if (state_->hasSegments()) {
    const engine::StopCheck stop = obey(options);
    std::vector<Value> outputs = state_->runValues(inputs);
    state_->states.advance();
    return outputs;
  }
  const std::vector<Tensor> outputs =
      run(tensorsOf(inputs, state_->model.inputs(), "input"), options);
  return {outputs.begin(), outputs.end()};
} catch (...) {
  rethrowPublicly();
}

}  // namespace smalti
