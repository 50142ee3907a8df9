# Compiler settings, and the helpers that declare this project's targets.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# The hot loops are generated at run time, so the host compiler's time is worth more than its last
# few percent. A file that needs more asks for it.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Not in the cache, where it would also reach a project that includes this one.
find_program(SMALTI_CCACHE ccache)
if(SMALTI_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${SMALTI_CCACHE})
endif()
find_program(SMALTI_MOLD mold)
if(SMALTI_MOLD)
  # As other linkers do, it is to keep together the code that runs once, at the start.
  add_link_options(-fuse-ld=mold LINKER:-z,keep-text-section-prefix)
endif()

function(smalti_warnings target)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra $<$<BOOL:${SMALTI_WERROR}>:-Werror>
    -Wno-missing-field-initializers -Wno-sign-compare
    # GCC 12 reports these two inside libstdc++'s own variant, optional and string.
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-restrict>)
  smalti_sanitize(${target})
endfunction()

# Declares the static library of every source file in and below the current folder, or those of
# its subfolders that follow the name.
function(smalti_folder_library target)
  list(TRANSFORM ARGN APPEND /)
  list(JOIN ARGN "*.cpp;" folders)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folders}*.cpp)
  add_library(${target} STATIC ${sources})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  smalti_warnings(${target})
endfunction()
