#pragma once

#include <functional>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace smalti::internal::engine {

/// A 128-bit hash of a list of texts, in hexadecimal.
std::string digestOf(std::initializer_list<std::string_view> parts);
/// The same for one text that is never whole in memory. `next` gives its pieces, then an empty one.
std::string digestOfPieces(const std::function<std::string_view()>& next);

/// For each of several texts, which may be large, a digest of another kind. It takes many threads.
std::vector<std::string> digestsOf(std::span<const std::string_view> texts);

}  // namespace smalti::internal::engine
