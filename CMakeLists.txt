cmake_minimum_required(VERSION 3.25)
project(smalti VERSION 0.1.0 LANGUAGES C CXX)

option(SMALTI_BUILD_TESTS "Build the test suites" ${PROJECT_IS_TOP_LEVEL})
option(SMALTI_BUILD_PYTHON "Build the Python package" ${PROJECT_IS_TOP_LEVEL})

include(GNUInstallDirs)
include(cmake/toolchain.cmake)
include(cmake/sanitize.cmake)
include(cmake/onnx.cmake)
include(cmake/llvm.cmake)

find_package(Eigen3 REQUIRED NO_MODULE)
find_package(fmt REQUIRED)
find_package(Threads REQUIRED)

add_subdirectory(ops)
add_subdirectory(importers)
add_subdirectory(codegen)
add_subdirectory(engine)
add_subdirectory(apps)

if(SMALTI_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
