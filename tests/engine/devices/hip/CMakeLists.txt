# A test program links a stand-in under the runtime's name, so the engine's dlopen finds it.
foreach(major 6 7)
  add_library(fake_hip${major} SHARED fake_runtime.cpp)
  set_target_properties(fake_hip${major} PROPERTIES
    OUTPUT_NAME amdhip64 SOVERSION ${major} CXX_VISIBILITY_PRESET default
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${major})
  target_compile_definitions(fake_hip${major} PRIVATE HIP_MAJOR=${major})
  target_link_options(fake_hip${major} INTERFACE LINKER:--disable-new-dtags)
  smalti_warnings(fake_hip${major})
endforeach()

smalti_test_suite(hip_tests smalti_test_support fake_hip7)

add_executable(hip6_tests $<TARGET_OBJECTS:hip_tests>)
target_link_libraries(hip6_tests PRIVATE smalti_test_support fake_hip6 GTest::gmock GTest::gtest_main)
smalti_warnings(hip6_tests)
add_test(NAME hip6_tests COMMAND hip6_tests --gtest_filter=*Lists*:*Transfers*)
