// Pools.

#include "Window.h"

#include <numeric>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// Up to this many taps along an axis are read as slices. Then the gradient
/// needs no scatter.
static bool isShort(Extent taps) { return isProvablyAtMost(taps, 8); }

static Window getPoolWindow(Node &n, Array x) {
  if (!n.has("kernel_shape"))
    reject("attribute 'kernel_shape' is missing");
  return {n, Shape(AxesRef(getPerAxis(n, "kernel_shape", rankOf(x) - 2, 1)))};
}

namespace {
/// The elements under every window of a pool: [N, C, windows..., taps...].
struct Pool {
  explicit Pool(Node &n);

  /// Reads `x` at the taps, with zeros outside of it.
  Array gather(Array x) const {
    Axes inputAxes = {0, 1};
    inputAxes.append(window.rank, -1);
    return x.getBuilder().gather(x, positions, inputAxes,
                                 getRange(2, 2 + 2 * window.rank),
                                 Bounds::Skip);
  }

  Array input;
  Window window;
  Shape counts;
  /// For each axis of the input, [windows..., taps...].
  SmallVector<Value> positions;
  Axes tapAxes;
};
} // namespace

Pool::Pool(Node &n)
    : input(n.inputOfRankAtLeast(0, 3)), window(getPoolWindow(n, input)),
      counts(window.slideOver(n, shapeOf(input).drop_front(2))),
      tapAxes(getRange(2 + window.rank, 2 + 2 * window.rank)) {
  n.keepWhole();
  // A window may be far longer than the input, to serve images of any size.
  Window reached = window;
  for (auto [axis, taps] : llvm::enumerate(reached.kernel))
    if (!isShort(taps))
      taps = min(taps, ceilDiv(shapeOf(input)[axis + 2] + window.before[axis],
                               window.dilations[axis]));
  Shape shape = counts;
  shape.append(reached.kernel);
  for (int64_t axis : llvm::seq(window.rank))
    positions.push_back(
        n.b.broadcast(reached.getPositions(n.b, axis, counts[axis]), shape,
                      {axis, window.rank + axis}));
}

/// The windows along one axis, as an array for each tap.
static SmallVector<Array> sliceTaps(Array x, const Window &window, int64_t axis,
                                    Extent count, Value fill) {
  GraphBuilder &b = x.getBuilder();
  int64_t stride = window.strides[axis];
  Shape padded(shapeOf(x)), starts(padded.size(), 0);
  starts[axis + 2] = window.before[axis];
  padded[axis + 2] = max(padded[axis + 2] + window.before[axis],
                         (count - 1) * stride + window.getSpan(axis));
  x = b.pad(x, padded, starts, {}, fill);
  SmallVector<Array> taps;
  for (int64_t tap : llvm::seq(window.kernel[axis].getOffset()))
    taps.push_back(
        b.sliceAxis(x, axis + 2, tap * window.dilations[axis], count, stride));
  return taps;
}

static Array beats(Array tap, Array largest) {
  Array isLarger = less(largest, tap);
  return isLarger | isNaN(tap);
}

/// The first largest tap, in a form that export writes with Max nodes.
static Array keepLargestTap(ArrayRef<Array> taps) {
  Array largest = taps.front();
  for (Array tap : taps.drop_front())
    largest = where(beats(tap, largest), tap, largest);
  return largest;
}

/// The same for a device. The tap's number takes a byte, and is all that the
/// gradient needs.
static Array chooseLargestTap(ArrayRef<Array> taps) {
  GraphBuilder &b = taps.front().getBuilder();
  Array largest = taps.front();
  Type byte = b.getIntegerType(8, /*isSigned=*/false);
  Array choice = b.splat(0, typeOf(largest).withElementType(byte));
  for (int64_t tap : llvm::seq<int64_t>(1, std::ssize(taps))) {
    choice = where(beats(taps[tap], largest), static_cast<double>(tap), choice);
    largest = max(largest, taps[tap]);
  }
  // As a sum, the gradient of each tap stands alone.
  Array result;
  for (auto [number, tap] : llvm::enumerate(taps)) {
    Array term = where(equal(choice, static_cast<double>(number)), tap, 0);
    result = result ? result + term : term;
  }
  return result;
}

/// Finds the first largest element of each window, and then reads it, so that
/// the gradient goes to that one alone.
static Results importMaxPool(Node &n) {
  GraphBuilder &b = n.b;
  Pool pool(n);
  Array x = pool.input;
  if (!n.wants(1) && typeOf(x).isFloat() &&
      llvm::all_of(pool.window.kernel, isShort)) {
    for (int64_t axis : llvm::reverse(llvm::seq(pool.window.rank))) {
      SmallVector<Array> taps =
          sliceTaps(x, pool.window, axis, pool.counts[axis],
                    getLimit(b, elementTypeOf(x), /*greatest=*/false));
      x = n.mustUnroll() ? chooseLargestTap(taps) : keepLargestTap(taps);
    }
    return {x};
  }

  Array taps = pool.gather(x);
  ShapeRef image = shapeOf(x).drop_front(2);
  Array offset = b(pool.positions[0]), isInside = isInRange(offset, image[0]);
  for (int64_t axis : getRange(1, pool.window.rank)) {
    offset = offset * b.extent(image[axis]) + b(pool.positions[axis]);
    isInside = isInside & isInRange(b(pool.positions[axis]), image[axis]);
  }
  isInside = b.broadcastTo(isInside, shapeOf(taps));
  taps =
      where(isInside, taps, getLimit(b, elementTypeOf(x), /*greatest=*/false));
  Array isBest =
      equal(taps, b.unreduce(b.reduce(Reduction::Max, taps, pool.tapAxes),
                             shapeOf(taps), pool.tapAxes));
  if (typeOf(x).isFloat())
    isBest = isBest | isNaN(taps);
  Extent area = product(image);
  Array best =
      b.reduce(Reduction::Min,
               where(isBest & isInside, b.broadcastTo(offset, shapeOf(taps)),
                     b.extent(area)),
               pool.tapAxes);
  Array y = b.gather(b.reshape(x, {shapeOf(x)[0], shapeOf(x)[1], area}), best,
                     {0, 1, -1}, getAxes(rankOf(x)), Bounds::Skip);

  if (n.getFlag("storage_order")) {
    Array rest = std::exchange(best, b.splatLike(0, best));
    for (Extent length : llvm::reverse(image)) {
      best = best * b.extent(length) + b.binary<RemOp>(rest, b.extent(length));
      rest = rest / b.extent(length);
    }
  }
  Array plane =
      b.iota(shapeOf(y), 0) * b.extent(shapeOf(x)[1]) + b.iota(shapeOf(y), 1);
  return {y, plane * b.extent(area) + best};
}

/// The sum of each window. Where it can, it takes one axis at a time.
static Array sumWindows(const Pool &pool, Array x) {
  GraphBuilder &b = x.getBuilder();
  const Window &window = pool.window;
  Axes whole, sliced;
  for (int64_t axis : llvm::reverse(llvm::seq(window.rank))) {
    if (pool.counts[axis] == 1 && window.dilations[axis] == 1)
      whole.insert(whole.begin(), axis + 2);
    else if (isShort(window.kernel[axis]))
      sliced.push_back(axis);
    else
      return b.sum(pool.gather(x), pool.tapAxes);
  }
  for (int64_t axis : whole) {
    Extent end = max(window.kernel[axis - 2] - window.before[axis - 2], 0);
    x = b.sliceAxis(x, axis, 0, min(end, shapeOf(x)[axis]));
  }
  if (!whole.empty())
    x = b.reshape(b.sum(x, whole), getKeptShape(shapeOf(x), whole));
  for (int64_t axis : sliced) {
    SmallVector<Array> taps =
        sliceTaps(x, window, axis, pool.counts[axis], /*fill=*/{});
    x = std::accumulate(taps.begin() + 1, taps.end(), taps.front());
  }
  return x;
}

static Array importAveragePool(Node &n) {
  GraphBuilder &b = n.b;
  Pool pool(n);
  const Window &window = pool.window;
  Array total = sumWindows(pool, widen(pool.input));
  Array size = b.extent(1);
  for (int64_t axis : llvm::seq(window.rank)) {
    bool countsPads = n.getFlag("count_include_pad");
    if (!n.getFlag("ceil_mode") &&
        (countsPads || (window.before[axis] == 0 && window.after[axis] == 0))) {
      size = size * b.extent(window.kernel[axis]);
      continue;
    }
    Array positions = window.getPositions(b, axis, pool.counts[axis]);
    Extent length = shapeOf(pool.input)[axis + 2];
    Array counts = countsPads
                       ? less(positions, b.extent(length + window.after[axis]))
                       : isInRange(positions, length);
    size =
        size * b.broadcast(b.sum(castLike(counts, size), 1), pool.counts, axis);
  }
  return castLike(total / b.broadcastTo(castLike(size, total), shapeOf(total)),
                  pool.input);
}

static Array getLpNorm(Node &n, Array x, AxesRef axes) {
  auto p = static_cast<double>(n.getInt("p", 2));
  Array total = n.b.sum(pow(abs(widen(x)), p), axes), isZero = equal(total, 0);
  return castLike(where(isZero, 0, pow(where(isZero, 1, total), 1 / p)), x);
}

static Array poolGlobally(Node &n, Array (*formula)(Node &, Array, AxesRef)) {
  Array x = n.inputOfRankAtLeast(0, 2);
  Axes axes = getRange(2, rankOf(x));
  return n.b.reshape(formula(n, x, axes), getKeptShape(shapeOf(x), axes));
}

static Array importMaxUnpool(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = n.inputOfRankAtLeast(0, 3);
  Window window = getPoolWindow(n, x);
  Shape shape(shapeOf(x));
  for (auto [axis, length] : llvm::enumerate(llvm::drop_begin(shape, 2)))
    length = (length - 1) * window.strides[axis] + window.kernel[axis] -
             window.before[axis] - window.after[axis];
  // Windows that overlap may name one position, with one value.
  Array index = n.conform(n.indices(1), shapeOf(x), "the indices");
  Shape given = n.has(2) ? n.getExtents(2) : shape;
  if (given.size() != shape.size())
    reject("the output shape is {0}, but must have {1} axes", toString(given),
           shape.size());
  return b.reshape(b.scatter(b.splat(0, typeOf(x).withShape(product(given))), x,
                             index, {-1}, getAxes(rankOf(x)), Combiner::Assign),
                   given);
}

void onnx_import::addPoolRules(RuleTable &table) {
  table.add("MaxPool", importMaxPool);
  table.add("MaxUnpool", importMaxUnpool);
  table.add("AveragePool", importAveragePool);
  table.add("LpPool", [](Node &n) {
    Pool pool(n);
    return getLpNorm(n, pool.gather(pool.input), pool.tapAxes);
  });
  table.add("GlobalAveragePool", [](Node &n) {
    return poolGlobally(n, [](Node &n, Array x, AxesRef axes) {
      return castLike(n.b.mean(widen(x), axes), x);
    });
  });
  table.add("GlobalMaxPool", [](Node &n) {
    return poolGlobally(n, [](Node &n, Array x, AxesRef axes) {
      return n.b.reduce(Reduction::Max, x, axes);
    });
  });
  table.add("GlobalLpPool", [](Node &n) { return poolGlobally(n, getLpNorm); });
}
