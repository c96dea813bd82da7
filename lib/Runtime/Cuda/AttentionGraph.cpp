// Translates an Attention command into the tensors of a cuDNN graph.

#include "AttentionGraph.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

using namespace headwater;
using namespace headwater::cuda;

namespace {
using Sizes = std::array<int64_t, 3>;
} // namespace

/// cuDNN reads rows in units of 16 bytes.
static constexpr int64_t kRowAlignment = 16;

std::vector<AttentionRows>
headwater::cuda::getRowOperands(const BoundAttention &op) {
  std::vector<AttentionRows> operands = {
      {Query, op.query, false, op.queryHeads, op.headSize},
      {Key, op.key, true, op.keyHeads, op.headSize},
      {Value, op.value, true, op.keyHeads, op.valueSize},
      {Result, op.result, false, op.queryHeads, op.valueSize},
      {ResultGrad, op.resultGrad, false, op.queryHeads, op.valueSize},
      {QueryGrad, op.queryGrad, false, op.queryHeads, op.headSize},
      {KeyGrad, op.keyGrad, true, op.keyHeads, op.headSize},
      {ValueGrad, op.valueGrad, true, op.keyHeads, op.valueSize}};
  std::erase_if(operands, [](const AttentionRows &rows) { return !rows.view; });
  return operands;
}

Sizes headwater::cuda::getBiasSizes(const BoundAttention &op) {
  Sizes sizes = {op.batch, op.queryHeads, op.queryLength};
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    if (op.bias.strides[axis] == 0)
      sizes[axis] = std::min<int64_t>(sizes[axis], 1);
  return sizes;
}

static cudnnDataType_t getDataType(DType dtype) {
  if (dtype == DType::F32)
    return CUDNN_DATA_FLOAT;
  return dtype == DType::BF16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_HALF;
}

/// The stride of an axis of size 1 means nothing, but cuDNN checks it.
static CudnnTensor describeTensor(DType dtype, const BoundView &view,
                                  Sizes sizes, int64_t rowSize) {
  CudnnTensor tensor{getDataType(dtype),
                     {sizes[0], sizes[1], sizes[2], rowSize},
                     {view.strides[0], view.strides[1], view.strides[2], 1}};
  for (int axis = 2; axis >= 0; --axis) {
    if (sizes[axis] != 1)
      continue;
    tensor.strides[axis] = 0;
    for (int inner = axis + 1; inner < 4; ++inner)
      tensor.strides[axis] = std::max(
          tensor.strides[axis], tensor.sizes[inner] * tensor.strides[inner]);
  }
  return tensor;
}

static CudnnTensor describeRows(const BoundAttention &op,
                                const AttentionRows &rows) {
  int64_t length = rows.ofKeys ? op.keyLength : op.queryLength;
  CudnnTensor tensor = describeTensor(
      op.dtype, rows.view, {op.batch, rows.heads, length}, rows.size);
  if (op.isPacked()) {
    tensor.packed = true;
    tensor.strides[2] = rows.view.strides[2];
    tensor.strides[0] = length * tensor.strides[2];
  }
  return tensor;
}

static bool isAligned(const CudnnTensor &tensor, DevicePointer address) {
  int64_t width = tensor.type == CUDNN_DATA_FLOAT ? 4 : 2;
  return address % kRowAlignment == 0 &&
         std::all_of(tensor.strides.begin(), tensor.strides.end() - 1,
                     [&](int64_t stride) {
                       return stride > 0 && stride * width % kRowAlignment == 0;
                     });
}

/// Whether the operands up to `last` are laid out as cuDNN needs.
static bool areAligned(const BoundAttention &op, CudnnOperand last) {
  return std::ranges::all_of(getRowOperands(op), [&](const auto &rows) {
    return rows.id > last ||
           (isAligned(describeRows(op, rows), rows.view.address) &&
            // A packed operand's heads must lie between its positions.
            (!op.isPacked() || rows.heads == 1 ||
             rows.view.strides[1] < rows.view.strides[2]));
  });
}

std::string_view
headwater::cuda::findGradientObstacle(const BoundAttention &op) {
  if (!areAligned(op, ValueGrad))
    return "its gradients' rows are not aligned to 16 bytes";
  if (op.biasGrad && op.biasGradType != op.dtype)
    return "its bias has a gradient of another type";
  return "";
}

std::string_view headwater::cuda::findObstacle(const BoundAttention &op) {
  if (op.batch == 0 || op.queryLength == 0 || op.keyLength == 0 ||
      (op.isPacked() && (op.queryCapacity == 0 || op.keyCapacity == 0)))
    return "there are no queries or no keys";
  if (op.dtype == DType::F32)
    return "it is in float32";
  for (int64_t size : {op.headSize, op.valueSize})
    if (size == 0 || size % 8 != 0 || size > 256)
      return "its head size is not a multiple of 8 up to 256";
  if (!op.alibiSlopes.empty() && !op.causal)
    return "it has ALiBi but is not causal";
  if (!areAligned(op, Result))
    return "its rows are broadcast or not aligned to 16 bytes";
  // cuDNN takes such a bias, and gives wrong gradients.
  if (op.bias && op.bias.strides[2] == 0 && op.queryLength > 1)
    return "its bias is the same for all queries";
  if (op.queryLength == 1 && op.keyLength == 1)
    return "it has one query and one key";
  return "";
}

/// At these sizes cuDNN's backward pass does not mask what lies beyond the end
/// of a tile, unless it is given lengths. A row whose scores are all below -88
/// then makes gradients NaN.
static bool needsLengths(const BoundAttention &op) {
  constexpr int64_t tile = 128;
  bool isHidden = op.causal && op.queryLength <= op.keyLength;
  // Dropout's masks must be those of the same graph in both passes.
  return (op.isBackward() || op.dropoutRatio > 0) &&
         (op.queryLength == 1 ||
          (op.keyLength % tile == tile / 2 && !isHidden));
}

CudnnAttention headwater::cuda::describeForCudnn(const BoundAttention &op,
                                                 bool deterministic) {
  CudnnAttention graph{.scale = op.scale,
                       .dropoutRatio = op.dropoutRatio,
                       .causal = op.causal,
                       .windowBefore = static_cast<int>(op.windowBefore),
                       .windowAfter = static_cast<int>(op.windowAfter),
                       .alibi = !op.alibiSlopes.empty(),
                       .deterministic = deterministic && op.isBackward()};
  auto &tensors = graph.tensors;
  for (const AttentionRows &rows : getRowOperands(op))
    tensors[rows.id] = describeRows(op, rows);
  if (op.logSumExp)
    tensors[LogSumExp] = {
        CUDNN_DATA_FLOAT,
        {op.batch, op.queryHeads, op.queryLength, 1},
        {op.queryHeads * op.queryLength, op.queryLength, 1, 1}};
  if (op.bias)
    tensors[Bias] =
        describeTensor(op.biasType, op.bias, getBiasSizes(op), op.keyLength);
  if (op.biasGrad)
    tensors[BiasGrad] = describeTensor(op.biasGradType, op.biasGrad,
                                       getBiasSizes(op), op.keyLength);
  if (op.keyLengths || op.isPacked() || needsLengths(op))
    tensors[QueryLengths] = tensors[KeyLengths] = {
        CUDNN_DATA_INT32, {op.batch, 1, 1, 1}, {1, 1, 1, 1}};
  if (op.dropoutRatio > 0)
    tensors[Seed] =
        tensors[SeedOffset] = {CUDNN_DATA_INT64, {1, 1, 1, 1}, {1, 1, 1, 1}};
  return graph;
}

std::string headwater::cuda::getKey(const CudnnAttention &graph) {
  std::string key =
      fmt::format("scale={} dropout={} causal={} alibi={}", graph.scale,
                  graph.dropoutRatio, graph.causal, graph.alibi);
  if (graph.windowBefore != 0 || graph.windowAfter != 0)
    key += fmt::format(" window={},{}", graph.windowBefore, graph.windowAfter);
  if (graph.deterministic)
    key += " deterministic";
  for (const auto &[id, tensor] : graph.tensors)
    key += fmt::format("\n{}: type={} packed={} {} by {}", id,
                       static_cast<int>(tensor.type), tensor.packed,
                       tensor.sizes, tensor.strides);
  return key;
}
