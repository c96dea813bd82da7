// Writes a composite as its node. Where the opset has none, it is spelled out
// as PyTorch's exporter does it, since runtimes look for that pattern.

#include "Exporter.h"

#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;
using namespace headwater::graph;

static Wire widen(Emitter &e, const Wire &x) {
  return getByteWidth(x.dtype) < 4 ? e.cast(x, DType::F32) : x;
}

static Wire emit(Exporter &e, GeluOp op) {
  Wire input = e.getCompact(op.getInput());
  if (e.supports("Gelu", input.dtype))
    return e.map("Gelu", input,
                 {{"approximate", op.getApproximate() ? "tanh" : "none"}});
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  Wire x = widen(e, input), curve;
  auto apply = [&](StringRef opType, const Wire &lhs, double rhs) {
    return e.map(opType, {lhs, e.scalar(rhs, x.dtype)});
  };
  if (op.getApproximate()) {
    Wire cubic = e.map("Add", {x, apply("Mul", apply("Pow", x, 3), 0.044715)});
    curve = e.map("Tanh", apply("Mul", cubic, sqrt2 * inv_sqrtpi));
  } else {
    curve = emitErf(e, apply("Div", x, sqrt2));
  }
  return e.cast(e.map("Mul", {apply("Mul", x, 0.5), apply("Add", curve, 1)}),
                input.dtype);
}

static Wire emit(Exporter &e, DropoutOp op) {
  DType dtype = dtypeOf(op);
  double ratio = op.getRatio();
  if (ratio >= 1)
    return e.scalar(0, dtype);
  auto mask = op.getKeep().getDefiningOp<RandomMaskOp>();
  if (mask && mask.getRatio() == ratio && !e.getDrawn(mask, mask.getStream())) {
    Wire x = e.get(op.getInput());
    SmallVector<Wire, 2> outputs = e.addWithOutputs(
        "Dropout", {x, e.scalar(ratio, DType::F32), e.scalar(1, DType::Bool)},
        {Wire{.shape = x.shape}, Wire{-1, DType::Bool, x.shape}});
    e.getDrawn(mask, mask.getStream()) = outputs[1];
    return outputs[0];
  }
  // PyTorch and onnxruntime multiply by the mask too, and Where is slow.
  Wire x = widen(e, e.getCompact(op.getInput()));
  Wire factors = e.map("Mul", {e.cast(e.getCompact(op.getKeep()), x.dtype),
                               e.scalar(1 / (1 - ratio), x.dtype)});
  return e.cast(e.map("Mul", {x, factors}), dtype);
}

static Wire emitSoftmax(Emitter &e, const Wire &x, int64_t axis, bool log) {
  StringRef opType = log ? "LogSoftmax" : "Softmax";
  int64_t last = x.getRank() - 1;
  if (axis == last || e.getOpset() >= 13)
    return e.add(opType, x, x.shape, {{"axis", axis}});
  // The older op works on all axes from `axis` on.
  Axes swap = getAxes(x.getRank());
  std::swap(swap[axis], swap[last]);
  Wire rows = e.transpose(x, swap);
  return e.transpose(e.add(opType, rows, rows.shape, {{"axis", last}}), swap);
}

static Wire emit(Exporter &e, SoftmaxOp op) {
  return emitSoftmax(e, e.get(op.getInput()), op.getAxis(), op.getLog());
}

static Wire emit(Exporter &e, CrossEntropyOp op) {
  Wire logits = e.get(op.getLogits()), labels = e.get(op.getLabels());
  std::optional<int64_t> ignoreIndex = op.getIgnoreIndex();
  // onnxruntime's node fails on an empty batch.
  Extent rows = product(labels.shape);
  if (e.supports("SoftmaxCrossEntropyLoss", logits.dtype) &&
      isNeverZero(rows)) {
    SmallVector<Setting, 2> settings = {{"reduction", "none"}};
    if (ignoreIndex)
      settings.emplace_back("ignore_index", *ignoreIndex);
    return e
        .add(
            "SoftmaxCrossEntropyLoss",
            {logits.reshape({rows, logits.shape.back()}), labels.reshape(rows)},
            rows, settings)
        .reshape(labels.shape);
  }

  Wire isIgnored, index = labels;
  if (ignoreIndex) {
    isIgnored = e.test("Equal", {labels, e.extent(*ignoreIndex)});
    index = e.where(isIgnored, e.extent(0), labels);
  }
  int64_t axis = labels.getRank();
  index.shape.push_back(1);
  Wire picked = e.add("GatherElements",
                      {emitSoftmax(e, logits, axis, /*log=*/true), index},
                      index.shape, {{"axis", axis}});
  Wire loss = e.map("Neg", picked.reshape(labels.shape));
  return isIgnored ? e.where(isIgnored, e.scalar(0, loss.dtype), loss) : loss;
}

//===----------------------------------------------------------------------===//
// Norms
//===----------------------------------------------------------------------===//

/// The node that normalizes the last axes and scales them, if it can be used.
static StringRef getLayerNorm(const Emitter &e, NormalizeOp op) {
  AxesRef axes = op.getAxes();
  StringRef opType = op.getCenter() ? "LayerNormalization" : "RMSNormalization";
  bool fits = !axes.empty() &&
              axes.front() + std::ssize(axes) == rankOf(op.getInput()) &&
              isNeverZero(product(select(shapeOf(op.getInput()), axes))) &&
              (op.getCenter() || op.getInverse().use_empty()) &&
              e.supports(opType, dtypeOf(op.getInput()));
  return fits ? opType : "";
}

/// The result, and the inverse if that is used.
static SmallVector<Wire, 2> emitLayerNorm(Exporter &e, NormalizeOp op,
                                          const Wire &scale,
                                          const Wire &shift) {
  Wire x = e.get(op.getInput());
  // On fewer than four axes, onnxruntime fuses an Add into the node, which then
  // gives no inverse, and on a CPU takes five times as long as the two.
  if (op.getInput().getDefiningOp<AddOp>())
    x.shape.insert(x.shape.begin(), std::max<int64_t>(4 - x.getRank(), 0), 1);
  SmallVector<Wire, 3> outputs = {{.shape = x.shape}};
  if (!op.getInverse().use_empty()) {
    Shape shape(ShapeRef(x.shape).drop_back(op.getAxes().size()));
    shape.resize(x.getRank(), 1);
    outputs.append(2, {-1, DType::F32, shape});
  }
  SmallVector<Wire, 2> results =
      e.addWithOutputs(getLayerNorm(e, op), {x, scale, shift}, outputs,
                       {{"axis", -std::ssize(op.getAxes())},
                        Setting::real("epsilon", op.getEpsilon())});
  Wire y = results[0].reshape(shapeOf(op.getInput()));
  if (results.size() == 1)
    return {y};
  return {y, e.cast(results[2], x.dtype)};
}

Wire exporter::fuseNormalize(Exporter &e, Value scaled, Value shift) {
  Operation *product = scaled.getDefiningOp();
  for (unsigned side : {0, 1}) {
    Value normal = product->getOperand(side);
    auto op = normal.getDefiningOp<NormalizeOp>();
    if (!op || normal != op.getResult())
      continue;
    bool isBatch = shift && isBatchNorm(e, op);
    if (!isBatch && (!op->hasOneUse() || getLayerNorm(e, op).empty() ||
                     (shift && !op.getCenter())))
      continue;
    Axes axes = isBatch ? Axes{1} : Axes(op.getAxes());
    Wire factor = e.getAlong(product->getOperand(1 - side), axes);
    Wire addend = shift ? e.getAlong(shift, axes) : Wire();
    if (!factor || (shift && !addend))
      continue;
    return isBatch ? fuseBatchNorm(e, op, factor, addend)
                   : emitLayerNorm(e, op, factor, addend)[0];
  }
  return {};
}

/// Whether `op` works on the spatial axes of [batch, channel, ...].
static bool isInstanceNorm(const Emitter &e, NormalizeOp op) {
  ShapeRef shape = shapeOf(op.getInput());
  return op.getCenter() && op.getInverse().use_empty() && shape.size() >= 3 &&
         op.getAxes() == AxesRef(getAxes(std::ssize(shape), {0, 1})) &&
         shape[1].isConstant() && isNeverZero(product(shape)) &&
         (shape.size() > 3 || !shape[2].isConstant()) &&
         e.supports("InstanceNormalization", dtypeOf(op.getInput()));
}

static SmallVector<Wire, 2> emitNormalize(Exporter &e, NormalizeOp op) {
  Wire input = e.get(op.getInput());
  AxesRef axes = op.getAxes();
  auto fill = [&](double value, ShapeRef shape) {
    return e.expand(e.scalar(value, input.dtype), shape);
  };
  if (isInstanceNorm(e, op))
    return {e.add("InstanceNormalization",
                  {input, fill(1, input.shape[1]), fill(0, input.shape[1])},
                  input.shape, Setting::real("epsilon", op.getEpsilon()))};
  if (!getLayerNorm(e, op).empty())
    return emitLayerNorm(e, op, fill(1, select(input.shape, axes)), {});
  if (isBatchNorm(e, op))
    return emitBatchNorm(e, op);

  Wire x = widen(e, input);
  auto mean = [&](const Wire &wire) {
    return e.reduce("ReduceMean", wire, axes, /*keepAxes=*/true);
  };
  if (op.getCenter())
    x = e.map("Sub", {x, mean(x)});
  // No runtime looks for a norm of other axes than the last, and Mul is quicker
  // than Pow and Div.
  bool isSought = llvm::is_contained(axes, x.getRank() - 1) &&
                  axes.front() + std::ssize(axes) == x.getRank();
  Wire variance = mean(isSought ? e.map("Pow", {x, e.scalar(2, x.dtype)})
                                : e.map("Mul", {x, x}));
  Wire deviation = e.map(
      "Sqrt", e.map("Add", {variance, e.scalar(op.getEpsilon(), x.dtype)}));
  Wire inverse = e.map("Reciprocal", deviation);
  Wire y = isSought ? e.map("Div", {x, deviation}) : e.map("Mul", {x, inverse});
  return {e.cast(y, input.dtype), e.cast(inverse, input.dtype)};
}

void exporter::emitComposite(Exporter &e, Operation *op) {
  if (auto norm = dyn_cast<NormalizeOp>(op)) {
    for (auto [result, wire] :
         llvm::zip(op->getResults(), emitNormalize(e, norm)))
      e.set(result, wire.reshape(shapeOf(result)));
    return;
  }
  e.set(op->getResult(0),
        llvm::TypeSwitch<Operation *, Wire>(op)
            .Case([&](GeluOp known) { return emit(e, known); })
            .Case([&](DropoutOp known) { return emit(e, known); })
            .Case([&](SoftmaxOp known) { return emit(e, known); })
            .Case([&](CrossEntropyOp known) { return emit(e, known); }));
}
