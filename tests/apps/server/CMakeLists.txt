# test_devices.py preloads this into the server.
add_library(mortal_gpu MODULE mortal_gpu.cpp)
target_link_libraries(mortal_gpu PRIVATE fake_driver)
set_target_properties(mortal_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
smalti_warnings(mortal_gpu)
