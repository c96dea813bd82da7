// Matrix products through cuBLASLt.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_MATMUL_H
#define HEADWATER_LIB_RUNTIME_CUDA_MATMUL_H

#include "../LruCache.h"
#include "GeluProduct.h"

namespace headwater::cuda {

class MatmulPlanner {
public:
  explicit MatmulPlanner(Context &context) : context(context) {}

  absl::StatusOr<Step> prepare(const BoundMatmul &matmul);

private:
  struct Problem;
  using Candidate = cublasLtMatmulHeuristicResult_t;

  absl::Status open();
  absl::StatusOr<Step> prepareEpilogue(const BoundMatmul &op);
  absl::StatusOr<Step> prepareWithGelu(const BoundMatmul &op);
  /// Fails with Unimplemented if cuBLASLt has no algorithm.
  absl::StatusOr<Step> prepareProduct(const BoundMatmul &op);
  absl::StatusOr<Step> bind(const BoundMatmul &op, const Problem &problem,
                            const Candidate &candidate);

  absl::StatusOr<std::vector<Candidate>>
  getCandidates(const BoundMatmul &op, Problem &problem, int count);
  absl::StatusOr<Candidate> choose(const BoundMatmul &op, Problem &problem);
  /// Returns the bytes of the fastest algorithm; none if that is the first.
  absl::StatusOr<std::string> tune(const BoundMatmul &op, Problem &problem);

  Context &context;
  GeluProduct geluProduct{context};
  const Cublas *cublas = nullptr;
  Owned<cublasLtHandle_t> handle;
  /// By exact problem, so that layers ask the heuristic once between them.
  LruCache<std::string, Candidate, 4096> choices;
  /// What `tune` returned, by approximate size.
  std::map<std::string, std::string> tuned;
};

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_MATMUL_H
