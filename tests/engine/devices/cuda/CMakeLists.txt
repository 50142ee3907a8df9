# The test program links these under NVIDIA's names, so the engine's dlopen finds them.
add_library(fake_driver SHARED fake_driver.cpp)
add_library(fake_nvml SHARED fake_nvml.cpp)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml)
set_target_properties(fake_driver fake_nvml PROPERTIES
  SOVERSION 1 CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(fake_driver SYSTEM PUBLIC ${SMALTI_CUDA_INCLUDE})
target_link_options(fake_driver PUBLIC LINKER:--disable-new-dtags)  # Before LD_LIBRARY_PATH
target_link_libraries(fake_nvml PUBLIC fake_driver)
smalti_warnings(fake_driver)
smalti_warnings(fake_nvml)

smalti_test_suite(cuda_tests smalti_test_support fake_driver fake_nvml)
