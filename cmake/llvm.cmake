# Declares smalti_llvm: the parts of LLVM that we use, linked statically so that they can be hidden
# from the other copies of LLVM that a user's process may hold.

find_program(SMALTI_LLVM_CONFIG NAMES llvm-config-22 REQUIRED)

function(llvm_query result)
  execute_process(COMMAND ${SMALTI_LLVM_CONFIG} --link-static ${ARGN}
    OUTPUT_VARIABLE words OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(words UNIX_COMMAND "${words}")
  set(${result} ${words} PARENT_SCOPE)
endfunction()

llvm_query(llvm_version --version)
llvm_query(llvm_includes --includedir)
llvm_query(llvm_libraries --libfiles x86 aarch64 nvptx amdgpu spirv orcjit passes irreader)
list(FILTER llvm_libraries EXCLUDE REGEX "Polly")

find_package(ZLIB REQUIRED)
find_library(SMALTI_ZSTD zstd REQUIRED)

add_library(smalti_llvm INTERFACE)
target_include_directories(smalti_llvm SYSTEM INTERFACE ${llvm_includes})
target_link_libraries(smalti_llvm INTERFACE
  ${llvm_libraries} ZLIB::ZLIB ${SMALTI_ZSTD} ${CMAKE_DL_LIBS})
