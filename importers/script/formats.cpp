#include "importers/script/formats.h"

#include <algorithm>

namespace smalti::internal::importers {

const SmallFormat* formatNamed(std::string_view name) {
  using Kind = SmallFormat::Kind;
  static constexpr SmallFormat formats[] = {
      {"int4", Kind::Signed, 4},
      {"int2", Kind::Signed, 2},
      {"uint4", Kind::Unsigned, 4},
      {"uint2", Kind::Unsigned, 2},
      {"float8e4m3fn", Kind::Finite, 8, 3, 7},
      {"float8e4m3fnuz", Kind::UnsignedZero, 8, 3, 8},
      {"float8e5m2", Kind::Ieee, 8, 2, 15},
      {"float8e5m2fnuz", Kind::UnsignedZero, 8, 2, 16},
      {"float8e8m0", Kind::PowerOfTwo, 8, 0, 127},
      {"float6e2m3", Kind::Numeric, 6, 3, 1},
      {"float6e3m2", Kind::Numeric, 6, 2, 3},
      {"float4e2m1", Kind::Numeric, 4, 1, 1},
  };
  const auto* found = std::ranges::find(formats, name, &SmallFormat::name);
  return found != std::end(formats) ? found : nullptr;
}

}  // namespace smalti::internal::importers
