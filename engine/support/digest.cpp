#include "engine/support/digest.h"

#include <fmt/core.h>
#define XXH_INLINE_ALL  // One less library for a user to have
#include <xxhash.h>

#include "ops/support/lists.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {

PieceHash hashOfPiece(std::string_view piece) {
  const XXH128_hash_t hash = XXH3_128bits(piece.data(), piece.size());
  return {hash.low64, hash.high64};
}

std::string digestOfPieces(std::span<const PieceHash> hashes) {
  const XXH128_hash_t hash = XXH3_128bits(hashes.data(), hashes.size_bytes());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string digestOf(std::initializer_list<std::string_view> parts) {
  return digestOfPieces(ops::mapped(parts, hashOfPiece));
}

std::vector<std::string> digestsOf(std::span<const std::string_view> texts) {
  constexpr double nanosecondsPerByte = 0.1;
  std::vector<std::string_view> pieces;
  std::vector<size_t> starts{0};
  size_t bytes = 0;
  for (const std::string_view text : texts) {
    for (size_t at = 0; at < text.size(); at += digestPieceBytes)
      pieces.push_back(text.substr(at, digestPieceBytes));
    starts.push_back(pieces.size());
    bytes += text.size();
  }
  std::vector<PieceHash> hashes(pieces.size());
  ops::inParallel(std::ssize(pieces), bytes * nanosecondsPerByte, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) hashes[i] = hashOfPiece(pieces[i]);
  });
  std::vector<std::string> digests;
  for (size_t i = 0; i < texts.size(); ++i)
    digests.push_back(
        digestOfPieces(std::span(hashes).subspan(starts[i], starts[i + 1] - starts[i])));
  return digests;
}

std::string piecewiseDigestOf(std::string_view text) { return digestsOf({&text, 1})[0]; }

}  // namespace smalti::internal::engine
