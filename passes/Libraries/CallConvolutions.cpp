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

/// Without strides, the gradient of a depthwise convolution's input is another
/// with the mirrored kernel, which cuDNN runs twice as fast.
static ConvOp mirrorDepthwise(ConvTransposeOp op) {
  ArrayRef<Extent> kernel = shapeOf(op.getKernel());
  if (op.getGroups() == 1 || kernel[0] != op.getGroups() || kernel[1] != 1)
    return {};
  Shape starts(2, 0), pads;
  Axes steps(2, 1);
  for (auto [taps, stride, dilation, pad] :
       llvm::zip_equal(kernel.drop_front(2), op.getStrides(), op.getDilations(),
                       op.getPads())) {
    starts.push_back(taps - 1);
    steps.push_back(-1);
    pads.push_back((taps - 1) * dilation - pad);
    if (stride != 1 || !isProvablyAtMost(0, pad) ||
        !isProvablyAtMost(0, pads.back()))
      return {};
  }
  GraphBuilder b(op);
  auto mirrored = b.create<ConvOp>(
      op.getType(), op.getOutput(),
      b.slice(op.getKernel(), starts, kernel, steps), op.getStrides(),
      op.getDilations(), pads, op.getGroups());
  op.replaceAllUsesWith(mirrored.getResult());
  op.erase();
  return mirrored;
}

namespace {
struct CallConvolutions
    : headwater::impl::CallConvolutionsPassBase<CallConvolutions> {
  using Base::Base;

  void runOnOperation() override {
    getOperation().walk([&](Operation *op) {
      llvm::TypeSwitch<Operation *>(op)
          .Case([&](ConvOp conv) { call(conv, plan::kOutput); })
          .Case([&](ConvTransposeOp conv) {
            if (ConvOp mirrored = gpu ? mirrorDepthwise(conv) : ConvOp())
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
