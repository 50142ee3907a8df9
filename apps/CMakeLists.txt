# These see the public API alone.

find_package(Boost 1.81 REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

file(GLOB common_sources CONFIGURE_DEPENDS common/*.cpp)
add_library(smalti_apps_common STATIC ${common_sources})
smalti_warnings(smalti_apps_common)
target_link_libraries(smalti_apps_common PUBLIC smalti::smalti Boost::headers fmt::fmt
  PRIVATE Threads::Threads)
# They visit every pixel of a photograph.
set_source_files_properties(common/image.cpp common/resample.cpp PROPERTIES COMPILE_OPTIONS -O3)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(smalti_cli ${cli_sources})
smalti_warnings(smalti_cli)
target_include_directories(smalti_cli PRIVATE .)
target_link_libraries(smalti_cli PRIVATE
  smalti_apps_common CLI11::CLI11 nlohmann_json::nlohmann_json Threads::Threads)
set_target_properties(smalti_cli PROPERTIES OUTPUT_NAME smalti)
set_source_files_properties(cli/arguments/parse_arguments.cpp PROPERTIES
  COMPILE_OPTIONS -O0)  # CLI11 is large, and runs once

add_executable(smalti_example examples/classify.cpp)
smalti_warnings(smalti_example)
target_link_libraries(smalti_example PRIVATE smalti::smalti)

# It needs an engine, so only its guide builds it. This is for the linter.
add_library(smalti_embedded OBJECT EXCLUDE_FROM_ALL examples/embedded.cpp)
target_link_libraries(smalti_embedded PRIVATE smalti::runtime_static)

add_subdirectory(server)
if(SMALTI_BUILD_PYTHON)
  add_subdirectory(python)
endif()

add_library(example_plugin MODULE examples/plugin.cpp)
smalti_warnings(example_plugin)
target_link_libraries(example_plugin PRIVATE smalti::smalti)
