# SMALTI_SANITIZE builds everything under AddressSanitizer, our own code also under UBSan, and the
# fuzzers. LLVM and the system's libraries are linked as they are.

option(SMALTI_SANITIZE "Build with ASan and UBSan, and build the fuzzers; needs Clang" OFF)
option(SMALTI_SANITIZE_THREADS "Build the code that threads share with ThreadSanitizer" OFF)

# The rest, which compiles a graph that one thread owns, is built as ever, and so comes from ccache.
set(smalti_shared_by_threads
  "/(engine/(api|compiler/(cache|saved|service|tuning)|devices|runtime|support)/|apps/server/)"
  "/(importers/.*/(custom_operators|tensor_reader)|codegen/backends/cpu/host_code)\\.cpp"
  "/ops/(support/.*|.*/(expr|expr_node|tensor))\\.cpp"
  "/tests/engine/api/(api|host|steady|submit)_test\\.cpp")
list(JOIN smalti_shared_by_threads "|" smalti_shared_by_threads)
if(SMALTI_SANITIZE_THREADS)
  add_link_options(-fsanitize=thread)
endif()

if(SMALTI_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -gline-tables-only -DNDEBUG -D_GLIBCXX_ASSERTIONS")
  add_compile_options(-fsanitize=address -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# Adds UBSan and libFuzzer's coverage, or ThreadSanitizer, to one of our own targets.
function(smalti_sanitize target)
  if(SMALTI_SANITIZE)
    # Two checks read what only instrumented code has: LLVM's type information, and a signature
    # before each function, generated kernels included. Warnings are the default build's job.
    target_compile_options(${target} PRIVATE
      -fsanitize=undefined,fuzzer-no-link -fno-sanitize=vptr,function -Wno-error)
  elseif(SMALTI_SANITIZE_THREADS)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "${smalti_shared_by_threads}")
    set_property(SOURCE ${sources} PROPERTY COMPILE_FLAGS "-fsanitize=thread -g1 -Wno-tsan")
  endif()
endfunction()
