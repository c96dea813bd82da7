// A random use of each primitive and composite.

#include "RandomGraph.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::test;

//===----------------------------------------------------------------------===//
// Pointwise
//===----------------------------------------------------------------------===//

Array Generator::addUnary(Array x) {
  switch (below(14)) {
  case 0:
    return -x;
  case 1:
    return abs(x);
  case 2:
    return b.make<ReluOp>(x);
  case 3:
    return exp(tanh(x));
  case 4:
    return log(square(x) + 1);
  case 5:
    return sqrt(square(x) + 0.5);
  case 6:
    return sigmoid(x);
  case 7:
    return erf(x);
  case 8:
    return sin(x);
  case 9:
    return cos(x);
  case 10:
    return b.make<AtanOp>(x);
  case 11:
    return pow(tanh(x), 1 + below(3));
  case 12:
    return min(max(x, -0.375), 0.625);
  default:
    if (oneIn(4))
      return b.make<GeluSlopeOp>(x, oneIn(2));
    return maybeSpellOut(b.create<GeluOp>(x, oneIn(2)));
  }
}

Array Generator::addBinary(Array x) {
  Array y = findPartner(shapeOf(x));
  if (oneIn(2))
    std::swap(x, y);
  switch (below(9)) {
  case 0:
    return x - y;
  case 1:
    return x * tanh(y);
  case 2:
    return x / (square(y) + 1);
  case 3:
    return pow(sigmoid(x) + 0.5, tanh(y));
  case 4:
    return max(x, y);
  case 5:
    return min(x, y);
  case 6: {
    Axes axes = getAxes(rankOf(x));
    llvm::erase_if(axes, [&](int64_t) { return oneIn(3); });
    return where(
        b.broadcast(freshBools(select(shapeOf(x), axes)), shapeOf(x), axes), x,
        y);
  }
  default:
    return x + y;
  }
}

Array Generator::addStep(Array x) {
  Array y = freshFloats(shapeOf(x)) * 2;
  switch (below(8)) {
  case 0:
    return x * sign(y);
  case 1:
    return x + floor(y);
  case 2:
    return x + b.make<CeilOp>(y);
  case 3:
    return x + b.make<RoundOp>(y);
  case 4:
    return x + b.binary<RemOp>(y, abs(freshFloats(shapeOf(x))) + 0.5);
  case 5:
    return where(less(y, 0.25) | isNaN(y), x, y);
  case 6:
    return where(~lessOrEqual(y, 0) & freshBools(shapeOf(x)), x, 0);
  default:
    return x + b.cast(b.cast(y, b.getI32Type()), floatType);
  }
}

Array Generator::addIntegers(Array x) {
  ShapeRef shape = shapeOf(x);
  Array i = freshIntegers(shape, -4, 5);
  Array j = shape.empty() || oneIn(2) ? freshIntegers(shape, 0, 4)
                                      : b.iota(shape, below(shape.size()));
  Array results[] = {i + j,
                     i - b.splatExtent(pickExtent(), typeOf(i)),
                     i * j,
                     i / j,
                     b.binary<RemOp>(i, j),
                     max(-i, j),
                     min(abs(i), j),
                     i & j,
                     i | ~j,
                     b.binary<XorOp>(i, j),
                     b.binary<ShiftLeftOp>(i, min(j, 2)),
                     b.binary<ShiftRightOp>(i, j),
                     equal(i, j),
                     b.binary<XorOp>(less(i, j), freshBools(shape)),
                     where(less(i, j), freshBools(shape), lessOrEqual(i, 1))};
  return x + sin(b.cast(results[below(std::size(results))], floatType));
}

Array Generator::addDropout(Array x) {
  Value keep =
      b.create<RandomMaskOp>(getBoolsLike(x.getType()), 0.25, streams++);
  return b.make<DropoutOp>(x, keep, 0.25);
}

//===----------------------------------------------------------------------===//
// Movement
//===----------------------------------------------------------------------===//

Array Generator::addBroadcast(Array x) {
  Shape shape(shapeOf(x));
  int64_t axis = below(rankOf(x) + 1);
  shape.insert(shape.begin() + axis, pickExtent());
  return b.unreduce(x, shape, axis);
}

Array Generator::addReshape(Array x) {
  Shape shape(shapeOf(x));
  do {
    if (shape.empty() || oneIn(5)) {
      shape.insert(shape.begin() + below(shape.size() + 1), 1);
      continue;
    }
    auto *axis = shape.begin() + below(shape.size());
    Extent factor = pickExtent();
    if (std::optional<Extent> rest = exactDiv(*axis, factor);
        rest && oneIn(2)) {
      *axis = *rest;
      shape.insert(axis + below(2), factor);
    } else if (axis != shape.begin()) {
      axis[-1] *= *axis;
      shape.erase(axis);
    }
  } while (oneIn(2));
  return b.reshape(x, shape);
}

Array Generator::addTranspose(Array x) {
  return b.transpose(x, shuffle(getAxes(rankOf(x))));
}

Array Generator::addSlice(Array x) {
  if (rankOf(x) == 0)
    return {};
  Shape starts(rankOf(x), 0), shape(shapeOf(x));
  Axes steps(rankOf(x), 1);
  for (int64_t axis : pickAxes(rankOf(x))) {
    // The part that is left may be empty.
    Extent front = min(shape[axis], below(3));
    Extent span = max(shape[axis] - front - below(2), 0);
    if (span == 0 || oneIn(4)) {
      front = oneIn(2) ? 0 : max(shape[axis] - 1, 0);
      span = min(shape[axis], 1 + below(2) * (front == 0));
    }
    int64_t stride = oneIn(4) ? 2 + below(2) : 1;
    bool isReversed = oneIn(5);
    starts[axis] = isReversed ? front + span - 1 : front;
    steps[axis] = isReversed ? -stride : stride;
    shape[axis] = ceilDiv(span, stride);
  }
  return b.slice(x, starts, shape, steps);
}

Array Generator::addPad(Array x) {
  if (rankOf(x) == 0)
    return {};
  Shape starts(rankOf(x), 0), shape(shapeOf(x));
  Axes steps(rankOf(x), 1);
  for (int64_t axis : pickAxes(rankOf(x))) {
    int64_t stride = oneIn(4) ? 2 : 1, front = below(3);
    Extent span = shape[axis] * stride;
    bool isReversed = oneIn(5);
    starts[axis] = isReversed ? front + span - 1 : front;
    steps[axis] = isReversed ? -stride : stride;
    shape[axis] = front + span + below(2);
  }
  return b.pad(x, shape, starts, steps, oneIn(2) ? Value() : freshFloats({}));
}

Array Generator::addConcat(Array x) {
  if (rankOf(x) == 0)
    return {};
  int64_t axis = below(rankOf(x));
  SmallVector<Value> parts = {x};
  do {
    Shape shape(shapeOf(x));
    if (oneIn(2))
      shape[axis] = pickExtent();
    Value part = findPartner(shape);
    parts.insert(parts.begin() + below(parts.size() + 1), part);
  } while (oneIn(3));
  return b.concat(parts, axis);
}

Generator::Indexing Generator::pickIndexing(ShapeRef shape) {
  Indexing how;
  Axes indexed = pickAxes(shape.size());
  bool isEmpty = getSize(product(select(shape, indexed))) == 0;
  how.bounds = isEmpty || oneIn(3) ? Bounds::Skip : Bounds::Check;

  bool sharesAxes = oneIn(3);
  auto addAxis = [&](Extent extent, bool isOfIndex) {
    if (isOfIndex)
      how.indexAxes.push_back(how.space.size());
    how.space.push_back(extent);
  };
  int64_t place = oneIn(4) ? below(shape.size()) : indexed.front();
  for (int64_t axis : getAxes(shape.size())) {
    if (axis == place)
      for (int64_t count = below(3); count > 0; --count)
        addAxis(pickExtent(), true);
    bool isIndexed = llvm::is_contained(indexed, axis);
    how.inputAxes.push_back(isIndexed ? -1 : std::ssize(how.space));
    if (!isIndexed)
      addAxis(shape[axis], sharesAxes && !oneIn(4));
  }
  for (int64_t axis : indexed) {
    int64_t length = getSize(shape[axis]);
    Shape indexShape = select(how.space, how.indexAxes);
    how.indices.push_back(how.bounds == Bounds::Skip
                              ? freshIntegers(indexShape, -1, length + 1)
                              : freshIntegers(indexShape, -length, length));
  }
  return how;
}

Array Generator::addGather(Array x) {
  if (rankOf(x) == 0)
    return {};
  Indexing how = pickIndexing(shapeOf(x));
  return b.gather(x, how.indices, how.inputAxes, how.indexAxes, how.bounds);
}

Array Generator::addScatter(Array x) {
  if (rankOf(x) == 0)
    return {};
  Indexing how = pickIndexing(shapeOf(x));
  // An assignment needs distinct indices, and one index is.
  Combiner combiners[] = {Combiner::Add, Combiner::Add, Combiner::Mul,
                          Combiner::Max, Combiner::Min};
  Combiner combiner = how.indexAxes.empty()
                          ? Combiner::Assign
                          : combiners[below(std::size(combiners))];
  return b.scatter(x, tanh(findPartner(how.space)), how.indices, how.inputAxes,
                   how.indexAxes, combiner, how.bounds);
}

Array Generator::addSort(Array x) {
  if (rankOf(x) == 0)
    return {};
  int64_t axis = below(rankOf(x));
  Array keys =
      oneIn(2) ? freshFloats(shapeOf(x)) : freshIntegers(shapeOf(x), 0, 3);
  Array order = b.make<ArgSortOp>(typeOf(x).withElementType(b.getI64Type()),
                                  keys, axis, oneIn(2));
  if (oneIn(2))
    return b.takeAlong(x, order, axis);
  Axes inputAxes = getAxes(rankOf(x));
  inputAxes[axis] = -1;
  return b.scatter(findPartner(shapeOf(x)), x, order, inputAxes,
                   getAxes(rankOf(x)), Combiner::Assign);
}

//===----------------------------------------------------------------------===//
// Along axes
//===----------------------------------------------------------------------===//

Array Generator::addReduce(Array x) {
  if (rankOf(x) == 0)
    return {};
  Axes axes = pickAxes(rankOf(x));
  if (getSize(product(select(shapeOf(x), axes))) == 0)
    return b.sum(x, axes);
  auto kind = static_cast<Reduction>(below(getMaxEnumValForReduction() + 1));
  Array result = oneIn(4) ? b.mean(x, axes) : b.reduce(kind, tanh(x), axes);
  return oneIn(2) ? x - b.unreduce(result, shapeOf(x), axes) : result;
}

Array Generator::addMatMul(Array x) {
  Axes own = getAxes(rankOf(x)), other, result;
  Shape extents(shapeOf(x));
  for (int64_t label : own) {
    // The label is summed over, is a batch, or is of `x` alone.
    int64_t kind = label == own.back() && !oneIn(3) ? 0 : below(5);
    if (kind <= 1)
      other.push_back(label);
    if (kind >= 1)
      result.push_back(label);
  }
  for (int64_t count = oneIn(4) ? below(3) : 1; count > 0; --count) {
    other.push_back(extents.size());
    result.push_back(extents.size());
    extents.push_back(pickExtent());
  }
  if (oneIn(2))
    other = shuffle(other);
  if (oneIn(3))
    result = shuffle(result);
  Array y = findPartner(select(extents, other));
  Array product = oneIn(4) ? b.matmul(y, other, x, own, result)
                           : b.matmul(x, own, y, other, result);
  if (oneIn(3))
    product = product + findPartner(shapeOf(product));
  return tanh(product * 0.5);
}

Array Generator::addRowwise(Array x) {
  if (getSize(typeOf(x).getNumElements()) == 0 || rankOf(x) == 0)
    return {};
  Axes axes = oneIn(2) ? Axes{rankOf(x) - 1} : pickAxes(rankOf(x));
  switch (below(5)) {
  case 0:
    return b.make<CumSumOp>(x, axes[0], oneIn(2)) * 0.5;
  case 1:
  case 2:
    return maybeSpellOut(b.create<SoftmaxOp>(x, axes[0], oneIn(3)));
  default:
    break;
  }
  if (rankOf(x) > 2 && oneIn(3))
    axes = oneIn(2) ? getAxes(rankOf(x), 1) : getAxes(rankOf(x), {0, 1});
  NormalizeOp norm = b.normalize(x, axes, 0.125, !oneIn(3));
  if (oneIn(6))
    return b(norm.getResult()) +
           b.unreduce(norm.getInverse(), shapeOf(x), axes);
  if (oneIn(3))
    axes = getAxes(rankOf(x), axes);
  auto weight = [&] {
    return b.broadcast(freshFloats(select(shapeOf(x), axes)), shapeOf(x), axes);
  };
  Array y = maybeSpellOut(norm);
  if (oneIn(2))
    y = y * weight();
  return oneIn(2) ? y + weight() : y;
}

Array Generator::addCrossEntropy(Array x) {
  if (rankOf(x) == 0 || getSize(shapeOf(x).back()) == 0)
    return {};
  ShapeRef rows = shapeOf(x).drop_back();
  int64_t classes = getSize(shapeOf(x).back());
  Array loss =
      oneIn(4)
          ? b.crossEntropy(x, freshIntegers(rows, 0, classes), std::nullopt)
          : b.crossEntropy(x, freshLabels(rows, classes), kIgnoredLabel);
  return maybeSpellOut(loss.getDefiningOp());
}

Array Generator::addAttention(Array x) {
  if (rankOf(x) != 3 || !shapeOf(x)[2].isConstant() ||
      getSize(typeOf(x).getNumElements()) == 0)
    return {};
  return attend(x, x, freshPaddingMask(shapeOf(x).drop_back()), oneIn(2));
}

Array Generator::addConvolution(Array x) {
  if (rankOf(x) < 3 || rankOf(x) > 4 || !shapeOf(x)[1].isConstant() ||
      !isProvablyAtMost(1, typeOf(x).getNumElements()))
    return {};
  int64_t channels = shapeOf(x)[1].getOffset();
  int64_t groups = channels % 2 == 0 && oneIn(2) ? 2 : 1;
  int64_t features = groups * (1 + below(2));
  bool isTransposed = oneIn(3);
  Shape kernel = {features, channels / groups}, pads;
  if (isTransposed)
    kernel = {channels, features / groups};
  Shape shape = {shapeOf(x)[0], features};
  Axes strides, dilations;
  for (Extent length : shapeOf(x).drop_front(2)) {
    int64_t taps = 1 + below(3), stride = 1 + below(2), dilation = 1 + below(2);
    int64_t reach = (taps - 1) * dilation, front = below(reach + 1);
    int64_t extra = below(2);
    shape.push_back(isTransposed ? (length - 1) * stride + 1 + extra
                                 : floorDiv(length - 1 + extra, stride) + 1);
    kernel.push_back(taps);
    strides.push_back(stride);
    dilations.push_back(dilation);
    pads.push_back(front);
  }
  Array weights = freshFloats(kernel);
  ArrayType type = typeOf(x).withShape(shape);
  Array y = isTransposed ? b.make<ConvTransposeOp>(type, x, weights, strides,
                                                   dilations, pads, groups)
                         : b.make<ConvOp>(type, x, weights, strides, dilations,
                                          pads, groups);
  return tanh(oneIn(2) ? y + b.broadcast(freshFloats(shape[1]), shape, 1) : y);
}
