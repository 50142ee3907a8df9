# The public API on a caller's stream. HIP's stand-in does no work until something waits for it.
smalti_test_suite(stream_tests smalti::smalti fake_hip7)
