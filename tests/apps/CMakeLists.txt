# The public API, through the shared library. test_cli.py, for pytest, covers the command line.
smalti_test_suite(api_tests smalti::smalti)
