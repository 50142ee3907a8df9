# Every object of the runtime is linked, so none may want ONNX, the compiler or the templates.
smalti_test_suite(runtime_alone_tests $<LINK_LIBRARY:WHOLE_ARCHIVE,smalti_runtime>)
