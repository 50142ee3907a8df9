# What the runtime needs: files, and the form in which it follows a model. Neither knows of ONNX.
smalti_folder_library(smalti_scripts files script)
target_link_libraries(smalti_scripts PUBLIC smalti_ops)

smalti_folder_library(smalti_importers onnx onnx_writer)
target_link_libraries(smalti_importers PUBLIC smalti_scripts PRIVATE smalti_onnx)
