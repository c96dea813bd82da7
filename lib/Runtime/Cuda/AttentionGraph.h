// Says whether cuDNN can take an attention, and describes it in cuDNN's terms.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_ATTENTIONGRAPH_H
#define HEADWATER_LIB_RUNTIME_CUDA_ATTENTIONGRAPH_H

#include "CudnnPlan.h"

#include "headwater/Runtime/Command.h"

namespace headwater::cuda {

/// An operand with a row for each head of each query or key.
struct AttentionRows {
  CudnnOperand id;
  BoundView view;
  bool ofKeys;
  int64_t heads, size;
};

/// Those that are present, in the order of CudnnOperand.
std::vector<AttentionRows> getRowOperands(const BoundAttention &op);

/// The batch, heads and queries of the bias; 1 where it is broadcast.
std::array<int64_t, 3> getBiasSizes(const BoundAttention &op);

/// Why cuDNN is not asked; empty if it is. A forward call and its backward call
/// get the same answer, because they have to draw the same dropout mask.
std::string_view findObstacle(const BoundAttention &op);

/// The same for what only the backward pass has.
std::string_view findGradientObstacle(const BoundAttention &op);

CudnnAttention describeForCudnn(const BoundAttention &op, bool deterministic);

/// Equal for equal graphs.
std::string getKey(const CudnnAttention &graph);

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_ATTENTIONGRAPH_H
