#pragma once

// One input of a model: read from a file, or made up.

#include <smalti/value.h>

#include "image.h"

namespace smalti {

bool isFloat(ElementType type);
/// Whether it is always one tensor, and not of strings.
bool isOfNumbers(const Port& port);

/// A float may round, as NumPy's default of float64 must. No other value may change.
Tensor convertInput(const Tensor& tensor, ElementType type);

/// A .npy, .pb or image file, converted for the port.
Value readInput(const std::string& path, const Port& port, const ImageFlags& images);
/// Refuses a sequence or an empty optional.
Tensor tensorFor(const Port& port, const Value& value);

/// By the names of dimensions.
using Sizes = std::map<std::string, int64_t>;

/// `known`, and a size for each other named dimension: the top of its range, or if it has none, 1
/// for a first dimension and 128 for any other.
Sizes typicalSizes(const std::vector<Port>& ports, Sizes known = {});

Shape shapeAt(const Port& port, const Sizes& sizes);

/// Values that are valid for what the port's name suggests, and the same every time.
Tensor makeUp(const Port& port, const Sizes& sizes, unsigned seed);
/// Those values, for people: "normally distributed".
std::string describeMadeUp(const Port& port);

}  // namespace smalti
