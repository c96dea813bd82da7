// Convolutions and pools.

#include "Window.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// An attribute that has `count` integers of at least `least`, its default.
static Axes getPerAxis(Node &n, StringRef name, int64_t count, int64_t least) {
  Axes values = n.getInts(name);
  if (values.empty())
    values.assign(count, least);
  if (std::ssize(values) != count)
    reject("`{0}` has {1} values, but must have {2}", name, values.size(),
           count);
  for (int64_t value : values)
    if (value < least || value > INT32_MAX)
      reject("`{0}` holds {1}, which is out of range", name, value);
  return values;
}

Window::Window(Node &n, ShapeRef kernel)
    : rank(std::ssize(kernel)), kernel(kernel),
      strides(getPerAxis(n, "strides", rank, 1)),
      dilations(getPerAxis(n, "dilations", rank, 1)),
      autoPad(n.getChoice("auto_pad",
                          {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"})) {
  Axes pads = getPerAxis(n, "pads", 2 * rank, 0);
  if (autoPad != "NOTSET")
    llvm::fill(pads, 0);
  before.assign(pads.begin(), pads.begin() + rank);
  after.assign(pads.begin() + rank, pads.end());
  if (llvm::is_contained(kernel, 0))
    reject("the kernel has the shape {0}", toString(kernel));
}

void Window::setPads(int64_t axis, Extent total) {
  before[axis] =
      autoPad == "SAME_UPPER" ? floorDiv(total, 2) : ceilDiv(total, 2);
  after[axis] = total - before[axis];
}

Shape Window::slideOver(Node &n, ShapeRef input) {
  Shape counts;
  for (int64_t axis : llvm::seq(rank)) {
    Extent length = input[axis], stride = strides[axis];
    if (autoPad.starts_with("SAME")) {
      counts.push_back(ceilDiv(length, stride));
      setPads(axis,
              max((counts.back() - 1) * stride + getSpan(axis) - length, 0));
      continue;
    }
    Extent room = length + before[axis] + after[axis] - getSpan(axis);
    // A last window that sticks out must start before the input ends.
    Extent count = n.getFlag("ceil_mode")
                       ? min(ceilDiv(room, stride) + 1,
                             ceilDiv(length + before[axis], stride))
                       : floorDiv(room, stride) + 1;
    if (!isProvablyAtMost(0, count))
      n.requireAtMost(getSpan(axis), room + getSpan(axis), "the window's span");
    counts.push_back(count);
  }
  return counts;
}

Array Window::getPositions(GraphBuilder &b, int64_t axis, Extent count) const {
  Shape shape = {count, kernel[axis]};
  return b.iota(shape, 0) * b.extent(strides[axis]) +
         b.iota(shape, 1) * b.extent(dilations[axis]) - b.extent(before[axis]);
}

//===----------------------------------------------------------------------===//
// Convolutions
//===----------------------------------------------------------------------===//

static int64_t getGroups(Node &n, Array kernel) {
  int64_t groups = n.getInt("group", 1);
  if (groups < 1)
    reject("`group` is {0}", groups);
  n.equate(mod(shapeOf(kernel)[0], groups), 0,
           "what is left of the kernel's first axis in whole groups");
  return groups;
}

static Array withChannels(Node &n, Array x, Extent channels) {
  Shape shape(shapeOf(x));
  shape[1] = channels;
  return n.conform(x, shape, "the input");
}

static Array addBias(Node &n, Array y) {
  return n.has(2) ? y + alongAxis(n, n.input(2), y, 1) : y;
}

Array onnx_import::convolve(Node &n, Array x, Array kernel) {
  if (rankOf(x) < 3 || rankOf(kernel) != rankOf(x))
    reject("an input of shape {0} cannot take a kernel of shape {1}",
           toString(shapeOf(x)), toString(shapeOf(kernel)));
  int64_t groups = getGroups(n, kernel);
  x = withChannels(n, x, shapeOf(kernel)[1] * groups);
  Window window(n, shapeOf(kernel).drop_front(2));
  Shape shape = {shapeOf(x)[0], shapeOf(kernel)[0]};
  shape.append(window.slideOver(n, shapeOf(x).drop_front(2)));
  return n.b.make<ConvOp>(typeOf(x).withShape(shape), x, kernel, window.strides,
                          window.dilations, window.before, groups);
}

static Array importConvTranspose(Node &n) {
  Array x = n.inputOfRankAtLeast(0, 3), kernel = n.input(1, rankOf(x));
  int64_t groups = getGroups(n, kernel);
  x = withChannels(n, x, shapeOf(kernel)[0]);
  Window window(n, shapeOf(kernel).drop_front(2));
  Axes extra = getPerAxis(n, "output_padding", window.rank, 0);
  Axes given = n.getInts("output_shape");
  if (!given.empty() && std::ssize(given) < window.rank)
    reject("`output_shape` has {0} axes, but needs {1}", given.size(),
           window.rank);

  Shape shape = {shapeOf(x)[0], shapeOf(kernel)[1] * groups};
  for (int64_t axis : llvm::seq(window.rank)) {
    Extent length = shapeOf(x)[axis + 2], stride = window.strides[axis];
    Extent full = (length - 1) * stride + window.getSpan(axis) + extra[axis];
    if (given.empty() && !window.autoPad.starts_with("SAME")) {
      shape.push_back(full - window.before[axis] - window.after[axis]);
      continue;
    }
    shape.push_back(given.empty()
                        ? min(length * stride, full)
                        : AxesRef(given).take_back(window.rank)[axis]);
    window.setPads(axis, max(full - shape.back(), 0));
  }
  return addBias(n, n.b.make<ConvTransposeOp>(
                        typeOf(x).withShape(shape), x, kernel, window.strides,
                        window.dilations, window.before, groups));
}

/// Adds each tap of each block into the image that it was cut from.
static Array importCol2Im(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = n.input(0, 3);
  Shape image = n.getExtents(1);
  Window window(n, n.getExtents(2));
  if (image.empty() || std::ssize(image) != window.rank)
    reject("the image has {0} axes, and a block {1}", image.size(),
           window.rank);
  Shape counts = window.slideOver(n, image), taps = window.kernel;
  taps.append(counts);

  Shape shape = {shapeOf(x)[0],
                 floorDiv(shapeOf(x)[1], product(window.kernel))};
  SmallVector<Value> indices;
  for (int64_t axis : llvm::seq(window.rank))
    indices.push_back(b.broadcast(
        b.transpose(window.getPositions(b, axis, counts[axis]), {1, 0}), taps,
        {axis, window.rank + axis}));
  Axes inputAxes = {0, 1};
  inputAxes.append(window.rank, -1);
  image.insert(image.begin(), shape.begin(), shape.end());
  shape.append(taps);
  return b.scatter(b.splat(0, typeOf(x).withShape(image)), n.reshape(x, shape),
                   indices, inputAxes, getRange(2, std::ssize(shape)),
                   Combiner::Add, Bounds::Skip);
}

//===----------------------------------------------------------------------===//
// Pools
//===----------------------------------------------------------------------===//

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
  Shape shape = counts;
  shape.append(window.kernel);
  for (int64_t axis : llvm::seq(window.rank))
    positions.push_back(
        n.b.broadcast(window.getPositions(n.b, axis, counts[axis]), shape,
                      {axis, window.rank + axis}));
}

/// The windows along one axis, as an array for each tap.
static SmallVector<Array> sliceTaps(Array x, const Window &window, int64_t axis,
                                    Extent count) {
  GraphBuilder &b = x.getBuilder();
  int64_t stride = window.strides[axis];
  Shape padded(shapeOf(x)), starts(padded.size(), 0);
  starts[axis + 2] = window.before[axis];
  padded[axis + 2] = max(padded[axis + 2] + window.before[axis],
                         (count - 1) * stride + window.getSpan(axis));
  x = b.pad(x, padded, starts, {},
            getLimit(b, elementTypeOf(x), /*greatest=*/false));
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
  auto isShort = [](Extent taps) { return isProvablyAtMost(taps, 8); };
  if (!n.wants(1) && typeOf(x).isFloat() &&
      llvm::all_of(pool.window.kernel, isShort)) {
    for (int64_t axis : llvm::reverse(llvm::seq(pool.window.rank))) {
      SmallVector<Array> taps =
          sliceTaps(x, pool.window, axis, pool.counts[axis]);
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

static Array importAveragePool(Node &n) {
  GraphBuilder &b = n.b;
  Pool pool(n);
  const Window &window = pool.window;
  Array total = b.sum(pool.gather(widen(pool.input)), pool.tapAxes);
  Array size = b.extent(1);
  for (int64_t axis : llvm::seq(window.rank)) {
    Array positions = window.getPositions(b, axis, pool.counts[axis]);
    Extent length = shapeOf(pool.input)[axis + 2];
    Array counts = n.getFlag("count_include_pad")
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

void onnx_import::addWindowRules(RuleTable &table) {
  table.add("Conv", [](Node &n) {
    return addBias(n, convolve(n, n.floats(0), n.floats(1)));
  });
  table.add("ConvTranspose", importConvTranspose);
  table.add("Col2Im", importCol2Im);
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
