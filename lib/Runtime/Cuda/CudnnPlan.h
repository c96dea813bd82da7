// Attention through cuDNN's frontend. That takes over a minute to compile, so
// this header depends on nothing else in Headwater, and should rarely change.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_CUDNNPLAN_H
#define HEADWATER_LIB_RUNTIME_CUDA_CUDNNPLAN_H

#include <absl/status/statusor.h>
#include <cudnn.h>

#include <array>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace headwater::cuda {

/// The identifiers of an attention graph's tensors.
enum CudnnOperand : int64_t {
  Query = 1,
  Key,
  Value,
  Result,
  ResultGrad,
  QueryGrad,
  KeyGrad,
  ValueGrad,
  LogSumExp,
  Bias,
  BiasGrad,
  QueryLengths,
  KeyLengths,
  Seed,
  SeedOffset,
};

/// The int64[batch + 1] that says where each sequence of a packed operand
/// starts, in elements.
constexpr int64_t getStartsOperand(int64_t operand) {
  return SeedOffset + operand;
}

struct CudnnTensor {
  cudnnDataType_t type;
  std::array<int64_t, 4> sizes, strides;
  bool packed = false;
};

/// A backward call if it has a ResultGrad.
struct CudnnAttention {
  std::map<int64_t, CudnnTensor> tensors;
  float scale = 1;
  float dropoutRatio = 0;
  bool causal = false;
  int windowBefore = 0, windowAfter = 0;
  bool alibi = false;
  bool deterministic = false;
};

/// Gives the frontend the libraries that were chosen, before any other use.
void setCudnnLibraries(void *cudnn, void *cudaRuntime, void *driver);

/// Compiles a plan and serializes it.
absl::StatusOr<std::string> buildCudnnPlan(const CudnnAttention &attention);

class CudnnPlan {
public:
  /// Must not run while another thread builds or loads a plan.
  static absl::StatusOr<std::shared_ptr<CudnnPlan>>
  load(const std::string &serialized, cudnnHandle_t handle);

  int64_t getWorkspaceSize() const { return workspaceSize; }

  /// Further operands, which the caller must keep in device memory. The first
  /// holds the ALiBi slopes, if there are any.
  struct Constant {
    int64_t operand;
    std::vector<float> elements;
  };
  const std::vector<Constant> &getConstants() const { return constants; }

  absl::Status execute(cudnnHandle_t handle,
                       std::unordered_map<int64_t, void *> operands,
                       void *workspace) const;

private:
  struct Graph;
  std::shared_ptr<Graph> graph;
  std::vector<Constant> constants;
  int64_t workspaceSize = 0;
};

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_CUDNNPLAN_H
