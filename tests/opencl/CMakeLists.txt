smalti_test_suite(opencl_tests smalti_test_support)
target_sources(opencl_tests PRIVATE ../kernels/cases.cpp)
