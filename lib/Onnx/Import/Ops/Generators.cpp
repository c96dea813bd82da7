// Ops that make a tensor from attributes and shapes alone.

#include "Common.h"

#include <numbers>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

Array onnx_import::getFloatList(Node &n, StringRef attribute) {
  auto values = llvm::to_vector_of<float>(n.getFloats(attribute));
  return n.b.constant(DenseElementsAttr::get(
      RankedTensorType::get(std::ssize(values), n.b.getF32Type()),
      ArrayRef(values)));
}

static Array importConstant(Node &n) {
  GraphBuilder &b = n.b;
  for (StringRef name : {"value", "sparse_value"})
    if (n.has(name))
      return b.constant(n.getTensor(name));
  if (n.has("value_int"))
    return b.extent(n.getInt("value_int"));
  if (n.has("value_ints"))
    return n.list(-1, "value_ints");
  if (n.has("value_float"))
    return b.scalar(n.getFloat("value_float"), b.getF32Type());
  if (n.has("value_floats"))
    return getFloatList(n, "value_floats");
  if (n.has("value_string") || n.has("value_strings"))
    unsupported("it holds strings");
  reject("it has no value");
}

static Array importConstantOfShape(Node &n) {
  Array value = n.has("value") ? n.b.constant(n.getTensor("value"))
                               : n.b.scalar(0, n.b.getF32Type());
  return n.b.broadcast(n.reshape(value, {}), n.getExtents(0), {});
}

static Array importRange(Node &n) {
  GraphBuilder &b = n.b;
  Array start = n.scalar(0), limit = n.scalar(1), step = n.scalar(2);
  if (getSplat(step) == 0.0)
    reject("the step is 0");
  Array span = limit - start;
  Array steps = typeOf(start).isFloat()
                    ? b.make<CeilOp>(widen(span) / widen(step))
                    : (span + step - sign(step)) / step;
  Array positions = b.iota(n.toExtent(max(b.cast(steps, b.getI64Type()), 0)));
  Array values = castLike(positions, start);
  if (getSplat(step) != 1.0)
    values = values * step;
  return getSplat(start) == 0.0 ? values : values + start;
}

static Array importEyeLike(Node &n) {
  Array like = n.input(0, 2);
  Array diagonal = n.b.iota(shapeOf(like), 1) - n.b.iota(shapeOf(like), 0);
  return n.b.cast(equal(diagonal, n.b.extent(n.getInt("k", 0))),
                  n.getType("dtype", elementTypeOf(like)));
}

/// a - b * cos(x) + c * cos(2 * x), over one period.
static Array makeWindow(Node &n, double a, double b, double c) {
  n.keepWhole();
  Extent size = n.toExtent(n.b.cast(n.scalar(0), n.b.getI64Type()));
  Array steps = widen(n.b.iota(size));
  Array angle = steps * (2 * std::numbers::pi) /
                spread(n.getFlag("periodic", true) ? size : size - 1, steps);
  return n.b.cast(a - b * cos(angle) + c * cos(2 * angle),
                  n.getType("output_datatype", n.b.getF32Type()));
}

//===----------------------------------------------------------------------===//
// Random numbers
//===----------------------------------------------------------------------===//

static Array drawUniform(Node &n, ShapeRef shape) {
  n.keepWhole();
  return n.b.make<RandomUniformOp>(ArrayType::get(shape, n.b.getF32Type()),
                                   n.newStream());
}

static Array uniform(Node &n, ShapeRef shape) {
  double low = n.getFloat("low", 0);
  return drawUniform(n, shape) * (n.getFloat("high", 1) - low) + low;
}

/// The Box-Muller transform.
static Array normal(Node &n, ShapeRef shape) {
  Array radius = sqrt(-2 * log(1 - drawUniform(n, shape)));
  Array angle = drawUniform(n, shape) * (2 * std::numbers::pi);
  return radius * cos(angle) * n.getFloat("scale", 1) + n.getFloat("mean", 0);
}

template <Array (*Draw)(Node &, ShapeRef)>
static Array random(Node &n) {
  return n.b.cast(Draw(n, n.getExtents(-1, "shape")),
                  n.getType("dtype", n.b.getF32Type()));
}

template <Array (*Draw)(Node &, ShapeRef)>
static Array randomLike(Node &n) {
  Array like = n.input(0);
  return n.b.cast(Draw(n, shapeOf(like)),
                  n.getType("dtype", elementTypeOf(like)));
}

static Array importBernoulli(Node &n) {
  Array chance = n.floats(0);
  Array draws = drawUniform(n, shapeOf(chance));
  return n.b.cast(less(draws, castLike(chance, draws)),
                  n.getType("dtype", elementTypeOf(chance)));
}

/// A draw is the count of classes whose running share it exceeds.
static Array importMultinomial(Node &n) {
  GraphBuilder &b = n.b;
  Array shares = b.make<CumSumOp>(softmax(widen(n.input(0, 2)), 1), 1);
  Shape shape = {shapeOf(shares)[0], n.getInt("sample_size", 1),
                 shapeOf(shares)[1]};
  Array draws = castLike(drawUniform(n, ShapeRef(shape).drop_back()), shares);
  Array passed = b.sum(b.cast(lessOrEqual(b.unreduce(shares, shape, 1),
                                          b.unreduce(draws, shape, 2)),
                              b.getI64Type()),
                       2);
  return b.cast(min(passed, b.extent(shape[2] - 1)),
                n.getType("dtype", b.getI32Type()));
}

void onnx_import::addGeneratorRules(RuleTable &table) {
  table.add("Constant", importConstant).flat();
  table.add("ConstantOfShape", importConstantOfShape).flat();
  table.add("Range", importRange);
  table.add("EyeLike", importEyeLike).flat();
  table.add("HannWindow", [](Node &n) { return makeWindow(n, 0.5, 0.5, 0); })
      .flat();
  table
      .add("HammingWindow",
           [](Node &n) {
             if (n.opset < 29)
               return makeWindow(n, 25.0 / 46, 21.0 / 46, 0);
             return makeWindow(n, n.getFloat("alpha", 0.54),
                               n.getFloat("beta", 0.46), 0);
           })
      .flat();
  table
      .add("BlackmanWindow",
           [](Node &n) { return makeWindow(n, 0.42, 0.5, 0.08); })
      .flat();

  table.add("RandomUniform", random<uniform>).flat();
  table.add("RandomUniformLike", randomLike<uniform>).flat();
  table.add("RandomNormal", random<normal>).flat();
  table.add("RandomNormalLike", randomLike<normal>).flat();
  table.add("Bernoulli", importBernoulli).flat();
  table.add("Multinomial", importMultinomial).flat();
}
