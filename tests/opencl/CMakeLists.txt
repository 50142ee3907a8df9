smalti_test_suite(opencl_tests smalti_test_support)
file(GLOB cases CONFIGURE_DEPENDS ../kernels/*cases.cpp)
target_sources(opencl_tests PRIVATE ${cases})
