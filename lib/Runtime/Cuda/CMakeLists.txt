# The CUDA device needs NVIDIA's headers to build, and none of its libraries.

set(HEADWATER_CUDA_ROOTS "" CACHE PATH
  "Toolkits and Python environments that hold the CUDA and cuDNN headers")
set(roots ${HEADWATER_CUDA_ROOTS} $ENV{CUDA_HOME}
  $ENV{VIRTUAL_ENV} /usr/local/cuda)
# utils/setup puts its venv beside the conda environment.
foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
  list(APPEND roots ${prefix}/../venv)
endforeach()
set(hints)
foreach(root IN LISTS roots)
  file(GLOB packages ${root}/lib/python3*/site-packages)
  file(GLOB wheels ${root}/lib/python3*/site-packages/nvidia/*)
  list(APPEND hints ${root} ${packages} ${wheels})
endforeach()

set(includes)
foreach(header cuda.h crt/host_config.h cublasLt.h cudnn.h cudnn_frontend.h
    nccl.h nvtx3/nvToolsExt.h)
  string(MAKE_C_IDENTIFIER HEADWATER_PATH_${header} variable)
  find_path(${variable} ${header} HINTS ${hints} PATH_SUFFIXES include)
  if(NOT ${variable})
    message(STATUS "Leaving out the CUDA device: ${header} was not found. "
      "Set HEADWATER_CUDA_ROOTS to a toolkit or Python environment that has it.")
    return()
  endif()
  list(APPEND includes ${${variable}})
endforeach()

headwater_ptx(Kernels.cu Context.cpp)
headwater_ptx(Depthwise.cu Depthwise.cpp)
headwater_ptx(GeluProduct.cu GeluProduct.cpp ARCH sm_90a)
headwater_ptx(ShortAttention.cu ShortAttention.cpp)
headwater_ptx(TiledForward.cu TiledAttention.cpp ARCH sm_90a)
headwater_ptx(TiledBackward.cu TiledAttention.cpp ARCH sm_90a)
headwater_device(cuda
  Attention.cpp
  AttentionGraph.cpp
  Context.cpp
  Convolution.cpp
  CudaDevice.cpp
  CudaModule.cpp
  CudnnEngine.cpp
  CudnnPlan.cpp
  Depthwise.cpp
  FindLibrary.cpp
  GeluProduct.cpp
  Libraries.cpp
  LoadPtx.cpp
  Matmul.cpp
  NcclChannel.cpp
  Prefetcher.cpp
  ShortAttention.cpp
  TiledAttention.cpp
  LINK absl::strings ${CMAKE_DL_LIBS})
target_include_directories(headwater-cuda SYSTEM PRIVATE ${includes})
# Optimizing the frontend doubles its compile time, and it only runs in set-up.
set_source_files_properties(CudnnPlan.cpp PROPERTIES COMPILE_OPTIONS -O0)
