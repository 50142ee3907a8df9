#pragma once

#include <smalti/model.h>

namespace smalti {

/// Refuses a file of over `mostBytes`.
std::string readFile(const std::string& path, int64_t mostBytes);
void writeFile(const std::string& path, std::string_view contents);

/// The port's name, with `_` for each character that a file's name cannot hold.
std::string fileStemOf(const Port& port);

}  // namespace smalti
