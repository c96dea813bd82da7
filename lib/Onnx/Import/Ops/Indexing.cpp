// Ops that read or write at computed positions.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// Combines updates with their targets as the node's `reduction` says.
static Array update(Node &n, Array x, Array updates, ValueRange indices,
                    AxesRef inputAxes, AxesRef indexAxes) {
  GraphBuilder &b = n.b;
  StringRef name =
      n.getChoice("reduction", {"none", "add", "mul", "max", "min", "mean"});
  if (name != "mean")
    return b.scatter(x, updates, indices, inputAxes, indexAxes,
                     symbolizeCombiner(name).value_or(Combiner::Assign));

  // The target counts among the terms.
  auto add = [&](Array table, Array terms) {
    return b.scatter(table, terms, indices, inputAxes, indexAxes,
                     Combiner::Add);
  };
  bool isFloat = typeOf(x).isFloat();
  Array wide = isFloat ? widen(x) : b.cast(x, b.getI64Type());
  updates = castLike(updates, wide);
  Array sum = add(wide, updates);
  Array count = add(b.splatLike(1, wide), b.splatLike(1, updates));
  return castLike((isFloat ? sum : sum - floorMod(sum, count)) / count, x);
}

static Array importGather(Node &n) {
  Array x = n.input(0);
  return n.b.take(x, n.indices(1), n.getAxis(rankOf(x), 0));
}

/// The indices of GatherElements and ScatterElements, which may be shorter than
/// the data on the other axes.
static Array getElementIndices(Node &n, Array x, int64_t axis) {
  n.input(1, rankOf(x));
  Array index = n.indices(1);
  for (int64_t other : getAxes(rankOf(x), axis))
    n.requireAtMost(shapeOf(index)[other], shapeOf(x)[other],
                    "an axis of the indices");
  return index;
}

static Array importGatherElements(Node &n) {
  Array x = n.input(0);
  int64_t axis = n.getAxis(rankOf(x), 0);
  Array index = getElementIndices(n, x, axis);
  Shape sizes(shapeOf(index));
  sizes[axis] = shapeOf(x)[axis];
  return n.b.takeAlong(n.b.slice(x, Shape(rankOf(x), 0), sizes), index, axis);
}

static Array importScatterElements(Node &n) {
  Array x = n.input(0);
  int64_t axis = n.getAxis(rankOf(x), 0);
  Array index = getElementIndices(n, x, axis);
  // Before opset 11, PyTorch left updates longer than the indices.
  Array updates = n.input(2, rankOf(x));
  for (auto [used, given] : llvm::zip(shapeOf(index), shapeOf(updates)))
    n.requireAtMost(used, given, "an axis of the indices");
  updates = n.b.slice(updates, Shape(rankOf(x), 0), shapeOf(index));

  Axes inputAxes = getAxes(rankOf(x));
  SmallVector<Value> indices;
  for (int64_t i : llvm::seq(rankOf(x))) {
    if (i != axis && shapeOf(index)[i] == shapeOf(x)[i])
      continue;
    inputAxes[i] = -1;
    indices.push_back(i == axis ? index : n.b.iota(shapeOf(index), i));
  }
  return update(n, x, updates, indices, inputAxes, getAxes(rankOf(x)));
}

namespace {
/// The operands of GatherND and ScatterND as a gather takes them.
struct Coordinates {
  Coordinates(Node &n, Array x, int64_t batchRank);

  SmallVector<Value> indices;
  Axes inputAxes, indexAxes;
};
} // namespace

Coordinates::Coordinates(Node &n, Array x, int64_t batchRank) {
  n.inputOfRankAtLeast(1, 1);
  Array tuples = n.indices(1);
  int64_t last = rankOf(tuples) - 1;
  int64_t count = n.fix(shapeOf(tuples)[last], "the last axis of the indices");
  if (batchRank < 0 || batchRank > last || count < 1 ||
      batchRank + count > rankOf(x))
    reject(
        "indices of shape {0} do not fit data of shape {1} with {2} batch axes",
        toString(shapeOf(tuples)), toString(shapeOf(x)), batchRank);
  Shape shape(shapeOf(tuples));
  llvm::copy(shapeOf(x).take_front(batchRank), shape.begin());
  shape[last] = count;
  tuples = n.conform(tuples, shape, "the indices");

  for (int64_t i : llvm::seq(count))
    indices.push_back(pick(tuples, last, i));
  indexAxes = getAxes(last);
  inputAxes = getAxes(batchRank);
  inputAxes.append(count, -1);
  inputAxes.append(getRange(last, last + rankOf(x) - batchRank - count));
}

static Array importGatherND(Node &n) {
  Array x = n.input(0);
  Coordinates at(n, x, n.getInt("batch_dims", 0));
  return n.b.gather(x, at.indices, at.inputAxes, at.indexAxes);
}

static Array importScatterND(Node &n) {
  Array x = n.input(0);
  Coordinates at(n, x, 0);
  Array updates = n.conform(n.input(2),
                            getGatheredShape(shapeOf(x), shapeOf(at.indices[0]),
                                             at.inputAxes, at.indexAxes),
                            "the updates");
  return update(n, x, updates, at.indices, at.inputAxes, at.indexAxes);
}

static Array importTensorScatter(Node &n) {
  GraphBuilder &b = n.b;
  Array cache = n.input(0), updates = n.input(1, rankOf(cache));
  int64_t axis = n.getAxis(rankOf(cache), -2);
  if (axis == 0)
    reject("the sequence axis cannot be the batch axis");
  Shape shape(shapeOf(cache));
  shape[axis] = shapeOf(updates)[axis];
  Shape rows = {shape[0], shape[axis]};
  Array index = b.iota(rows, 1);
  if (n.has(2))
    index = index + alongAxis(n, n.indices(2), index, 0);
  if (n.getChoice("mode", {"linear", "circular"}) == "circular")
    index = floorMod(index, b.extent(shapeOf(cache)[axis]));
  Axes inputAxes = getAxes(rankOf(cache));
  inputAxes[axis] = -1;
  return b.scatter(cache, n.conform(updates, shape, "the update"), index,
                   inputAxes, {0, axis}, Combiner::Assign);
}

static Array importOneHot(Node &n) {
  GraphBuilder &b = n.b;
  Array index = b.cast(n.input(0), b.getI64Type());
  Extent depth = n.toExtent(b.cast(n.scalar(1), b.getI64Type()));
  Array values = n.conform(n.setting(2), Extent(2), "`values`");
  int64_t axis = n.getAxis(rankOf(index) + 1, -1);
  Shape shape(shapeOf(index));
  shape.insert(shape.begin() + axis, depth);
  if (n.opset >= 11)
    index = where(less(index, 0), index + b.extent(depth), index);
  return where(equal(b.unreduce(index, shape, axis), b.iota(shape, axis)),
               pick(values, 0, 1), pick(values, 0, 0));
}

static Array importReverseSequence(Node &n) {
  n.keepWhole();
  Array x = n.inputOfRankAtLeast(0, 2);
  Axes axes =
      normalizeAxes({n.getInt("time_axis", 0), n.getInt("batch_axis", 1)}, 2);
  Array time = n.b.iota(shapeOf(x).take_front(2), axes[0]);
  Array length = alongAxis(n, n.indices(1), time, axes[1]);
  Axes inputAxes = getAxes(rankOf(x));
  inputAxes[axes[0]] = -1;
  return n.b.gather(x, where(less(time, length), length - 1 - time, time),
                    inputAxes, {0, 1});
}

static Array flatten(Array x) {
  return x.getBuilder().reshape(x, typeOf(x).getNumElements());
}

static Array importNonZero(Node &n) {
  GraphBuilder &b = n.b;
  Array x = n.input(0), flat;
  // That is how PyTorch once spelled `arange`, and still does in `as_strided`.
  if (getSplat(x).value_or(0) != 0) {
    flat = b.iota(typeOf(x).getNumElements());
  } else {
    n.keepWhole();
    flat = findTrue(n, flatten(b.cast(x, b.getI1Type())));
  }
  if (rankOf(x) == 0)
    return insertAxis(flat, 0);
  SmallVector<Array> coordinates(rankOf(x));
  for (int64_t axis = rankOf(x) - 1; axis > 0; --axis) {
    Array length = b.extent(shapeOf(x)[axis]);
    coordinates[axis] = b.binary<RemOp>(flat, length);
    flat = flat / length;
  }
  coordinates[0] = flat;
  return stack(n, coordinates, 0);
}

static Array importCompress(Node &n) {
  n.keepWhole();
  Array x = n.has("axis") ? n.input(0) : flatten(n.input(0));
  int64_t axis = n.getAxis(rankOf(x), 0);
  Array mask = n.b.cast(n.input(1, 1), n.b.getI1Type());
  mask = n.b.sliceAxis(mask, 0, 0, min(shapeOf(mask)[0], shapeOf(x)[axis]));
  return n.b.take(x, findTrue(n, mask), axis);
}

/// The positions that sort the rows of a matrix as words are sorted.
static Array sortRows(Node &n, Array rows) {
  GraphBuilder &b = n.b;
  constexpr int64_t maxWidth = 1024;
  int64_t width = n.fix(shapeOf(rows)[1], "the size of a slice");
  if (width > maxWidth)
    unsupported("it compares slices of more than {0} elements", maxWidth);
  Array order = b.iota(shapeOf(rows)[0]);
  for (int64_t column : llvm::reverse(llvm::seq(width))) {
    Array keys = b.take(pick(rows, 1, column), order, 0);
    order = b.take(order, b.make<ArgSortOp>(order.getType(), keys, 0), 0);
  }
  return order;
}

static Results importUnique(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = n.has("axis") ? n.input(0) : flatten(n.input(0));
  int64_t axis = n.getAxis(rankOf(x), 0);
  Array rows = moveAxis(x, axis, 0);
  Extent length = shapeOf(rows)[0];
  rows = b.reshape(rows, {length, product(shapeOf(rows).drop_front())});

  Array order = sortRows(n, rows), position = b.iota(length);
  Array sorted = b.take(rows, order, 0);
  Array previous = b.take(sorted, position - 1, 0, Bounds::Skip);
  Array isFirst = b.reduce(Reduction::Max, ~equal(sorted, previous), 1) |
                  equal(position, 0);
  Array first = b.take(order, findTrue(n, isFirst), 0);
  Array group = b.make<CumSumOp>(castLike(isFirst, order), 0) - 1;
  auto invert = [&](Array permutation, Array values) {
    return b.scatter(b.splatLike(0, values), values, permutation, {-1}, {0},
                     Combiner::Assign);
  };
  if (!n.getFlag("sorted", true)) {
    Array byAppearance = b.make<ArgSortOp>(first.getType(), first, 0);
    group = b.take(invert(byAppearance, b.iota(shapeOf(first)[0])), group, 0);
    first = b.take(first, byAppearance, 0);
  }
  return {b.take(x, first, axis), first, invert(order, group),
          b.scatter(b.splatLike(0, first), b.splatLike(1, group), group, {-1},
                    {0}, Combiner::Add)};
}

void onnx_import::addIndexingRules(RuleTable &table) {
  table.add("Gather", importGather);
  table.add("GatherElements", importGatherElements);
  table.add("GatherND", importGatherND);
  table.add("Scatter", importScatterElements);
  table.add("ScatterElements", importScatterElements);
  table.add("ScatterND", importScatterND);
  table.add("TensorScatter", importTensorScatter);
  table.add("OneHot", importOneHot);
  table.add("ReverseSequence", importReverseSequence);
  table.add("NonZero", importNonZero).flat();
  table.add("Compress", importCompress);
  table.add("Unique", importUnique);
}
