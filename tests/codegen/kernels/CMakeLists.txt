find_program(SMALTI_PTXAS ptxas REQUIRED)

smalti_test_suite(kernel_tests smalti_test_support smalti_emulated_device)
target_sources(kernel_tests PRIVATE cases.cpp layer_text.cpp quantised_cases.cpp sampling.cpp)
set_source_files_properties(assembly_test.cpp PROPERTIES
  COMPILE_DEFINITIONS SMALTI_PTXAS="${SMALTI_PTXAS}")

# It takes longer than all the other suites together, so it runs in two halves.
add_test(NAME kernel_tests_2 COMMAND kernel_tests)
set(environment SMALTI_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache GTEST_TOTAL_SHARDS=2)
set_tests_properties(kernel_tests PROPERTIES ENVIRONMENT "${environment};GTEST_SHARD_INDEX=0")
set_tests_properties(kernel_tests_2 PROPERTIES ENVIRONMENT "${environment};GTEST_SHARD_INDEX=1")
