// The ops of ONNX Runtime's backward passes.

#include "Window.h"

#include <numbers>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static Array zerosLike(Array x, ShapeRef shape) {
  return x.getBuilder().splat(0, typeOf(x).withShape(shape));
}

/// The gradients by the first inputs of a standard op, which has the node's
/// attributes.
static Results differentiate(Node &n, StringRef opType, Value gradient,
                             ArrayRef<Value> sources,
                             ArrayRef<Value> otherInputs = {}) {
  return n.differentiate(sources, gradient, [&](ArrayRef<Value> copies) {
    Results inputs(copies);
    llvm::append_range(inputs, otherInputs);
    return n.importAs(opType, inputs);
  });
}

//===----------------------------------------------------------------------===//
// Activations and dropout
//===----------------------------------------------------------------------===//

/// Applies a formula to the incoming gradient and to input 1, plus the bias in
/// input 2 if there is one.
template <Array (*Formula)(Array, Array)>
static Array pointwise(Node &n) {
  auto [gradient, x] = n.broadcast(n.floats(0), n.floats(1));
  if (n.has(2))
    x = x + n.broadcastTo(n.floats(2), shapeOf(x));
  return castLike(Formula(widen(gradient), widen(x)), x);
}

static Array reluGradient(Array dy, Array x) {
  return where(less(0, x), dy, 0);
}
static Array sigmoidGradient(Array dy, Array y) { return dy * y * (1 - y); }
static Array tanhGradient(Array dy, Array y) { return dy * (1 - square(y)); }

template <bool Approximate>
static Array geluGradient(Array dy, Array x) {
  return dy * x.getBuilder().make<GeluSlopeOp>(x, Approximate);
}

static Array importLeakyReluGradient(Node &n) {
  auto [dy, y] = n.broadcast(n.floats(0), n.floats(1));
  return where(less(0, y), dy, dy * n.getFloat("alpha", 0.01));
}

static Array importQuickGeluGradient(Node &n) {
  auto [dy, x] = n.broadcast(n.floats(0), n.floats(1));
  Array scaled = widen(x) * n.getFloat("alpha", 1.702), gate = sigmoid(scaled);
  return castLike(widen(dy) * gate * (1 + scaled * (1 - gate)), x);
}

static Array sumInPlace(Array x, AxesRef axes) {
  GraphBuilder &b = x.getBuilder();
  return b.unreduce(b.sum(x, axes), shapeOf(x), axes);
}

/// Before opset 13, a softmax covers all the axes from `axis` on.
template <bool Log, bool OneAxis>
static Array softmaxGradient(Node &n) {
  auto [dy, y] = n.broadcast(n.floats(0), n.floats(1));
  int64_t axis = n.getAxis(rankOf(y), OneAxis ? -1 : 1);
  Axes axes = getRange(axis, OneAxis ? axis + 1 : rankOf(y));
  return Log ? dy - exp(y) * sumInPlace(dy, axes)
             : y * (dy - sumInPlace(dy * y, axes));
}

/// The mask is input 1.
static Array dropGradient(Node &n, Array dy, int64_t ratioIndex) {
  Array keep = n.conform(n.input(1), shapeOf(dy), "the mask");
  Array ratio = n.has(ratioIndex) ? castLike(n.scalar(ratioIndex), dy)
                                  : n.b.scalar(0.5, elementTypeOf(dy));
  return where(keep, dy / (1 - ratio), 0);
}

static Array importDropoutGradient(Node &n) {
  Array dy = n.floats(0);
  return n.has(3) ? where(n.scalar(3), dropGradient(n, dy, 2), dy) : dy;
}

/// The inputs are dY, the mask, the softmax's result, and the ratio.
static Array importSoftmaxDropoutGradient(Node &n) {
  auto [dy, y] = n.broadcast(n.floats(0), n.floats(2));
  dy = dropGradient(n, dy, 3);
  return y * (dy -
              sumInPlace(dy * y, getRange(n.getAxis(rankOf(y), 1), rankOf(y))));
}

//===----------------------------------------------------------------------===//
// Norms and losses
//===----------------------------------------------------------------------===//

/// The gradient by a norm's input, from that by its `normal` result.
static Array passThroughNorm(Array gradient, Array normal, Array inverse,
                             AxesRef axes, bool center) {
  GraphBuilder &b = gradient.getBuilder();
  auto mean = [&](Array y) {
    return b.unreduce(b.mean(y, axes), shapeOf(y), axes);
  };
  return ((center ? gradient - mean(gradient) : gradient) -
          normal * mean(gradient * normal)) *
         inverse;
}

/// The inputs are dY, X, the scale, the mean if `Center`, and the inverse
/// deviation. If `Invert`, Y and the shift take the places of X and the mean.
template <bool Center, bool Invert = false>
static Results normGradient(Node &n) {
  GraphBuilder &b = n.b;
  Array x = widen(n.floats(1)), scale = n.floats(2);
  int64_t axis = n.getAxis(rankOf(x), -1);
  Axes axes = getRange(axis, rankOf(x)), rows = getAxes(axis);
  Array dy = n.conform(castLike(n.floats(0), x), shapeOf(x), "the gradient");
  auto getStatistic = [&](int64_t index) {
    return b.unreduce(
        n.reshape(castLike(n.floats(index), x), shapeOf(x).take_front(axis)),
        shapeOf(x), axes);
  };
  auto getWeight = [&](int64_t index) {
    return n.broadcastTo(castLike(n.floats(index), x), shapeOf(x));
  };
  auto forWeight = [&](Array y) {
    return castLike(n.reshape(b.sum(y, rows), shapeOf(scale)), scale);
  };

  Array inverse = getStatistic(Center ? 4 : 3);
  Array normal = Invert ? (x - getWeight(3)) / getWeight(2)
                        : (Center ? x - getStatistic(3) : x) * inverse;
  Array dx = passThroughNorm(dy * getWeight(2), normal, inverse, axes, Center);
  return {castLike(dx, n.input(1)), forWeight(dy * normal), forWeight(dy)};
}

/// The inputs are dY, X, the scale, the mean and the inverse deviation.
static Results importBatchNormGradient(Node &n) {
  Array x = widen(n.inputOfRankAtLeast(1, 2)), scale = n.floats(2);
  Array dy = n.conform(castLike(n.floats(0), x), shapeOf(x), "the gradient");
  Axes axes = getAxes(rankOf(x), 1);
  Array inverse = alongAxis(n, n.floats(4), x, 1);
  Array normal = (x - alongAxis(n, n.floats(3), x, 1)) * inverse;
  Array dx = passThroughNorm(dy * alongAxis(n, scale, x, 1), normal, inverse,
                             axes, /*center=*/true);
  return {castLike(dx, n.input(1)), castLike(n.b.sum(dy * normal, axes), scale),
          castLike(n.b.sum(dy, axes), scale)};
}

/// The inputs are dY, the log-probabilities, the labels, and optionally the
/// class weights, the ignored label and a term to add.
static Array importCrossEntropyGradient(Node &n) {
  GraphBuilder &b = n.b;
  Array logs = widen(n.inputOfRankAtLeast(1, 2));
  ShapeRef shape = shapeOf(logs);
  Array labels = n.conform(
      n.indices(2), select(shape, getAxes(rankOf(logs), 1)), "the labels");
  Array weights =
      n.has(3) ? b.take(castLike(n.input(3, 1), logs), labels, 0, Bounds::Skip)
               : b.splat(1, typeOf(logs).withShape(shapeOf(labels)));
  Array ignored = n.has(4) ? castLike(n.scalar(4), labels)
                           : b.extent(n.getInt("ignore_index", -1));
  weights = where(equal(labels, ignored), 0, weights);
  Array rows =
      weights * n.broadcastTo(castLike(n.floats(0), logs), shapeOf(labels));
  if (n.getChoice("reduction", {"mean", "sum", "none"}) == "mean")
    rows = rows / where(equal(b.sumAll(weights), 0), 1, b.sumAll(weights));

  Array isLabel = equal(b.iota(shape, 1), b.unreduce(labels, shape, 1));
  Array dx =
      b.cast((exp(logs) - castLike(isLabel, logs)) * b.unreduce(rows, shape, 1),
             n.getType("output_type", elementTypeOf(n.input(1))));
  return n.has(5) ? dx + n.reshape(n.floats(5), shape) : dx;
}

//===----------------------------------------------------------------------===//
// Indexing
//===----------------------------------------------------------------------===//

/// Adds `gradient` into zeros of `shape`, where a Gather read it from.
static Array scatterGradient(Node &n, Array gradient, ShapeRef shape,
                             Array index, int64_t axis, Bounds bounds) {
  Array zeros = zerosLike(gradient, shape);
  auto gather = n.b.take(zeros, index, normalizeAxis(axis, rankOf(zeros)))
                    .getDefiningOp<GatherOp>();
  return n.b.scatter(
      zeros, n.conform(gradient, shapeOf(gather), "the gradient"), index,
      gather.getInputAxes(), gather.getIndexAxes(), Combiner::Add, bounds);
}

static Results importGatherElementsGradient(Node &n) {
  Array dy = n.floats(0);
  return differentiate(n, "GatherElements", dy, zerosLike(dy, n.getExtents(1)),
                       n.value(2));
}

static Results importGatherNDGradient(Node &n) {
  Array dy = n.floats(2);
  return differentiate(n, "GatherND", dy, zerosLike(dy, n.getExtents(0)),
                       n.value(1));
}

static Array importATen(Node &n) {
  StringRef name = n.getString("operator");
  if (name == "embedding")
    return n.b.take(n.input(0, 2), n.indices(1), 0);
  if (name != "embedding_backward" || n.getConstant(4) != 0)
    unsupported("it calls PyTorch's '{0}'", name);
  Array gradient = n.inputOfRankAtLeast(0, 1), index = n.indices(1);
  Extent rows = n.toExtent(castLike(n.scalar(2), index));
  return scatterGradient(
      n, gradient, {rows, shapeOf(gradient).back()},
      where(equal(index, castLike(n.scalar(3), index)), -1, index), 0,
      Bounds::Skip);
}

static Array importSliceGradient(Node &n) {
  Shape shape = n.getExtents(1);
  SliceBounds bounds = getSliceBounds(n, shape, 2);
  return n.b.pad(n.conform(n.input(0), bounds.sizes, "the gradient"), shape,
                 bounds.starts, bounds.steps);
}

/// The axes along which each of two shapes is repeated when they are broadcast.
static Results importBroadcastAxes(Node &n) {
  Shape shapes[] = {n.getExtents(0), n.getExtents(1)};
  Shape joined = n.join(shapes[0], shapes[1]);
  Results results;
  for (Shape &shape : shapes) {
    size_t numMissing = joined.size() - shape.size();
    shape.insert(shape.begin(), numMissing, 1);
    Shape axes;
    for (size_t axis : llvm::reverse(llvm::seq(shape.size()))) {
      if (axis < numMissing || (shape[axis] == 1 && joined[axis] != 1))
        axes.push_back(static_cast<int64_t>(axis));
      else if (!n.areEqual(shape[axis], joined[axis]))
        unsupported("only the data shows whether {0} is broadcast",
                    shape[axis]);
    }
    results.push_back(n.b.extents(axes));
  }
  return results;
}

//===----------------------------------------------------------------------===//
// Windows
//===----------------------------------------------------------------------===//

/// The inputs are the result's gradient, and the input and the kernel of a
/// Conv.
static Results importConvGradient(Node &n) {
  GraphBuilder &b = n.b;
  auto conv = convolve(n, n.floats(1), n.floats(2)).getDefiningOp<ConvOp>();
  Array dy = n.conform(n.floats(0), shapeOf(conv), "the gradient");
  Value x = conv.getInput(), kernel = conv.getKernel();
  return {b.make<ConvTransposeOp>(x.getType(), dy, kernel, conv.getStrides(),
                                  conv.getDilations(), conv.getPads(),
                                  conv.getGroups()),
          b.make<ConvKernelOp>(kernel.getType(), x, dy, conv.getStrides(),
                               conv.getDilations(), conv.getPads(),
                               conv.getGroups()),
          b.sum(dy, getAxes(rankOf(dy), 1))};
}

static Results importConvTransposeGradient(Node &n) {
  Array dy = n.inputOfRankAtLeast(0, 3);
  Results results =
      differentiate(n, "ConvTranspose", dy, {n.floats(1), n.floats(2)});
  results.push_back(n.b.sum(dy, getAxes(rankOf(dy), 1)));
  return results;
}

/// Zeros like a pool's input, whose image only the file's `value_info` shows.
static Array getPoolInput(Node &n, Array dy) {
  Shape shape = n.getDeclaredShape(0);
  if (std::ssize(shape) != rankOf(dy) ||
      llvm::any_of(llvm::drop_begin(shape, 2),
                   [](Extent size) { return isProvablyLess(size, 0); }))
    unsupported("the file does not give the size of the pool's image");
  llvm::copy(shapeOf(dy).take_front(2), shape.begin());
  return zerosLike(dy, shape);
}

static Results importAveragePoolGradient(Node &n) {
  Array dy = n.inputOfRankAtLeast(0, 3);
  return differentiate(n, "AveragePool", dy, getPoolInput(n, dy));
}

/// Input 1 holds the position of each window's largest element in the whole of
/// the pool's input.
static Array importMaxPoolGradient(Node &n) {
  GraphBuilder &b = n.b;
  Array dy = n.inputOfRankAtLeast(0, 3), x = getPoolInput(n, dy);
  dy = n.conform(dy, shapeOf(n.importAs("MaxPool", x)[0]), "the gradient");
  Axes order = getAxes(rankOf(x));
  if (n.getFlag("storage_order"))
    std::reverse(order.begin() + 2, order.end());
  Array flat = scatterGradient(n, dy, typeOf(x).getNumElements(), n.indices(1),
                               0, Bounds::Check);
  return b.transpose(b.reshape(flat, select(shapeOf(x), order)), order);
}

/// The inputs are dY, X, and the region and the scales if Resize had them.
static Results importResizeGradient(Node &n) {
  Array dy = n.floats(0);
  Results settings = n.values(2);
  settings.resize(3);
  if (!n.has(3) || typeOf(n.input(3)).getNumElements() == 0) {
    if (n.has("keep_aspect_ratio_policy") &&
        n.getString("keep_aspect_ratio_policy") != "stretch")
      unsupported("it is not told the sizes whose ratio was kept");
    Axes axes = normalizeAxes(n.getInts("axes"), rankOf(dy));
    settings.back() = n.b.extents(
        select(shapeOf(dy), axes.empty() ? getAxes(rankOf(dy)) : axes));
  }
  return differentiate(n, "Resize", dy, n.floats(1), settings);
}

void onnx_import::addGradientRules(RuleTable &table) {
  table.add("com.microsoft.ReluGrad", pointwise<reluGradient>);
  table.add("com.microsoft.SigmoidGrad", pointwise<sigmoidGradient>);
  table.add("com.microsoft.TanhGrad", pointwise<tanhGradient>);
  table.add("com.microsoft.GeluGrad", pointwise<geluGradient<false>>);
  table.add("com.microsoft.BiasGeluGrad_dX", pointwise<geluGradient<false>>);
  table.add("com.microsoft.FastGeluGrad", pointwise<geluGradient<true>>);
  table.add("com.microsoft.BiasFastGeluGrad_dX", pointwise<geluGradient<true>>);
  table.add("com.microsoft.LeakyReluGrad", importLeakyReluGradient);
  table.add("com.microsoft.QuickGeluGrad", importQuickGeluGradient);
  table.add("com.microsoft.DivGrad", [](Node &n) {
    return differentiate(n, "Div", n.floats(0), {n.floats(1), n.floats(2)});
  });
  table.add("com.microsoft.SoftmaxGrad", softmaxGradient<false, false>);
  table.add("com.microsoft.SoftmaxGrad_13", softmaxGradient<false, true>);
  table.add("com.microsoft.LogSoftmaxGrad", softmaxGradient<true, false>);
  table.add("com.microsoft.LogSoftmaxGrad_13", softmaxGradient<true, true>);
  table.add("com.microsoft.DropoutGrad", importDropoutGradient);
  table.add("com.microsoft.SoftmaxDropoutGrad", importSoftmaxDropoutGradient);

  table.add("com.microsoft.LayerNormalizationGrad", normGradient<true>);
  table.add("com.microsoft.InvertibleLayerNormalizationGrad",
            normGradient<true, true>);
  table.add("com.microsoft.BatchNormalizationGrad", importBatchNormGradient);
  table.add("com.microsoft.SimplifiedLayerNormalizationGrad",
            normGradient<false>);
  table.add("com.microsoft.SoftmaxCrossEntropyLossGrad",
            importCrossEntropyGradient);
  table.add("com.microsoft.SoftmaxCrossEntropyLossInternalGrad",
            importCrossEntropyGradient);

  table.add("com.microsoft.SliceGrad", importSliceGradient);
  table.add("com.microsoft.GatherGrad", [](Node &n) {
    return scatterGradient(n, n.floats(2), n.getExtents(0), n.indices(1),
                           n.getInt("axis", 0), Bounds::Check);
  });
  table.add("com.microsoft.GatherElementsGrad", importGatherElementsGradient);
  table.add("com.microsoft.GatherNDGrad", importGatherNDGradient);
  table.add("com.microsoft.BroadcastGradientArgs", importBroadcastAxes).flat();
  table.add("org.pytorch.aten.ATen", importATen)
      .note("`embedding` and `embedding_backward`");

  table.add("com.microsoft.ConvGrad", importConvGradient);
  table.add("com.microsoft.ConvTransposeGrad", importConvTransposeGradient);
  table.add("com.microsoft.ResizeGrad", importResizeGradient);
  StringRef declared = "Needs the size of the image in `value_info`";
  table.add("AveragePoolGrad", importAveragePoolGradient).note(declared);
  table.add("MaxPoolGrad", importMaxPoolGradient).note(declared);
}
