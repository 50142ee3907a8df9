// smalti._native: the part of the package that a call passes through. _native.pyi has its types.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <smalti/generation.h>
#include <smalti/kernel.h>
#include <smalti/overrides.h>
#include <smalti/tools.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "arguments.h"
#include "arrays.h"
#include "budget.h"
#include "call_progress.h"
#include "generation.h"
#include "gil.h"
#include "interruption.h"
#include "session_pool.h"

namespace smalti::python {
namespace {

/// Python's Model. Destroying a model waits for its background compilation, so the last copy of
/// this, which must outlive the model's sessions, lets other threads have the GIL meanwhile.
class SharedModel {
 public:
  explicit SharedModel(Model model)
      : model_(new Model(std::move(model)), [](const Model* last) {
          const WithoutGil release;
          delete last;
        }) {}

  const Model& operator*() const { return *model_; }
  const Model* operator->() const { return model_.get(); }

 private:
  std::shared_ptr<const Model> model_;
};

/// A model that any number of threads may run.
class Runner {
 public:
  explicit Runner(SharedModel model)
      : model_(std::move(model)), device_(*model_), sessions_(*model_) {}

  nb::list run(nb::handle names, const nb::dict& feed, nb::handle runOptions) {
    const std::vector<size_t> wanted = positionsOf(names);
    Borrower borrower(device_);
    const std::vector<Value> inputs =
        inOrder(feed, model_->inputs(),
                [&](nb::handle object, const Port& port) { return borrower.read(object, port); });
    std::vector<Value> outputs;
    withSession(borrower, runOptions, [&](Session& session, const RunOptions& options) {
      outputs = session.runValues(inputs, options);
    });
    nb::list arrays;
    for (const size_t position : wanted) arrays.append(toNumpy(outputs[position]));
    return arrays;
  }

  /// `places` says by name where each wanted output goes: into an array, with None into a new one,
  /// or with True into a new Buffer. Those are returned, in that order.
  nb::list runPlaced(const nb::dict& places, const nb::dict& feed, nb::handle runOptions) {
    const Ports& ports = model_->outputs();
    Borrower borrower(device_);
    const std::vector<Tensor> inputs = inOrder(
        feed, model_->inputs(),
        [&](nb::handle object, const Port& port) { return borrower.readTensor(object, port); });
    std::vector<std::optional<Tensor>> given(ports.size());
    std::vector<Location> locations(ports.size(), Location::Device);  // Also of those not wanted
    for (const auto [name, place] : places) {
      const size_t position = positionOf(ports, name, "output");
      if (place.is_none()) {
        locations[position] = Location::Host;
      } else if (!place.is(Py_True)) {
        given[position] = borrower.writable(place, ports[position]);
      }
    }

    std::vector<Tensor> outputs;
    withSession(borrower, runOptions, [&](Session& session, const RunOptions& options) {
      const bool allGiven = std::ranges::all_of(given, &std::optional<Tensor>::has_value);
      const auto shapes = allGiven ? std::vector<Shape>() : session.outputShapes(inputs, options);
      for (size_t i = 0; i < ports.size(); ++i) {
        outputs.push_back(given[i] ? *given[i]
                          : ports[i].type == ElementType::String
                              ? Tensor(ElementType::String, shapes[i])
                              : device_.allocate(ports[i].type, shapes[i], locations[i]));
      }
      session.run(inputs, outputs, options);
    });

    nb::list made;
    for (const auto [name, place] : places) {
      const Tensor& output = outputs[positionOf(ports, name, "output")];
      made.append(place.is_none()     ? toNumpy(output)
                  : place.is(Py_True) ? nb::cast(Buffer{device_, output})
                                      : nb::borrow(place));
    }
    return made;
  }

  void resetStates() {
    withSession(Borrower(device_), [](Session& session) { session.resetStates(); });
  }

  nb::object readState(const std::string& name) {
    Value value;
    withSession(Borrower(device_), [&](Session& session) { value = session.readState(name); });
    return toNumpy(value);
  }

  void writeState(nb::handle name, nb::handle object) {
    const Port& port = model_->states()[positionOf(model_->states(), name, "state")];
    Borrower borrower(device_);
    const Tensor value = borrower.readTensor(object, port);
    withSession(borrower, [&](Session& session) { session.writeState(port.name, value); });
  }

 private:
  /// None, or no names at all, stands for every output.
  std::vector<size_t> positionsOf(nb::handle names) const {
    std::vector<size_t> positions;
    if (!names.is_none()) {
      for (const nb::handle name : names)
        positions.push_back(positionOf(model_->outputs(), name, "output"));
    }
    if (positions.empty()) {
      positions.resize(model_->outputs().size());
      std::iota(positions.begin(), positions.end(), 0);
    }
    return positions;
  }

  template <class Work>
  void withSession(const Borrower& borrower, const Work& work) {
    withSession(borrower, Py_None, [&](Session& session, const RunOptions&) { work(session); });
  }

  /// Calls `work` without the GIL, and with the options by which Python can stop it.
  template <class Work>
  void withSession(const Borrower& borrower, nb::handle runOptions, const Work& work) {
    Interruption interruption(runOptions);
    SessionPool::Loan loan(sessions_);
    try {
      const WithoutGil release;
      const CallProgress progress;
      borrower.waitForMakers();
      const RunOptions options = interruption.options();
      work(loan.open(options), options);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::Stopped) interruption.raise();
      if (error.kind() == ErrorKind::Internal) loan.discard();
      throw;
    }
  }

  SharedModel model_;
  Device device_;
  SessionPool sessions_;
};

/// Of a dense array of uint8, for as long as that lives.
std::span<const std::byte> bytesIn(nb::handle object) {
  const auto array = nb::cast<nb::ndarray<const uint8_t, nb::c_contig>>(object, false);
  return std::as_bytes(std::span(array.data(), array.size()));
}

Overrides overridesOf(nb::handle given) {
  Overrides overrides{
      .shared = nb::cast<std::set<std::string>>(given.attr("shared")),
      .externalFolder = nb::cast<std::filesystem::path>(given.attr("folder")),
      .sizesByDenotation = nb::cast<std::map<std::string, int64_t>>(given.attr("sizes"))};
  for (const auto [name, parts] : nb::dict(given.attr("initializers"))) {
    const ElementType type = typeNamed(nb::cast<std::string>(parts[0]));
    void* data = const_cast<std::byte*>(bytesIn(parts[2]).data());
    overrides.initializers.emplace(nb::cast<std::string>(name),
                                   Tensor::borrow(type, nb::cast<Shape>(parts[1]), data));
  }
  for (const auto [name, file] : nb::dict(given.attr("files")))
    overrides.externalFiles.emplace(nb::cast<std::string>(name), bytesIn(file));
  return overrides;
}

/// `source` is a path or bytes. `overrides` is None, or a smalti._options.Overrides.
SharedModel load(nb::handle source, const std::string& device, const std::string& precision,
                 int threads, const Shapes& shapes, const std::map<std::string, std::string>& state,
                 bool tune, bool compileInBackground, bool showsProgress, nb::handle overrides) {
  Options options = optionsOf(device, precision, threads, shapes);
  options.state = state;
  options.tune = tune;
  options.compileInBackground = compileInBackground;
  const CallProgress progress(options, showsProgress);
  std::optional<Overrides> given;
  if (!overrides.is_none()) given = overridesOf(overrides);

  if (nb::bytes bytes; nb::try_cast(source, bytes)) {
    const std::span onnx(static_cast<const std::byte*>(bytes.data()), bytes.size());
    const WithoutGil release;
    return SharedModel(given ? loadWithOverrides(onnx, *given, options)
                             : Model::fromBytes(onnx, options));
  }
  const auto path = nb::cast<std::filesystem::path>(source);
  const WithoutGil release;
  return SharedModel(given ? loadWithOverrides(path, *given, options) : Model::load(path, options));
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
    const char* name = dynamic_cast<const PromptTooLong*>(&error) ? "PromptTooLong"
                       : dynamic_cast<const Overloaded*>(&error)  ? "Overloaded"
                       : error.kind() == ErrorKind::InvalidInput  ? "InvalidInput"
                       : error.kind() == ErrorKind::Unsupported   ? "Unsupported"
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
  module.def("build_engine", buildFor, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none());
  module.def("quantize_model", quantizeWithin);
  defineGenerator(module);
  nb::class_<Buffer>(module, "Buffer")
      .def_prop_ro("device", [](const Buffer& it) { return it.device.name(); })
      .def_prop_ro("element", [](const Buffer& it) { return nameOf(it.tensor.type()); })
      .def_prop_ro("shape", [](const Buffer& it) { return it.tensor.shape(); })
      .def_prop_ro("address",
                   [](const Buffer& it) { return reinterpret_cast<uintptr_t>(it.tensor.data()); })
      .def("read", [](const Buffer& it) { return toNumpy(it.read()); })
      .def("write", &Buffer::write)
      .def("dlpack", [](nb::handle_t<Buffer> it) { return toDlpack(it); });
  nb::class_<SharedModel>(module, "Model")
      .def_static("load", load, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
                  nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("device", [](const SharedModel& model) { return model->device(); })
      .def(
          "device_failure", [](const SharedModel& model) { return deviceFailure(*model); },
          nb::call_guard<WithoutGil>())
      .def(
          "await_compilation", [](const SharedModel& model) { model->awaitCompilation(); },
          nb::call_guard<WithoutGil>())
      .def("inputs", [](const SharedModel& model) { return describe(model->inputs()); })
      .def("outputs", [](const SharedModel& model) { return describe(model->outputs()); })
      .def("states", [](const SharedModel& model) { return describe(model->states()); })
      .def("metadata", [](const SharedModel& model) { return describe(model->metadata()); });
  nb::class_<Device>(module, "Device")
      .def_static(
          "open", [](const std::string& name) { return Device(name); },
          nb::call_guard<WithoutGil>())
      .def("__init__",
           [](Device* device, const SharedModel& model) { new (device) Device(*model); })
      .def("allocate",
           [](const Device& device, std::string_view element, const Shape& shape) {
             return Buffer{device, device.allocate(typeNamed(element), shape)};
           })
      .def("borrow",
           [](const Device& device, std::string_view element, const Shape& shape,
              uintptr_t address) {
             void* data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
             return Buffer{device,
                           Tensor::borrow(typeNamed(element), shape, data, Location::Device)};
           })
      .def("adopt", Buffer::adopt)
      .def("synchronize", nb::overload_cast<>(&Device::synchronize, nb::const_),
           nb::call_guard<WithoutGil>())
      .def(
          "wait_for_stream",
          [](const Device& device, uintptr_t stream) {
            // NOLINTNEXTLINE(performance-no-int-to-ptr)
            device.synchronize(reinterpret_cast<void*>(stream));
          },
          nb::call_guard<WithoutGil>());
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<SharedModel>())
      .def("run", &Runner::run, nb::arg().none(), nb::arg(), nb::arg().none())
      .def("run_placed", &Runner::runPlaced, nb::arg(), nb::arg(), nb::arg().none())
      .def("reset_states", &Runner::resetStates)
      .def("read_state", &Runner::readState)
      .def("write_state", &Runner::writeState);
}

}  // namespace
}  // namespace smalti::python

NB_MODULE(_native, module) { smalti::python::define(module); }  // NOLINT: the macro's own names
