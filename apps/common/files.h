#pragma once

#include <smalti/model.h>

namespace smalti {

/// Refuses a file of over `mostBytes`.
std::string readFile(const std::string& path, int64_t mostBytes);
/// The file appears whole or not at all, unless `path` is a link, a pipe or a device.
void writeFile(const std::string& path, std::string_view contents);

/// That with which Windows starts UTF-8.
void dropByteOrderMark(std::string& text);

/// The port's name, with `_` for each character that a file's name cannot hold.
std::string fileStemOf(const Port& port);

}  // namespace smalti
