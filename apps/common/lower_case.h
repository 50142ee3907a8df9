#pragma once

#include <cctype>
#include <string>

namespace smalti {

/// For the names of formats, which are ASCII and may be written either way.
inline std::string lowerCase(std::string text) {
  for (char& letter : text)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

}  // namespace smalti
