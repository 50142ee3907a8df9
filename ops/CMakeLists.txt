smalti_folder_library(smalti_ops)
target_link_libraries(smalti_ops PUBLIC fmt::fmt PRIVATE Eigen3::Eigen Threads::Threads)

# The interpreter's inner loops pack every weight at load. Lanes are raw memory of several types.
set_source_files_properties(
  reference/lanes.cpp reference/box_evaluator.cpp reference/tabulate.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-strict-aliasing;-ffp-contract=off")
set_source_files_properties(reference/matmul.cpp PROPERTIES COMPILE_OPTIONS -O2)

# A sanitized build is otherwise not optimised, and its suites would spend most of their time here.
if(SMALTI_SANITIZE)
  file(GLOB expr_sources expr/*.cpp)
  set_source_files_properties(${expr_sources} types/tensor.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()
