# The public API, through the shared library.
smalti_test_suite(api_tests smalti::smalti)
