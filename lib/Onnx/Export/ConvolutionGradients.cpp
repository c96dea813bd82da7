// The quickest ways to write a convolution's two gradients.

#include "Exporter.h"

#include "headwater/Dialect/Graph/Builder.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;
using namespace headwater::graph;

/// From [n, spatial..., c] to [n, places..., taps..., c].
static Array gatherPatches(ConvKernelOp op, Array image) {
  GraphBuilder &b = image.getBuilder();
  ShapeRef places = shapeOf(op.getOutput()).drop_front(2);
  int64_t rank = std::ssize(places), last = rank - 1;
  Shape space(places);
  llvm::append_range(space, shapeOf(op).drop_front(2));
  auto locate = [&](int64_t axis, ShapeRef shape, int64_t place, int64_t tap) {
    Array start =
        b.iota(shape, place) * static_cast<double>(op.getStrides()[axis]);
    Array offset =
        b.iota(shape, tap) * static_cast<double>(op.getDilations()[axis]);
    Array sum = start + offset;
    return sum - b.extent(op.getPads()[axis]);
  };

  // A few channels make short rows, so the last axis's taps join them first.
  constexpr int64_t fewChannels = 4;
  bool takesLines = rank > 1 && isProvablyAtMost(shapeOf(op)[1], fewChannels);
  Axes inputAxes(rank + 1, -1);
  inputAxes.front() = 0;
  if (takesLines) {
    Axes kept = getAxes(rank + 3, rank + 1);
    kept[rank] = -1;
    Value line = locate(last, {places.back(), space.pop_back_val()}, 0, 1);
    image = b.gather(image, line, kept, {rank, rank + 1}, Bounds::Skip);
    inputAxes.push_back(2 * rank);
  }
  inputAxes.push_back(2 * rank + 1);
  SmallVector<Value> positions;
  for (int64_t axis : llvm::seq(rank))
    positions.push_back(takesLines && axis == last
                            ? b.iota(space, axis)
                            : locate(axis, space, axis, rank + axis));
  return b.gather(image, positions, inputAxes,
                  getAxes(std::ssize(space) + 1, 0), Bounds::Skip);
}

/// A kernel's gradient as a product with the input's patches. With channels
/// last, gathering those copies whole rows. As a Conv, the same gradient is a
/// thin product for each channel, and several times slower.
Value exporter::multiplyByPatches(GraphBuilder &b, ConvKernelOp op) {
  if (op.getGroups() != 1)
    return {};
  ShapeRef places = shapeOf(op.getOutput()).drop_front(2);
  ShapeRef taps = shapeOf(op).drop_front(2);
  bool isPointwise = places == shapeOf(op.getInput()).drop_front(2);
  for (auto [size, stride, pad] :
       llvm::zip_equal(taps, op.getStrides(), op.getPads()))
    isPointwise &= size == 1 && stride == 1 && pad == 0;
  Axes channelsLast = getAxes(rankOf(op), 1);
  channelsLast.push_back(1);
  Array patches = b.transpose(op.getInput(), channelsLast);
  if (!isPointwise)
    patches = gatherPatches(op, patches);

  enum Label : uint8_t { N, M, Place, Tap, C };
  Extent n = shapeOf(patches)[0], m = shapeOf(op)[0], c = shapeOf(op)[1];
  Extent area = product(places), window = product(taps);
  Array output = b.reshape(op.getOutput(), {n, m, area});
  patches = b.reshape(patches, {n, area, window, c});

  // To sum over the samples too, a product needs its operands transposed. For
  // large images it is cheaper to add up a product for each sample.
  Extent transposed = area * (isPointwise ? m + c : m);
  if (transposed.estimate() < (m * c * window).estimate())
    return b.reshape(b.matmul(output, {N, M, Place}, patches,
                              {N, Place, Tap, C}, {M, C, Tap}),
                     shapeOf(op));
  Array each = isPointwise ? b.matmul(output, {N, M, Place},
                                      b.reshape(op.getInput(), {n, c, area}),
                                      {N, C, Place}, {N, M, C})
                           : b.matmul(output, {N, M, Place}, patches,
                                      {N, Place, Tap, C}, {N, M, Tap, C});
  Array sum = b.reshape(b.sum(each, 0), {m, window, c});
  return b.reshape(b.transpose(sum, {0, 2, 1}), shapeOf(op));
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
