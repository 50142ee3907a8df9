# The test program links this under the driver's name, so the engine's dlopen finds it.
add_library(fake_driver SHARED fake_driver.cpp)
set_target_properties(fake_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(fake_driver SYSTEM PUBLIC ${SMALTI_CUDA_INCLUDE})
target_link_options(fake_driver INTERFACE LINKER:--disable-new-dtags)  # Before LD_LIBRARY_PATH
smalti_warnings(fake_driver)

smalti_test_suite(cuda_tests smalti_test_support fake_driver)
