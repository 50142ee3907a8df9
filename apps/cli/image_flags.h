#pragma once

// The flags that say how an image becomes a tensor, which a saved engine keeps.

#include "arguments.h"

namespace smalti::cli {

constexpr const char* imageFlags[] = {"--mean", "--std", "--resize"};

/// Whether any input or sample is an image.
bool readsImages(const Arguments& arguments);

/// By flag, the values that MODEL was built with. None, unless the command reads images.
std::map<std::string, std::string> savedImageFlags(const Arguments& arguments);

}  // namespace smalti::cli
