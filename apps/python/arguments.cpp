#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "../common/flags.h"
#include "../common/progress.h"

namespace smalti::python {

Options optionsOf(const std::string& device, const std::string& precision, int threads,
                  const Shapes& shapes) {
  Options options{.device = device, .precision = precisionOf(precision), .threads = threads};
  // From any of the compiler's threads, where Python's warnings could neither be traced nor raised.
  options.onWarning = [](const std::string& message) {
    const Progress::Pause pause;
    std::fprintf(stderr, "smalti: warning: %s\n", message.c_str());
  };
  for (const auto& [name, ranges] : shapes) {
    std::vector<Range>& shape = options.shapes[name];
    for (const auto& [low, high] : ranges) shape.emplace_back(low, high);
  }
  return options;
}

size_t positionOf(const Ports& ports, nb::handle name, const std::string& role) {
  std::string_view text;
  const bool isText = nb::try_cast(name, text);
  const auto found = std::ranges::find(ports, text, &Port::name);
  if (isText && found != ports.end()) return found - ports.begin();
  std::string message = "the model has no " + role + " " + nb::repr(name).c_str() + "; it has";
  for (const Port& port : ports) message += " \"" + port.name + '"';
  throw Error(ErrorKind::InvalidInput, ports.empty() ? message + " none" : message);
}

nb::object textOf(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

}  // namespace smalti::python
