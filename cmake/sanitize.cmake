# SMALTI_SANITIZE builds everything under AddressSanitizer, our own code also under UBSan, and the
# fuzzers. LLVM and the system's libraries are linked as they are.

option(SMALTI_SANITIZE "Build with ASan and UBSan, and build the fuzzers; needs Clang" OFF)

if(SMALTI_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -gline-tables-only -DNDEBUG -D_GLIBCXX_ASSERTIONS")
  add_compile_options(-fsanitize=address -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# Adds UBSan and libFuzzer's coverage to one of our own targets.
function(smalti_sanitize target)
  if(SMALTI_SANITIZE)
    # Two checks read what only instrumented code has: LLVM's type information, and a signature
    # before each function, generated kernels included. Warnings are the default build's job.
    target_compile_options(${target} PRIVATE
      -fsanitize=undefined,fuzzer-no-link -fno-sanitize=vptr,function -Wno-error)
  endif()
endfunction()
