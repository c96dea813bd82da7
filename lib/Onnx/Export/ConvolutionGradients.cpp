// The quickest ways to write a convolution's two gradients.

#include "Exporter.h"

#include "headwater/Dialect/Graph/Builder.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;
using namespace headwater::graph;

namespace {
enum Label : uint8_t { N, M, Place, Tap, C };
} // namespace

static ShapeRef getPlaces(ConvKernelOp op) {
  return shapeOf(op.getOutput()).drop_front(2);
}

static ShapeRef getTaps(ConvKernelOp op) { return shapeOf(op).drop_front(2); }

/// Where the input is read along one spatial axis, for the places and the taps
/// that run along these axes of `space`.
static Array locate(GraphBuilder &b, ConvKernelOp op, int64_t axis,
                    ShapeRef space, int64_t place, int64_t tap) {
  Array start =
      b.iota(space, place) * static_cast<double>(op.getStrides()[axis]);
  Array offset =
      b.iota(space, tap) * static_cast<double>(op.getDilations()[axis]);
  Array sum = start + offset;
  return sum - b.extent(op.getPads()[axis]);
}

/// With its channels last, a gather of the input copies whole rows.
static Array getInputRows(GraphBuilder &b, ConvKernelOp op) {
  Axes order = getAxes(rankOf(op), 1);
  order.push_back(1);
  return b.transpose(op.getInput(), order);
}

/// The input as [n, places..., taps..., c].
static Array gatherPatches(GraphBuilder &b, ConvKernelOp op) {
  Array image = getInputRows(b, op);
  ShapeRef places = getPlaces(op);
  int64_t rank = std::ssize(places), last = rank - 1;
  Shape space(places);
  llvm::append_range(space, getTaps(op));

  // A few channels make short rows, so the last axis's taps join them first.
  constexpr int64_t fewChannels = 4;
  bool takesLines = rank > 1 && isProvablyAtMost(shapeOf(op)[1], fewChannels);
  Axes inputAxes(rank + 1, -1);
  inputAxes.front() = 0;
  if (takesLines) {
    Axes kept = getAxes(rank + 3, rank + 1);
    kept[rank] = -1;
    Value line =
        locate(b, op, last, {places.back(), space.pop_back_val()}, 0, 1);
    image = b.gather(image, line, kept, {rank, rank + 1}, Bounds::Skip);
    inputAxes.push_back(2 * rank);
  }
  inputAxes.push_back(2 * rank + 1);
  SmallVector<Value> positions;
  for (int64_t axis : llvm::seq(rank))
    positions.push_back(takesLines && axis == last
                            ? b.iota(space, axis)
                            : locate(b, op, axis, space, axis, rank + axis));
  return b.gather(image, positions, inputAxes,
                  getAxes(std::ssize(space) + 1, 0), Bounds::Skip);
}

/// The input as [taps..., n, places..., c].
static Array gatherTaps(GraphBuilder &b, ConvKernelOp op) {
  Shape space(getTaps(op));
  int64_t rank = std::ssize(space);
  space.push_back(shapeOf(op.getInput())[0]);
  llvm::append_range(space, getPlaces(op));
  SmallVector<Value> positions = {b.iota(space, rank)};
  for (int64_t axis : llvm::seq(rank))
    positions.push_back(locate(b, op, axis, space, rank + 1 + axis, axis));
  Axes inputAxes(rank + 1, -1);
  inputAxes.push_back(std::ssize(space));
  return b.gather(getInputRows(b, op), positions, inputAxes,
                  getAxes(std::ssize(space)), Bounds::Skip);
}

/// The places that a kernel of one tap reads, or null if some are padding.
static Array getPoints(GraphBuilder &b, ConvKernelOp op) {
  Array points = b(op.getInput());
  // A slice of the last axis is slowest, so it comes when the least is left.
  for (auto [axis, places, step, pad] :
       llvm::enumerate(getPlaces(op), op.getStrides(), op.getPads())) {
    if (pad != 0 ||
        !isProvablyLess((places - 1) * step, shapeOf(points)[axis + 2]))
      return {};
    points = b.sliceAxis(points, axis + 2, 0, places, step);
  }
  return points;
}

/// onnxruntime's ReduceSum is slow over a few long rows.
static Array addSamples(Array each) {
  GraphBuilder &b = each.getBuilder();
  ShapeRef shape = shapeOf(each);
  Array ones = b.splat(1, typeOf(each).withShape({1, shape[0]}));
  Array rows = b.reshape(each, {shape[0], product(shape.drop_front())});
  return b.reshape(b.matmul(ones, {M, N}, rows, {N, C}, {M, C}),
                   shape.drop_front());
}

/// As a Conv, a kernel's gradient is a thin product for each channel, and
/// several times slower.
Value exporter::convolveByProducts(GraphBuilder &b, ConvKernelOp op) {
  if (op.getGroups() != 1)
    return {};
  Extent n = shapeOf(op.getInput())[0], m = shapeOf(op)[0], c = shapeOf(op)[1];
  Extent area = product(getPlaces(op)), window = product(getTaps(op));
  Array output = b.reshape(op.getOutput(), {n, m, area});

  // To sum over the samples too, a product needs its operands transposed. For
  // large images it is cheaper to add up a product for each sample.
  if (Array points = window == 1 ? getPoints(b, op) : Array()) {
    points = b.reshape(points, {n, c, area});
    if ((2 * area * (m + c)).estimate() < (m * c).estimate())
      return b.reshape(b.matmul(output, {N, M, Place},
                                b.transpose(points, {0, 2, 1}), {N, Place, C},
                                {M, C}),
                       shapeOf(op));
    Array each =
        b.matmul(output, {N, M, Place}, points, {N, C, Place}, {N, M, C});
    return b.reshape(addSamples(each), shapeOf(op));
  }

  // A product for each tap packs its right operand faster than one for all.
  constexpr int64_t manyChannels = 32;
  if (isProvablyAtMost(manyChannels, c)) {
    Array each = b.matmul(
        b.reshape(b.transpose(output, {1, 0, 2}), {m, n * area}), {M, Place},
        b.reshape(gatherTaps(b, op), {window, n * area, c}), {Tap, Place, C},
        {Tap, M, C});
    return b.reshape(b.transpose(each, {1, 2, 0}), shapeOf(op));
  }
  Array each = b.matmul(output, {N, M, Place},
                        b.reshape(gatherPatches(b, op), {n, area, window, c}),
                        {N, Place, Tap, C}, {N, M, Tap, C});
  return b.reshape(b.transpose(addSamples(each), {0, 2, 1}), shapeOf(op));
}

/// Without strides, the gradient of a convolution's input is a convolution with
/// the mirrored kernel. Runtimes tune Conv, and leave ConvTranspose plain.
Value exporter::convolveWithMirror(GraphBuilder &b, ConvTransposeOp op) {
  if (op.getGroups() != 1 ||
      llvm::any_of(op.getStrides(),
                   [](int64_t stride) { return stride != 1; }) ||
      llvm::none_of(op.getKernel().getUsers(), llvm::IsaPred<ConvOp>))
    return {};
  Axes swap = getAxes(rankOf(op)), steps(swap.size(), 1);
  std::swap(swap[0], swap[1]);
  Array kernel = b.transpose(op.getKernel(), swap);
  Shape starts(swap.size(), 0), pads;
  for (auto [axis, taps] : llvm::enumerate(shapeOf(kernel).drop_front(2))) {
    starts[axis + 2] = taps - 1;
    steps[axis + 2] = -1;
    pads.push_back((taps - 1) * op.getDilations()[axis] - op.getPads()[axis]);
  }
  return b.make<ConvOp>(op.getType(), op.getOutput(),
                        b.slice(kernel, starts, shapeOf(kernel), steps),
                        op.getStrides(), op.getDilations(), pads, 1);
}
