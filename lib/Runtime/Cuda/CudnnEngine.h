// The engines that cuDNN offers for a convolution, through its backend API.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_CUDNNENGINE_H
#define HEADWATER_LIB_RUNTIME_CUDA_CUDNNENGINE_H

#include "Context.h"

namespace headwater::cuda {

/// One of cuDNN's backend descriptors, which keeps alive those that it was
/// given. After a failure it does nothing more, and holds the error.
class CudnnDescriptor {
public:
  CudnnDescriptor(const Cudnn &cudnn, cudnnBackendDescriptorType_t type);

  template <typename T>
  CudnnDescriptor &set(cudnnBackendAttributeName_t name,
                       cudnnBackendAttributeType_t type,
                       const std::vector<T> &values) {
    if (isOk())
      result = cudnn->cudnnBackendSetAttribute(
          get(), name, type, std::ssize(values), values.data());
    return *this;
  }
  template <typename T>
  CudnnDescriptor &set(cudnnBackendAttributeName_t name,
                       cudnnBackendAttributeType_t type, T value) {
    return set(name, type, std::vector<T>{value});
  }
  CudnnDescriptor &set(cudnnBackendAttributeName_t name,
                       const CudnnDescriptor &part);
  CudnnDescriptor &finalize();

  /// Overwrites the first of `values`, and drops the rest.
  template <typename T>
  std::vector<T> read(cudnnBackendAttributeName_t name,
                      cudnnBackendAttributeType_t type, std::vector<T> values) {
    int64_t count = 0;
    if (isOk())
      result = cudnn->cudnnBackendGetAttribute(
          get(), name, type, std::ssize(values), &count, values.data());
    values.resize(isOk() ? std::min(count, std::ssize(values)) : 0);
    return values;
  }
  /// Up to `most` descriptors.
  std::vector<CudnnDescriptor> readParts(cudnnBackendAttributeName_t name,
                                         cudnnBackendDescriptorType_t type,
                                         int64_t most);

  cudnnBackendDescriptor_t get() const { return descriptor.get(); }
  bool isOk() const { return result == CUDNN_STATUS_SUCCESS; }
  absl::Status getStatus() const { return cudnn->check(result); }

private:
  const Cudnn *cudnn;
  cudnnStatus_t result;
  std::vector<CudnnDescriptor> parts;
  Owned<cudnnBackendDescriptor_t> descriptor;
};

/// Smaller convolutions take about as long as launching them does.
inline constexpr int64_t kMinTunedFlops = 100'000'000;

/// A way to run a convolution of given sizes, strides and alignments.
struct CudnnEngine {
  /// Its number and the settings of its knobs.
  std::string name;
  CudnnDescriptor plan;
  int64_t workspaceSize;

  absl::StatusOr<Step> bind(const BoundConvolution &op, const Cudnn &cudnn,
                            cudnnHandle_t handle, Arena &workspace) const;
};

/// All that an engine's validity depends on, but for the batch and the sizes of
/// the images.
std::string describeKind(const BoundConvolution &op);

/// Builds from one to `most` engines that are as exact as `op` asks for: the
/// one named `favourite` if there is such a one, and then by cuDNN's ranking.
absl::StatusOr<std::vector<CudnnEngine>>
buildEngines(const BoundConvolution &op, const Cudnn &cudnn,
             cudnnHandle_t handle, size_t most, std::string_view favourite,
             bool deterministic);

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_CUDNNENGINE_H
