#include "inputs.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "errors.h"

namespace smalti {
namespace {

/// What a made-up input holds.
enum class Filling { Normal, Zeros, Ones, Positions, Tokens };

constexpr int smallVocabulary = 100;

Filling fillingOf(const Port& port) {
  const auto suggests = [&](std::string_view word) {
    return port.name.find(word) != std::string::npos;
  };
  if (suggests("mask") || port.type == ElementType::Bool) return Filling::Ones;
  if (isFloat(port.type)) return Filling::Normal;
  if (suggests("type") || suggests("segment")) return Filling::Zeros;
  if (suggests("position") && !port.shape.empty()) return Filling::Positions;
  return suggests("ids") || suggests("token") ? Filling::Tokens : Filling::Ones;
}

}  // namespace

bool isFloat(ElementType type) { return nameOf(type).find("float") != std::string_view::npos; }

bool isOfNumbers(const Port& port) {
  return !port.sequence && !port.optional && port.type != ElementType::String;
}

Tensor convertInput(const Tensor& tensor, ElementType type) {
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

Value readInput(const std::string& path, const Port& port, const ImageFlags& images) {
  if (isImage(path)) return readImage(path, port, images);
  Value value = readValue(path, port);
  if (!std::holds_alternative<Tensor>(value)) return value;
  try {
    return convertInput(std::get<Tensor>(value), port.type);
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
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  const auto element = [&, filling = fillingOf(port)](int64_t position) -> double {
    switch (filling) {
      case Filling::Normal: return normal(random);
      case Filling::Zeros: return 0;
      case Filling::Positions: return position % shape.back();
      case Filling::Tokens: return random() % smallVocabulary;
      default: return 1;
    }
  };
  Tensor tensor(port.type, shape);
  for (int64_t i = 0, elements = tensor.elements(); i < elements; ++i) tensor.set(i, element(i));
  return tensor;
}

std::string describeMadeUp(const Port& port) {
  switch (fillingOf(port)) {
    case Filling::Normal: return "normally distributed";
    case Filling::Zeros: return "all 0";
    case Filling::Positions: return "0, 1, 2...";
    case Filling::Tokens: return fmt::format("random numbers below {}", smallVocabulary);
    default: return port.type == ElementType::Bool ? "all true" : "all 1";
  }
}

}  // namespace smalti
