#pragma once

#include <smalti/model.h>

namespace smalti::cli {

/// Whether `text` is numbers between commas, or `true` or `false`, and is not the name of a file.
bool isLiteral(const std::string& text);

/// Such a text as the port's tensor, which has at most one dimension of a size other than 1.
Tensor readLiteral(const std::string& text, const Port& port);

}  // namespace smalti::cli
