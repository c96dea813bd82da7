// Windows that slide over an image, and convolutions.

#include "Window.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

Axes onnx_import::getPerAxis(Node &n, StringRef name, int64_t count,
                             int64_t least) {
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
    bool mayStickOut = n.getFlag("ceil_mode");
    Extent count = mayStickOut ? min(ceilDiv(room, stride) + 1,
                                     ceilDiv(length + before[axis], stride))
                               : floorDiv(room, stride) + 1;
    if (!isProvablyAtMost(mayStickOut ? 0 : 1, count))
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

void onnx_import::addWindowRules(RuleTable &table) {
  table.add("Conv", [](Node &n) {
    return addBias(n, convolve(n, n.floats(0), n.floats(1)));
  });
  table.add("ConvTranspose", importConvTranspose);
  table.add("Col2Im", importCol2Im);
  addPoolRules(table);
}
