find_package(ZLIB REQUIRED)

foreach(asset page.html page.js openapi.json)
  string(MAKE_C_IDENTIFIER ${asset} variable)
  file(READ assets/${asset} ${variable})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS assets/${asset})
endforeach()
configure_file(assets.cpp.in assets.cpp @ONLY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(smalti_serve ${sources} ${CMAKE_CURRENT_BINARY_DIR}/assets.cpp)
smalti_warnings(smalti_serve)
set_target_properties(smalti_serve PROPERTIES OUTPUT_NAME smalti-serve)
target_include_directories(smalti_serve PRIVATE .)
target_link_libraries(smalti_serve PRIVATE
  smalti_apps_common nlohmann_json::nlohmann_json CLI11::CLI11 ZLIB::ZLIB Threads::Threads)
set_source_files_properties(settings.cpp PROPERTIES COMPILE_OPTIONS -O0)  # CLI11 runs once
