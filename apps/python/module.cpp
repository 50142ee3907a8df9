// smalti._native: the part of the package that a call passes through. _native.pyi has its types.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <smalti/kernel.h>
#include <smalti/tools.h>

#include <algorithm>
#include <mutex>
#include <numeric>

#include "arrays.h"

namespace smalti::python {
namespace {

using Ports = std::vector<Port>;

size_t positionOf(const Ports& ports, nb::handle name, const std::string& role) {
  std::string_view text;
  const bool isText = nb::try_cast(name, text);
  const auto found = std::ranges::find(ports, text, &Port::name);
  if (isText && found != ports.end()) return found - ports.begin();
  std::string message = "the model has no " + role + " " + nb::repr(name).c_str() + "; it has";
  for (const Port& port : ports) message += " \"" + port.name + '"';
  throw Error(ErrorKind::InvalidInput, ports.empty() ? message + " none" : message);
}

/// What `make` makes of the entry for each port, in the ports' order.
template <class Make>
auto inOrder(const nb::dict& given, const Ports& ports, const std::string& role, const Make& make) {
  std::vector<nb::object> objects(ports.size());
  for (const auto [name, object] : given)
    objects[positionOf(ports, name, role)] = nb::borrow(object);
  std::vector<decltype(make(nb::handle(), ports[0]))> made;
  made.reserve(ports.size());
  for (const Port& port : ports) {
    const nb::handle object = objects[made.size()];
    if (!object && !port.optional)
      throw Error(ErrorKind::InvalidInput, role + " \"" + port.name + "\" is missing");
    made.push_back(make(object ? object : nb::handle(Py_None), port));
  }
  return made;
}

/// A model that any number of threads may run. Each borrows a session for its call; but states
/// belong to one session, so with them the threads take turns.
class Runner {
 public:
  explicit Runner(Model model) : model_(std::move(model)) {}

  nb::list run(nb::handle names, const nb::dict& feed) {
    const std::vector<size_t> wanted = positionsOf(names);
    Borrower borrower(model_);
    const std::vector<Value> inputs =
        inOrder(feed, model_.inputs(), "input",
                [&](nb::handle object, const Port& port) { return borrower.read(object, port); });
    std::vector<Value> outputs;
    withSession(borrower, [&](Session& session) { outputs = session.runValues(inputs); });
    nb::list arrays;
    for (const size_t position : wanted) arrays.append(toNumpy(outputs[position]));
    return arrays;
  }

  nb::list runDlpack(nb::handle names, const nb::dict& feed) {
    const std::vector<size_t> wanted = positionsOf(names);
    Borrower borrower(model_);
    const std::vector<Tensor> inputs = tensorsOf(feed, borrower);
    std::vector<Tensor> outputs;
    withSession(borrower, [&](Session& session) {
      for (Shape& shape : session.outputShapes(inputs))
        outputs.push_back(model_.allocate(model_.outputs()[outputs.size()].type, std::move(shape)));
      session.run(inputs, outputs);
    });
    nb::list arrays;
    for (const size_t position : wanted) arrays.append(toDlpack(outputs[position], model_));
    return arrays;
  }

  void runInto(const nb::dict& into, const nb::dict& feed) {
    Borrower borrower(model_);
    const std::vector<Tensor> inputs = tensorsOf(feed, borrower);
    const std::vector<Tensor> outputs = inOrder(
        into, model_.outputs(), "output",
        [&](nb::handle object, const Port& port) { return borrower.writable(object, port); });
    withSession(borrower, [&](Session& session) { session.run(inputs, outputs); });
  }

  void resetStates() {
    withSession(Borrower(model_), [](Session& session) { session.resetStates(); });
  }

  nb::object readState(const std::string& name) {
    Value value;
    withSession(Borrower(model_), [&](Session& session) { value = session.readState(name); });
    return toNumpy(value);
  }

  void writeState(nb::handle name, nb::handle object) {
    const Port& port = model_.states()[positionOf(model_.states(), name, "state")];
    Borrower borrower(model_);
    const Tensor value = borrower.readTensor(object, port);
    withSession(borrower, [&](Session& session) { session.writeState(port.name, value); });
  }

 private:
  /// None, or no names at all, stands for every output.
  std::vector<size_t> positionsOf(nb::handle names) const {
    std::vector<size_t> positions;
    if (!names.is_none()) {
      for (const nb::handle name : names)
        positions.push_back(positionOf(model_.outputs(), name, "output"));
    }
    if (positions.empty()) {
      positions.resize(model_.outputs().size());
      std::iota(positions.begin(), positions.end(), 0);
    }
    return positions;
  }

  std::vector<Tensor> tensorsOf(const nb::dict& feed, Borrower& borrower) const {
    return inOrder(feed, model_.inputs(), "input", [&](nb::handle object, const Port& port) {
      return borrower.readTensor(object, port);
    });
  }

  /// Calls `work` without the GIL.
  template <class Work>
  void withSession(const Borrower& borrower, const Work& work) {
    const nb::gil_scoped_release release;
    borrower.waitForMakers();
    std::unique_lock lock(mutex_);
    if (idle_.empty()) idle_.emplace_back(model_);
    if (!model_.states().empty()) return work(idle_.back());

    Session session = std::move(idle_.back());
    idle_.pop_back();
    lock.unlock();
    const auto giveBack = [&] {
      lock.lock();
      idle_.push_back(std::move(session));
    };
    try {
      work(session);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Internal) giveBack();
      throw;
    }
    giveBack();
  }

  Model model_;
  std::mutex mutex_;
  std::vector<Session> idle_;
};

using Ranges = std::vector<std::pair<int64_t, int64_t>>;

Model load(nb::handle source, const std::string& device, Precision precision, int threads,
           const std::map<std::string, Ranges>& shapes,
           const std::map<std::string, std::string>& state, bool tune) {
  Options options{.device = device, .precision = precision, .threads = threads};
  options.state = state;
  options.tune = tune;
  // From any of the compiler's threads, where Python's warnings could neither be traced nor raised.
  options.onWarning = [](const std::string& message) {
    std::fprintf(stderr, "smalti: warning: %s\n", message.c_str());
  };
  for (const auto& [name, ranges] : shapes) {
    std::vector<Range>& shape = options.shapes[name];
    for (const auto& [low, high] : ranges) shape.emplace_back(low, high);
  }
  if (nb::bytes bytes; nb::try_cast(source, bytes)) {
    const std::span onnx(static_cast<const std::byte*>(bytes.data()), bytes.size());
    const nb::gil_scoped_release release;
    return Model::fromBytes(onnx, options);
  }
  const auto path = nb::cast<std::filesystem::path>(source);
  const nb::gil_scoped_release release;
  return Model::load(path, options);
}

/// Text from a model's file, which need not be UTF-8.
nb::object textOf(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

nb::list describe(const Ports& ports) {
  nb::list described;
  for (const Port& port : ports) {
    nb::list shape;
    for (const auto& [sizes, name] : port.shape)
      shape.append(sizes.low == sizes.high ? nb::cast(sizes.low) : textOf(name));
    described.append(
        nb::make_tuple(textOf(port.name), nameOf(port.type), shape, port.sequence, port.optional));
  }
  return described;
}

nb::tuple describe(const Metadata& metadata) {
  nb::dict properties;
  for (const auto& [key, value] : metadata.properties) properties[textOf(key)] = textOf(value);
  return nb::make_tuple(textOf(metadata.producer), textOf(metadata.graphName),
                        textOf(metadata.domain), textOf(metadata.description), metadata.version,
                        properties);
}

void raise(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const char* name = error.kind() == ErrorKind::InvalidInput  ? "InvalidInput"
                       : error.kind() == ErrorKind::Unsupported ? "Unsupported"
                                                                : "Error";
    const nb::object type = nb::module_::import_("smalti._errors").attr(name);
    PyErr_SetObject(type.ptr(), textOf(error.what()).ptr());
  }
}

void define(nb::module_& module) {
  nb::set_leak_warnings(false);  // A session may well live until the process ends
  nb::register_exception_translator(raise);
  module.attr("version") = version();
  module.def("load_plugin", loadPlugin, "Loads a shared library of custom operators, for good.");
  module.def("devices", [] {
    nb::list devices;
    for (const DeviceInfo& it : listDevices())
      devices.append(
          nb::make_tuple(it.name, textOf(it.description), it.isCpu, textOf(it.obstacle)));
    return devices;
  });
  nb::enum_<Precision>(module, "Precision")
      .value("fp32", Precision::Float32)
      .value("tf32", Precision::TensorFloat32)
      .value("fp16", Precision::Float16)
      .value("bf16", Precision::BFloat16);
  nb::class_<Model>(module, "Model")
      .def_static("load", load)
      .def("device", &Model::device)
      .def("inputs", [](const Model& model) { return describe(model.inputs()); })
      .def("outputs", [](const Model& model) { return describe(model.outputs()); })
      .def("states", [](const Model& model) { return describe(model.states()); })
      .def("metadata", [](const Model& model) { return describe(model.metadata()); });
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<Model>())
      .def("run", &Runner::run, nb::arg().none(), nb::arg())
      .def("run_dlpack", &Runner::runDlpack, nb::arg().none(), nb::arg())
      .def("run_into", &Runner::runInto)
      .def("reset_states", &Runner::resetStates)
      .def("read_state", &Runner::readState)
      .def("write_state", &Runner::writeState);
}

}  // namespace
}  // namespace smalti::python

NB_MODULE(_native, module) { smalti::python::define(module); }  // NOLINT: the macro's own names
