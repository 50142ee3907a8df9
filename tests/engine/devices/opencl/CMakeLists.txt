smalti_test_suite(opencl_tests smalti_test_support)
set(kernels ${PROJECT_SOURCE_DIR}/tests/codegen/kernels)
file(GLOB cases CONFIGURE_DEPENDS ${kernels}/*cases.cpp ${kernels}/layer_text.cpp)
target_sources(opencl_tests PRIVATE ${cases})
