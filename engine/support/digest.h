#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

namespace smalti::internal::engine {

/// A 128-bit hash of a list of texts, in hexadecimal.
std::string digestOf(std::initializer_list<std::string_view> parts);
/// The same for one text that is never whole in memory. `next` gives its pieces, then an empty one.
std::string digestOfPieces(const std::function<std::string_view()>& next);

}  // namespace smalti::internal::engine
