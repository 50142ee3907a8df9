#include "inputs.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <random>

#include "text.h"

namespace smalti::cli {
namespace {

std::string listOf(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  for (const Port& port : ports)
    names.push_back(fmt::format("\"{}\" {}", port.name, describe(port)));
  return ports.empty() ? "no inputs" : fmt::to_string(fmt::join(names, ", "));
}

/// The port that a flag names. Both names and paths may hold "=", so the longest name wins.
std::optional<size_t> portNamedIn(const std::string& flag, const std::vector<Port>& ports) {
  std::optional<size_t> named;
  for (size_t i = 0; i < ports.size(); ++i) {
    const bool longer = !named || ports[i].name.size() > ports[*named].name.size();
    if (longer && flag.starts_with(ports[i].name + "=")) named = i;
  }
  std::error_code ignored;
  if (!named && flag.find('=') != std::string::npos && !std::filesystem::exists(flag, ignored)) {
    invalidInput("there is no input \"{}\": the model takes {}", flag.substr(0, flag.find('=')),
                 listOf(ports));
  }
  return named;
}

std::vector<std::optional<std::string>> filesOf(const Arguments& arguments,
                                                const std::vector<Port>& ports) {
  std::vector<std::optional<std::string>> files(ports.size());
  std::vector<std::string> unnamed;
  for (const std::string& flag : arguments.inputs) {
    const std::optional<size_t> port = portNamedIn(flag, ports);
    if (!port) {
      unnamed.push_back(flag);
      continue;
    }
    if (files[*port]) invalidInput("input \"{}\" is given twice", ports[*port].name);
    files[*port] = flag.substr(ports[*port].name.size() + 1);
  }
  for (const std::string& file : unnamed) {
    const auto free = std::find(files.begin(), files.end(), std::nullopt);
    if (free == files.end())
      invalidInput("{} is one input too many: the model takes {}", file, listOf(ports));
    *free = file;
  }
  return files;
}

/// Values that are valid for what the port's name suggests, and the same every time.
Tensor makeUp(const Port& port, const std::map<std::string, int64_t>& sizes, unsigned seed) {
  Shape shape;
  for (const auto& [range, name] : port.shape)
    shape.push_back(name.empty() ? range.low : sizes.at(name));
  const auto suggests = [&](std::string_view word) {
    return port.name.find(word) != std::string::npos;
  };
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  std::function<double(int64_t)> element = [](int64_t) { return 1; };
  if (suggests("mask") || port.type == ElementType::Bool) {
    // Nothing is masked.
  } else if (isFloat(port.type)) {
    element = [&](int64_t) { return normal(random); };
  } else if (suggests("type") || suggests("segment")) {
    element = [](int64_t) { return 0; };
  } else if (suggests("position") && !shape.empty()) {
    element = [&](int64_t position) { return position % shape.back(); };
  } else if (suggests("ids") || suggests("token")) {
    constexpr int smallVocabulary = 100;
    element = [&](int64_t) { return random() % smallVocabulary; };
  }
  Tensor tensor(port.type, shape);
  for (int64_t i = 0, elements = tensor.elements(); i < elements; ++i) tensor.set(i, element(i));
  return tensor;
}

/// A float may round, as NumPy's default of float64 must. No other value may change.
Tensor convert(const Tensor& tensor, ElementType type) {
  if (tensor.type() == type || !isFloat(tensor.type()) || !isFloat(type))
    return tensor.convert(type);
  Tensor rounded(type, tensor.shape());
  for (int64_t i = 0, elements = tensor.elements(); i < elements; ++i) {
    const double value = tensor.at(i);
    rounded.set(i, value);
    if (std::isfinite(value) && !std::isfinite(rounded.at(i)))
      invalidInput("{} cannot hold element {}, {}", nameOf(type), i, value);
  }
  return rounded;
}

}  // namespace

bool isFloat(ElementType type) { return nameOf(type).find("float") != std::string_view::npos; }

Value readInput(const std::string& path, const Port& port, const Arguments& arguments) {
  if (isImage(path)) return readImage(path, port, arguments);
  Value value = readValue(path, port);
  if (!std::holds_alternative<Tensor>(value)) return value;
  try {
    return convert(std::get<Tensor>(value), port.type);
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("{}: {}; input \"{}\" is {}, so save it as that", path,
                                          error.what(), port.name, nameOf(port.type)));
  }
}

Tensor tensorFor(const Port& port, const Value& value) {
  if (!port.sequence && std::holds_alternative<Tensor>(value)) return std::get<Tensor>(value);
  unsupported("input \"{}\" is not a tensor, so only run and verify take it", port.name);
}

std::map<std::string, int64_t> typicalSizes(const std::vector<Port>& ports,
                                            std::map<std::string, int64_t> known) {
  for (const Port& port : ports) {
    for (size_t i = 0; i < port.shape.size(); ++i) {
      const auto& [range, name] = port.shape[i];
      const int64_t guess = std::max<int64_t>(range.low, i == 0 ? 1 : 128);
      if (!name.empty()) known.emplace(name, range.high == Range::unlimited ? guess : range.high);
    }
  }
  return known;
}

std::vector<Value> valuesOf(const Arguments& arguments, const std::vector<Port>& ports,
                            IfMissing ifMissing) {
  const std::vector<std::optional<std::string>> files = filesOf(arguments, ports);
  std::map<size_t, Value> given;
  std::map<std::string, int64_t> sizes;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!files[i] && ports[i].optional) {
      given[i] = {};
    } else if (!files[i] &&
               (ifMissing == IfMissing::Refuse || ports[i].type == ElementType::String)) {
      invalidInput("input \"{0}\" {1} is missing: give it with -i {0}=FILE", ports[i].name,
                   describe(ports[i]));
    }
    if (!files[i]) continue;
    const auto* tensor =
        std::get_if<Tensor>(&(given[i] = readInput(*files[i], ports[i], arguments)));
    const Shape shape = tensor != nullptr ? tensor->shape() : Shape();
    for (size_t j = 0; j < std::min(shape.size(), ports[i].shape.size()); ++j) {
      sizes.emplace(ports[i].shape[j].name, shape[j]);
    }
  }
  sizes = typicalSizes(ports, sizes);
  std::vector<Value> inputs;
  for (size_t i = 0; i < ports.size(); ++i) {
    inputs.push_back(given.contains(i) ? given.at(i) : makeUp(ports[i], sizes, i));
  }
  return inputs;
}

std::vector<Tensor> inputsOf(const Arguments& arguments, const std::vector<Port>& ports) {
  std::vector<Tensor> tensors;
  for (const Value& value : valuesOf(arguments, ports, IfMissing::MakeUp))
    tensors.push_back(tensorFor(ports[tensors.size()], value));
  return tensors;
}

}  // namespace smalti::cli
