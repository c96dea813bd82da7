// Tensor cores need 16 bytes of channels, and do poorly with no more than that.

#include "Layout/Channels.h"
#include "Recognize/Matching.h"

#include "mlir/Pass/Pass.h"

namespace headwater {
#define GEN_PASS_DECL_PADCONVOLUTIONSPASS
#define GEN_PASS_DEF_PADCONVOLUTIONSPASS
#include "Layout/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

static constexpr int64_t kAlignment = 8;

static Extent align(Extent channels) {
  return channels.isConstant() ? ceilDiv(channels, kAlignment) * kAlignment
                               : channels;
}

/// Moves each block of `sizes` positions into the channels of one position. The
/// result is `counts` blocks long, after `before` zeros.
static Value stackBlocks(GraphBuilder &b, Value value, ArrayRef<int64_t> sizes,
                         ArrayRef<Extent> counts, ArrayRef<Extent> before) {
  ArrayRef<Extent> shape = shapeOf(value);
  Shape kept = {shape[0]}, padded = kept, parts = kept, starts = {0};
  Axes order = {0}, inBlock;
  for (auto [size, count, start, length] :
       llvm::zip_equal(sizes, counts, before, shape.drop_front(2))) {
    padded.push_back(count * size);
    kept.push_back(min(length, count * size - start));
    starts.push_back(start);
    order.push_back(std::ssize(parts));
    inBlock.push_back(std::ssize(parts) + 1);
    parts.append({count, size});
  }
  inBlock.push_back(std::ssize(parts));
  for (Shape *axes : {&kept, &padded, &parts})
    axes->push_back(shape[1]);
  starts.push_back(0);
  Shape stacked = select(parts, order);
  stacked.push_back(product(select(parts, inBlock)));
  order.append(inBlock);

  value = b.slice(moveChannelsLast(b, value), Shape(shape.size(), 0), kept);
  value = b.reshape(b.pad(value, padded, starts), parts);
  return moveChannelsFirst(b, b.reshape(b.transpose(value, order), stacked));
}

/// A strided convolution of a few channels becomes an unstrided one of more.
static void stackStrides(ConvOp op) {
  constexpr int64_t mostChannels = 64;
  ArrayRef<Extent> kernel = shapeOf(op.getKernel());
  Axes strides(op.getStrides());
  Extent channels = kernel[1];
  Shape taps, counts;
  for (auto [axis, stride] : llvm::enumerate(strides)) {
    Extent window = kernel[axis + 2], pad = op.getPads()[axis];
    if (op.getDilations()[axis] != 1 || !isProvablyAtMost(stride, window) ||
        !isProvablyAtMost(0, pad) || !isProvablyLess(pad, window))
      return;
    channels *= stride;
    taps.push_back(ceilDiv(window, stride));
    counts.push_back(shapeOf(op)[axis + 2] + taps.back() - 1);
  }
  // Large blocks must at least halve the products with zeros.
  bool isCheaper = isProvablyAtMost(2 * align(channels) * product(taps),
                                    kAlignment * product(kernel.drop_front(2)));
  if (!isProvablyLess(kernel[1], kAlignment) || channels == kernel[1] ||
      !(isProvablyAtMost(channels, mostChannels) || isCheaper))
    return;
  GraphBuilder b(op);
  Shape zeros(strides.size(), 0);
  op->setOperands({stackBlocks(b, op.getInput(), strides, counts, op.getPads()),
                   stackBlocks(b, op.getKernel(), strides, taps, zeros)});
  op.setStrides(Axes(strides.size(), 1));
  op.setPadsAttr(b.getAttr<ExtentsAttr>(zeros));
}

static void padChannels(Operation *op) {
  GraphBuilder b(op);
  auto padEnd = [&](Value value, ArrayRef<int64_t> axes) {
    Shape shape(shapeOf(value));
    for (int64_t axis : axes)
      shape[axis] = align(shape[axis]);
    return b.pad(value, shape, Shape(shape.size(), 0));
  };
  Value image = op->getOperand(0), result = op->getResult(0);
  int64_t last = rankOf(image) - 1;
  op->setOperands(
      {moveChannelsFirst(b, padEnd(moveChannelsLast(b, image), last)),
       padEnd(op->getOperand(1), {0, 1})});

  Shape shape(shapeOf(result));
  Extent channels = std::exchange(shape[1], align(shape[1]));
  if (channels == shape[1])
    return;
  Value full =
      cloneWith(b, op, op->getOperands(), typeOf(result).withShape(shape));
  result.replaceAllUsesWith(moveChannelsFirst(
      b, b.sliceAxis(moveChannelsLast(b, full), last, 0, channels)));
}

template <typename Op>
static bool usesTensorCores(Op op) {
  return op.getGroups() == 1 && elementTypeOf(op).getIntOrFloatBitWidth() == 16;
}

namespace {
struct PadConvolutions
    : headwater::impl::PadConvolutionsPassBase<PadConvolutions> {
  void runOnOperation() override {
    for (ConvOp op : collect<ConvOp>(getOperation())) {
      if (!usesTensorCores(op))
        continue;
      stackStrides(op);
      padChannels(op);
    }
    for (ConvTransposeOp op : collect<ConvTransposeOp>(getOperation()))
      if (usesTensorCores(op))
        padChannels(op);
    eraseDeadOps(getOperation());
  }
};
} // namespace
