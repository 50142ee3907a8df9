#pragma once

#include <string>
#include <string_view>

namespace smalti::internal::codegen {

/// Makes LLVM's ELF object of one function into what HostCode takes: its instructions and then its
/// constants, which run at the start of any page. A kernel calls nothing and has no variables.
std::string linkImage(std::string_view object);

}  // namespace smalti::internal::codegen
