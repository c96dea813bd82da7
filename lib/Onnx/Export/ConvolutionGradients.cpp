// The quickest ways to write a convolution's two gradients.

#include "Exporter.h"
#include "Winograd.h"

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

namespace {
/// Where an image of [n, c, spatial...] is read: at place * stride + tap *
/// dilation - pad, along each spatial axis.
struct Windows {
  static Windows get(ConvKernelOp op) {
    return {getPlaces(op), getTaps(op), op.getPads(), op.getStrides(),
            op.getDilations()};
  }

  /// The positions along one axis, for the places and the taps that run along
  /// these axes of `space`.
  Array locate(GraphBuilder &b, int64_t axis, ShapeRef space, int64_t place,
               int64_t tap) const {
    Array start = b.iota(space, place) * static_cast<double>(strides[axis]);
    Array offset = b.iota(space, tap) * static_cast<double>(dilations[axis]);
    Array sum = start + offset;
    return sum - b.extent(pads[axis]);
  }

  ShapeRef places, taps, pads;
  AxesRef strides, dilations;
};
} // namespace

/// With its channels last, a gather of an image copies whole rows.
static Array getRows(Array image) {
  Axes order = getAxes(rankOf(image), 1);
  order.push_back(1);
  return image.getBuilder().transpose(image, order);
}

/// As [n, places..., taps..., c].
static Array gatherPatches(Array image, const Windows &windows) {
  GraphBuilder &b = image.getBuilder();
  int64_t rank = std::ssize(windows.places), last = rank - 1;
  Shape space(windows.places);
  llvm::append_range(space, windows.taps);

  // A few channels make short rows, so the last axis's taps join them first.
  constexpr int64_t fewChannels = 4;
  bool takesLines =
      rank > 1 && isProvablyAtMost(shapeOf(image)[1], fewChannels);
  Array rows = getRows(image);
  Axes inputAxes(rank + 1, -1);
  inputAxes.front() = 0;
  if (takesLines) {
    Axes kept = getAxes(rank + 3, rank + 1);
    kept[rank] = -1;
    Value line = windows.locate(
        b, last, {windows.places.back(), space.pop_back_val()}, 0, 1);
    rows = b.gather(rows, line, kept, {rank, rank + 1}, Bounds::Skip);
    inputAxes.push_back(2 * rank);
  }
  inputAxes.push_back(2 * rank + 1);
  SmallVector<Value> positions;
  for (int64_t axis : llvm::seq(rank))
    positions.push_back(
        takesLines && axis == last
            ? b.iota(space, axis)
            : windows.locate(b, axis, space, axis, rank + axis));
  return b.gather(rows, positions, inputAxes, getAxes(std::ssize(space) + 1, 0),
                  Bounds::Skip);
}

/// As [taps, n x places, c].
static Array gatherTaps(Array image, const Windows &windows) {
  GraphBuilder &b = image.getBuilder();
  Extent n = shapeOf(image)[0], c = shapeOf(image)[1];
  Shape space(windows.taps);
  int64_t rank = std::ssize(space);
  space.push_back(n);
  llvm::append_range(space, windows.places);
  SmallVector<Value> positions = {b.iota(space, rank)};
  for (int64_t axis : llvm::seq(rank))
    positions.push_back(windows.locate(b, axis, space, rank + 1 + axis, axis));
  Axes inputAxes(rank + 1, -1);
  inputAxes.push_back(std::ssize(space));
  Array taps = b.gather(getRows(image), positions, inputAxes,
                        getAxes(std::ssize(space)), Bounds::Skip);
  return b.reshape(taps,
                   {product(windows.taps), n * product(windows.places), c});
}

static bool hasManyChannels(ConvKernelOp op) {
  constexpr int64_t many = 32;
  return isProvablyAtMost(many, shapeOf(op)[1]);
}

static bool suitsWinograd(ConvKernelOp op) {
  return dtypeOf(op) == DType::F32 && getTaps(op) == ShapeRef{3, 3} &&
         op.getStrides() == AxesRef{1, 1} &&
         op.getDilations() == AxesRef{1, 1} && op.getGroups() == 1 &&
         hasManyChannels(op);
}

/// Larger tiles make less of the images, but more of the kernel.
static Winograd getAlgorithm(ConvKernelOp op) {
  constexpr double largeImage = 256;
  return Winograd(product(getPlaces(op)).estimate() >= largeImage ? 4 : 2);
}

static Shape getTiles(ConvKernelOp op) {
  int64_t side = getAlgorithm(op).getTile();
  return {ceilDiv(getPlaces(op)[0], side), ceilDiv(getPlaces(op)[1], side)};
}

/// As [factors, n x tiles, c].
static Array transformInput(GraphBuilder &b, ConvKernelOp op) {
  Winograd algorithm = getAlgorithm(op);
  int64_t tile = algorithm.getTile(), patch = algorithm.getPatch();
  return algorithm.fromInput(gatherTaps(
      b(op.getInput()),
      {getTiles(op), {patch, patch}, op.getPads(), {tile, tile}, {1, 1}}));
}

/// The gradient as [taps, m, c].
static Array multiplyTiles(GraphBuilder &b, ConvKernelOp op) {
  Winograd algorithm = getAlgorithm(op);
  int64_t tile = algorithm.getTile();
  Array output =
      gatherTaps(b(op.getOutput()),
                 {getTiles(op), {tile, tile}, {0, 0}, {tile, tile}, {1, 1}});
  output = algorithm.fromOutput(b.transpose(output, {0, 2, 1}));
  return algorithm.toKernel(b.matmul(output, {Tap, M, Place},
                                     transformInput(b, op), {Tap, Place, C},
                                     {Tap, M, C}));
}

/// Where the kernel's gradient transforms the input anyway, the convolution
/// gains by the algorithm too.
Value exporter::convolveByTiles(GraphBuilder &b, ConvOp op) {
  auto users = op.getInput().getUsers();
  auto found = llvm::find_if(users, [&](Operation *user) {
    auto gradient = dyn_cast<ConvKernelOp>(user);
    return gradient && gradient.getInput() == op.getInput() &&
           gradient.getType() == op.getKernel().getType() &&
           gradient.getOutput().getType() == op.getType() &&
           gradient.getPads() == op.getPads() &&
           gradient.getStrides() == op.getStrides() &&
           gradient.getDilations() == op.getDilations() &&
           suitsWinograd(gradient);
  });
  if (found == users.end())
    return {};
  auto gradient = cast<ConvKernelOp>(*found);
  Extent n = shapeOf(op)[0], m = shapeOf(op)[1], c = shapeOf(gradient)[1];
  Winograd algorithm = getAlgorithm(gradient);
  int64_t tile = algorithm.getTile();
  Array kernel = algorithm.fromKernel(
      b.reshape(b.transpose(op.getKernel(), {2, 3, 1, 0}), {9, c, m}));
  Array output =
      algorithm.toOutput(b.matmul(transformInput(b, gradient), {Tap, Place, C},
                                  kernel, {Tap, C, M}, {Tap, Place, M}));

  // Whole rows of channels move first, since a transpose of six axes is slow.
  Shape tiles = getTiles(gradient);
  output =
      b.transpose(b.reshape(output, {tile, tile, n * tiles[0], tiles[1], m}),
                  {2, 0, 3, 1, 4});
  output = b.slice(b.reshape(output, {n, tile * tiles[0], tile * tiles[1], m}),
                   Shape(4, 0), select(shapeOf(op), {0, 2, 3, 1}));
  return b.transpose(output, {0, 3, 1, 2});
}

/// The gradient of any kernel, as [taps, m, c]. A product for each tap packs
/// its right operand faster than one for all.
static Array multiplyTaps(GraphBuilder &b, ConvKernelOp op) {
  Axes swap = getAxes(rankOf(op));
  std::swap(swap[0], swap[1]);
  Array taps = gatherTaps(b(op.getInput()), Windows::get(op));
  Array output = b.reshape(b.transpose(op.getOutput(), swap),
                           {shapeOf(op)[0], shapeOf(taps)[1]});
  return b.matmul(output, {M, Place}, taps, {Tap, Place, C}, {Tap, M, C});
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

  if (hasManyChannels(op)) {
    Array each = suitsWinograd(op) ? multiplyTiles(b, op) : multiplyTaps(b, op);
    return b.reshape(b.transpose(each, {1, 2, 0}), shapeOf(op));
  }
  Array patches = gatherPatches(b(op.getInput()), Windows::get(op));
  Array each =
      b.matmul(output, {N, M, Place}, b.reshape(patches, {n, area, window, c}),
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
