#include "engine/runtime/plan/fusion.h"

#include <fmt/core.h>

#include <algorithm>

#include "engine/support/text.h"

namespace smalti::internal::engine {

KernelCost costOf(const KernelOutline& kernel, const SymbolValues& symbols) {
  const int64_t most = evaluate(kernel.mostReads, symbols);
  int64_t bytes = 0;
  for (const KernelOutline::Buffer& buffer : kernel.buffers)
    bytes += std::min(evaluate(buffer.elements, symbols), most) * bytesOf(buffer.type);
  return {evaluate(kernel.operations, symbols), bytes};
}

std::string summaryOf(const KernelOutline& kernel, const SymbolValues& symbols) {
  std::string text;
  auto size = kernel.sizes.begin();
  for (const char letter : kernel.summary)
    text += letter == '#' ? std::to_string(evaluate(*size++, symbols)) : std::string(1, letter);
  return text;
}

std::string briefly(std::span<const std::string> origins) {
  constexpr size_t mostNamed = 8;
  if (origins.size() <= mostNamed) return join(origins);
  return fmt::format("{} and {} more", join(origins.first(mostNamed)), origins.size() - mostNamed);
}

}  // namespace smalti::internal::engine
