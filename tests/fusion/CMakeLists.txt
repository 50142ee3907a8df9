smalti_test_suite(fusion_tests smalti_engine)
target_sources(fusion_tests PRIVATE checks.cpp)
