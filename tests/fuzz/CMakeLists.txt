# Every build compiles the fuzzers, so that they cannot rot; a sanitized one also links them.
function(smalti_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 fuzzer "" "" "SOURCES;LIBRARIES")
  if(SMALTI_SANITIZE)
    add_executable(${name} ${fuzzer_SOURCES})
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name} OBJECT ${fuzzer_SOURCES})
  endif()
  target_link_libraries(${name} PRIVATE ${fuzzer_LIBRARIES})
  smalti_warnings(${name})
endfunction()

smalti_fuzzer(fuzz_import
  SOURCES fuzz_import.cpp mutate_model.cpp LIBRARIES smalti_importers smalti_onnx)
smalti_fuzzer(fuzz_npy SOURCES fuzz_npy.cpp LIBRARIES smalti_engine)
