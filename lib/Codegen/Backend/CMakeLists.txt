# These files need heavy headers and know nothing of Headwater's dialects. As a
# library without the precompiled header, they are rarely rebuilt.
set(sources
  Alignment.cpp
  Backend.cpp
  EntryPoint.cpp
  Image.cpp
  Legalize.cpp
  Lowering.cpp
  Math.cpp
  Polynomial.cpp
  Relax.cpp)

# Cached kernels are keyed by a digest of all that decides their code.
set(decisive ${sources} Formula.h Stages.h
  ${PROJECT_SOURCE_DIR}/include/headwater/Runtime/KernelAbi.h
  ${PROJECT_SOURCE_DIR}/include/headwater/Runtime/Emulated/EmulatedAbi.h)
list(TRANSFORM decisive PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ REGEX "^[^/]")
add_custom_command(OUTPUT Digest.cpp
  COMMAND ${CMAKE_COMMAND} "-DFILES=${decisive}" -DSALT=${LLVM_PACKAGE_VERSION}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/Digest.cmake
  DEPENDS ${decisive} Digest.cmake
  VERBATIM)

add_library(HeadwaterBackend STATIC ${sources} Digest.cpp)
target_include_directories(HeadwaterBackend PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(HeadwaterBackend
  PUBLIC absl::statusor
  PRIVATE absl::status_macros
    MLIRArithToLLVM MLIRBuiltinToLLVMIRTranslation MLIRControlFlowToLLVM
    MLIRFuncToLLVM MLIRLLVMToLLVMIRTranslation MLIRMathToLLVM MLIRParser
    MLIRSCFToControlFlow ${llvm_archives})
