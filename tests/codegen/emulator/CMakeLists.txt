find_package(Boost 1.74 REQUIRED COMPONENTS context)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "(_test|emulated_device|emulated_command)\\.cpp$")
add_library(smalti_emulator STATIC ${sources})
target_link_libraries(smalti_emulator PUBLIC smalti_ops
  PRIVATE smalti_codegen smalti_llvm Boost::context)
smalti_warnings(smalti_emulator)
set_source_files_properties(wgmma.cpp warp_matrices.cpp PROPERTIES COMPILE_OPTIONS -O3)

add_library(smalti_emulated_device STATIC emulated_device.cpp)
target_link_libraries(smalti_emulated_device PUBLIC smalti_engine PRIVATE smalti_emulator)
smalti_warnings(smalti_emulated_device)

# The command line over the emulator.
add_executable(smalti_emulated emulated_command.cpp
  $<TARGET_OBJECTS:smalti_cli> $<TARGET_OBJECTS:smalti_apps_common> $<TARGET_OBJECTS:smalti> $<TARGET_OBJECTS:smalti_api>)
target_link_libraries(smalti_emulated PRIVATE smalti_emulated_device smalti_generation ${SMALTI_STB})
smalti_warnings(smalti_emulated)

smalti_test_suite(emulator_tests smalti_emulator)
