#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace smalti::internal::engine {

/// A 128-bit hash of a list of texts, in hexadecimal.
std::string digestOf(std::initializer_list<std::string_view> parts);

// A text that may be large has a digest of another kind, which is made of those of its pieces. Any
// number of threads can then share the work, and need never have the whole in memory.

constexpr size_t digestPieceBytes = 1 << 20;
using PieceHash = std::array<uint64_t, 2>;

PieceHash hashOfPiece(std::string_view piece);
std::string digestOfPieces(std::span<const PieceHash> hashes);
std::string piecewiseDigestOf(std::string_view text);
/// The same for each text, with the work shared evenly.
std::vector<std::string> digestsOf(std::span<const std::string_view> texts);

}  // namespace smalti::internal::engine
