// Ops that read an image between its pixels.

#include "Window.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

namespace {
enum class Filter : uint8_t { Nearest, Linear, Cubic };
/// What lies outside an image. A mirror stands on the outermost pixels'
/// centers, or on their outer edges.
enum class Outside : uint8_t { Zeros, Border, CenterMirror, EdgeMirror };
} // namespace

static Array foldIn(Array index, Extent length, Outside outside) {
  GraphBuilder &b = index.getBuilder();
  if (outside == Outside::Zeros)
    return index;
  if (outside == Outside::Border)
    return clamp(index, b.extent(0), b.extent(length - 1));
  bool onEdge = outside == Outside::EdgeMirror;
  Extent period = onEdge ? 2 * length : max(2 * length - 2, 1);
  index = floorMod(index, b.extent(period));
  return min(index, b.extent(onEdge ? period - 1 : period) - index);
}

/// Reads the images `x` at points [P, ...], which have `coordinates` in pixels.
/// Row p reads image `images[p]`, or image p if `images` is null. The result is
/// [P, C, ..., taps...], with each tap multiplied by its weight.
static Array getWeightedTaps(Array x, Array images, ArrayRef<Array> coordinates,
                             Filter filter, Outside outside) {
  GraphBuilder &b = x.getBuilder();
  int64_t numTaps = 1 << static_cast<int>(filter),
          rank = rankOf(coordinates[0]);
  Shape shape(shapeOf(coordinates[0]));
  shape.append(coordinates.size(), numTaps);

  SmallVector<Value> indices;
  if (images)
    indices.push_back(b.broadcast(images, shape, 0));
  Array weights;
  for (auto [axis, coordinate] : llvm::enumerate(coordinates)) {
    Array center = b.broadcast(coordinate, shape, getAxes(rank));
    Array position = b.make<RoundOp>(center);
    if (filter != Filter::Nearest) {
      Array tap = b.iota(shape, rank + static_cast<int64_t>(axis));
      position =
          floor(center) + castLike(tap - b.extent(numTaps / 2 - 1), center);
      // A tap's side, unlike an absolute value, has a slope on a pixel too.
      Array weight =
          filter == Filter::Cubic
              ? getCubicWeight(position - center, -0.75)
              : 1 - where(equal(tap, 0), center - position, position - center);
      weights = weights ? weights * weight : weight;
    }
    Array index =
        b.cast(max(min(position, INT32_MAX), -INT32_MAX), b.getI64Type());
    indices.push_back(foldIn(index, shapeOf(x)[axis + 2], outside));
  }
  Axes inputAxes(rankOf(x), -1), indexAxes = getAxes(std::ssize(shape) + 1, 1);
  inputAxes[0] = images ? -1 : 0;
  inputAxes[1] = 1;
  Array taps = b.gather(x, indices, inputAxes, indexAxes, Bounds::Skip);
  return weights
             ? castLike(taps, weights) * b.unreduce(weights, shapeOf(taps), 1)
             : taps;
}

static Array sample(Array x, ArrayRef<Array> coordinates, Filter filter,
                    Outside outside) {
  Array taps = getWeightedTaps(x, {}, coordinates, filter, outside);
  return castLike(x.getBuilder().sum(
                      taps, getRange(rankOf(coordinates[0]) + 1, rankOf(taps))),
                  x);
}

static Array importGridSample(Node &n) {
  n.keepWhole();
  Array x = n.inputOfRankAtLeast(0, 3), grid = widen(n.input(1, rankOf(x)));
  Shape shape(shapeOf(grid));
  shape.front() = shapeOf(x)[0];
  shape.back() = rankOf(x) - 2;
  grid = n.conform(grid, shape, "the grid");

  // The grid's coordinates run from the last axis to the first, and from -1
  // to 1.
  bool aligned = n.getFlag("align_corners");
  SmallVector<Array> coordinates;
  for (int64_t axis : getRange(2, rankOf(x))) {
    Array share = (pick(grid, rankOf(x) - 1, rankOf(x) - 1 - axis) + 1) / 2;
    Extent length = shapeOf(x)[axis];
    coordinates.push_back(aligned ? share * spread(length - 1, share)
                                  : share * spread(length, share) - 0.5);
  }
  StringRef mode = n.getChoice(
      "mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  StringRef padding =
      n.getChoice("padding_mode", {"zeros", "border", "reflection"});
  Filter filter = mode.ends_with("cubic") ? Filter::Cubic : Filter::Linear;
  Outside outside = aligned ? Outside::CenterMirror : Outside::EdgeMirror;
  if (padding != "reflection")
    outside = padding == "zeros" ? Outside::Zeros : Outside::Border;
  return sample(x, coordinates, mode == "nearest" ? Filter::Nearest : filter,
                outside);
}

static Array importAffineGrid(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Shape size = n.getExtents(1);
  if (size.size() < 3)
    reject("the size {0} has no axes after the channels", toString(size));
  ShapeRef image = ShapeRef(size).drop_front(2);
  int64_t rank = std::ssize(image);
  Array theta = n.conform(n.floats(0), {size[0], rank, rank + 1}, "theta");
  SmallVector<Array> point;
  for (int64_t axis : llvm::reverse(llvm::seq(rank))) {
    Array i = castLike(b.iota(image, axis), theta);
    point.push_back(n.getFlag("align_corners")
                        ? 2 * i / spread(max(image[axis] - 1, 1), i) - 1
                        : (2 * i + 1) / spread(image[axis], i) - 1);
  }
  point.push_back(b.splatLike(1, point.front()));
  Axes pointLabels = getRange(1, rank + 1);
  pointLabels.push_back(-1);
  return b.matmul(theta, {0, rank + 1, -1}, stack(n, point, rank), pointLabels,
                  getAxes(rank + 2));
}

static Array importDeformConv(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = n.inputOfRankAtLeast(0, 3), kernel = n.input(1, rankOf(x));
  int64_t groups = n.getInt("group", 1),
          offsetGroups = n.getInt("offset_group", 1);
  if (groups < 1 || offsetGroups < 1)
    reject("it has {0} groups, and {1} of offsets", groups, offsetGroups);
  Window window(n, shapeOf(kernel).drop_front(2));
  Shape counts = window.slideOver(n, shapeOf(x).drop_front(2));
  Extent batch = shapeOf(x)[0], images = batch * offsetGroups;
  Extent taps = product(window.kernel), places = product(counts);

  // Each group of offsets reads its channels as an image of their own.
  Array offsets =
      n.reshape(widen(n.floats(2)), {images, taps, window.rank, places});
  Shape grid = window.kernel;
  grid.append(counts);
  SmallVector<Array> coordinates;
  for (int64_t axis : llvm::seq(window.rank)) {
    Array regular = b.broadcast(
        b.transpose(window.getPositions(b, axis, counts[axis]), {1, 0}), grid,
        {axis, window.rank + axis});
    regular = castLike(b.reshape(regular, {taps, places}), offsets);
    coordinates.push_back(pick(offsets, 2, axis) +
                          b.broadcastTo(regular, {images, taps, places}));
  }
  Shape shape(shapeOf(x));
  shape[0] = images;
  shape[1] = floorDiv(shape[1], offsetGroups);
  Array columns =
      sample(n.reshape(x, shape), coordinates, Filter::Linear, Outside::Zeros);
  if (n.has(4))
    columns =
        columns * b.unreduce(n.reshape(n.floats(4), {images, taps, places}),
                             shapeOf(columns), 1);

  Extent outputs = shapeOf(kernel)[0], depth = shapeOf(kernel)[1] * taps;
  Array y =
      b.matmul(n.reshape(kernel, {groups, floorDiv(outputs, groups), depth}),
               {1, 2, 4}, n.reshape(columns, {batch, groups, depth, places}),
               {0, 1, 4, 3}, {0, 1, 2, 3});
  counts.insert(counts.begin(), {batch, outputs});
  y = b.reshape(y, counts);
  return n.has(3) ? y + alongAxis(n, n.input(3), y, 1) : y;
}

//===----------------------------------------------------------------------===//
// Regions of interest
//===----------------------------------------------------------------------===//

static Array getRegions(Node &n, int64_t width) {
  Array regions = widen(n.input(1, 2));
  return n.conform(regions, {shapeOf(regions)[0], width}, "the regions");
}

static Array importRoiAlign(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = n.input(0, 4),
        regions = getRegions(n, 4) * n.getFloat("spatial_scale", 1);
  bool isCentered =
      n.opset >= 16 &&
      n.getChoice("coordinate_transformation_mode",
                  {"half_pixel", "output_half_pixel"}) == "half_pixel";
  int64_t ratio = n.getInt("sampling_ratio", 0);

  // The points are [region, bin down, bin across, point down, point across].
  // Where a bin's points follow from its size, all have as many as the largest,
  // and the spare ones do not count.
  Shape shape = {shapeOf(regions)[0], n.getInt("output_height", 1),
                 n.getInt("output_width", 1)};
  Array starts[2], bins[2], numPoints[2];
  for (int64_t axis : {0, 1}) {
    Array size = pick(regions, 1, 3 - axis) - pick(regions, 1, 1 - axis);
    starts[axis] = pick(regions, 1, 1 - axis) - (isCentered ? 0.5 : 0);
    bins[axis] =
        (isCentered ? size : max(size, 1)) / spread(shape[axis + 1], size);
    numPoints[axis] =
        ratio > 0 ? spread(ratio, size) : max(b.make<CeilOp>(bins[axis]), 0);
    shape.push_back(
        ratio > 0 ? ratio
                  : n.toExtent(max(
                        b.reduce(Reduction::Max,
                                 b.cast(numPoints[axis], b.getI64Type()), 0),
                        1)));
  }
  SmallVector<Array> coordinates;
  Array isPoint = b.scalar(1, b.getI1Type()), isInside = isPoint;
  for (int64_t axis : {0, 1}) {
    auto perRegion = [&](Array values) {
      return b.broadcast(values, shape, 0);
    };
    Array bin = castLike(b.iota(shape, axis + 1), regions);
    Array point = castLike(b.iota(shape, axis + 3), regions);
    Array at = perRegion(starts[axis]) +
               perRegion(bins[axis]) *
                   (bin + (point + 0.5) / perRegion(max(numPoints[axis], 1)));
    isPoint = isPoint & less(point, perRegion(numPoints[axis]));
    isInside = isInside & lessOrEqual(-1, at) &
               lessOrEqual(at, spread(shapeOf(x)[axis + 2], at));
    coordinates.push_back(
        clamp(at, b.splatLike(0, at), spread(shapeOf(x)[axis + 2] - 1, at)));
  }

  Array images = n.conform(n.indices(2), shape[0], "the batch indices");
  Array taps =
      getWeightedTaps(x, images, coordinates, Filter::Linear, Outside::Border);
  auto perTap = [&](Array mask) {
    return b.unreduce(mask, shapeOf(taps), {1, 6, 7});
  };
  bool isMax = n.getChoice("mode", {"avg", "max"}) == "max";
  taps = where(perTap(isPoint), where(perTap(isInside), taps, 0),
               isMax ? -INFINITY : 0);
  Array y =
      b.reduce(isMax ? Reduction::Max : Reduction::Sum, taps, {4, 5, 6, 7});
  Array count = b.broadcast(numPoints[0] * numPoints[1], shapeOf(y), 0);
  return castLike(isMax ? where(less(0, count), y, 0) : y / max(count, 1), x);
}

static Array importMaxRoiPool(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = n.input(0, 4), regions = getRegions(n, 5);
  Axes pooled = n.getInts("pooled_shape");
  if (pooled.size() != 2)
    reject("`pooled_shape` has {0} values, but must have 2", pooled.size());
  Array corners = floor(regions * n.getFloat("spatial_scale", 1) + 0.5);
  Array y = b.take(x, b.cast(pick(regions, 1, 0), b.getI64Type()), 0);
  for (int64_t axis : {2, 3}) {
    Shape shape = {shapeOf(y)[0], pooled[axis - 2], shapeOf(x)[axis]};
    Array start = b.broadcast(pick(corners, 1, 4 - axis), shape, 0);
    Array end = b.broadcast(pick(corners, 1, 6 - axis), shape, 0);
    Array size = max(end - start + 1, 1) / spread(shape[1], start);
    Array bin = castLike(b.iota(shape, 1), start);
    Array offset = castLike(b.iota(shape, 2), start) - start;
    Array isInBin =
        lessOrEqual(floor(bin * size), offset) & less(offset, (bin + 1) * size);
    Shape all(shapeOf(y));
    all.insert(all.begin() + axis, shape[1]);
    y = b.reduce(Reduction::Max,
                 where(b.broadcast(isInBin, all, {0, axis, axis + 1}),
                       b.unreduce(y, all, axis), -INFINITY),
                 axis + 1);
  }
  return where(equal(y, -INFINITY), 0, y);
}

void onnx_import::addSamplingRules(RuleTable &table) {
  table.add("GridSample", importGridSample);
  table.add("AffineGrid", importAffineGrid);
  table.add("DeformConv", importDeformConv);
  table.add("RoiAlign", importRoiAlign);
  table.add("MaxRoiPool", importMaxRoiPool);
}
