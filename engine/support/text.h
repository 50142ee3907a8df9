#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace smalti::internal::engine {

std::string join(std::span<const std::string> parts, std::string_view separator = ", ");

/// Whether a file's name ends so, in capitals or not.
bool hasEnding(std::string_view name, std::string_view ending);

/// "[1,3,224,224]"
std::string listOf(std::span<const int64_t> numbers);

}  // namespace smalti::internal::engine
