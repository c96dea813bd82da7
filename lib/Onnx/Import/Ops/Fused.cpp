// The forward ops that ONNX Runtime's optimizers fuse standard ones into, and
// those that it had before ONNX did.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static constexpr double kDefaultEpsilon = 1e-12;

/// `x` plus the input `index`, if that is there.
static Array addInput(Node &n, Array x, int64_t index) {
  return n.has(index) ? x + n.broadcastTo(n.floats(index), shapeOf(x)) : x;
}

static Array importBiasSplitGelu(Node &n) {
  Array x = addInput(n, n.input(0, 3), 1);
  Results halves = split(n, x, 2, Shape(2, floorDiv(shapeOf(x)[2], 2)));
  return n.b(halves[0]) * gelu(n.b(halves[1]), /*approximate=*/false);
}

static Results importBiasDropout(Node &n) {
  Results results = dropOut(n, addInput(n, n.floats(0), 1), 3);
  results[0] = addInput(n, n.b(results[0]), 2);
  return results;
}

static Results importSkipNorm(Node &n, bool center) {
  Array sum =
      addInput(n, addInput(n, n.inputOfRankAtLeast(0, 1), 1), center ? 4 : 3);
  Results results = normalizeLayer(n, sum, rankOf(sum) - 1,
                                   n.getFloat("epsilon", kDefaultEpsilon),
                                   center, 2, center ? 3 : -1);
  results.push_back(sum);
  return results;
}

static Results importEmbedNorm(Node &n) {
  GraphBuilder &b = n.b;
  Array tokens = b.cast(n.input(0, 2), b.getI64Type());
  auto embed = [&](int64_t table, Array index) {
    return b.take(n.input(table, 2), n.broadcastTo(index, shapeOf(tokens)), 0);
  };
  Array sum = embed(2, tokens) +
              embed(3, n.has(8) ? n.indices(8) : b.iota(shapeOf(tokens)[1]));
  if (n.has(1))
    sum = sum + embed(4, n.indices(1));
  Array mask = n.has(7) ? n.broadcastTo(n.indices(7), shapeOf(tokens))
                        : b.splatLike(0, tokens);
  return {normalizeLayer(n, sum, 2, n.getFloat("epsilon", kDefaultEpsilon),
                         /*center=*/true, 5, 6)[0],
          b.cast(b.sum(mask, 1), b.getI32Type()), sum};
}

static Array importFusedMatMul(Node &n) {
  auto getOperand = [&](int64_t index, StringRef side) {
    Array x = n.input(index);
    int64_t last = rankOf(x) - 1;
    if (last > 1 && n.getFlag(("transBatch" + side).str()))
      x = moveAxis(x, 0, last - 1);
    return last > 0 && n.getFlag(("trans" + side).str())
               ? moveAxis(x, last, last - 1)
               : x;
  };
  Array lhs = getOperand(0, "A"),
        y = multiplyMatrices(n, lhs, getOperand(1, "B"));
  return n.getFloat("alpha", 1) == 1 ? y : y * n.getFloat("alpha");
}

/// The node's `activation`, if any, whose first parameters are `given`.
static Array activate(Node &n, Array x, ArrayRef<double> given) {
  StringRef name = n.has("activation") ? n.getString("activation") : "";
  if (name.empty())
    return x;
  std::optional<Activation> activation = Activation::find(name);
  if (!activation)
    unsupported("its activation is {0}", name);
  for (auto [parameter, value] : llvm::zip(activation->parameters, given))
    parameter = value;
  return (*activation)(x);
}

static Array importFusedConv(Node &n) {
  Array y = n.b(n.importAs("Conv", n.values())[0]);
  return activate(n, addInput(n, y, 3), n.getFloats("activation_params"));
}

static Array importFusedGemm(Node &n) {
  SmallVector<double> parameters;
  for (StringRef name :
       {"activation_alpha", "activation_beta", "activation_gamma"})
    if (n.has(name))
      parameters.push_back(n.getFloat(name));
  return activate(n, n.b(n.importAs("Gemm", n.values())[0]), parameters);
}

static Array importGemmFastGelu(Node &n) {
  Array y = multiplyMatrices(n, n.floats(0), n.floats(1));
  return gelu(addInput(n, y, 2), /*approximate=*/true);
}

/// The softmax covers all the axes from `axis` on. The bias has fewer rows,
/// each of which serves neighbouring ones, or else recurs in turn.
static Array importBiasSoftmax(Node &n) {
  Array x = n.floats(0), bias = n.floats(1);
  Extent width = product(shapeOf(x).drop_front(n.getAxis(rankOf(x), 1)));
  Extent biases = floorDiv(typeOf(bias).getNumElements(), max(width, 1));
  Shape rows = {floorDiv(typeOf(x).getNumElements(), max(biases * width, 1)),
                biases, width};
  bool isInner = n.getInt("is_inner_broadcast") != 0;
  if (isInner)
    std::swap(rows[0], rows[1]);
  Array sum = n.reshape(x, rows);
  bias = n.reshape(bias, {biases, width});
  sum = sum + n.b.unreduce(bias, shapeOf(sum), isInner);
  return n.b.reshape(softmax(sum, 2), shapeOf(x));
}

static Results importBiasSoftmaxDropout(Node &n) {
  Array y = importBiasSoftmax(n);
  Results results = n.importAs("Dropout", {y, n.has(2) ? n.value(2) : Value(),
                                           n.b.scalar(1, n.b.getI1Type())});
  results.push_back(y);
  return results;
}

static Array importChannelsLastConv(Node &n) {
  n.keepWhole();
  Results inputs = n.values();
  for (int64_t index : {0, 1}) {
    Array x = n.inputOfRankAtLeast(index, 3);
    inputs[index] = moveAxis(x, rankOf(x) - 1, 1);
  }
  Array y = n.b(n.importAs("Conv", inputs)[0]);
  return moveAxis(y, 1, rankOf(y) - 1);
}

/// Adds the optional skip and bias. Gives the norm of that sum, and the sum.
static Results importSkipGroupNorm(Node &n) {
  n.keepWhole();
  Array x = n.input(0, 4);
  int64_t channels = n.getFlag("channels_last", true) ? 3 : 1;
  if (n.has(3)) {
    Array skip = n.floats(3);
    if (rankOf(skip) == 2)
      skip = moveAxis(insertAxis(insertAxis(skip, 1), 1), 3, channels);
    x = x + n.broadcastTo(skip, shapeOf(x));
  }
  if (n.has(4))
    x = x + alongAxis(n, n.floats(4), x, channels);
  Array y = normalizeGroups(n, moveAxis(x, channels, 1), n.getInt("groups"));
  if (n.getInt("activation") != 0)
    y = y * sigmoid(y);
  return {moveAxis(y, 1, channels), x};
}

/// Each run of elements that is as long as the scale has a norm of its own.
static Array importGatedNorm(Node &n) {
  n.keepWhole();
  Array x = n.inputOfRankAtLeast(0, 1);
  Shape runs(shapeOf(x));
  runs.push_back(shapeOf(n.input(1, 1))[0]);
  runs.end()[-2] = floorDiv(runs.end()[-2], max(runs.back(), 1));
  Array normal = n.b(normalizeLayer(n, n.reshape(x, runs), rankOf(x),
                                    n.getFloat("epsilon", 1e-5),
                                    /*center=*/false, 1, -1)[0]);
  Array gate = widen(n.conform(n.floats(2), shapeOf(x), "the gate"));
  bool isSigmoid =
      n.getChoice("activation", {"silu", "swish", "sigmoid"}) == "sigmoid";
  Array y = widen(n.reshape(normal, shapeOf(gate))) * sigmoid(gate);
  return castLike(isSigmoid ? y : y * gate, x);
}

/// A rule for an op that is the standard one of its name.
static Results importAsStandard(Node &n) {
  n.keepWhole();
  return n.importAs(n.getOpType(), n.values());
}

static Array importScale(Node &n) {
  Array x = n.floats(0), scale = castLike(n.scalar(1), x);
  return n.getFlag("scale_down") ? x / scale : x * scale;
}

void onnx_import::addFusedRules(RuleTable &table) {
  table.add("com.microsoft.Gelu",
            [](Node &n) { return gelu(n.floats(0), /*approximate=*/false); });
  table.add("com.microsoft.BiasGelu", [](Node &n) {
    return gelu(addInput(n, n.floats(0), 1), /*approximate=*/false);
  });
  table.add("com.microsoft.FastGelu", [](Node &n) {
    return gelu(addInput(n, n.floats(0), 1), /*approximate=*/true);
  });
  table.add("com.microsoft.GemmFastGelu", importGemmFastGelu);
  table.add("com.microsoft.QuickGelu", [](Node &n) {
    Array x = n.floats(0);
    return x * sigmoid(x * n.getFloat("alpha", 1.702));
  });
  table.add("com.microsoft.BiasSplitGelu", importBiasSplitGelu);
  table.add("com.microsoft.BiasAdd", [](Node &n) {
    return addInput(n, addInput(n, n.floats(0), 1), 2);
  });
  table.add("com.microsoft.BiasDropout", importBiasDropout).mayIgnore({"seed"});
  table.add("com.microsoft.BiasSoftmax", importBiasSoftmax);
  table.add("com.microsoft.BiasSoftmaxDropout", importBiasSoftmaxDropout)
      .mayIgnore({"seed"});
  table.add("com.microsoft.SkipLayerNormalization",
            [](Node &n) { return importSkipNorm(n, /*center=*/true); });
  table.add("com.microsoft.SkipSimplifiedLayerNormalization",
            [](Node &n) { return importSkipNorm(n, /*center=*/false); });
  table.add("com.microsoft.EmbedLayerNormalization", importEmbedNorm)
      .mayIgnore({"mask_index_type"});
  table.add("com.microsoft.GroupNorm", importSkipGroupNorm);
  table.add("com.microsoft.SkipGroupNorm", importSkipGroupNorm);
  table.add("com.microsoft.GatedRMSNorm", importGatedNorm);
  for (StringRef name :
       {"com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul"})
    table.add(name, importFusedMatMul)
        .mayIgnore({"transA", "transB", "transBatchA", "transBatchB"});
  table.add("com.microsoft.FusedConv", importFusedConv)
      .mayIgnore({"kernel_shape"});
  table.add("com.microsoft.NhwcConv", importChannelsLastConv)
      .mayIgnore({"kernel_shape"});
  table.add("com.microsoft.FusedGemm", importFusedGemm).mayIgnore({"beta"});
  table.add("com.microsoft.Scale", importScale);
  for (StringRef name : {"com.microsoft.GatherND", "com.microsoft.GridSample",
                         "com.microsoft.Trilu"})
    table.add(name, importAsStandard);
}
