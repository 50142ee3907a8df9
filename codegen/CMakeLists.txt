smalti_folder_library(smalti_codegen)
target_link_libraries(smalti_codegen PUBLIC smalti_ops PRIVATE smalti_llvm)

llvm_query(llvm_folder --libdir)
execute_process(COMMAND ${CMAKE_NM} --portability ${llvm_folder}/libLLVMSPIRVCodeGen.a
  OUTPUT_VARIABLE symbols ERROR_QUIET COMMAND_ERROR_IS_FATAL ANY)
if(NOT symbols MATCHES "_ZN4llvm19SPIRVModuleAnalysis3MAIE B [0-9a-f]+ ([0-9a-f]+)")
  message(FATAL_ERROR "This LLVM's SPIR-V back end is not as llvm/spirv_turn.h expects")
endif()
set_source_files_properties(llvm/spirv_turn.cpp PROPERTIES
  COMPILE_DEFINITIONS SMALTI_SPIRV_TABLES_BYTES=0x${CMAKE_MATCH_1})
