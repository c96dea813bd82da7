// Products with a gelu or its slope, by the runtime's own kernels for Hopper.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_GELUPRODUCT_H
#define HEADWATER_LIB_RUNTIME_CUDA_GELUPRODUCT_H

#include "Context.h"

namespace headwater::cuda {

class GeluProduct {
public:
  explicit GeluProduct(Context &context) : context(context) {}

  /// Whether the kernels take this product, and are the fastest way to it.
  bool suits(const BoundMatmul &op) const;
  absl::StatusOr<Step> prepare(const BoundMatmul &op);

private:
  /// How many clusters the GPU runs at once.
  absl::StatusOr<int> countClusters(CUfunction function);

  Context &context;
  int clusters = 0;
};

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_GELUPRODUCT_H
