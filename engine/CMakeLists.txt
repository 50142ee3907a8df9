find_path(SMALTI_CUDA_INCLUDE cuda.h PATHS /usr/local/cuda/include REQUIRED)
find_library(SMALTI_XXHASH xxhash REQUIRED)

smalti_folder_library(smalti_engine)
target_include_directories(smalti_engine SYSTEM PRIVATE ${SMALTI_CUDA_INCLUDE})
target_link_libraries(smalti_engine
  PUBLIC smalti_ops smalti_importers smalti_codegen
  PRIVATE ${SMALTI_XXHASH} Threads::Threads ${CMAKE_DL_LIBS})
# The disk cache tells builds apart by it.
target_link_options(smalti_engine INTERFACE LINKER:--build-id)
