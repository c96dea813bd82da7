// Attention through cuDNN, through kernels for the cases where that is slow, or
// through simple ones where neither can be used.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_ATTENTION_H
#define HEADWATER_LIB_RUNTIME_CUDA_ATTENTION_H

#include "../LruCache.h"
#include "Context.h"
#include "CudnnPlan.h"
#include "ShortAttention.h"
#include "TiledAttention.h"

namespace headwater::cuda {

class AttentionPlanner {
public:
  explicit AttentionPlanner(Context &context) : context(context) {}

  /// Builds, side by side, the plans that `prepare` will need for a segment.
  absl::Status buildPlans(std::span<const BoundCommand> commands);

  absl::StatusOr<Step> prepare(const BoundAttention &op);

private:
  using Plan = absl::StatusOr<std::shared_ptr<CudnnPlan>>;

  absl::Status open();
  absl::Status buildPlans(std::map<std::string, CudnnAttention> graphs);

  /// The address of a copy of `values` that lives as long as the device.
  absl::StatusOr<DevicePointer> upload(const std::vector<float> &values);
  absl::StatusOr<AttentionParameters> getParameters(const BoundAttention &op);

  absl::StatusOr<Step> prepareCudnn(const BoundAttention &op,
                                    const CudnnAttention &graph,
                                    std::shared_ptr<CudnnPlan> plan);
  absl::StatusOr<Step> prepareTiled(const BoundAttention &op);
  absl::StatusOr<Step> prepareFallback(const BoundAttention &op,
                                       std::string_view reason);
  absl::Status addGapClearing(const BoundAttention &op,
                              std::vector<Step> &steps);

  Context &context;
  ShortAttention shortAttention{context};
  TiledAttention tiledAttention{context};
  const Cudnn *cudnn = nullptr;
  Owned<cudnnHandle_t> handle;
  /// An error is the reason for which cuDNN refused.
  LruCache<std::string, Plan, 1024> plans;
  std::map<std::string, std::unique_ptr<Memory>> constants;
  bool hasWarned = false;
};

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_ATTENTION_H
