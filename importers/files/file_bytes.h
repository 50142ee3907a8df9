#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace smalti::internal::importers {

/// A file or a part of one in memory, for as long as a copy of `data` lives.
struct FileBytes {
  std::shared_ptr<std::byte> data;
  size_t size = 0;

  std::string_view text() const { return {reinterpret_cast<const char*>(data.get()), size}; }
};

/// A model in memory: the ModelProto under the name "", and its external data by location.
using ModelFiles = std::map<std::string, FileBytes>;

/// A private copy of a whole file: see InputFile.
FileBytes readFile(const std::filesystem::path& path);

/// It is aligned as a tensor is.
FileBytes copyOf(std::string_view bytes);

/// What a file is, judging by its first bytes, if it is something that gets mistaken for a model or
/// its weights; else empty.
std::string_view describeImpostor(std::string_view contents);

std::string_view withoutByteOrderMark(std::string_view text);

}  // namespace smalti::internal::importers
