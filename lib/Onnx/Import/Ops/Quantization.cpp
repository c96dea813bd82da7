// Linear quantization to integers of 8 bits and more. Scales are never trained.

#include "Window.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

/// A scale or a zero point, for the whole of `x`, for each position along
/// `axis`, or for each block of positions.
static Array getParameter(Node &n, int64_t index, Array x, int64_t axis) {
  n.markBuffer(index);
  Array parameter = castLike(n.input(index), x);
  int64_t block = n.getInt("block_size", 0);
  if (typeOf(parameter).getNumElements() == 1)
    return n.b.reshape(parameter, {});
  axis = normalizeAxis(axis, rankOf(x));
  if (block > 0) {
    Shape shape(shapeOf(x));
    shape[axis] = ceilDiv(shape[axis], block);
    return n.b.take(n.conform(parameter, shape, "the parameters of the blocks"),
                    n.b.iota(shapeOf(x)[axis]) / n.b.extent(block), axis);
  }
  if (rankOf(parameter) == 1)
    for (int64_t later = axis + 1; later < rankOf(x); ++later)
      parameter = insertAxis(parameter, 1);
  return n.broadcastTo(parameter, shapeOf(x));
}

/// Input `index` in `type`, less the input `zeroIndex` if that is there.
static Array recenter(Node &n, int64_t index, int64_t zeroIndex, int64_t axis,
                      Type type) {
  Array x = n.b.cast(n.input(index), type);
  return n.has(zeroIndex) ? x - getParameter(n, zeroIndex, x, axis) : x;
}

/// Of three consecutive inputs: the integers, their scale and their zero point.
static Array dequantize(Node &n, int64_t index, int64_t axis, Type type) {
  Array x = recenter(n, index, index + 2, axis, type);
  return x * getParameter(n, index + 1, x, axis);
}

static void noteRounding(Node &n) {
  n.note("rounds to integers, so no gradient passes through it; train the "
         "model that was quantized");
}

/// With the inputs `scaleIndex` and the zero point after it.
static Array quantize(Node &n, Array x, int64_t scaleIndex, int64_t axis) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  noteRounding(n);
  Type type =
      n.getType("output_dtype", n.has(scaleIndex + 1)
                                    ? elementTypeOf(n.input(scaleIndex + 1))
                                    : b.getIntegerType(8, /*isSigned=*/false));
  if (!type.isInteger())
    reject("it quantizes to {0}", type);
  Array steps =
      b.make<RoundOp>(widen(x / getParameter(n, scaleIndex, x, axis)));
  if (n.has(scaleIndex + 1))
    steps = steps + getParameter(n, scaleIndex + 1, steps, axis);
  return b.cast(clamp(steps,
                      castLike(getLimit(b, type, /*greatest=*/false), steps),
                      castLike(getLimit(b, type, /*greatest=*/true), steps)),
                type);
}

static Array importQuantize(Node &n) {
  Type precision = n.getType("precision", elementTypeOf(n.floats(1)));
  return quantize(n, n.b.cast(n.input(0), precision), 1, n.getInt("axis", 1));
}

static Array importDequantize(Node &n) {
  n.keepWhole();
  return n.b.cast(dequantize(n, 0, n.getInt("axis", 1), n.b.getF32Type()),
                  n.getType("output_dtype", elementTypeOf(n.floats(1))));
}

static Results importDynamicQuantize(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  noteRounding(n);
  Array x = n.floats(0);
  Array low = min(b.reduce(Reduction::Min, x, getAxes(rankOf(x))), 0);
  Array high = max(b.reduce(Reduction::Max, x, getAxes(rankOf(x))), 0);
  Array scale = where(equal(low, high), 1, (high - low) / UINT8_MAX);
  auto saturate = [&](Array steps) {
    return b.cast(max(min(steps, UINT8_MAX), 0),
                  b.getIntegerType(8, /*isSigned=*/false));
  };
  Array zero = b.make<RoundOp>(-low / scale);
  return {saturate(b.make<RoundOp>(x / scale) + zero), scale, saturate(zero)};
}

// Products of small integers are exact in float64.

static Array importMatMulInteger(Node &n) {
  n.keepWhole();
  Type f64 = n.b.getF64Type();
  Array lhs = recenter(n, 0, 2, -2, f64);
  return n.b.cast(multiplyMatrices(n, lhs, recenter(n, 1, 3, -1, f64)),
                  n.b.getI32Type());
}

static Array importConvInteger(Node &n) {
  n.keepWhole();
  Type f64 = n.b.getF64Type();
  Array x = recenter(n, 0, 2, 1, f64);
  return n.b.cast(convolve(n, x, recenter(n, 1, 3, 0, f64)), n.b.getI32Type());
}

static Array importQLinearMatMul(Node &n) {
  Type f64 = n.b.getF64Type();
  Array lhs = dequantize(n, 0, -2, f64);
  return quantize(n, multiplyMatrices(n, lhs, dequantize(n, 3, -1, f64)), 6,
                  -2);
}

static Array importQLinearConv(Node &n) {
  Type f64 = n.b.getF64Type();
  Array x = recenter(n, 0, 2, 1, f64);
  Array y = convolve(n, x, recenter(n, 3, 5, 0, f64));
  if (n.has(8))
    y = y + alongAxis(n, n.input(8), y, 1);
  return quantize(n, y * getParameter(n, 1, y, 1) * getParameter(n, 4, y, 1), 6,
                  1);
}

void onnx_import::addQuantizationRules(RuleTable &table) {
  for (std::string domain : {"", "com.microsoft."}) {
    table.add(domain + "QuantizeLinear", importQuantize).flat();
    table.add(domain + "DequantizeLinear", importDequantize)
        .flat()
        .note("Gives a frozen weight");
  }
  table.add("DynamicQuantizeLinear", importDynamicQuantize).flat();
  table.add("MatMulInteger", importMatMulInteger).flat();
  table.add("ConvInteger", importConvInteger).flat();
  table.add("QLinearMatMul", importQLinearMatMul).flat();
  table.add("QLinearConv", importQLinearConv).flat();
}
