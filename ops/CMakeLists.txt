smalti_folder_library(smalti_ops)
target_link_libraries(smalti_ops PUBLIC fmt::fmt PRIVATE Eigen3::Eigen Threads::Threads)
