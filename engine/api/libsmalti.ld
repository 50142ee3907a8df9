/* Gathers the code that no run of a model needs, for support/idle_pages.h to unmap. First comes
   what every process runs once: the constructors of LLVM's options, the registration of its passes,
   and ONNX's schemas. Left in their own files they are spread over 25 MB, of which the system maps
   64 KB or more at each touch. */
SECTIONS {
  .text.idle : {
    *(.text.startup .text.startup.* .text._ZN4llvm2cl* .text._ZNK4llvm2cl*)
    *(.text._ZNSt17_Function_handler*_M_manager*)
    *(.text.LLVMInitialize* .text._ZN4llvm*initialize*PassRegistryE .text._ZL*initialize*PassRegistryE)
    *onnx.a:defs.cc.o(.text .text.*)
    *onnx.a:old.cc.o(.text .text.*)
    *libLLVM*.a:*(.text .text.*)
    HIDDEN(smaltiIdleEnd = .);
  }
} INSERT BEFORE .text;

SECTIONS {
  .rodata.strings : { *(.rodata.str* .rodata.cst*) }
} INSERT AFTER .rodata;
