find_path(SMALTI_CUDA_INCLUDE cuda.h PATHS /usr/local/cuda/include
  PATH_SUFFIXES nvidia/cu13/include REQUIRED)  # As in NVIDIA's Python package
find_path(SMALTI_OPENCL_INCLUDE CL/cl.h REQUIRED)
find_path(SMALTI_XXHASH_INCLUDE xxhash.h REQUIRED)
find_package(Boost 1.81 REQUIRED)  # PFR, which is only headers
find_library(SMALTI_RE2 re2 REQUIRED)
find_library(SMALTI_WEBP NAMES libwebp.a webp REQUIRED)
find_library(SMALTI_WEBP_DEMUX NAMES libwebpdemux.a webpdemux REQUIRED)
# Shared, and so bundled by the packages: Debian's static ones cannot go into a shared library.
find_library(SMALTI_JPEG jpeg REQUIRED)
find_library(SMALTI_PNG png REQUIRED)

find_path(SMALTI_PROTOZERO_INCLUDE protozero/pbf_reader.hpp REQUIRED)

# What runs a model's code. It needs neither ONNX, nor the compiler, nor the templates, nor LLVM.
set(library_steps ${CMAKE_CURRENT_SOURCE_DIR}/runtime/host_ops/library_steps.cpp)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS support/*.cpp tensors/*.cpp devices/*.cpp runtime/*.cpp)
list(REMOVE_ITEM sources ${library_steps})
add_library(smalti_runtime STATIC ${sources} build_digest.cpp)
smalti_warnings(smalti_runtime)
target_include_directories(smalti_runtime PRIVATE ${SMALTI_CUDA_INCLUDE} ${SMALTI_OPENCL_INCLUDE}
  ${SMALTI_XXHASH_INCLUDE} ${SMALTI_PROTOZERO_INCLUDE})
# Loading a saved engine hashes all its weights, and the rest is most of a tiny model's run.
set_source_files_properties(support/digest.cpp api/common/session.cpp runtime/runner/runner.cpp
  runtime/runner/dispatcher.cpp runtime/runner/slots.cpp runtime/executor/executor.cpp
  runtime/executor/flights.cpp runtime/executor/lane.cpp PROPERTIES COMPILE_OPTIONS -O2)
target_link_libraries(smalti_runtime
  PUBLIC smalti_scripts smalti_codegen_runtime Boost::headers
  PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Saved engines and the disk cache tell builds apart by a digest of these files.
file(GLOB_RECURSE digested CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  ${PROJECT_SOURCE_DIR}/ops/*.h ${PROJECT_SOURCE_DIR}/ops/*.cpp
  ${PROJECT_SOURCE_DIR}/importers/*.h ${PROJECT_SOURCE_DIR}/importers/*.cpp
  ${PROJECT_SOURCE_DIR}/codegen/*.h ${PROJECT_SOURCE_DIR}/codegen/*.cpp *.h *.cpp)
list(JOIN digested "\n" names)
file(CONFIGURE OUTPUT digested.txt CONTENT "${names}")
list(TRANSFORM digested PREPEND ${PROJECT_SOURCE_DIR}/)
set(script ${PROJECT_SOURCE_DIR}/cmake/build_digest.cmake)
add_custom_command(OUTPUT build_digest.cpp VERBATIM
  DEPENDS ${script} ${digested} ${CMAKE_CURRENT_BINARY_DIR}/digested.txt
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DLIST=digested.txt -DOUTPUT=build_digest.cpp
    -DRELEASE=${PROJECT_VERSION} -DVERSIONS=${llvm_version} -P ${script})

# The rest of the engine's inside, for the shared library and the tests.
smalti_folder_library(smalti_engine images compiler tools)
target_sources(smalti_engine PRIVATE ${library_steps})
# Compiling for fp16 looks through the weights for the largest.
set_source_files_properties(compiler/passes/analysis/numerics.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(smalti_engine PUBLIC smalti_runtime smalti_importers smalti_codegen
  PRIVATE ${SMALTI_RE2} ${SMALTI_JPEG} ${SMALTI_PNG} ${SMALTI_WEBP_DEMUX} ${SMALTI_WEBP})

# It works on the public API's own requests and events.
smalti_folder_library(smalti_generation generation)
target_include_directories(smalti_generation PUBLIC include)
target_link_libraries(smalti_generation PUBLIC smalti_engine)

# The part of the public API that every library has.
file(GLOB sources CONFIGURE_DEPENDS api/common/*.cpp)
add_library(smalti_api OBJECT ${sources})
smalti_warnings(smalti_api)
target_include_directories(smalti_api PUBLIC include)
target_link_libraries(smalti_api PUBLIC smalti_runtime)

function(smalti_public_library target kind)
  add_library(${target} ${kind} ${ARGN})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  if(kind STREQUAL STATIC)
    return()
  endif()
  # It exports the public API and nothing else.
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/libsmalti.map)
  target_link_options(${target} PRIVATE
    LINKER:--version-script=${exports},--exclude-libs,ALL,--gc-sections,--as-needed)
  if(NOT SMALTI_SANITIZE)  # The sanitizers' runtime is in the program.
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
  # A minor version may add members to the API's structs, so programs are compiled again for it.
  set_target_properties(${target} PROPERTIES
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINK_DEPENDS ${exports})
endfunction()

# libsmalti
file(GLOB sources CONFIGURE_DEPENDS api/full/*.cpp)
smalti_public_library(smalti SHARED ${sources})
smalti_warnings(smalti)
target_link_libraries(smalti PRIVATE smalti_api smalti_generation)
add_library(smalti::smalti ALIAS smalti)

# libsmalti-runtime, which runs saved engines and needs no library but the system's.
file(GLOB sources CONFIGURE_DEPENDS api/runtime/*.cpp)
add_library(smalti_api_runtime OBJECT ${sources})
smalti_warnings(smalti_api_runtime)
target_link_libraries(smalti_api_runtime PRIVATE smalti_api)
set_source_files_properties(api/runtime/fmt.cpp PROPERTIES COMPILE_OPTIONS -fno-inline)

set(objects $<TARGET_OBJECTS:smalti_api> $<TARGET_OBJECTS:smalti_api_runtime>)
smalti_public_library(smalti-runtime SHARED ${objects})
target_link_libraries(smalti-runtime PRIVATE smalti_runtime)
foreach(part smalti_runtime smalti_scripts smalti_codegen_runtime smalti_ops)
  list(APPEND objects $<TARGET_OBJECTS:${part}>)
endforeach()
smalti_public_library(smalti-runtime-static STATIC ${objects})
set_target_properties(smalti-runtime PROPERTIES EXPORT_NAME runtime)
set_target_properties(smalti-runtime-static PROPERTIES EXPORT_NAME runtime_static
  OUTPUT_NAME smalti-runtime ARCHIVE_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
add_library(smalti::runtime ALIAS smalti-runtime)
add_library(smalti::runtime_static ALIAS smalti-runtime-static)
