#include "inputs.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "errors.h"

namespace smalti {
namespace {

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

Value readInput(const std::string& path, const Port& port, const ImageFlags& images) {
  if (isImage(path)) return readImage(path, port, images);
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

Sizes typicalSizes(const std::vector<Port>& ports, Sizes known) {
  for (const Port& port : ports) {
    for (size_t i = 0; i < port.shape.size(); ++i) {
      const auto& [range, name] = port.shape[i];
      const int64_t guess = std::max<int64_t>(range.low, i == 0 ? 1 : 128);
      if (!name.empty()) known.emplace(name, range.high == Range::unlimited ? guess : range.high);
    }
  }
  return known;
}

Shape shapeAt(const Port& port, const Sizes& sizes) {
  Shape shape;
  for (const auto& [range, name] : port.shape)
    shape.push_back(name.empty() ? range.low : sizes.at(name));
  return shape;
}

Tensor makeUp(const Port& port, const Sizes& sizes, unsigned seed) {
  const Shape shape = shapeAt(port, sizes);
  if (port.type == ElementType::String) return {port.type, shape};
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

}  // namespace smalti
