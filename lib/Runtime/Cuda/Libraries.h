// Finds NVIDIA's libraries, and loads the functions that the device calls.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_LIBRARIES_H
#define HEADWATER_LIB_RUNTIME_CUDA_LIBRARIES_H

#include <absl/status/statusor.h>
#include <cublasLt.h>
#include <cuda.h>
#include <cudnn.h>
#include <nccl.h>

#include <string>

#define HEADWATER_DRIVER_FUNCTIONS(X)                                          \
  X(cuCtxSetCurrent)                                                           \
  X(cuDeviceGet)                                                               \
  X(cuDeviceGetAttribute)                                                      \
  X(cuDeviceGetCount)                                                          \
  X(cuDeviceGetName)                                                           \
  X(cuDevicePrimaryCtxRetain)                                                  \
  X(cuDeviceTotalMem)                                                          \
  X(cuEventCreate)                                                             \
  X(cuEventDestroy)                                                            \
  X(cuEventElapsedTime)                                                        \
  X(cuEventRecord)                                                             \
  X(cuFuncSetAttribute)                                                        \
  X(cuGetErrorString)                                                          \
  X(cuGraphDestroy)                                                            \
  X(cuGraphExecDestroy)                                                        \
  X(cuGraphInstantiateWithFlags)                                               \
  X(cuGraphLaunch)                                                             \
  X(cuInit)                                                                    \
  X(cuLaunchKernelEx)                                                          \
  X(cuLinkAddData)                                                             \
  X(cuLinkComplete)                                                            \
  X(cuLinkCreate)                                                              \
  X(cuLinkDestroy)                                                             \
  X(cuMemAddressFree)                                                          \
  X(cuMemAddressReserve)                                                       \
  X(cuMemAlloc)                                                                \
  X(cuMemAllocHost)                                                            \
  X(cuMemCreate)                                                               \
  X(cuMemFree)                                                                 \
  X(cuMemFreeHost)                                                             \
  X(cuMemGetAllocationGranularity)                                             \
  X(cuMemGetInfo)                                                              \
  X(cuMemMap)                                                                  \
  X(cuMemRelease)                                                              \
  X(cuMemSetAccess)                                                            \
  X(cuMemUnmap)                                                                \
  X(cuMemcpyAsync)                                                             \
  X(cuMemcpyDtoHAsync)                                                         \
  X(cuMemcpyHtoDAsync)                                                         \
  X(cuMemsetD8Async)                                                           \
  X(cuModuleGetFunction)                                                       \
  X(cuModuleLoadData)                                                          \
  X(cuModuleLoadDataEx)                                                        \
  X(cuModuleUnload)                                                            \
  X(cuOccupancyMaxActiveClusters)                                              \
  X(cuStreamBeginCapture)                                                      \
  X(cuStreamCreate)                                                            \
  X(cuStreamCreateWithPriority)                                                \
  X(cuStreamDestroy)                                                           \
  X(cuStreamEndCapture)                                                        \
  X(cuStreamSynchronize)                                                       \
  X(cuStreamWaitEvent)                                                         \
  X(cuTensorMapEncodeTiled)

#define HEADWATER_CUBLAS_FUNCTIONS(X)                                          \
  X(cublasLtCreate)                                                            \
  X(cublasLtDestroy)                                                           \
  X(cublasLtGetStatusString)                                                   \
  X(cublasLtGetVersion)                                                        \
  X(cublasLtMatmul)                                                            \
  X(cublasLtMatmulAlgoCheck)                                                   \
  X(cublasLtMatmulAlgoGetHeuristic)                                            \
  X(cublasLtMatmulDescInit_internal)                                           \
  X(cublasLtMatmulDescSetAttribute)                                            \
  X(cublasLtMatmulPreferenceInit_internal)                                     \
  X(cublasLtMatmulPreferenceSetAttribute)                                      \
  X(cublasLtMatrixLayoutInit_internal)                                         \
  X(cublasLtMatrixLayoutSetAttribute)

#define HEADWATER_CUDNN_FUNCTIONS(X)                                           \
  X(cudnnBackendCreateDescriptor)                                              \
  X(cudnnBackendDestroyDescriptor)                                             \
  X(cudnnBackendExecute)                                                       \
  X(cudnnBackendFinalize)                                                      \
  X(cudnnBackendGetAttribute)                                                  \
  X(cudnnBackendSetAttribute)                                                  \
  X(cudnnCreate)                                                               \
  X(cudnnDestroy)                                                              \
  X(cudnnGetErrorString)                                                       \
  X(cudnnGetVersion)                                                           \
  X(cudnnSetStream)

#define HEADWATER_NCCL_FUNCTIONS(X)                                            \
  X(ncclAllGather)                                                             \
  X(ncclAllReduce)                                                             \
  X(ncclBroadcast)                                                             \
  X(ncclCommAbort)                                                             \
  X(ncclCommInitRank)                                                          \
  X(ncclGetErrorString)                                                        \
  X(ncclGetLastError)                                                          \
  X(ncclGetUniqueId)                                                           \
  X(ncclGetVersion)                                                            \
  X(ncclGroupEnd)                                                              \
  X(ncclGroupStart)                                                            \
  X(ncclReduce)                                                                \
  X(ncclReduceScatter)

namespace headwater::cuda {

/// The major version of CUDA that the device was built for.
inline constexpr int kCudaMajor = CUDA_VERSION / 1000;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define HEADWATER_DECLARE(name) decltype(&::name) name = nullptr;
struct Driver {
  HEADWATER_DRIVER_FUNCTIONS(HEADWATER_DECLARE)
  void *library = nullptr;
  /// The newest CUDA that it runs: 13010 for 13.1.
  int version = 0;

  /// Turns the result of a call into a status.
  absl::Status check(CUresult result, std::string_view action) const;
};

struct Cublas {
  // NOLINTNEXTLINE(readability-identifier-naming)
  HEADWATER_CUBLAS_FUNCTIONS(HEADWATER_DECLARE)

  absl::Status check(cublasStatus_t result) const;
};

struct Cudnn {
  HEADWATER_CUDNN_FUNCTIONS(HEADWATER_DECLARE)

  absl::Status check(cudnnStatus_t result) const;
};

struct Nccl {
  HEADWATER_NCCL_FUNCTIONS(HEADWATER_DECLARE)

  absl::Status check(ncclResult_t result) const;
};
#undef HEADWATER_DECLARE

/// Each of these loads its library once, or says what to install.
const absl::StatusOr<Driver> &loadDriver();
const absl::StatusOr<Cublas> &loadCublas();
const absl::StatusOr<Cudnn> &loadCudnn();
const absl::StatusOr<Nccl> &loadNccl();

enum class Library { Cublas, Cudnn, Nvrtc, CudaRuntime, Nccl };

struct LibraryFile {
  std::string path;
  /// Major, minor and patch; empty if that is not known.
  std::vector<int> version;
};

/// The copy that the process has loaded already, or else the newest one that is
/// installed. Loads nothing.
absl::StatusOr<LibraryFile> findLibrary(Library library);

/// The library's name for people, such as "cuDNN".
std::string_view getName(Library library);

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_LIBRARIES_H
