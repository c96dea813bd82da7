// The norms, each as a `graph.normalize` with a scale and a shift after it.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static constexpr double kDefaultEpsilon = 1e-5;

/// The input in the type that `stash_type` asks for, unless that is narrower.
static Array stash(Node &n, Array x) {
  Type type = n.getType("stash_type", n.b.getF32Type());
  if (!isa<FloatType>(type))
    reject("`stash_type` is {0}, but must be a float", type);
  return type.getIntOrFloatBitWidth() > elementTypeOf(x).getIntOrFloatBitWidth()
             ? n.b.cast(x, type)
             : x;
}

Results onnx_import::normalizeLayer(Node &n, Array x, int64_t axis,
                                    double epsilon, bool center,
                                    int64_t scaleIndex, int64_t shiftIndex) {
  GraphBuilder &b = n.b;
  Axes axes = getRange(axis, rankOf(x));
  Array wide = stash(n, x), scale = n.floats(scaleIndex);
  NormalizeOp norm = b.normalize(wide, axes, epsilon, center);
  Array y =
      castLike(b(norm.getResult()), scale) * n.broadcastTo(scale, shapeOf(x));
  if (n.has(shiftIndex))
    y = y + n.broadcastTo(n.floats(shiftIndex), shapeOf(x));
  auto statistic = [&](Value value) {
    return b.reshape(b.cast(value, n.getType("stash_type", b.getF32Type())),
                     getKeptShape(shapeOf(x), axes));
  };
  if (n.getNumOutputs() == 1)
    return {y};
  return {y, statistic(b.mean(wide, axes)), statistic(norm.getInverse())};
}

static Results importLayerNorm(Node &n, bool center) {
  Array x = n.floats(0);
  Results results =
      normalizeLayer(n, x, n.getAxis(rankOf(x), -1),
                     n.getFloat("epsilon", kDefaultEpsilon), center, 1, 2);
  if (!center && results.size() > 1)
    results.erase(results.begin() + 1);
  return results;
}

static Array normalize(Node &n, Array x, AxesRef axes) {
  NormalizeOp norm =
      n.b.normalize(stash(n, x), axes, n.getFloat("epsilon", kDefaultEpsilon),
                    /*center=*/true);
  return castLike(n.b(norm.getResult()), x);
}

static Array scaleChannels(Node &n, Array x) {
  return x * alongAxis(n, n.floats(1), x, 1) + alongAxis(n, n.floats(2), x, 1);
}

static Array getChannels(Node &n) {
  n.floats(0);
  return n.inputOfRankAtLeast(0, 2);
}

static Array importInstanceNorm(Node &n) {
  Array x = getChannels(n);
  return scaleChannels(n, normalize(n, x, getRange(2, rankOf(x))));
}

Array onnx_import::normalizeGroups(Node &n, Array x, int64_t groups,
                                   bool scalesGroups) {
  if (groups < 1)
    reject("it has {0} groups", groups);
  Shape shape(shapeOf(x));
  shape[1] = floorDiv(shape[1], groups);
  shape.insert(shape.begin() + 1, groups);
  Array y = normalize(n, n.reshape(x, shape), getRange(2, std::ssize(shape)));
  if (scalesGroups)
    return n.b.reshape(scaleChannels(n, y), shapeOf(x));
  return scaleChannels(n, n.b.reshape(y, shapeOf(x)));
}

static Array importGroupNorm(Node &n) {
  Array x = getChannels(n);
  // Before opset 21, the scale and the shift are those of a whole group.
  return normalizeGroups(n, x, n.getInt("num_groups"),
                         n.opset < 21 &&
                             shapeOf(n.input(1)) != shapeOf(x).slice(1, 1));
}

/// Whether a statistic is a reduction's, rather than stored.
static bool isComputed(Value statistic) {
  return lookThrough<ReshapeOp, CastOp, DivOp, MulOp>(statistic)
      .getDefiningOp<ReduceOp>();
}

Results onnx_import::normalizeBatch(Node &n, bool isTraining) {
  GraphBuilder &b = n.b;
  n.markBuffer(3);
  n.markBuffer(4);
  if (!n.getFlag("spatial", true))
    unsupported("its statistics are not per channel");
  Array input = n.floats(0);
  Array x = rankOf(input) == 1 ? insertAxis(input, 1) : getChannels(n);
  auto getVector = [&](int64_t index) {
    return n.conform(n.floats(index), shapeOf(x)[1], "a statistic or a scale");
  };
  Array oldMean = getVector(3), oldVariance = getVector(4);

  if (n.isEvaluating() || !isTraining) {
    Array deviation = sqrt(castLike(oldVariance, widen(x)) +
                           n.getFloat("epsilon", kDefaultEpsilon));
    Array scale = castLike(getVector(1), deviation) / deviation;
    if (!isTraining)
      n.keepWhole();
    if (!isComputed(oldMean))
      n.note("is in inference mode, so its statistics stay as they are");
    // TensorFlow spells a layer norm so, with a channel for each row.
    else if (rankOf(x) == 4 && shapeOf(x)[0] == 1 && shapeOf(x)[3] == 1)
      for (int64_t index : {1, 2})
        n.markFiller(index);
    Array y = b.reshape((x - alongAxis(n, oldMean, x, 1)) *
                                alongAxis(n, scale, x, 1) +
                            alongAxis(n, getVector(2), x, 1),
                        shapeOf(input));
    if (!n.isEvaluating())
      return {y};
    return {y, oldMean, oldVariance, oldMean, oldVariance};
  }
  Axes axes = getAxes(rankOf(x), 1);
  Array wide = widen(x), mean = b.mean(wide, axes);
  Array variance = b.mean(square(wide - alongAxis(n, mean, wide, 1)), axes);
  double momentum = n.getFloat("momentum", 0.9);
  auto blend = [&](Array old, Array fresh) {
    return old * momentum + castLike(fresh, old) * (1 - momentum);
  };
  // The outputs follow ONNX, whose variance is biased, and training PyTorch.
  Array count = spread(product(select(shapeOf(x), axes)), variance);
  n.markUpdate(3, blend(oldMean, mean));
  n.markUpdate(4, blend(oldVariance, variance * count / max(count - 1, 1)));
  return {b.reshape(scaleChannels(n, normalize(n, x, axes)), shapeOf(input)),
          blend(oldMean, mean), blend(oldVariance, variance),
          castLike(mean, oldMean), castLike(variance, oldMean)};
}

static Results importBatchNorm(Node &n) {
  return normalizeBatch(n,
                        n.opset < 14 ? n.wants(1) : n.getFlag("training_mode"));
}

static Array importMeanVarianceNorm(Node &n) {
  double epsilon = n.getFloat("epsilon", 1e-9);
  Array x = n.floats(0), wide = widen(x);
  Axes axes = normalizeAxes(n.has("axes") ? n.getInts("axes") : Axes{0, 2, 3},
                            rankOf(x));
  if (axes.empty())
    axes = getAxes(rankOf(x));
  auto mean = [&](Array y) {
    return n.b.unreduce(n.b.mean(y, axes), shapeOf(x), axes);
  };
  Array centered = wide - mean(wide);
  return castLike(centered / (sqrt(mean(square(centered))) + epsilon), x);
}

static Array importLpNorm(Node &n) {
  Array x = n.floats(0), wide = widen(x);
  int64_t axis = n.getAxis(rankOf(x), -1), p = n.getInt("p", 2);
  if (p != 1 && p != 2)
    reject("`p` is {0}, but must be 1 or 2", p);
  Array total = n.b.sum(p == 1 ? abs(wide) : square(wide), axis);
  total = where(equal(total, 0), 1, total);
  return castLike(
      wide / n.b.unreduce(p == 1 ? total : sqrt(total), shapeOf(x), axis), x);
}

static Array importLocalResponseNorm(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = widen(getChannels(n));
  int64_t size = n.getInt("size");
  if (size < 1)
    reject("`size` is {0}", size);
  Shape window = {shapeOf(x)[1], size};
  Array channel =
      b.iota(window, 0) + b.iota(window, 1) - b.extent((size - 1) / 2);
  Array total = b.sum(b.take(square(x), channel, 1, Bounds::Skip), 2);
  Array base = total * (n.getFloat("alpha", 1e-4) / static_cast<double>(size)) +
               n.getFloat("bias", 1);
  return castLike(x * pow(base, -n.getFloat("beta", 0.75)), n.input(0));
}

void onnx_import::addNormalizationRules(RuleTable &table) {
  table.add("LayerNormalization",
            [](Node &n) { return importLayerNorm(n, /*center=*/true); });
  for (StringRef name : {"RMSNormalization", "SimplifiedLayerNormalization"})
    table.add(name,
              [](Node &n) { return importLayerNorm(n, /*center=*/false); });
  table.add("InstanceNormalization", importInstanceNorm);
  table.add("GroupNormalization", importGroupNorm);
  table.add("BatchNormalization", importBatchNorm)
      .note("The running statistics are buffers");
  table.add("MeanVarianceNormalization", importMeanVarianceNorm);
  table.add("LpNormalization", importLpNorm);
  table.add("LRN", importLocalResponseNorm);
}
