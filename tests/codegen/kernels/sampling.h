#pragma once

#include <cstddef>
#include <limits>
#include <string_view>
#include <vector>

namespace smalti::internal::tests {

constexpr size_t everyCandidate = std::numeric_limits<size_t>::max();

/// Which of a kernel's `count` candidates the test called `name` tries after the favourite: at most
/// `sample` in all, spread evenly from a start that differs between tests.
///
/// SMALTI_TEST_CANDIDATES overrides `sample`, with a number or "all".
std::vector<size_t> furtherCandidates(std::string_view name, size_t count, size_t sample);

}  // namespace smalti::internal::tests
