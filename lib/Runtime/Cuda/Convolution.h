// Chooses what runs a convolution: the depthwise kernels, cuDNN, or a slow
// kernel where that refuses.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_CONVOLUTION_H
#define HEADWATER_LIB_RUNTIME_CUDA_CONVOLUTION_H

#include "../LruCache.h"
#include "CudnnEngine.h"

namespace headwater::cuda {

class ConvolutionPlanner {
public:
  explicit ConvolutionPlanner(Context &context) : context(context) {}

  /// Chooses the engines that `prepare` will need for a segment. They are built
  /// side by side, and timed one after another.
  absl::Status buildPlans(std::span<const BoundCommand> commands);

  absl::StatusOr<Step> prepare(const BoundConvolution &op);

private:
  /// Makes sure that there are this many handles.
  absl::Status open(size_t count);
  absl::StatusOr<Step> bind(const BoundConvolution &op,
                            const CudnnEngine &engine);
  /// Returns the place of the fastest.
  absl::StatusOr<size_t> race(const BoundConvolution &op,
                              std::span<const CudnnEngine> candidates);

  Context &context;
  const Cudnn *cudnn = nullptr;
  /// One for each thread that builds. The first also runs the engines.
  std::vector<Owned<cudnnHandle_t>> handles;
  /// An error is the reason for which cuDNN refused.
  LruCache<std::string, absl::StatusOr<CudnnEngine>, 4096> engines;
  bool hasWarned = false;
};

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_CONVOLUTION_H
