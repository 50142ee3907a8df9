#pragma once

#include <smalti/model.h>

#include "arguments.h"

namespace smalti::cli {

/// By its name's ending.
bool isImage(const std::string& path);

/// A PNG or JPEG file as a tensor for `port`, whose channels may come first or last. It is resized
/// to the port; floats are scaled to 0..1 and normalised, and integers stay 0..255.
Tensor readImage(const std::string& path, const Port& port, const Arguments& arguments);

}  // namespace smalti::cli
