find_package(Boost 1.74 REQUIRED COMPONENTS context)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "_test\\.cpp$")
add_library(smalti_emulator STATIC ${sources})
target_link_libraries(smalti_emulator PUBLIC smalti_ops PRIVATE smalti_llvm Boost::context)
smalti_warnings(smalti_emulator)
set_source_files_properties(wgmma.cpp PROPERTIES COMPILE_OPTIONS -O3)

smalti_test_suite(emulator_tests smalti_emulator)
