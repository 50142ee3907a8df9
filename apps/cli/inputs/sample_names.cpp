#include "cli/inputs/sample_names.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <cstring>
#include <utility>

#include "common/errors.h"
#include "common/files.h"
#include "common/samples.h"

namespace smalti::cli {
namespace {

constexpr size_t longestLine = 1 << 16;

bool listHasMore() {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  return poll(&input, 1, 0) > 0;
}

/// Refuses the start of anything that is often mistaken for a list in UTF-8.
void checkIsList(std::string_view start) {
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF"))
    invalidInput("the list on the standard input is UTF-16; save it as UTF-8");
  for (const char* signature : {"\xFF\xD8\xFF", "\x89PNG", "\x93NUMPY"}) {
    if (start.starts_with(signature))
      invalidInput("the standard input is a file's contents, and \"-\" takes a list of names");
  }
}

}  // namespace

SampleNames::SampleNames(const std::vector<std::string>& sources, std::vector<Port> ports)
    : ports_(std::move(ports)) {
  for (const std::string& source : sources) {
    for (std::string& name : source == "-" ? std::vector{source} : expand(source))
      names_.push_back(std::move(name));
  }
  const auto lists = std::ranges::count(sources, "-");
  if (lists > 1) invalidInput("\"-\" is given twice, and there is one standard input");
  if (lists == 0) count_ = std::ssize(names_);
}

std::vector<std::string> SampleNames::expand(const std::string& source) const {
  std::error_code ignored;
  if (!std::filesystem::is_directory(source, ignored)) return {source};
  std::vector<std::string> names = findSamples(source, ports_, StrayImages::Listed);
  // An earlier job may have left its results among its samples.
  std::erase_if(names, [&](const std::filesystem::path& name) {
    const std::filesystem::path folder = name.parent_path();
    return name != source && exists(folder / "samples.jsonl", ignored) &&
           !equivalent(folder, source, ignored) && name.extension() == ".npy";
  });
  // 2.npy comes before 10.npy, as a stream's chunks must.
  std::ranges::sort(names, [](const std::string& a, const std::string& b) {
    return strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return names;
}

void SampleNames::readList() {
  std::array<char, 4096> piece{};
  const ssize_t count = TEMP_FAILURE_RETRY(read(STDIN_FILENO, piece.data(), piece.size()));
  if (count < 0) invalidInput("cannot read the standard input: {}", std::strerror(errno));
  std::vector<std::string> lines;
  boost::split(lines, unfinishedLine_.append(piece.data(), count),
               [](char c) { return c == '\n' || c == '\r' || c == '\0'; });
  if (count == 0) {
    names_.pop_front();
  } else {
    unfinishedLine_ = std::move(lines.back());
    lines.pop_back();
  }
  if (unfinishedLine_.size() > longestLine)
    invalidInput("a line of the list on the standard input is over {} bytes", longestLine);
  std::vector<std::string> names;
  for (std::string& line : lines) {
    if (std::exchange(isAtStart_, false)) {
      checkIsList(line);
      dropByteOrderMark(line);
    }
    if (line.find_first_not_of(" \t") == std::string::npos) continue;
    try {
      std::ranges::move(expand(line == "-" ? "./-" : line), std::back_inserter(names));
    } catch (const std::exception&) {
      names.push_back(line);  // It fails as one sample, and the rest go on
    }
  }
  names_.insert(names_.begin(), names.begin(), names.end());
}

std::optional<std::string> SampleNames::next(bool mayWait) {
  while (!names_.empty() && names_.front() == "-") {
    if (!mayWait && !listHasMore()) return std::nullopt;
    readList();
  }
  if (names_.empty()) return std::nullopt;
  std::string name = std::move(names_.front());
  names_.pop_front();
  return name;
}

}  // namespace smalti::cli
