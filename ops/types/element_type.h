#pragma once

#include <cstdint>
#include <string_view>

namespace smalti::internal::inline ops {

enum class ElementType : uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  /// A mathematical integer: a size, a position or an offset. No tensor has this type.
  Index,
};

constexpr bool isFloat(ElementType type) {
  return type >= ElementType::Float16 && type <= ElementType::Float64;
}
constexpr bool isSigned(ElementType type) {
  return (type >= ElementType::Int8 && type <= ElementType::Int64) || type == ElementType::Index;
}
constexpr bool isUnsigned(ElementType type) {
  return type >= ElementType::UInt8 && type <= ElementType::UInt64;
}
constexpr bool isInteger(ElementType type) { return isSigned(type) || isUnsigned(type); }

/// The type in which elements stored as `type` are computed. The 16-bit floats are storage
/// formats: a load widens them and a store rounds to them.
constexpr ElementType computeType(ElementType type) {
  const bool narrow = type == ElementType::Float16 || type == ElementType::BFloat16;
  return narrow ? ElementType::Float32 : type;
}

int bytesOf(ElementType type);

/// As NumPy spells it: "float32".
std::string_view nameOf(ElementType type);

}  // namespace smalti::internal::inline ops
