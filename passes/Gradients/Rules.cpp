// The gradient of each op. Where a derivative is not defined, these choose as
// PyTorch does.

#include "Backward.h"

#include "Libraries/Sinks.h"
#include "headwater/Dialect/Graph/Loop.h"
#include "headwater/Dialect/Graph/Reshape.h"

#include <numbers>

using namespace mlir;
using namespace headwater::graph;

namespace {
class RuleTable {
public:
  RuleTable() {
    addPointwise();
    addMovement();
    addReductions();
    addComposites();
    rules[TypeID::get<LoopOp>()] = differentiateLoop;
  }

  DenseMap<TypeID, GradientRule> rules;

private:
  template <typename Op>
  void rule(void (*body)(Backward &, Op)) {
    rules[TypeID::get<Op>()] = [body](Backward &b, Operation *op) {
      body(b, cast<Op>(op));
    };
  }

  /// For y = op(x): the gradient of x, given that of y.
  template <typename Op>
  void unary(Array (*formula)(Array g, Array x, Array y)) {
    rules[TypeID::get<Op>()] = [formula](Backward &b, Operation *op) {
      Array x = b(op->getOperand(0));
      b.add(x, formula(b.grad(), x, b.result()));
    };
  }

  using BinaryFormula = Array (*)(Array g, Array x, Array y, Array z);

  /// For z = op(x, y): the gradients of x and of y, given that of z.
  template <typename Op>
  void binary(BinaryFormula left, BinaryFormula right) {
    rules[TypeID::get<Op>()] = [=](Backward &b, Operation *op) {
      Array x = b(op->getOperand(0)), y = b(op->getOperand(1));
      if (b.needs(x))
        b.add(x, left(b.grad(), x, y, b.result()));
      if (b.needs(y))
        b.add(y, right(b.grad(), x, y, b.result()));
    };
  }

  /// For ops that are flat wherever they have a derivative.
  template <typename... Ops>
  void flat() {
    ((rules[TypeID::get<Ops>()] = [](Backward &, Operation *) {}), ...);
  }

  void addPointwise();
  void addMovement();
  void addReductions();
  void addComposites();
};
} // namespace

/// `value` as float32, if it is narrower.
static Array widen(Array value) {
  GraphBuilder &b = value.getBuilder();
  if (elementTypeOf(value).getIntOrFloatBitWidth() >= 32)
    return value;
  return b.cast(value, b.getF32Type());
}

static Array castLike(Array value, Value like) {
  return value.getBuilder().cast(value, elementTypeOf(like));
}

/// A reduction that keeps the shape of its input.
static Array sumAlong(Array value, ArrayRef<int64_t> axes) {
  GraphBuilder &b = value.getBuilder();
  return b.unreduce(b.sum(value, axes), shapeOf(value), axes);
}

//===----------------------------------------------------------------------===//
// Pointwise
//===----------------------------------------------------------------------===//

/// The share of `g` for the winner of a maximum or minimum; a tie splits it.
static Array shareOfWinner(Array g, Array low, Array high) {
  Array share = where(equal(low, high), g * 0.5, g);
  return where(less(high, low), 0, share);
}

/// Whether the model has provided for y = sqrt(x) being zero, by a maximum
/// before or after it. Exporters spell distances and norms so, whose gradient
/// is zero there.
static bool isClampedRoot(Value x, Value y) {
  auto floor = x.getDefiningOp<MaxOp>();
  if (floor && getSplat(floor.getRhs()) == 0)
    return true;
  return llvm::any_of(y.getUsers(), [&](Operation *user) {
    auto raised = dyn_cast<MaxOp>(user);
    return (raised && getSplat(raised.getRhs()) > 0) ||
           (isa<ReshapeOp>(user) && isClampedRoot(y, user->getResult(0)));
  });
}

void RuleTable::addPointwise() {
  using A = Array;
  flat<SignOp, FloorOp, CeilOp, RoundOp>();
  unary<NegOp>([](A g, A, A) { return -g; });
  unary<AbsOp>([](A g, A x, A) { return g * sign(x); });
  unary<ReluOp>([](A g, A, A y) { return where(lessOrEqual(y, 0), 0, g); });
  unary<ExpOp>([](A g, A, A y) { return g * y; });
  unary<LogOp>([](A g, A x, A) { return g / x; });
  unary<SqrtOp>([](A g, A x, A y) {
    if (!isClampedRoot(x, y))
      return g / (y * 2);
    Array isZero = equal(y, 0);
    return where(isZero, 0, g / (where(isZero, 1, y) * 2));
  });
  unary<TanhOp>([](A g, A, A y) { return g * (1 - square(y)); });
  unary<SigmoidOp>([](A g, A, A y) { return (1 - y) * y * g; });
  unary<SinOp>([](A g, A x, A) { return g * cos(x); });
  unary<CosOp>([](A g, A x, A) { return -sin(x) * g; });
  unary<AtanOp>([](A g, A x, A) { return g / (square(x) + 1); });
  unary<ErfOp>([](A g, A x, A) {
    return exp(-square(x)) * (2 * std::numbers::inv_sqrtpi) * g;
  });
  unary<CastOp>([](A g, A x, A) { return castLike(g, x); });

  BinaryFormula same = [](A g, A, A, A) { return g; };
  binary<AddOp>(same, same);
  binary<SubOp>(same, [](A g, A, A, A) { return -g; });
  binary<MulOp>([](A g, A, A y, A) { return g * y; },
                [](A g, A x, A, A) { return g * x; });
  binary<DivOp>([](A g, A, A y, A) { return g / y; },
                [](A g, A, A y, A z) { return -(g / y * z); });
  binary<RemOp>(same, [](A g, A x, A y, A z) { return (z - x) / y * g; });
  binary<MaxOp>([](A g, A x, A y, A) { return shareOfWinner(g, y, x); },
                [](A g, A x, A y, A) { return shareOfWinner(g, x, y); });
  binary<MinOp>([](A g, A x, A y, A) { return shareOfWinner(g, x, y); },
                [](A g, A x, A y, A) { return shareOfWinner(g, y, x); });
  binary<PowOp>(
      [](A g, A x, A y, A) {
        Array slope = pow(x, y - 1) * y;
        return where(equal(y, 0), 0, slope) * g;
      },
      [](A g, A x, A y, A z) {
        Array isZero = equal(x, 0), slope = log(x) * z;
        return where(isZero & lessOrEqual(0, y), 0, slope) * g;
      });

  rule<WhereOp>([](Backward &b, WhereOp op) {
    b.add(op.getOnTrue(), where(b(op.getCondition()), b.grad(), 0));
    b.add(op.getOnFalse(), where(b(op.getCondition()), 0, b.grad()));
  });
}

//===----------------------------------------------------------------------===//
// Movement
//===----------------------------------------------------------------------===//

/// The axis in whose place `op` puts those of its only index, if it does.
static std::optional<int64_t> getTakenAxis(GatherOp op) {
  ArrayRef<int64_t> added = op.getIndexAxes();
  int64_t axis = llvm::find(op.getInputAxes(), -1) - op.getInputAxes().begin();
  Axes others = getAxes(rankOf(op), added);
  others.insert(others.begin() + std::min(axis, std::ssize(others)), -1);
  if (op.getInputAxes() != ArrayRef(others) ||
      !llvm::equal(added, llvm::seq(axis, axis + std::ssize(added))))
    return std::nullopt;
  return axis;
}

static void differentiateGather(Backward &b, GatherOp op) {
  Value input = op.getInput();
  auto promise = skipReshapes(op.getIndices()[0]).getDefiningOp<LiveIndexOp>();
  std::optional<int64_t> axis = getTakenAxis(op);
  if (!promise || !axis)
    return b.add(input,
                 b.scatter(b.splatLike(0, input), b.grad(), op.getIndices(),
                           op.getInputAxes(), op.getIndexAxes(), Combiner::Add,
                           op.getBounds()));

  // Each row takes the gradient of its live reader, if it has one.
  Shape shape(shapeOf(input));
  Extent rows = shape[*axis], reads = typeOf(promise).getNumElements();
  Array live = where(b(promise.getLive()), b(promise.getIndex()), -1);
  Value reader =
      b.scatter(b.splat(-1, typeOf(promise).withShape(rows)), b.iota(reads),
                b.reshape(live, reads), -1, 0, Combiner::Assign, Bounds::Skip);
  shape[*axis] = reads;
  b.add(input, b.take(b.reshape(b.grad(), shape), reader, *axis, Bounds::Skip));
}

static void differentiateScatter(Backward &b, ScatterOp op) {
  auto gather = [&](Value from) {
    return b.gather(from, op.getIndices(), op.getInputAxes(), op.getIndexAxes(),
                    op.getBounds());
  };
  auto scatter = [&](Value into, Value updates, Combiner combiner) {
    return b.scatter(into, updates, op.getIndices(), op.getInputAxes(),
                     op.getIndexAxes(), combiner, op.getBounds());
  };
  Array g = b.grad(), input = b(op.getInput()), updates = b(op.getUpdates());
  switch (op.getCombiner()) {
  case Combiner::Add:
    b.add(input, g);
    b.add(updates, gather(g));
    return;
  case Combiner::Assign:
    b.add(input, scatter(g, b.splatLike(0, updates), Combiner::Assign));
    b.add(updates, gather(g));
    return;
  case Combiner::Mul: {
    // An update's gradient is the product of the others, which is that of all
    // but the zeros unless another one is zero.
    Array isZero = equal(updates, 0), safe = where(isZero, 1, updates);
    Array own = castLike(isZero, g);
    Array zeros = gather(scatter(b.splatLike(0, g), own, Combiner::Add));
    Array others = gather(scatter(g * input, safe, Combiner::Mul)) / safe;
    b.add(input, scatter(g, updates, Combiner::Mul));
    b.add(updates, where(equal(zeros, own), others, 0));
    return;
  }
  case Combiner::Max:
  case Combiner::Min: {
    Array inputWins = castLike(equal(input, b.result()), g);
    Array updateWins = castLike(equal(updates, gather(b.result())), g);
    Array share = g / scatter(inputWins, updateWins, Combiner::Add);
    b.add(input, share * inputWins);
    b.add(updates, gather(share) * updateWins);
    return;
  }
  }
}

void RuleTable::addMovement() {
  rule<BroadcastOp>([](Backward &b, BroadcastOp op) {
    b.add(op.getInput(), b.sum(b.grad(), getAxes(rankOf(op), op.getAxes())));
  });
  rule<ReshapeOp>([](Backward &b, ReshapeOp op) {
    b.add(op.getInput(), b.reshape(b.grad(), shapeOf(op.getInput())));
  });
  rule<TransposeOp>([](Backward &b, TransposeOp op) {
    Axes inverse(op.getPermutation().size());
    for (int64_t axis : getAxes(rankOf(op)))
      inverse[op.getPermutation()[axis]] = axis;
    b.add(op.getInput(), b.transpose(b.grad(), inverse));
  });
  rule<SliceOp>([](Backward &b, SliceOp op) {
    b.add(op.getInput(), b.pad(b.grad(), shapeOf(op.getInput()), op.getStarts(),
                               op.getSteps()));
  });
  rule<PadOp>([](Backward &b, PadOp op) {
    Array inside = b.slice(b.grad(), op.getStarts(), shapeOf(op.getInput()),
                           op.getSteps());
    b.add(op.getInput(), inside);
    if (b.needs(op.getFill())) {
      Array all = b.sumAll(b.grad());
      b.add(op.getFill(), all - b.sumAll(inside));
    }
  });
  rule<ConcatOp>([](Backward &b, ConcatOp op) {
    Extent start;
    for (Value input : op.getInputs()) {
      Extent size = shapeOf(input)[op.getAxis()];
      b.add(input, b.sliceAxis(b.grad(), op.getAxis(), start, size));
      start += size;
    }
  });
  rule<GatherOp>(differentiateGather);
  rule<ScatterOp>(differentiateScatter);
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

static Array differentiateReduction(Backward &b, ReduceOp op) {
  Array x = b(op.getInput());
  ArrayRef<int64_t> axes = op.getAxes();
  auto spread = [&](Value value) {
    return b.unreduce(value, shapeOf(x), axes);
  };
  Array g = spread(b.grad());
  switch (op.getKind()) {
  case Reduction::Sum:
    return g;
  case Reduction::LogSumExp:
    return exp(x - spread(b.result())) * g;
  case Reduction::Max:
  case Reduction::Min: {
    Array wins = equal(x, spread(b.result()));
    return where(wins, g / sumAlong(castLike(wins, x), axes), 0);
  }
  case Reduction::Product: {
    // The product of the others is that of all but the zeros, unless another
    // one is zero.
    Array isZero = equal(x, 0), safe = where(isZero, 1, x);
    Array own = castLike(isZero, x);
    Array others = spread(b.reduce(Reduction::Product, safe, axes)) / safe;
    return where(equal(sumAlong(own, axes), own), others, 0) * g;
  }
  }
  llvm_unreachable("unknown reduction");
}

void RuleTable::addReductions() {
  rule<ReduceOp>([](Backward &b, ReduceOp op) {
    b.add(op.getInput(), differentiateReduction(b, op));
  });
  rule<CumSumOp>([](Backward &b, CumSumOp op) {
    b.add(op.getInput(),
          b.make<CumSumOp>(b.grad(), op.getAxis(), !op.getReverse()));
  });
  rule<MatMulOp>([](Backward &b, MatMulOp op) {
    Axes result = getAxes(rankOf(op));
    ArrayRef<int64_t> lhs = op.getLhsAxes(), rhs = op.getRhsAxes();
    if (b.needs(op.getRhs()))
      b.add(op.getRhs(), b.matmul(op.getLhs(), lhs, b.grad(), result, rhs));
    if (b.needs(op.getLhs()))
      b.add(op.getLhs(), b.matmul(b.grad(), result, op.getRhs(), rhs, lhs));
  });
}

//===----------------------------------------------------------------------===//
// Composites
//===----------------------------------------------------------------------===//

/// The second derivative.
static Array getGeluBend(Array x, bool approximate) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  Array squared = square(x);
  if (!approximate)
    return exp(squared * -0.5) * (2 - squared) * (inv_sqrtpi / sqrt2);
  // gelu(x) = x * sigmoid(u), where u = linear * x + cubic * x^3.
  constexpr double linear = 2 * sqrt2 * inv_sqrtpi, cubic = linear * 0.044715;
  Array s = sigmoid((squared * cubic + linear) * x);
  Array rate = squared * (3 * cubic) + linear;
  return (1 - s) * s *
         ((1 - s * 2) * square(rate) * x + rate * 2 + squared * (6 * cubic));
}

/// If `g` is a product with a factor that is the same along `axes`, takes that
/// out of it and returns it, without those axes.
static Array takeOutFactor(Array &g, ArrayRef<int64_t> axes) {
  GraphBuilder &b = g.getBuilder();
  auto product = g.getDefiningOp<MulOp>();
  auto factor =
      product ? product.getRhs().getDefiningOp<BroadcastOp>() : nullptr;
  if (!factor)
    return {};
  Axes kept = getAxes(rankOf(g), axes), places;
  for (int64_t axis : factor.getAxes()) {
    if (!llvm::is_contained(kept, axis))
      return {};
    places.push_back(llvm::find(kept, axis) - kept.begin());
  }
  g = b(product.getLhs());
  return b.broadcast(factor.getInput(), select(shapeOf(g), kept), places);
}

static void differentiateNormalize(Backward &b, NormalizeOp op) {
  ArrayRef<int64_t> axes = op.getAxes();
  Array y = widen(b.result()), g = widen(b.grad());
  Array inverse = widen(b(op.getInverse()));
  auto spread = [&](Value value) {
    return b.unreduce(value, shapeOf(y), axes);
  };

  // Without a batch norm's scale, the sums are the gradients of its weights.
  if (!b.hasGradient(op.getInverse()))
    if (Array scale = takeOutFactor(g, axes))
      inverse = inverse * scale;

  Array along = b.mean(g * y, axes);
  if (b.hasGradient(op.getInverse())) {
    Array term = widen(b.getGradient(op.getInverse())) * inverse;
    Extent count = product(select(shapeOf(y), axes));
    along = along + term / b.splatExtent(count, typeOf(term));
  }
  if (op.getCenter())
    g = g - spread(b.mean(g, axes));
  Array across = g - y * spread(along);
  b.add(op.getInput(), castLike(across * spread(inverse), op.getInput()));
}

static void differentiateCrossEntropy(Backward &b, CrossEntropyOp op) {
  Array logits = widen(b(op.getLogits())), labels = b(op.getLabels());
  ArrayRef<Extent> shape = shapeOf(logits);
  int64_t axis = rankOf(labels);
  auto spread = [&](Value value) { return b.unreduce(value, shape, axis); };

  Array p = exp(logits - spread(b.reduce(Reduction::LogSumExp, logits, axis)));
  Array classes = b.iota(shape, axis);
  Array isLabel = equal(classes, spread(labels));
  Array error = where(isLabel, p - 1, p);
  Array gradient = error * spread(widen(b.grad()));
  if (std::optional<int64_t> ignored = op.getIgnoreIndex()) {
    Array isIgnored = equal(labels, b.extent(*ignored));
    gradient = where(spread(isIgnored), 0, gradient);
  }
  b.add(op.getLogits(), castLike(gradient, op.getLogits()));
}

static void differentiateAttention(Backward &b, AttentionOp op) {
  Value bias = b.needs(op.getBias()) ? op.getBias() : Value();
  auto grad = b.create<AttentionGradOp>(
      op.getQuery().getType(), op.getKey().getType(), op.getValue().getType(),
      bias ? bias.getType() : Type(), op.getQuery(), op.getKey(), op.getValue(),
      op.getBias(), op.getMask(), op.getKeep(), op.getKeyLengths(),
      op.getFirstKeys(), op.getQueryStarts(), op.getKeyStarts(), op.getSinks(),
      op.getResult(), op.getLogSumExp(), b.grad(), op.getScaleAttr(),
      op.getMaskValueAttr(), op.getZeroEmptyRowsAttr(), op.getCausalAttr(),
      op.getAlibiSlopesAttr(), op.getDropoutRatioAttr(),
      op.getDropoutStreamAttr(), op.getMaxLengthsAttr(), op.getUnpaddedAttr(),
      op.getWindowAttr());
  b.add(op.getQuery(), grad.getQueryGrad());
  b.add(op.getKey(), grad.getKeyGrad());
  b.add(op.getValue(), grad.getValueGrad());
  if (bias)
    b.add(bias, grad.getBiasGrad());
  if (b.needs(op.getSinks()))
    b.add(op.getSinks(), getSinkGradient(b, op, b.grad()));
}

/// Of the three arrays of a convolution, one is the gradient of the result of
/// `op`. Each of the others gets the convolution of the remaining two.
template <typename Op>
static void differentiateConvolution(Backward &b, Op op, Value input,
                                     Value kernel, Value output) {
  auto add = [&]<typename Derivative>(Value to, Value lhs, Value rhs) {
    if (llvm::is_contained(op->getOperands(), to) && b.needs(to))
      b.add(to, b.make<Derivative>(to.getType(), lhs, rhs, op.getStrides(),
                                   op.getDilations(), op.getPads(),
                                   op.getGroups()));
  };
  add.template operator()<ConvKernelOp>(kernel, input, output);
  add.template operator()<ConvTransposeOp>(input, output, kernel);
  add.template operator()<ConvOp>(output, input, kernel);
}

void RuleTable::addComposites() {
  rule<GeluOp>([](Backward &b, GeluOp op) {
    Array slope =
        b.make<GeluSlopeOp>(widen(b(op.getInput())), op.getApproximate());
    b.add(op.getInput(), castLike(widen(b.grad()) * slope, op));
  });
  rule<GeluSlopeOp>([](Backward &b, GeluSlopeOp op) {
    Array bend = getGeluBend(widen(b(op.getInput())), op.getApproximate());
    b.add(op.getInput(), castLike(widen(b.grad()) * bend, op));
  });
  rule<DropoutOp>([](Backward &b, DropoutOp op) {
    b.add(op.getInput(),
          b.make<DropoutOp>(b.grad(), op.getKeep(), op.getRatio()));
  });
  rule<SoftmaxOp>([](Backward &b, SoftmaxOp op) {
    Array y = widen(b.result()), g = widen(b.grad());
    Array total = sumAlong(op.getLog() ? g : g * y, op.getAxis());
    b.add(op.getInput(),
          castLike(op.getLog() ? g - exp(y) * total : (g - total) * y, op));
  });
  rule<NormalizeOp>(differentiateNormalize);
  rule<CrossEntropyOp>(differentiateCrossEntropy);
  rule<AttentionOp>(differentiateAttention);
  rule<ConvOp>([](Backward &b, ConvOp op) {
    differentiateConvolution(b, op, op.getInput(), op.getKernel(), b.grad());
  });
  rule<ConvTransposeOp>([](Backward &b, ConvTransposeOp op) {
    differentiateConvolution(b, op, b.grad(), op.getKernel(), op.getOutput());
  });
  rule<ConvKernelOp>([](Backward &b, ConvKernelOp op) {
    differentiateConvolution(b, op, op.getInput(), b.grad(), op.getOutput());
  });
}

/// A loop's gradient computes each trip again, with the draws that it saved. It
/// cannot save those of a loop inside it, nor any whose size may change.
static bool canDifferentiate(LoopOp loop) {
  auto check = [&](Operation *op) {
    bool isLost =
        isa<RandomMaskOp, RandomUniformOp>(op) &&
        (op->getParentOp() != loop || !loop.getOps<ReadExtentOp>().empty());
    return isLost || isa<AttentionGradOp>(op) ? WalkResult::interrupt()
                                              : WalkResult::advance();
  };
  return !loop.getStops() && !loop.walk(check).wasInterrupted();
}

const GradientRule *headwater::graph::findGradientRule(Operation *op) {
  static const RuleTable table;
  if (auto loop = dyn_cast<LoopOp>(op); loop && !canDifferentiate(loop))
    return nullptr;
  auto found = table.rules.find(op->getName().getTypeID());
  return found == table.rules.end() ? nullptr : &found->second;
}
