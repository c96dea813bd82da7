#include "headwater/Dialect/Plan/Cost.h"

#include "headwater/Dialect/Graph/AxisRule.h"
#include "headwater/Dialect/Plan/Locality.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::plan;

/// Of an input that only slices and gathers read, a kernel moves just what they
/// choose. A scatter touches no more of its input than it has updates.
static Extent getTraffic(FusionOp fusion) {
  Extent bytes;
  auto charge = [&](Value value, Extent elements) {
    bytes += typeOf(value).withShape(elements).getNumBytes();
  };
  DenseSet<Value> wholes;
  DenseMap<Value, Extent> parts;
  auto countRead = [&](Value value) {
    return wholes.contains(value) ? countOf(value)
                                  : min(parts.lookup(value), countOf(value));
  };
  // Such a kernel touches only the elements that it updates.
  bool isInPlace = fusion.getSchedule() == kScatter;
  for (Value result : fusion.getBody()->getTerminator()->getOperands()) {
    wholes.insert(result);
    auto scatter = result.getDefiningOp<ScatterOp>();
    charge(result, isInPlace
                       ? min(countOf(result), countOf(scatter.getUpdates()))
                       : countOf(result));
  }
  for (Operation &op : llvm::reverse(fusion.getBody()->without_terminator())) {
    Value result = op.getResult(0);
    bool followsResult =
        op.hasTrait<Pointwise>() || isa<ReshapeOp, TransposeOp>(op);
    for (auto [number, operand] : llvm::enumerate(op.getOperands())) {
      if (auto scatter = dyn_cast<ScatterOp>(op);
          scatter && isInPlace && number == 0)
        parts[operand] += countOf(scatter.getUpdates());
      else if (followsResult ? !wholes.contains(result)
                             : isa<SliceOp, GatherOp>(op) && number == 0)
        parts[operand] += countRead(result);
      else
        wholes.insert(operand);
    }
  }
  for (Value input : fusion.getBody()->getArguments())
    charge(input, countRead(input));
  return bytes;
}

Cost plan::getCost(Operation *op) {
  if (isa<ViewOp, JoinOp, CollectiveOp, OpaqueOp>(op) ||
      op->getNumResults() == 0)
    return {};
  if (isa<GraphDialect>(op->getDialect()) && !isa<AttentionGradOp>(op))
    return {getBytesMoved(op), getFlops(op)};
  if (auto fusion = dyn_cast<FusionOp>(op))
    return {getTraffic(fusion), 0};

  Extent bytes, flops;
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
    bytes += typeOf(value).getNumBytes();
  if (auto matmul = dyn_cast<MatmulOp>(op))
    flops = 2 * countOf(matmul.getResult()) * shapeOf(matmul.getLhs())[2];
  if (auto convolution = dyn_cast<ConvolutionOp>(op)) {
    auto [input, kernel, output] = convolution.getArrays();
    flops =
        2 * product(shapeOf(output)) * product(shapeOf(kernel).drop_front());
  }
  // The backward pass of attention has five products to the forward one's two.
  if (auto gradient = dyn_cast<AttentionGradOp>(op))
    if (auto forward = gradient.getLogSumExp().getDefiningOp<AttentionOp>())
      flops = floorDiv(5 * getFlops(forward), 2);
  return {bytes, flops};
}
