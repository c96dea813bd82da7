// Ops that cut, join and pad along axes.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// A bound of a slice as a position from `low` to `high`.
static Array resolveBound(Node &n, Array bound, Extent length, Extent low,
                          Extent high) {
  // Exporters write "no limit" as the largest integer of some type.
  if (std::optional<double> known = getSplat(bound);
      known && std::abs(*known) >= INT32_MAX && !length.isConstant())
    return n.b.extent(*known < 0 ? low : high);
  return clamp(bound + where(less(bound, 0), n.b.extent(length), 0),
               n.b.extent(low), n.b.extent(high));
}

SliceBounds onnx_import::getSliceBounds(Node &n, ShapeRef shape,
                                        int64_t first) {
  int64_t rank = std::ssize(shape);
  SmallVector<Array> starts = n.items(first, "starts");
  SmallVector<Array> ends = n.items(first + 1, "ends");
  Axes axes = n.getConstants(first + 2, "axes"),
       steps = n.getConstants(first + 3);
  axes = normalizeAxes(axes.empty() ? getAxes(std::ssize(starts)) : axes, rank);
  if (steps.empty())
    steps.assign(starts.size(), 1);
  if (!llvm::all_equal({starts.size(), ends.size(), axes.size(), steps.size()}))
    reject("it has {0} starts, {1} ends, {2} axes and {3} steps", starts.size(),
           ends.size(), axes.size(), steps.size());

  SliceBounds bounds{Shape(rank, 0), Shape(shape), Axes(rank, 1)};
  for (auto [start, end, axis, step] : llvm::zip(starts, ends, axes, steps)) {
    if (step == 0)
      reject("the step along axis {0} is 0", axis);
    step = std::clamp(step, -Extent::kMaxSymbol, Extent::kMaxSymbol);
    Extent length = shape[axis], last = step > 0 ? length : length - 1;
    Array from = resolveBound(n, start, length, 0, last);
    // To onnxruntime, the largest integer is the end in either direction.
    std::optional<double> known = getSplat(end);
    Array to = step < 0 && known && (*known == INT32_MAX || *known >= 0x1p63)
                   ? n.b.extent(-1)
                   : resolveBound(n, end, length, step > 0 ? 0 : -1, last);
    Array span = max(step > 0 ? to - from : from - to, 0);
    bounds.starts[axis] = n.toExtent(max(from, 0));
    bounds.sizes[axis] = ceilDiv(n.toExtent(span), std::abs(step));
    bounds.steps[axis] = step;
  }
  return bounds;
}

static Array importSlice(Node &n) {
  Array x = n.input(0);
  SliceBounds bounds = getSliceBounds(n, shapeOf(x), 1);
  return n.b.slice(x, bounds.starts, bounds.sizes, bounds.steps);
}

static Results importSplit(Node &n) {
  Array x = n.input(0);
  int64_t axis = n.getAxis(rankOf(x), 0), count = n.getNumOutputs();
  if (n.has(1) || n.has("split"))
    return split(n, x, axis, n.getExtents(1, "split"));
  if (count == 0 || n.getInt("num_outputs", count) != count)
    reject("`num_outputs` is not the count of its outputs, {0}", count);
  Extent length = shapeOf(x)[axis];
  Shape sizes(count, ceilDiv(length, count));
  sizes.back() = length - sizes.front() * (count - 1);
  n.requireAtMost(sizes.front() * (count - 1), length,
                  "the size of all parts but the last");
  return split(n, x, axis, sizes);
}

/// Pads one axis with its own elements.
static Array padFromSelf(Array x, int64_t axis, Extent before, Extent after,
                         StringRef mode) {
  GraphBuilder &b = x.getBuilder();
  Extent length = shapeOf(x)[axis];
  if (length == 0)
    reject("an empty axis cannot be padded in mode '{0}'", mode);
  Array index = b.iota(before + length + after) - b.extent(before);
  if (mode == "edge") {
    index = clamp(index, b.extent(0), b.extent(length - 1));
  } else if (mode == "wrap") {
    index = floorMod(index, b.extent(length));
  } else {
    Array period = b.extent(max(2 * length - 2, 1));
    index = b.binary<RemOp>(abs(index), period);
    index = min(index, period - index);
  }
  return b.take(x, index, axis);
}

static Array importPad(Node &n) {
  GraphBuilder &b = n.b;
  Array x = n.input(0);
  int64_t rank = rankOf(x);
  SmallVector<Array> pads = n.items(1, n.has("paddings") ? "paddings" : "pads");
  Axes axes = n.has(3) ? normalizeAxes(n.getConstants(3), rank) : getAxes(rank);
  if (pads.size() != 2 * axes.size())
    reject("it has {0} pads for {1} axes", pads.size(), axes.size());

  StringRef mode = n.getChoice("mode", {"constant", "reflect", "edge", "wrap"});

  // A negative pad cuts.
  Shape cuts(rank, 0), kept(shapeOf(x)), before(rank, 0), after(rank, 0);
  for (auto [i, axis] : llvm::enumerate(axes)) {
    Array front = pads[i], back = pads[i + axes.size()];
    cuts[axis] = n.toExtent(max(-front, 0));
    Extent cut = cuts[axis] + n.toExtent(max(-back, 0));
    before[axis] = n.toExtent(max(front, 0));
    after[axis] = n.toExtent(max(back, 0));
    // A cut past the data goes on into the other side's constants.
    if (mode == "constant" && isProvablyLess(kept[axis], cut)) {
      Extent whole = before[axis] + kept[axis] + after[axis];
      n.requireAtMost(cut, whole, "what negative pads remove");
      before[axis] = whole - cut;
      cuts[axis] = kept[axis] = after[axis] = 0;
      continue;
    }
    n.requireAtMost(cut, kept[axis], "what negative pads remove");
    kept[axis] -= cut;
  }
  x = b.slice(x, cuts, kept);

  if (mode != "constant") {
    n.keepWhole();
    for (int64_t axis : axes)
      if (before[axis] != 0 || after[axis] != 0)
        x = padFromSelf(x, axis, before[axis], after[axis], mode);
    return x;
  }
  for (int64_t axis : axes)
    kept[axis] += before[axis] + after[axis];
  return b.pad(x, kept, before, {},
               n.has(2) ? n.scalar(2)
                        : b.scalar(n.getFloat("value", 0), elementTypeOf(x)));
}

static Array importCenterCropPad(Node &n) {
  Array x = n.input(0);
  Axes axes = n.has("axes") ? normalizeAxes(n.getInts("axes"), rankOf(x))
                            : getAxes(rankOf(x));
  Shape sizes = n.getExtents(1);
  if (sizes.size() != axes.size())
    reject("it has {0} sizes for {1} axes", sizes.size(), axes.size());
  Shape cuts(rankOf(x), 0), before = cuts, kept(shapeOf(x)), shape = kept;
  for (auto [axis, size] : llvm::zip(axes, sizes)) {
    kept[axis] = min(shape[axis], size);
    cuts[axis] = floorDiv(shape[axis] - kept[axis], 2);
    before[axis] = floorDiv(size - kept[axis], 2);
    shape[axis] = size;
  }
  return n.b.pad(n.b.slice(x, cuts, kept), shape, before);
}

static Array importTrilu(Node &n) {
  GraphBuilder &b = n.b;
  Array x = n.inputOfRankAtLeast(0, 2);
  ShapeRef matrix = shapeOf(x).take_back(2);
  Array edge = b.iota(matrix, 0), column = b.iota(matrix, 1);
  if (n.has(1))
    edge = edge + castLike(n.scalar(1), edge);
  Array isKept = n.getFlag("upper", true) ? lessOrEqual(edge, column)
                                          : lessOrEqual(column, edge);
  return where(b.broadcastTo(isKept, shapeOf(x)), x, 0);
}

void onnx_import::addSlicingRules(RuleTable &table) {
  table.add("Slice", importSlice);
  table.add("Split", importSplit);
  table.add("Concat", [](Node &n) {
    return concatenate(n, n.inputs(),
                       n.opset < 4 ? n.getInt("axis", 1) : n.getInt("axis"));
  });
  table.add("Pad", importPad);
  table.add("CenterCropPad", importCenterCropPad);
  table.add("Trilu", importTrilu);
}
