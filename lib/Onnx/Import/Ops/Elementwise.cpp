// Arithmetic, comparisons, logic and casts.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

template <typename Op>
static Array unary(Node &n) {
  return n.b.make<Op>(n.input(0));
}

/// Applies a formula to floats in at least float32, or to integers in float64.
static Array inFloats(Node &n, Array (*formula)(Array)) {
  Array x = n.input(0);
  return castLike(
      formula(typeOf(x).isFloat() ? widen(x) : n.b.cast(x, n.b.getF64Type())),
      x);
}

static std::pair<Array, Array> getOperands(Node &n) {
  if (n.has("axis"))
    unsupported("it broadcasts along `axis`, as opsets before 7 did");
  return n.broadcast(n.input(0), n.input(1));
}

template <typename Op>
static Array binary(Node &n) {
  auto [lhs, rhs] = getOperands(n);
  return n.b.make<Op>(lhs, rhs);
}

template <typename Op>
static Array swapped(Node &n) {
  auto [lhs, rhs] = getOperands(n);
  return n.b.make<Op>(rhs, lhs);
}

template <typename Op>
static Array variadic(Node &n) {
  SmallVector<Array> operands = n.broadcast(n.inputs());
  Array result = operands.front();
  for (Array operand : llvm::drop_begin(operands))
    result = n.b.make<Op>(result, operand);
  return result;
}

static Array importPow(Node &n) {
  if (n.has("axis"))
    unsupported("it broadcasts along `axis`, as opsets before 7 did");
  Array base = n.input(0), exponent = n.setting(1);
  if (typeOf(base).isFloat()) {
    auto [x, y] = n.broadcast(base, castLike(exponent, base));
    return pow(x, y);
  }
  Type f64 = n.b.getF64Type();
  auto [x, y] = n.broadcast(n.b.cast(base, f64), n.b.cast(exponent, f64));
  // A power of integers must not be cut to the integer below it.
  Array power = pow(x, y);
  if (!typeOf(exponent).isFloat())
    power = where(less(y, 0), power, n.b.make<RoundOp>(power));
  return castLike(power, base);
}

static Array importMod(Node &n) {
  auto [x, y] = getOperands(n);
  return n.getFlag("fmod") ? n.b.make<RemOp>(x, y) : floorMod(x, y);
}

static Array importClip(Node &n) {
  Array x = n.input(0);
  for (auto [index, name] : {std::pair(1, "min"), std::pair(2, "max")}) {
    if (!n.has(index) && !n.has(name))
      continue;
    n.markBuffer(index);
    Array limit = n.has(index) ? n.scalar(index)
                               : n.b.scalar(n.getFloat(name), elementTypeOf(x));
    // A float on the limit keeps its whole gradient, as in PyTorch.
    if (typeOf(x).isFloat())
      x = where(index == 1 ? less(x, limit) : less(limit, x), limit, x);
    else
      x = index == 1 ? max(x, limit) : min(x, limit);
  }
  return x;
}

static Array importIsInf(Node &n) {
  Array x = n.floats(0);
  bool negative = n.getFlag("detect_negative", true);
  bool positive = n.getFlag("detect_positive", true);
  if (!negative && !positive)
    return n.b.splat(0, typeOf(x).withElementType(n.b.getI1Type()));
  return negative && positive ? equal(abs(x), INFINITY)
                              : equal(x, positive ? INFINITY : -INFINITY);
}

static Array importWhere(Node &n) {
  SmallVector<Array> all = n.broadcast({n.input(0), n.input(1), n.input(2)});
  return where(all[0], all[1], all[2]);
}

static Array arcSine(Array x) {
  return x.getBuilder().make<AtanOp>(x / sqrt((1 - x) * (1 + x)));
}

static Array arcCosine(Array x) {
  return 2 * x.getBuilder().make<AtanOp>(sqrt((1 - x) / (1 + x)));
}

static Array hyperbolicCosine(Array x) { return (exp(x) + exp(-x)) / 2; }

/// The quotient makes up for the rounding of the sum.
static Array logOfOnePlus(Array x) {
  Array isTiny = equal(x + 1, 1), isSmall = less(abs(x), 1) & ~isTiny;
  Array small = where(isSmall, x, 1);
  Array quotient = where(isSmall, small / (small + 1 - 1), 1);
  return where(isTiny, x, log(x + 1) * quotient);
}

static Array areaSine(Array x) {
  Array side = where(less(x, 0), -1, x.getBuilder().splatLike(1, x));
  // Past this, the square may overflow, and adding 1 to it changes nothing.
  double limit = elementTypeOf(x).isF16() ? 0x1p7 : 0x1p60;
  Array size = side * x, isLarge = less(limit, size);
  Array near = where(isLarge, 0, size);
  Array excess = square(near) / (1 + sqrt(square(near) + 1));
  Array far = log(where(isLarge, size, 1)) + std::numbers::ln2;
  return side * where(isLarge, far, logOfOnePlus(near + excess));
}

static Array areaTangent(Array x) {
  Array rising = logOfOnePlus(x);
  return (rising - logOfOnePlus(-x)) / 2;
}

static Array expMinusOne(Array x) {
  Array isSmall = less(abs(x), 1), small = where(isSmall, x, 0);
  Array product = tanh(small / 2) * (exp(small) + 1);
  return where(isSmall, where(equal(exp(small), 1), x, product), exp(x) - 1);
}

/// A function that has no op of its own, and is exported as it came.
template <Array (*Formula)(Array)>
static Array derived(Node &n) {
  n.keepWhole();
  return inFloats(n, Formula);
}

void onnx_import::addElementwiseRules(RuleTable &table) {
  table.add("Identity", [](Node &n) { return Results{n.value(0)}; });
  table.add("Cast",
            [](Node &n) { return n.b.cast(n.input(0), n.getType("to")); });
  table.add("CastLike",
            [](Node &n) { return castLike(n.input(0), n.input(1)); });
  table.add("Where", importWhere);

  table.add("Neg", unary<NegOp>);
  table.add("Abs", unary<AbsOp>);
  table.add("Sign", unary<SignOp>).flat();
  table.add("Floor", unary<FloorOp>).flat();
  table.add("Ceil", unary<CeilOp>).flat();
  table.add("Round", unary<RoundOp>).flat();
  table.add("Reciprocal", [](Node &n) { return 1 / n.floats(0); });
  table.add("Sqrt", unary<SqrtOp>);
  table.add("Exp", unary<ExpOp>);
  table.add("Log", unary<LogOp>);
  table.add("Expm1", derived<expMinusOne>);
  table.add("Log1p", derived<logOfOnePlus>);
  table.add("Erf", [](Node &n) {
    Array x = n.input(0);
    return typeOf(x).isFloat() ? erf(x) : inFloats(n, graph::erf);
  });

  table.add("Sin", unary<SinOp>);
  table.add("Cos", unary<CosOp>);
  table.add("Atan", unary<AtanOp>);
  table.add("Tanh", unary<TanhOp>);
  table.add("Tan", derived<+[](Array x) { return sin(x) / cos(x); }>);
  table.add("Asin", derived<arcSine>);
  table.add("Acos", derived<arcCosine>);
  table.add("Cosh", derived<hyperbolicCosine>);
  table.add("Sinh",
            derived<+[](Array x) { return tanh(x) * hyperbolicCosine(x); }>);
  table.add("Asinh", derived<areaSine>);
  table.add("Acosh",
            derived<+[](Array x) { return log(x + sqrt((x - 1) * (x + 1))); }>);
  table.add("Atanh", derived<areaTangent>);

  table.add("Add", binary<AddOp>);
  table.add("Sub", binary<SubOp>);
  table.add("Mul", binary<MulOp>);
  table.add("Div", binary<DivOp>);
  table.add("Mod", importMod);
  table.add("Pow", importPow)
      .note("A small exponent is trained only on request");
  table.add("Clip", importClip);
  table.add("Sum", variadic<AddOp>);
  table.add("Max", variadic<MaxOp>);
  table.add("Min", variadic<MinOp>);
  table.add("Mean", [](Node &n) {
    return variadic<AddOp>(n) / static_cast<double>(n.getNumInputs());
  });

  table.add("Equal", binary<EqualOp>).flat();
  table.add("Less", binary<LessOp>).flat();
  table.add("LessOrEqual", binary<LessOrEqualOp>).flat();
  table.add("Greater", swapped<LessOp>).flat();
  table.add("GreaterOrEqual", swapped<LessOrEqualOp>).flat();
  table.add("IsNaN", unary<IsNaNOp>).flat();
  table.add("IsInf", importIsInf).flat();

  for (std::string prefix : {"", "Bitwise"}) {
    table.add(prefix + "Not", unary<NotOp>).flat();
    table.add(prefix + "And", binary<AndOp>).flat();
    table.add(prefix + "Or", binary<OrOp>).flat();
    table.add(prefix + "Xor", binary<XorOp>).flat();
  }
  table
      .add("BitShift",
           [](Node &n) {
             return n.getChoice("direction", {"LEFT", "RIGHT"}) == "LEFT"
                        ? binary<ShiftLeftOp>(n)
                        : binary<ShiftRightOp>(n);
           })
      .flat();
}
