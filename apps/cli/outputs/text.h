#pragma once

// What the commands print.

#include <smalti/value.h>

#include "common/describe.h"
#include "common/errors.h"

namespace smalti::cli {

/// With "?" for the control characters, but line breaks and tabs, by which a name from a model
/// could command the terminal.
std::string printable(std::string_view text);

/// On the standard output.
void printText(std::string_view text);

template <class... Args>
void printLine(fmt::format_string<Args...> format, Args&&... args) {
  printText(fmt::format(format, std::forward<Args>(args)...) + '\n');
}

/// Throws if the standard output cannot be written.
void flushOutput();

/// "1 kernel" or "2 kernels"
std::string countOf(size_t count, std::string_view noun);

/// On the standard error, after the program's name.
void printNotice(std::string_view message);

std::vector<Tensor> tensorsIn(const Value& value);

}  // namespace smalti::cli
