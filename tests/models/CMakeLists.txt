# The tests here are pytest's. These are the benchmarks' programs, which they run too.
foreach(name new_lengths timer)
  add_executable(smalti_${name} ${PROJECT_SOURCE_DIR}/models/benchmark/${name}.cpp)
  smalti_warnings(smalti_${name})
  target_link_libraries(smalti_${name} PRIVATE smalti::smalti fmt::fmt)
endforeach()
