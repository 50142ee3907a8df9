#pragma once

// The two 16-bit floats, as bits. The conversions have no branches, so loops over them vectorise.

#include <bit>
#include <cstdint>

namespace smalti::internal::inline ops {

struct Float16 {
  uint16_t bits;

  /// Rounds to nearest, ties to even.
  static Float16 from(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    const int32_t magnitude = word & 0x7fffffff;
    // Adding 0.5 leaves a subnormal's digits, rounded, at the bottom of the mantissa.
    const int32_t subnormal =
        std::bit_cast<int32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    const int32_t normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const int32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    const int32_t tiny = -static_cast<int32_t>(magnitude < 0x38800000);
    const int32_t finite = (subnormal & tiny) | (normal & ~tiny);
    const int32_t huge = -static_cast<int32_t>(magnitude >= 0x47800000);
    return {static_cast<uint16_t>((word >> 16 & 0x8000) | (special & huge) | (finite & ~huge))};
  }

  explicit operator float() const {
    const uint32_t magnitude = (bits & 0x7fffu) << 13;
    const uint32_t scaled = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112f);
    const uint32_t special = magnitude >= 0x0f800000 ? 0x7f800000 : 0;
    return std::bit_cast<float>((bits & 0x8000u) << 16 | scaled | special);
  }
};

struct BFloat16 {
  uint16_t bits;

  /// Rounds to nearest, ties to even.
  static BFloat16 from(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    const bool isNaN = (word & 0x7fffffff) > 0x7f800000;
    return {
        static_cast<uint16_t>((isNaN ? word | 0x400000 : word + 0x7fff + (word >> 16 & 1)) >> 16)};
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

}  // namespace smalti::internal::inline ops
