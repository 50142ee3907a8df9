# The Python package. build/python is ready for PYTHONPATH; the wheel is made by pyproject.toml.

if(NOT Python_EXECUTABLE)
  set(Python_EXECUTABLE ${Python3_EXECUTABLE})
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# With nanobind's run time in a package of its own, one module serves every version of Python.
nanobind_add_module(smalti_python BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS
  arguments.cpp arrays.cpp budget.cpp generation.cpp module.cpp)
smalti_warnings(smalti_python)
# Of what the programs share, only this: the rest would bring its libraries into the wheel.
add_library(smalti_python_progress OBJECT ../common/progress.cpp)
smalti_warnings(smalti_python_progress)
set_target_properties(smalti_python_progress PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(smalti_python PRIVATE smalti::smalti smalti_python_progress)

set(package ${PROJECT_BINARY_DIR}/python/smalti)
set_target_properties(smalti_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/capi)
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/smalti
  smalti/*.* smalti/capi/*.py smalti/text)
foreach(module ${modules})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/smalti/${module} ${package}/${module} SYMBOLIC)
endforeach()
