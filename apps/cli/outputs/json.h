#pragma once

// Values as JSON on one line. They are written straight to text, since an output may be huge.

#include <smalti/value.h>

namespace smalti::cli {

/// Bytes that are not UTF-8 become U+FFFD.
std::string jsonOfText(std::string_view text);

/// A tensor is lists within lists, a sequence a list of those, and an empty optional null. A float
/// has the fewest digits that give it back; JSON has no numbers for "NaN", "Infinity" and
/// "-Infinity", so those are strings.
std::string jsonOfValue(const Value& value);

}  // namespace smalti::cli
