# Builds smalti_onnx, ONNX's schemas, parser, inliner and version converter, from the sources that
# ONNX's Python package ships. Distributions' ONNX libraries are too old.

find_package(Protobuf REQUIRED)

if(NOT SMALTI_ONNX_DIR)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python3_EXECUTABLE} -c
      "import importlib.util; print(*importlib.util.find_spec('onnx').submodule_search_locations)"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR
      "${Python3_EXECUTABLE} has no onnx package: install requirements.txt, or set SMALTI_ONNX_DIR")
  endif()
  set(SMALTI_ONNX_DIR ${found} CACHE PATH "The folder of the installed onnx Python package")
endif()
cmake_path(GET SMALTI_ONNX_DIR PARENT_PATH onnx_parent)

set(onnx_generated ${PROJECT_BINARY_DIR}/onnx)
file(MAKE_DIRECTORY ${onnx_generated})
file(GLOB_RECURSE onnx_sources ${SMALTI_ONNX_DIR}/*.cc)
list(FILTER onnx_sources EXCLUDE REGEX "cpp2py_export")
foreach(proto onnx-ml onnx-operators-ml onnx-data)
  add_custom_command(
    OUTPUT ${onnx_generated}/onnx/${proto}.pb.cc ${onnx_generated}/onnx/${proto}.pb.h
    COMMAND protobuf::protoc -I ${onnx_parent} --cpp_out ${onnx_generated} onnx/${proto}.proto
    DEPENDS ${SMALTI_ONNX_DIR}/${proto}.proto)
  list(APPEND onnx_sources ${onnx_generated}/onnx/${proto}.pb.cc)
endforeach()

add_library(smalti_onnx STATIC ${onnx_sources})
target_include_directories(smalti_onnx SYSTEM PUBLIC ${onnx_parent} ${onnx_generated})
target_compile_definitions(smalti_onnx
  PUBLIC ONNX_ML=1 ONNX_NAMESPACE=onnx ONNX_USE_LITE_PROTO=1 PRIVATE __ONNX_NO_DOC_STRINGS)
target_link_libraries(smalti_onnx PUBLIC protobuf::libprotobuf-lite)

# The schemas are most of ONNX's build time and run once, at start-up.
set(onnx_schemas ${onnx_sources})
list(FILTER onnx_schemas INCLUDE REGEX "/(defs|old|convert)\\.cc$")
set_source_files_properties(${onnx_schemas} PROPERTIES COMPILE_OPTIONS -O0)
# Without its strings this file omits two that the schemas still refer to.
set_source_files_properties(${SMALTI_ONNX_DIR}/defs/doc_strings.cc
  PROPERTIES COMPILE_OPTIONS -U__ONNX_NO_DOC_STRINGS)
