#include "text.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

namespace smalti::cli {
namespace {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

/// Clears the line that a progress bar is on.
const char* wipe() { return isatty(STDERR_FILENO) != 0 ? "\r\033[K" : ""; }

}  // namespace

std::string printable(std::string_view text) {
  std::string safe(text);
  const auto isControl = [](unsigned char c) {
    return (c < ' ' && c != '\n' && c != '\t') || c == 127;
  };
  std::replace_if(safe.begin(), safe.end(), isControl, '?');
  return safe;
}

void printNotice(std::string_view message) {
  std::fflush(stdout);
  std::fprintf(stderr, "%ssmalti: %s\n", wipe(), printable(message).c_str());
}

void drawProgress(const std::string& activity, int done, int total) {
  if (isatty(STDERR_FILENO) == 0) return;
  constexpr int width = 30;
  const std::string bar(width * done / total, '#');
  std::fputs(wipe(), stderr);
  if (done < total) fmt::print(stderr, "{} [{:<{}}] {}/{}", activity, bar, width, done, total);
}

std::string describe(const Tensor& tensor) {
  return fmt::format("{}[{}]", nameOf(tensor.type()), fmt::join(tensor.shape(), ","));
}

std::string describe(const Port& port) {
  std::vector<std::string> sizes;
  for (const auto& [range, name] : port.shape) {
    sizes.push_back(name.empty() ? std::to_string(range.low)
                    : range.high == Range::unlimited
                        ? name
                        : fmt::format("{}={}..{}", name, range.low, range.high));
  }
  if (!port.ranked) sizes = {"..."};
  return fmt::format("{}{}{}[{}]", port.optional ? "optional " : "",
                     port.sequence ? "sequence of " : "", nameOf(port.type), fmt::join(sizes, ","));
}

std::string describe(const Value& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) return describe(*tensor);
  const auto* sequence = std::get_if<Sequence>(&value);
  return sequence != nullptr ? fmt::format("sequence of {}", sequence->size()) : "absent";
}

std::vector<Tensor> tensorsIn(const Value& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) return {*tensor};
  const auto* sequence = std::get_if<Sequence>(&value);
  return sequence != nullptr ? *sequence : Sequence();
}

std::string describeBytes(int64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  if (bytes < 1000000) return fmt::format("{:.1f} kB", bytes / 1e3);
  return fmt::format("{:.1f} MB", bytes / 1e6);
}

std::string readFile(const std::string& path, int64_t mostBytes) {
  const File file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) invalidInput("{}: {}", path, std::strerror(errno));
  std::string contents;
  std::vector<char> piece(1 << 16);
  while (std::feof(file.get()) == 0) {
    contents.append(piece.data(), std::fread(piece.data(), 1, piece.size(), file.get()));
    if (std::ferror(file.get()) != 0) invalidInput("{}: {}", path, std::strerror(errno));
    if (std::ssize(contents) > mostBytes)
      invalidInput("{}: it is over {}", path, describeBytes(mostBytes));
  }
  return contents;
}

void writeFile(const std::string& path, std::string_view contents) {
  File file(std::fopen(path.c_str(), "wb"), std::fclose);
  if (!file) invalidInput("cannot write {}: {}", path, std::strerror(errno));
  if (std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fclose(file.release()) != 0) {
    throw Error(ErrorKind::Internal,
                fmt::format("cannot write {}: {}", path, std::strerror(errno)));
  }
}

}  // namespace smalti::cli
