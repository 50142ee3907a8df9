find_program(SMALTI_PTXAS ptxas REQUIRED)

smalti_test_suite(kernel_tests smalti_test_support smalti_emulated_device)
target_sources(kernel_tests PRIVATE cases.cpp layer_text.cpp quantised_cases.cpp sampling.cpp)
set_source_files_properties(assembly_test.cpp PROPERTIES
  COMPILE_DEFINITIONS SMALTI_PTXAS="${SMALTI_PTXAS}")
