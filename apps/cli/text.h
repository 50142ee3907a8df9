#pragma once

// What the commands print, and the files of text that they read and write.

#include <smalti/value.h>

#include "../common/errors.h"

namespace smalti::cli {

/// With "?" for the control characters, but line breaks and tabs, by which a name from a model
/// could command the terminal.
std::string printable(std::string_view text);

template <class... Args>
void printLine(fmt::format_string<Args...> format, Args&&... args) {
  fmt::print("{}\n", printable(fmt::format(format, std::forward<Args>(args)...)));
}

/// On the standard error, after the program's name.
void printNotice(std::string_view message);

/// Draws a bar on the standard error, if that is a terminal, and wipes it when all is done.
void drawProgress(const std::string& activity, int done, int total);

/// "float32[1,1000]"
std::string describe(const Tensor& tensor);
/// "float32[batch=1..64,1000]"
std::string describe(const Port& port);
std::string describe(const Value& value);
std::vector<Tensor> tensorsIn(const Value& value);
/// "9.6 MB"
std::string describeBytes(int64_t bytes);

/// Refuses a file of over `mostBytes`.
std::string readFile(const std::string& path, int64_t mostBytes);
void writeFile(const std::string& path, std::string_view contents);

}  // namespace smalti::cli
