smalti_test_suite(codegen_cpu_tests smalti_codegen smalti_llvm)
target_sources(codegen_cpu_tests PRIVATE host_run.cpp layers.cpp qemu_run.cpp)
