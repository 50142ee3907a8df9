#include "engine/support/digest.h"

#include <fmt/core.h>
#define XXH_INLINE_ALL  // One less library for a user to have
#include <xxhash.h>

#include <span>
#include <vector>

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

}  // namespace smalti::internal::engine
