#pragma once

// Numbers of eight bits or fewer. No tensor stores them as such: each format has a carrier, an
// element type that holds all its values exactly, and converting to a format rounds to those
// values.

#include <cstdint>
#include <string_view>

#include "ops/expr/expr.h"

namespace smalti::internal::inline ops {

struct SmallFormat {
  enum class Kind : uint8_t {
    Signed,
    Unsigned,
    Ieee,          ///< With infinities and NaNs
    Finite,        ///< The largest magnitude is NaN
    UnsignedZero,  ///< Finite, and minus zero is the only NaN
    Numeric,       ///< Every code is a number
    PowerOfTwo,    ///< No sign or mantissa; the largest code is NaN
  };

  std::string_view name;
  Kind kind;
  int bits;
  int mantissaBits = 0;
  int bias = 0;

  ElementType carrier() const;
  double decode(int code) const;
  double lowest() const;
  double highest() const;
};

/// How a value that a format lacks is converted to it.
struct SmallRounding {
  /// For PowerOfTwo only: the rest round to nearest, ties to even.
  enum class Direction : uint8_t { Up, Down, Nearest };

  /// Otherwise floats overflow to infinity or NaN, where they have one, and integers wrap.
  bool saturate = false;
  Direction direction = Direction::Up;
};

/// `value` in `format`, as an expression of the carrier's computeType().
Expr roundTo(const SmallFormat& format, const Expr& value, SmallRounding rounding = {});

}  // namespace smalti::internal::inline ops
