#pragma once

// The C++ types that hold elements on the host.

#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>

#include "ops/types/element_type.h"
#include "ops/types/float16.h"

namespace smalti::internal::inline ops {

template <class T>
concept NarrowFloat = std::same_as<T, Float16> || std::same_as<T, BFloat16>;

/// Calls `function` with a zero of the type that stores `type`: a byte for Bool.
template <class Function>
decltype(auto) withNativeType(ElementType type, Function&& function) {
  switch (type) {
    case ElementType::Int8: return function(int8_t{});
    case ElementType::Int16: return function(int16_t{});
    case ElementType::Int32: return function(int32_t{});
    case ElementType::Bool:
    case ElementType::UInt8: return function(uint8_t{});
    case ElementType::UInt16: return function(uint16_t{});
    case ElementType::UInt32: return function(uint32_t{});
    case ElementType::UInt64: return function(uint64_t{});
    case ElementType::Float16: return function(Float16{});
    case ElementType::BFloat16: return function(BFloat16{});
    case ElementType::Float32: return function(float{});
    case ElementType::Float64: return function(double{});
    case ElementType::Int64:
    case ElementType::Index: break;
  }
  return function(int64_t{});
}

/// Op::Cast on native types.
template <class To, class From>
To convert(From value) {
  if constexpr (std::same_as<To, From>) {
    return value;
  } else if constexpr (NarrowFloat<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (NarrowFloat<To>) {
    return To::from(static_cast<float>(value));
  } else if constexpr (std::floating_point<From> && std::integral<To>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return value >= static_cast<From>(Limits::max()) ? Limits::max() : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace smalti::internal::inline ops
