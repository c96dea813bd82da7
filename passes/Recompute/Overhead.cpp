#include "Overhead.h"

#include "headwater/Dialect/Graph/Model.h"
#include "headwater/Dialect/Plan/Plan.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::recompute;

/// A GPU sums the gradient of the queries in float32. Hopper's tiled kernels do
/// that in whole tiles, and hold a shared bias and its gradient so too.
static int64_t estimateWorkspace(AttentionGradOp op, const Example &example) {
  constexpr int64_t tile = 64;
  ArrayRef<Extent> rows = shapeOf(op.getLogSumExp());
  Extent size = shapeOf(op.getQuery()).back();
  if (!isProvablyAtMost(size, tile) ||
      (!op.getDropoutStream() && !op.getQueryStarts()))
    return example.evaluate(product(rows) * 4 * (size + 2));

  Extent tiles = op.getQueryStarts()
                     ? ceilDiv(shapeOf(op.getQuery())[1], tile) + rows[0]
                     : rows[0] * ceilDiv(rows[2], tile);
  Extent bytes = max(product(rows), rows[1] * tiles * tile) * 4 * (tile + 2);
  if (Value bias = op.getBias()) {
    ArrayRef<Extent> shape = shapeOf(bias);
    bytes += min(shape[1] * ceilDiv(shape[2], tile) * ceilDiv(shape[3], tile) *
                     tile * tile * 8,
                 64 * kMiB);
  }
  return example.evaluate(bytes);
}

/// The bytes that fill the channels of a float32 copy up to whole vectors.
static int64_t measurePadding(Value image, int64_t groups,
                              const Example &example) {
  constexpr int64_t lanes = 16;
  ArrayRef<Extent> shape = shapeOf(image);
  int64_t channels = example.evaluate(shape.back());
  // With one channel in each, it is the groups that fill a vector.
  int64_t runs = channels == groups ? 1 : groups;
  int64_t padded = runs * llvm::alignTo(channels / runs, lanes);
  return 4 * (padded - channels) * example.evaluate(product(shape.drop_back()));
}

/// A CPU may work on float32 copies: of the arrays of a product in half
/// precision, and of those of any convolution. Winograd's transforms of a 3x3
/// kernel and of a chunk of the images can be larger than that. For a kernel's
/// gradient, oneDNN may pad the channels.
static int64_t estimateHostWorkspace(func::FuncOp function,
                                     const Example &example) {
  auto measure = [&](ValueRange arrays) {
    int64_t bytes = 0;
    for (Value array : arrays)
      bytes += 4 * example.evaluate(typeOf(array).getNumElements());
    return bytes;
  };
  int64_t most = 0;
  for (auto op : function.getOps<plan::MatmulOp>())
    if (elementTypeOf(op.getLhs()).getIntOrFloatBitWidth() < 32)
      most =
          std::max(most, measure({op.getLhs(), op.getRhs(), op.getResult()}));
  for (auto op : function.getOps<plan::ConvolutionOp>()) {
    int64_t copies = measure(op->getOperands()) + measure(op->getResults());
    int64_t padding = 0;
    if (op.getPart() == "kernel")
      for (Value image : op->getOperands())
        padding += measurePadding(image, op.getGroups(), example);
    most = std::max(most, copies + padding + std::min(3 * copies, 24 * kMiB));
  }
  return most;
}

int64_t recompute::estimateOverhead(func::FuncOp function,
                                    const Example &example, bool isGpu) {
  constexpr int64_t bytesPerArgument = 512;
  int64_t bytes = kMiB / 4 + bytesPerArgument * function.getNumArguments();
  for (ConstantOp constant : function.getOps<ConstantOp>())
    bytes += example.getBytes(constant);
  if (!isGpu)
    return bytes + estimateHostWorkspace(function, example);
  // The batch of this step and that of the next wait outside the arena.
  for (BlockArgument argument : function.getArguments())
    if (getRole(argument) == Role::Input)
      bytes += 2 * example.getBytes(argument);
  int64_t workspace =
      (function.getOps<plan::ConvolutionOp>().empty() ? 32 : 128) * kMiB;
  for (AttentionGradOp op : function.getOps<AttentionGradOp>())
    workspace = std::max(workspace, estimateWorkspace(op, example));
  return bytes + workspace + 8 * kMiB;
}
