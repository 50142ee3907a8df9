# The public API and the engine's inside together, so that users' kernels reach the emulator.
smalti_test_suite(custom_tests smalti_generation smalti_test_support smalti_emulated_device)
target_sources(custom_tests PRIVATE $<TARGET_OBJECTS:smalti> $<TARGET_OBJECTS:smalti_api> $<TARGET_OBJECTS:example_plugin>)
target_include_directories(custom_tests PRIVATE ${PROJECT_SOURCE_DIR}/engine/include)
