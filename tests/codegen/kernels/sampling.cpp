#include "tests/codegen/kernels/sampling.h"

#include <algorithm>
#include <cstdlib>
#include <string>

namespace smalti::internal::tests {

std::vector<size_t> furtherCandidates(std::string_view name, size_t count, size_t sample) {
  if (const char* setting = std::getenv("SMALTI_TEST_CANDIDATES")) {
    sample = std::string_view(setting) == "all" ? everyCandidate : std::stoul(setting);
  }
  const size_t others = count - 1;
  const size_t taken = std::min(others, std::max<size_t>(sample, 1) - 1);
  const size_t start = std::hash<std::string_view>()(name) % count;
  std::vector<size_t> chosen;
  for (size_t turn = 0; turn < taken; ++turn) {
    chosen.push_back(1 + (start + turn * others / taken) % others);
  }
  std::sort(chosen.begin(), chosen.end());
  return chosen;
}

}  // namespace smalti::internal::tests
