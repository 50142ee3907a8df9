#include "engine/support/digest.h"

#include <fmt/core.h>
#define XXH_INLINE_ALL  // One less library for a user to have
#include <xxhash.h>

#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

std::string digestOfHashes(std::span<const XXH128_hash_t> hashes) {
  const XXH128_hash_t hash = XXH3_128bits(hashes.data(), hashes.size_bytes());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace

std::string digestOf(std::initializer_list<std::string_view> parts) {
  std::vector<XXH128_hash_t> hashes;
  for (const std::string_view part : parts)
    hashes.push_back(XXH3_128bits(part.data(), part.size()));
  return digestOfHashes(hashes);
}

std::string digestOfPieces(const std::function<std::string_view()>& next) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  for (std::string_view piece = next(); !piece.empty(); piece = next())
    XXH3_128bits_update(&state, piece.data(), piece.size());
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return digestOfHashes({&hash, 1});
}

std::vector<std::string> digestsOf(std::span<const std::string_view> texts) {
  constexpr size_t pieceBytes = 1 << 20;
  constexpr double nanosecondsPerByte = 0.1;
  std::vector<std::string_view> pieces;
  std::vector<size_t> starts{0};
  size_t bytes = 0;
  for (const std::string_view text : texts) {
    for (size_t at = 0; at < text.size(); at += pieceBytes)
      pieces.push_back(text.substr(at, pieceBytes));
    starts.push_back(pieces.size());
    bytes += text.size();
  }
  std::vector<XXH128_hash_t> hashes(pieces.size());
  ops::inParallel(std::ssize(pieces), bytes * nanosecondsPerByte, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i)
      hashes[i] = XXH3_128bits(pieces[i].data(), pieces[i].size());
  });
  std::vector<std::string> digests;
  for (size_t i = 0; i < texts.size(); ++i)
    digests.push_back(
        digestOfHashes(std::span(hashes).subspan(starts[i], starts[i + 1] - starts[i])));
  return digests;
}

}  // namespace smalti::internal::engine
