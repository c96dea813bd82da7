#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Plan/Plan.h"
#include "headwater/Runtime/Convolution.h"

#include "Layout/Channels.h"

#include "mlir/Pass/Pass.h"
#include "llvm/ADT/TypeSwitch.h"

namespace headwater {
#define GEN_PASS_DECL_CALLCONVOLUTIONSPASS
#define GEN_PASS_DEF_CALLCONVOLUTIONSPASS
#include "Libraries/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// Without strides, a convolution is the gradient of another's input, and the
/// other way round. That has the mirrored kernel, with each group's inputs and
/// outputs swapped.
template <typename Mirror, typename Op>
static Mirror mirror(Op op) {
  ArrayRef<Extent> shape = shapeOf(op.getKernel());
  Shape starts(2, 0), pads;
  Axes steps(2, 1);
  for (auto [taps, stride, dilation, pad] :
       llvm::zip_equal(shape.drop_front(2), op.getStrides(), op.getDilations(),
                       op.getPads())) {
    starts.push_back(taps - 1);
    steps.push_back(-1);
    pads.push_back((taps - 1) * dilation - pad);
    if (stride != 1 || !isProvablyAtMost(0, pad) ||
        !isProvablyAtMost(0, pads.back()))
      return {};
  }
  GraphBuilder b(op);
  Extent groups = op.getGroups(), outputs = floorDiv(shape[0], groups);
  Shape swapped(shape);
  swapped[0] = groups * shape[1];
  swapped[1] = outputs;
  Value kernel = b.slice(op.getKernel(), starts, shape, steps);
  if (outputs != 1 || shape[1] != 1) {
    kernel = b.reshape(
        kernel, {groups, outputs, shape[1], product(shape.drop_front(2))});
    kernel = b.reshape(b.transpose(kernel, {0, 2, 1, 3}), swapped);
  }
  auto mirrored =
      b.create<Mirror>(op.getType(), op->getOperand(0), kernel, op.getStrides(),
                       op.getDilations(), pads, op.getGroups());
  op.replaceAllUsesWith(mirrored.getResult());
  op.erase();
  return mirrored;
}

/// cuDNN runs a depthwise convolution twice as fast as its gradient.
static ConvOp mirrorIfFaster(ConvTransposeOp op) {
  return isDepthwise(op) ? mirror<ConvOp>(op) : ConvOp();
}

/// With groups and a long kernel, the gradient is over ten times as fast.
static ConvTransposeOp mirrorIfFaster(ConvOp op) {
  auto isLong = [](Extent taps) { return isProvablyLess(32, taps); };
  if (op.getGroups() == 1 || shapeOf(op.getKernel())[1] == 1 ||
      llvm::none_of(shapeOf(op.getKernel()).drop_front(2), isLong))
    return {};
  // The mirror cannot give results that read nothing but padding.
  for (auto [axis, pad] : llvm::enumerate(op.getPads()))
    if (!isProvablyAtMost(shapeOf(op)[axis + 2],
                          shapeOf(op.getInput())[axis + 2] + pad))
      return {};
  return mirror<ConvTransposeOp>(op);
}

namespace {
struct CallConvolutions
    : headwater::impl::CallConvolutionsPassBase<CallConvolutions> {
  using Base::Base;

  void runOnOperation() override {
    getOperation().walk([&](Operation *op) {
      llvm::TypeSwitch<Operation *>(op)
          .Case([&](ConvOp conv) {
            if (auto mirrored = gpu ? mirrorIfFaster(conv) : ConvTransposeOp())
              call(mirrored, plan::kInput);
            else
              call(conv, plan::kOutput);
          })
          .Case([&](ConvTransposeOp conv) {
            if (ConvOp mirrored = gpu ? mirrorIfFaster(conv) : ConvOp())
              call(mirrored, plan::kOutput);
            else
              call(conv, plan::kInput);
          })
          .Case([&](ConvKernelOp conv) { call(conv, plan::kKernel); });
    });
  }

  template <typename Op>
  void call(Op op, StringRef part) {
    Type type = elementTypeOf(op);
    if (type.isF64() || std::ssize(op.getStrides()) > kMaxSpatialAxes)
      return;
    GraphBuilder b(op);
    // oneDNN copies a kernel's gradient out of a layout of its own in any case.
    bool channelsFirst = !gpu && part == plan::kKernel;
    ArrayType resultType = op.getType();
    if (!channelsFirst)
      resultType = resultType.withShape(
          select(shapeOf(op), getChannelsLastOrder(rankOf(op))));
    Value lhs = moveChannelsLast(b, op->getOperand(0));
    Value rhs = moveChannelsLast(b, op->getOperand(1));
    Value result = b.make<plan::ConvolutionOp>(
        resultType, lhs, rhs, part, op.getStrides(), op.getDilations(),
        op.getPads(), op.getGroups(), channelsFirst, allowTf32 && type.isF32());
    op.replaceAllUsesWith(channelsFirst ? result
                                        : moveChannelsFirst(b, result));
    op.erase();
  }
};
} // namespace
