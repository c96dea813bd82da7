// A batch norm and its gradient, without a pass that only normalizes. One node
// finds the statistics, and later ones apply them to the input again.

#include "Exporter.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;
using namespace headwater::graph;

bool exporter::isBatchNormalized(Value value) {
  auto op = value.getDefiningOp<NormalizeOp>();
  return op && value == op.getResult() && op.getCenter() &&
         rankOf(value) >= 2 &&
         op.getAxes() == AxesRef(getAxes(rankOf(value), 1));
}

bool exporter::isBatchNorm(const Emitter &e, NormalizeOp op) {
  return isBatchNormalized(op.getResult()) &&
         isNeverZero(product(shapeOf(op.getInput()))) &&
         e.supports("BatchNormalization", dtypeOf(op.getInput()));
}

static Wire fillChannels(Exporter &e, NormalizeOp op, double value) {
  return e.expand(e.scalar(value, dtypeOf(op.getInput())),
                  shapeOf(op.getInput())[1]);
}

/// The result, and the batch's mean and variance.
static SmallVector<Wire, 2> measure(Exporter &e, NormalizeOp op,
                                    const Wire &scale, const Wire &shift) {
  // The node must have running statistics, which onnxruntime overwrites. With
  // no momentum, any two finite vectors do that are not constants.
  Wire x = e.get(op.getInput());
  Shape first(x.shape.size(), 1);
  first[1] = x.shape[1];
  Wire row =
      e.store(e.slice(x, Shape(first.size(), 0), first).reshape(first[1]));
  Wire statistic{.shape = row.shape};
  return e.addWithOutputs(
      "BatchNormalization",
      {x, scale, shift, e.map("Tanh", row), e.map("Sigmoid", row)},
      {Wire{.shape = x.shape}, statistic, statistic},
      {Setting::real("epsilon", op.getEpsilon()),
       Setting::real("momentum", 0),
       {"training_mode", 1}});
}

static Wire invertDeviation(Exporter &e, NormalizeOp op, const Wire &variance) {
  Wire epsilon = e.scalar(op.getEpsilon(), variance.dtype);
  return e.map("Reciprocal", e.map("Sqrt", e.map("Add", {variance, epsilon})));
}

SmallVector<Wire, 2> exporter::emitBatchNorm(Exporter &e, NormalizeOp op) {
  SmallVector<Wire, 2> results =
      measure(e, op, fillChannels(e, op, 1), fillChannels(e, op, 0));
  return {results[0], invertDeviation(e, op, results[2])};
}

Wire exporter::fuseBatchNorm(Exporter &e, NormalizeOp op, const Wire &scale,
                             const Wire &shift) {
  Wire x = e.get(op.getInput());
  auto &[mean, variance] = e.getMoments(op);
  auto apply = [&](const Wire &factor, const Wire &addend) {
    return e.add("BatchNormalization", {x, factor, addend, mean, variance},
                 x.shape, Setting::real("epsilon", op.getEpsilon()));
  };
  if (mean)
    return apply(scale, shift);

  SmallVector<Wire, 2> results = measure(e, op, scale, shift);
  mean = results[1];
  variance = results[2];
  e.set(op.getResult(), apply(fillChannels(e, op, 1), fillChannels(e, op, 0)));
  e.set(op.getInverse(), invertDeviation(e, op, variance));
  return results[0];
}

/// sum(g * normalize(x))  ->  (sum(g * x) - sum(g) * mean) * inverse
Wire exporter::fuseNormalizedSum(Exporter &e, ReduceOp op) {
  auto terms = op.getInput().getDefiningOp<MulOp>();
  if (op.getKind() != Reduction::Sum || !terms || !terms->hasOneUse() ||
      getByteWidth(dtypeOf(op)) < 4)
    return {};
  for (unsigned side : {0, 1}) {
    Value normal = terms->getOperand(side);
    auto norm = normal.getDefiningOp<NormalizeOp>();
    if (!isBatchNormalized(normal) || norm.getAxes() != op.getAxes() ||
        !e.getMoments(norm).mean)
      continue;
    Wire g = e.get(terms->getOperand(1 - side));
    Wire raw = emitSumOfProducts(e, g, e.get(norm.getInput()), op.getAxes(),
                                 /*keepAxes=*/false);
    Wire sum = e.reduce("ReduceSum", g, op.getAxes(), /*keepAxes=*/false);
    Wire offset = e.map("Mul", {sum, e.getMoments(norm).mean});
    return e.map("Mul",
                 {e.map("Sub", {raw, offset}), e.get(norm.getInverse())});
  }
  return {};
}
