# The tests here are pytest's. test_networks.py runs this benchmark for its counts.
add_executable(smalti_new_lengths ${PROJECT_SOURCE_DIR}/models/benchmark/new_lengths.cpp)
smalti_warnings(smalti_new_lengths)
target_link_libraries(smalti_new_lengths PRIVATE smalti::smalti fmt::fmt)
