#pragma once

// What several of the module's functions take and give. All of it needs the GIL.

#include <nanobind/nanobind.h>
#include <smalti/error.h>
#include <smalti/model.h>

namespace smalti::python {

namespace nb = nanobind;

using Ports = std::vector<Port>;
/// By input, each dimension's least and greatest size.
using Shapes = std::map<std::string, std::vector<std::pair<int64_t, int64_t>>>;

/// Their warnings go to the standard error.
Options optionsOf(const std::string& device, const std::string& precision, int threads,
                  const Shapes& shapes);

/// `role` is "input", "output" or "state".
size_t positionOf(const Ports& ports, nb::handle name, const std::string& role);

/// What `make` makes of the entry for each input, in the order of the ports.
template <class Make>
auto inOrder(const nb::dict& given, const Ports& ports, const Make& make) {
  std::vector<nb::object> objects(ports.size());
  for (const auto [name, object] : given)
    objects[positionOf(ports, name, "input")] = nb::borrow(object);
  std::vector<decltype(make(nb::handle(), ports[0]))> made;
  made.reserve(ports.size());
  for (const Port& port : ports) {
    const nb::handle object = objects[made.size()];
    if (!object && !port.optional)
      throw Error(ErrorKind::InvalidInput, "input \"" + port.name + "\" is missing");
    made.push_back(make(object ? object : nb::handle(Py_None), port));
  }
  return made;
}

/// Text from a model's file, which need not be UTF-8.
nb::object textOf(std::string_view text);

}  // namespace smalti::python
