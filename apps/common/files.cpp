#include "files.h"

#include <smalti/files.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "describe.h"
#include "errors.h"

namespace smalti {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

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
  std::error_code ignored;
  const auto status = std::filesystem::symlink_status(path, ignored);
  if (!exists(status) || is_regular_file(status)) {
    NewFile whole(path);
    whole.append(contents);
    whole.publish();
    return;
  }
  File file(std::fopen(path.c_str(), "wb"), std::fclose);
  if (!file) invalidInput("cannot write {}: {}", path, std::strerror(errno));
  if (std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fclose(file.release()) != 0) {
    throw Error(ErrorKind::Internal,
                fmt::format("cannot write {}: {}", path, std::strerror(errno)));
  }
}

void dropByteOrderMark(std::string& text) {
  constexpr std::string_view mark = "\xEF\xBB\xBF";
  if (text.starts_with(mark)) text.erase(0, mark.size());
}

std::string fileStemOf(const Port& port) {
  std::string stem = port.name;
  std::replace_if(stem.begin(), stem.end(), [](char c) { return c == '/' || c == '\0'; }, '_');
  return stem;
}

}  // namespace smalti
