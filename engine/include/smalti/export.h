#pragma once

#include <version>

// The API passes the standard library's strings and containers, whose layout these three settings
// change. So they are part of every name in the API, and a program that differs from the library in
// one does not link: "undefined reference to
// smalti::Session[abi:compiled_with_GLIBCXX_DEBUG]::run".
#if defined(_LIBCPP_VERSION)
#define SMALTI_ABI_TAG abi_tag("compiled_with_libcxx"),
#elif defined(_GLIBCXX_DEBUG) && !_GLIBCXX_USE_CXX11_ABI
#define SMALTI_ABI_TAG abi_tag("compiled_with_GLIBCXX_DEBUG_and_GLIBCXX_USE_CXX11_ABI_0"),
#elif defined(_GLIBCXX_DEBUG)
#define SMALTI_ABI_TAG abi_tag("compiled_with_GLIBCXX_DEBUG"),
#elif !_GLIBCXX_USE_CXX11_ABI
#define SMALTI_ABI_TAG abi_tag("compiled_with_GLIBCXX_USE_CXX11_ABI_0"),
#else
#define SMALTI_ABI_TAG
#endif

/// Marks what libsmalti exports. Everything else in it, LLVM included, is hidden.
#define SMALTI_API __attribute__((SMALTI_ABI_TAG visibility("default")))

namespace smalti::detail {
/// The library's way into the classes of this API.
struct Access;
}  // namespace smalti::detail
