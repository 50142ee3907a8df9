#include "engine/api/common/by_name.h"

#include <fmt/core.h>

#include <algorithm>

namespace smalti {
namespace {

/// Of ports or of named tensors.
std::string namesOf(const auto& items) {
  std::string names;
  for (const auto& item : items)
    names += fmt::format("{}\"{}\"", names.empty() ? "" : ", ", item.name);
  return names.empty() ? "none" : names;
}

bool has(const std::vector<Port>& ports, std::string_view name) {
  return std::ranges::find(ports, name, &Port::name) != ports.end();
}

/// Says what is wrong with names that are not the ports'.
std::string faultOf(const NamedTensors& given, const Model& model, const std::vector<Port>& ports) {
  const std::string_view role = &ports == &model.inputs() ? "input" : "output";
  const auto countOf = [&](std::string_view name) {
    return std::ranges::count(given, name, &NamedTensor::name);
  };
  for (const auto& [name, tensor] : given) {
    if (!has(ports, name) && has(model.states(), name))
      return fmt::format("\"{}\" is a state, which the session keeps; writeState sets it", name);
    if (!has(ports, name))
      return fmt::format("the model has no {} \"{}\"; it has {}", role, name, namesOf(ports));
    if (countOf(name) > std::ranges::count(ports, name, &Port::name))
      return fmt::format("{} \"{}\" is given more than once", role, name);
  }
  const auto lacking = std::ranges::find_if(ports, [&](const Port& port) {
    return countOf(port.name) < std::ranges::count(ports, port.name, &Port::name);
  });
  return fmt::format("{} \"{}\" is missing", role, lacking->name);
}

}  // namespace

const Tensor& NamedTensors::at(std::string_view name) const {
  const auto found = std::ranges::find(tensors_, name, &NamedTensor::name);
  if (found != tensors_.end()) return found->tensor;
  throw Error(ErrorKind::InvalidInput,
              fmt::format("no tensor is named \"{}\"; there are {}", name, namesOf(tensors_)));
}

void detail::arrange(const NamedTensors& given, const Model& model, const std::vector<Port>& ports,
                     std::vector<Tensor>& arranged) {
  arranged.clear();
  for (auto port = ports.begin(); port != ports.end(); ++port) {
    // A model may list one output twice. Each then takes a tensor of its own, in order.
    auto skipped = std::ranges::count(ports.begin(), port, port->name, &Port::name);
    const auto found = std::ranges::find_if(
        given, [&](const NamedTensor& it) { return it.name == port->name && skipped-- == 0; });
    if (found != given.end()) arranged.push_back(found->tensor);
  }
  if (arranged.size() == ports.size() && given.size() == ports.size()) return;
  arranged.clear();
  throw Error(ErrorKind::InvalidInput, faultOf(given, model, ports));
}

NamedTensors detail::withNames(const std::vector<Tensor>& tensors, const std::vector<Port>& ports) {
  NamedTensors named;
  for (size_t i = 0; i < ports.size(); ++i) named.add(ports[i].name, tensors[i]);
  return named;
}

}  // namespace smalti
