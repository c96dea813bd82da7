// Depthwise convolutions by the runtime's own kernels. Tensor cores are of no
// use to them, and cuDNN takes several times as long as memory allows.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_DEPTHWISE_H
#define HEADWATER_LIB_RUNTIME_CUDA_DEPTHWISE_H

#include "Context.h"

namespace headwater::cuda {

bool suitsDepthwise(const BoundConvolution &op);

absl::StatusOr<Step> prepareDepthwise(Context &context,
                                      const BoundConvolution &op);

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_DEPTHWISE_H
