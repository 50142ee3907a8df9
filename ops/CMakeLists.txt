smalti_folder_library(smalti_ops)
target_link_libraries(smalti_ops PUBLIC fmt::fmt PRIVATE Eigen3::Eigen Threads::Threads)

# The interpreter's inner loops pack every weight at load. Lanes are raw memory of several types.
set_source_files_properties(
  interpreter/lanes.cpp interpreter/box_evaluator.cpp interpreter/tabulate.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-strict-aliasing;-ffp-contract=off")
set_source_files_properties(interpreter/matrix_product.cpp PROPERTIES COMPILE_OPTIONS -O2)

# A sanitized build is otherwise not optimised, and its suites would spend most of their time here.
if(SMALTI_SANITIZE)
  set_source_files_properties(expr.cpp expr_node.cpp expr_walk.cpp index_algebra.cpp index_rules.cpp
    polynomial.cpp tensor.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()
