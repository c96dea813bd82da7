// The ops that ONNX Runtime puts into a forward pass which it trains.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static Results importConcatTraining(Node &n) {
  SmallVector<Array> parts = n.inputs();
  Shape sizes;
  for (Array part : parts)
    sizes.push_back(shapeOf(part)[n.getAxis(rankOf(part))]);
  return {concatenate(n, parts, n.getInt("axis")), n.b.extents(sizes)};
}

/// Hands the outputs to PyTorch, and takes their gradients back.
static Results importYield(Node &n) {
  SmallVector<Type> types;
  Axes skipped = n.getInts("non_differentiable_outputs");
  for (int64_t index : getAxes(n.getNumInputs(), skipped))
    types.push_back(n.value(index).getType());
  return n.leaveOpaque("it hands control to PyTorch", types);
}

/// A BatchNormalization that also gives the batch's mean and inverse deviation.
static Results importBatchNormInternal(Node &n) {
  if (!n.getFlag("training_mode", true))
    unsupported("it is not in training mode");
  Results results = normalizeBatch(n, /*isTraining=*/true);
  results[4] = 1 / sqrt(n.b(results[4]) + n.getFloat("epsilon", 1e-5));
  return results;
}

static double getScale(Node &n, int64_t index) {
  return n.getFloat("scale_" + std::to_string(index));
}

static Array importScaledSum(Node &n) {
  Array sum = n.floats(0) * getScale(n, 0);
  for (int64_t index : {1, 2})
    if (n.has(index))
      sum = sum + n.conform(n.floats(index), shapeOf(sum), "a term") *
                      getScale(n, index);
  return sum;
}

static Results importBatchScale(Node &n) {
  Results results;
  for (int64_t index : llvm::seq(n.getNumOutputs()))
    results.push_back(n.wants(index) ? n.floats(0) * getScale(n, index)
                                     : Array());
  return results;
}

/// Gives the tokens at some positions among the first two axes, and those axes.
static Results importUnpad(Node &n) {
  Array x = n.inputOfRankAtLeast(0, 2);
  Shape flat(shapeOf(x).drop_front());
  flat[0] *= shapeOf(x)[0];
  return {n.b.take(n.b.reshape(x, flat), n.indices(1), 0),
          n.b.extents(shapeOf(x).take_front(2))};
}

static Array importRepad(Node &n) {
  GraphBuilder &b = n.b;
  Array tokens = n.inputOfRankAtLeast(0, 1);
  Shape shape = n.getExtents(2), flat(shapeOf(tokens));
  flat[0] = product(shape);
  llvm::append_range(shape, shapeOf(tokens).drop_front());
  Axes inputAxes = getAxes(rankOf(tokens));
  inputAxes[0] = -1;
  Array index = n.conform(n.indices(1), shapeOf(tokens)[0], "the positions");
  return b.reshape(b.scatter(b.splat(0, typeOf(tokens).withShape(flat)), tokens,
                             index, inputAxes, {0}, Combiner::Add),
                   shape);
}

void onnx_import::addTrainingRules(RuleTable &table) {
  table.add("com.microsoft.BatchNormInternal", importBatchNormInternal);
  table.add("com.microsoft.ReduceSumTraining",
            [](Node &n) { return n.importAs("ReduceSum", n.values()); });
  table.add("com.microsoft.ShrunkenGather",
            [](Node &n) { return n.importAs("Gather", n.values()); });
  table.add("com.microsoft.ScaledSum", importScaledSum);
  table.add("com.microsoft.BatchScale", importBatchScale);
  table.add("com.microsoft.FlattenAndUnpad", importUnpad);
  table.add("com.microsoft.PadAndUnflatten", importRepad);
  table.add("com.microsoft.ConcatTraining", importConcatTraining);
  table.add("com.microsoft.SplitTraining", [](Node &n) {
    Array x = n.input(0);
    return split(n, x, n.getAxis(rankOf(x), 0), n.getExtents(1));
  });
  table.add("com.microsoft.YieldOp", importYield)
      .flat()
      .note("Stays opaque, with known shapes");
  table
      .add("headwater.Detach",
           [](Node &n) {
             return n.leaveOpaque("it is for the backward pass alone",
                                  n.input(0).getType());
           })
      .flat()
      .note("Its input, without a gradient; only where gradients are built");
}
