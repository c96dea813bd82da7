// A depthwise convolution with few taps only moves memory. As pointwise work it
// joins the gates and activations around it.

#include "Layout/Channels.h"
#include "Recognize/Matching.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/Pass/Pass.h"

namespace headwater {
#define GEN_PASS_DECL_UNROLLTAPSPASS
#define GEN_PASS_DEF_UNROLLTAPSPASS
#include "Layout/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// The input with its channels last, and with all the zeros that `op` reads.
static Value padInput(GraphBuilder &b, ConvOp op) {
  Value image = moveChannelsLast(b, op.getInput());
  Shape shape(shapeOf(image)), starts(shape.size(), 0);
  for (auto [axis, pad] : llvm::enumerate(op.getPads())) {
    Extent reach =
        (shapeOf(op)[axis + 2] - 1) * op.getStrides()[axis] +
        (shapeOf(op.getKernel())[axis + 2] - 1) * op.getDilations()[axis] + 1;
    starts[axis + 1] = pad;
    shape[axis + 1] = max(shape[axis + 1] + pad, reach);
  }
  return b.pad(image, shape, starts);
}

static void unrollTaps(ConvOp op, ArrayRef<int64_t> window) {
  GraphBuilder b(op);
  int64_t rank = rankOf(op), taps = computeProduct(window);
  Extent channels = op.getGroups();
  Shape shape = select(shapeOf(op), getChannelsLastOrder(rank));
  Axes steps(rank, 1);
  llvm::copy(op.getStrides(), steps.begin() + 1);
  Type sumType = isHalf(op) ? b.getF32Type() : elementTypeOf(op);
  Value image = b.cast(padInput(b, op), sumType);
  Value weights = b.transpose(
      b.reshape(b.cast(op.getKernel(), sumType), {channels, taps}), {1, 0});

  Array sum;
  for (int64_t tap : llvm::seq(taps)) {
    Shape starts(rank, 0);
    for (auto [axis, offset] :
         llvm::enumerate(delinearize(tap, computeStrides(window))))
      starts[axis + 1] = offset * op.getDilations()[axis];
    Value weight = b.reshape(b.sliceAxis(weights, 0, tap, 1), channels);
    Array term = b.slice(image, starts, shape, steps) *
                 b.broadcast(weight, shape, rank - 1);
    sum = sum ? sum + term : term;
  }
  op.replaceAllUsesWith(moveChannelsFirst(b, b.cast(sum, elementTypeOf(op))));
}

namespace {
struct UnrollTaps : headwater::impl::UnrollTapsPassBase<UnrollTaps> {
  void runOnOperation() override {
    // Each tap costs a load for every element, and a sum in the gradient.
    constexpr int64_t mostTaps = 7;
    auto isNonNegative = [](Extent pad) { return isProvablyAtMost(0, pad); };
    for (ConvOp op : collect<ConvOp>(getOperation())) {
      auto window = getConstants(shapeOf(op.getKernel()).drop_front(2));
      if (isDepthwise(op) && window && computeProduct(*window) > 0 &&
          computeProduct(*window) <= mostTaps &&
          llvm::all_of(op.getPads(), isNonNegative))
        unrollTaps(op, *window);
    }
    eraseDeadOps(getOperation());
  }
};
} // namespace
