# What running compiled code takes: targets, a program's signature and geometry, and the loading of
# CPU code. It holds no template and no lowering, and needs no LLVM.
file(GLOB runtime_sources CONFIGURE_DEPENDS target/*.cpp kernel/*.cpp tile/*.cpp
  backends/cpu/host_code.cpp)
add_library(smalti_codegen_runtime STATIC ${runtime_sources})
target_link_libraries(smalti_codegen_runtime PUBLIC smalti_ops)
smalti_warnings(smalti_codegen_runtime)

# The whole.
find_library(SMALTI_RE2 re2 REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources ${runtime_sources})
add_library(smalti_codegen STATIC ${sources})
target_link_libraries(smalti_codegen PUBLIC smalti_codegen_runtime PRIVATE smalti_llvm ${SMALTI_RE2})
smalti_warnings(smalti_codegen)
