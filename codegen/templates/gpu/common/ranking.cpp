#include "codegen/templates/gpu/common/ranking.h"

#include <algorithm>

namespace smalti::internal::codegen {

Candidates fastestOfBoth(const Target& target, Candidates plain, Candidates split) {
  const auto shorten = [](Candidates& list, size_t most) {
    if (list.size() > most) list.erase(list.begin() + most, list.end());
  };
  shorten(plain, shortList - 1);
  shorten(split, shortList - 1);
  plain.insert(plain.end(), split.begin(), split.end());
  std::ranges::stable_sort(
      plain, {}, [&](const Candidate& it) { return cyclesOf(it.work.value(), target.processors); });
  shorten(plain, shortList);
  return plain;
}

}  // namespace smalti::internal::codegen
