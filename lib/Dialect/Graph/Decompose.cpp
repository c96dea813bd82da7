// What the composites mean that work on one element or one row at a time.

#include "headwater/Dialect/Graph/Decompose.h"
#include "Decompositions.h"

#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;
using namespace headwater::graph;
using headwater::graph::detail::expand;
using headwater::graph::detail::Results;

Array headwater::graph::detail::widen(GraphBuilder &b, Value value) {
  bool isHalf = elementTypeOf(value).getIntOrFloatBitWidth() < 32;
  return isHalf ? b.cast(value, b.getF32Type()) : b(value);
}

Results headwater::graph::detail::expand(GraphBuilder &b, GeluOp op) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  Array x = widen(b, op.getInput());
  Array curve =
      op.getApproximate()
          ? tanh(x * (square(x) * 0.044715 + 1) * (sqrt2 * inv_sqrtpi))
          : erf(x * (1 / sqrt2));
  Array half = x * 0.5;
  return {b.cast(half * (curve + 1), elementTypeOf(op))};
}

Results headwater::graph::detail::expand(GraphBuilder &b, GeluSlopeOp op) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  Array x = widen(b, op.getInput()), squared = square(x);
  if (!op.getApproximate()) {
    Array density = exp(squared * -0.5) * (inv_sqrtpi / sqrt2);
    Array probability = (erf(x * (1 / sqrt2)) + 1) * 0.5;
    return {b.cast(x * density + probability, elementTypeOf(op))};
  }
  // gelu(x) = x * sigmoid(u), where u = linear * x + cubic * x^3.
  constexpr double linear = 2 * sqrt2 * inv_sqrtpi, cubic = linear * 0.044715;
  Array s = sigmoid((squared * cubic + linear) * x);
  Array rise = (squared * (3 * cubic) + linear) * x;
  return {b.cast((1 - s) * s * rise + s, elementTypeOf(op))};
}

Results headwater::graph::detail::expand(GraphBuilder &b, DropoutOp op) {
  double scale = op.getRatio() < 1 ? 1 / (1 - op.getRatio()) : 0;
  Array kept = b.cast(widen(b, op.getInput()) * scale, elementTypeOf(op));
  return {where(b(op.getKeep()), kept, 0)};
}

Results headwater::graph::detail::expand(GraphBuilder &b, SoftmaxOp op) {
  int64_t axis = op.getAxis();
  auto spread = [&](Value row) { return b.unreduce(row, shapeOf(op), axis); };
  // The largest element goes first: beside finfo.min, the logarithm of the sum
  // would be rounded away.
  Array x = widen(b, op.getInput());
  Array shifted = x - spread(b.reduce(Reduction::Max, x, axis));
  Array powers = exp(shifted);
  Array total = b.sum(powers, axis);
  Array result =
      op.getLog() ? shifted - spread(log(total)) : powers / spread(total);
  return {b.cast(result, elementTypeOf(op))};
}

Results headwater::graph::detail::expand(GraphBuilder &b, NormalizeOp op) {
  ArrayType type = op.getResult().getType();
  ArrayRef<int64_t> axes = op.getAxes();
  Array x = widen(b, op.getInput());
  if (op.getCenter())
    x = x - b.unreduce(b.mean(x, axes), type.getShape(), axes);
  Array inverse = 1 / sqrt(b.mean(square(x), axes) + op.getEpsilon());
  Array result = x * b.unreduce(inverse, type.getShape(), axes);
  return {b.cast(result, type.getElementType()),
          b.cast(inverse, type.getElementType())};
}

Results headwater::graph::detail::expand(GraphBuilder &b, CrossEntropyOp op) {
  Value logits = op.getLogits();
  Array labels = b(op.getLabels());
  int64_t axis = rankOf(labels);

  // A negative index would count from the end, so it is sent past the end.
  Array pastEnd = b.splatExtent(shapeOf(logits)[axis], typeOf(labels));
  Array index = where(less(labels, 0), pastEnd, labels);
  Array ignored;
  if (std::optional<int64_t> ignoreIndex = op.getIgnoreIndex()) {
    ignored = equal(labels, b.splatExtent(*ignoreIndex, typeOf(labels)));
    index = where(ignored, 0, index);
  }
  Axes inputAxes = getAxes(axis);
  inputAxes.push_back(-1);
  Array picked = widen(b, b.gather(logits, index, inputAxes, getAxes(axis)));
  Array loss = b.reduce(Reduction::LogSumExp, widen(b, logits), axis) - picked;
  return {b.cast(ignored ? where(ignored, 0, loss) : loss, elementTypeOf(op))};
}

Results headwater::graph::detail::expand(GraphBuilder &, LiveIndexOp op) {
  return {op.getIndex()};
}

SmallVector<Value> headwater::graph::decompose(GraphBuilder &b, Operation *op) {
  return llvm::TypeSwitch<Operation *, Results>(op)
      .Case<GeluOp, GeluSlopeOp, DropoutOp, SoftmaxOp, NormalizeOp,
            CrossEntropyOp, LiveIndexOp, AttentionOp, AttentionGradOp, ConvOp,
            ConvTransposeOp, ConvKernelOp>(
          [&](auto known) { return expand(b, known); });
}
