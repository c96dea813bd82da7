// A variant's kernels on the GPU.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_CUDAMODULE_H
#define HEADWATER_LIB_RUNTIME_CUDA_CUDAMODULE_H

#include "Attention.h"
#include "Convolution.h"
#include "Matmul.h"
#include "NcclChannel.h"

namespace headwater::cuda {

class CudaModule : public Module {
public:
  CudaModule(Context &context, MatmulPlanner &matmuls,
             AttentionPlanner &attentions, ConvolutionPlanner &convolutions,
             NcclChannel &nccl)
      : context(context), matmuls(matmuls), attentions(attentions),
        convolutions(convolutions), nccl(nccl) {}

  /// Compiles the images side by side, and finds the kernels in them.
  absl::Status load(const format::Variant &variant);

  absl::StatusOr<std::unique_ptr<Executable>>
  prepare(std::vector<BoundCommand> commands) override;

private:
  struct Kernel {
    std::string_view name;
    CUfunction function;
    uint32_t threads;
    /// Whether it begins by waiting for the kernel before it.
    bool waits;
  };

  absl::StatusOr<Step> prepareStep(BoundCommand command);

  Context &context;
  MatmulPlanner &matmuls;
  AttentionPlanner &attentions;
  ConvolutionPlanner &convolutions;
  NcclChannel &nccl;
  std::vector<absl::StatusOr<Owned<CUmodule>>> images;
  std::vector<Kernel> kernels;
};

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_CUDAMODULE_H
