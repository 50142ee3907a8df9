smalti_folder_library(smalti_ops)
target_link_libraries(smalti_ops PUBLIC fmt::fmt PRIVATE Eigen3::Eigen Threads::Threads)

# The interpreter's inner loops pack every weight at load. Lanes are raw memory of several types.
set_source_files_properties(
  reference/lanes.cpp reference/box_evaluator.cpp reference/tabulate.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-strict-aliasing;-ffp-contract=off")
# Apart from LLVM, compiling a model is mostly work on expressions.
file(GLOB expr_sources expr/*.cpp)
set_source_files_properties(${expr_sources} reference/matmul.cpp types/tensor.cpp
  PROPERTIES COMPILE_OPTIONS -O2)
