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

# What runs a model's code. It needs neither ONNX, nor the compiler, nor the templates.
smalti_folder_library(smalti_runtime support tensors images devices runtime)
add_custom_command(OUTPUT manifest.pb.cc manifest.pb.h DEPENDS runtime/saved/manifest.proto
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR}/runtime/saved --cpp_out .
    manifest.proto)
target_sources(smalti_runtime PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/manifest.pb.cc)
target_include_directories(smalti_runtime
  SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR}
  PRIVATE ${SMALTI_CUDA_INCLUDE} ${SMALTI_OPENCL_INCLUDE} ${SMALTI_XXHASH_INCLUDE})
# Loading a saved engine hashes all its weights, and the rest is most of a tiny model's run.
set_source_files_properties(support/digest.cpp api/session.cpp runtime/runner/runner.cpp
  runtime/runner/dispatcher.cpp runtime/runner/slots.cpp runtime/executor/executor.cpp
  runtime/executor/flights.cpp runtime/executor/lane.cpp PROPERTIES COMPILE_OPTIONS -O2)
target_link_libraries(smalti_runtime
  PUBLIC smalti_scripts smalti_codegen_runtime protobuf::libprotobuf-lite Boost::headers
  PRIVATE ${SMALTI_RE2} ${SMALTI_JPEG} ${SMALTI_PNG} ${SMALTI_WEBP_DEMUX} ${SMALTI_WEBP}
    Threads::Threads ${CMAKE_DL_LIBS})

# The rest of the engine's inside, for the shared library and the tests.
smalti_folder_library(smalti_engine compiler tools)
# Compiling for fp16 looks through the weights for the largest.
set_source_files_properties(compiler/passes/analysis/numerics.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(smalti_engine PUBLIC smalti_runtime smalti_importers smalti_codegen)
# The disk cache tells builds apart by it.
target_link_options(smalti_engine INTERFACE LINKER:--build-id)

# It works on the public API's own requests and events.
smalti_folder_library(smalti_generation generation)
target_include_directories(smalti_generation PUBLIC include)
target_link_libraries(smalti_generation PUBLIC smalti_engine)

# libsmalti, which exports the public API and nothing else.
file(GLOB api_sources CONFIGURE_DEPENDS api/*.cpp)
add_library(smalti SHARED ${api_sources})
add_library(smalti::smalti ALIAS smalti)
smalti_warnings(smalti)
target_compile_features(smalti PUBLIC cxx_std_20)
target_include_directories(smalti PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(smalti PRIVATE smalti_generation)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/api/libsmalti.map)
target_link_options(smalti PRIVATE
  LINKER:--version-script=${exports},--exclude-libs,ALL,--gc-sections)
if(NOT SMALTI_SANITIZE)  # The sanitizers' runtime is in the program.
  target_link_options(smalti PRIVATE LINKER:--no-undefined)
endif()
set_source_files_properties(api/version.cpp PROPERTIES
  COMPILE_DEFINITIONS SMALTI_VERSION="${PROJECT_VERSION}")
# A minor version may add members to the API's structs, so programs are compiled again for it.
set_target_properties(smalti PROPERTIES
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${exports})
