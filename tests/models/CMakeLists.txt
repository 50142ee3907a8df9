# The tests here are pytest's. These are the benchmarks' programs, which they run too.
foreach(name clients first_token new_lengths timer)
  add_executable(smalti_${name} ${PROJECT_SOURCE_DIR}/models/benchmark/${name}.cpp)
  smalti_warnings(smalti_${name})
  target_link_libraries(smalti_${name} PRIVATE smalti::smalti fmt::fmt)
endforeach()

# models/benchmark/shipped.py and tests/apps/runtime run these.
add_library(smalti_shipped OBJECT ${PROJECT_SOURCE_DIR}/models/benchmark/shipped.cpp)
smalti_warnings(smalti_shipped)
target_include_directories(smalti_shipped PRIVATE ${PROJECT_SOURCE_DIR}/engine/include)
foreach(library smalti runtime runtime_static)
  add_executable(smalti_shipped_${library} $<TARGET_OBJECTS:smalti_shipped>)
  target_link_libraries(smalti_shipped_${library} PRIVATE smalti::${library})
endforeach()

# models/benchmark/decoders.py runs this one.
add_executable(smalti_decode_steps ${PROJECT_SOURCE_DIR}/models/benchmark/decode_steps.cpp)
smalti_warnings(smalti_decode_steps)
target_link_libraries(smalti_decode_steps PRIVATE smalti::smalti fmt::fmt)

find_package(nlohmann_json REQUIRED)
add_executable(smalti_sweep_timer ${PROJECT_SOURCE_DIR}/models/sweep/timer.cpp)
smalti_warnings(smalti_sweep_timer)
target_link_libraries(smalti_sweep_timer PRIVATE smalti::smalti nlohmann_json::nlohmann_json)
