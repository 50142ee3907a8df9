#include "cli/outputs/text.h"

#include <algorithm>
#include <cstdio>

#include "common/progress.h"

namespace smalti::cli {

std::string printable(std::string_view text) {
  std::string safe(text);
  const auto isControl = [](unsigned char c) {
    return (c < ' ' && c != '\n' && c != '\t') || c == 127;
  };
  std::replace_if(safe.begin(), safe.end(), isControl, '?');
  return safe;
}

void printText(std::string_view text) {
  const Progress::Pause pause;
  fmt::print("{}", printable(text));
}

void flushOutput() {
  if (std::fflush(stdout) != 0)
    throw Error(ErrorKind::Internal, "cannot write the standard output");
}

std::string countOf(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

void printNotice(std::string_view message) {
  const Progress::Pause pause;
  std::fflush(stdout);
  std::fprintf(stderr, "smalti: %s\n", printable(message).c_str());
}

std::vector<Tensor> tensorsIn(const Value& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) return {*tensor};
  const auto* sequence = std::get_if<Sequence>(&value);
  return sequence != nullptr ? *sequence : Sequence();
}

}  // namespace smalti::cli
