// Finds norms that are spelled out with means and a square root.

#include "Recognize/Rows.h"

#include "mlir/Pass/Pass.h"

#include <cmath>

namespace headwater {
#define GEN_PASS_DECL_RECOGNIZENORMSPASS
#define GEN_PASS_DEF_RECOGNIZENORMSPASS
#include "Recognize/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// The extent that is in every element of `value`.
static std::optional<Extent> matchSplatExtent(Value value) {
  auto op = lookThrough<BroadcastOp, CastOp, ReshapeOp>(value)
                .getDefiningOp<ExtentOp>();
  if (op && op.getValues().size() == 1)
    return op.getValues()[0];
  return std::nullopt;
}

/// The sum that `value` is the mean of, however it is divided by its count.
static ReduceOp matchMean(Value value) {
  double factor = 1;
  Extent numerator = 1, denominator = 1;
  for (;;) {
    value = skipReshapesAndCasts(value);
    Operation *op = value.getDefiningOp();
    if (!isa_and_present<MulOp, DivOp>(op))
      break;
    if (std::optional<Scaled> scaled = matchScaled(value))
      factor *= scaled->factor;
    else if (std::optional<Extent> extent = matchSplatExtent(op->getOperand(1)))
      (isa<MulOp>(op) ? numerator : denominator) *= *extent;
    else
      return {};
    value = op->getOperand(0);
  }
  auto sum = value.getDefiningOp<ReduceOp>();
  if (!sum || sum.getKind() != Reduction::Sum)
    return {};
  numerator *= product(select(shapeOf(sum.getInput()), sum.getAxes()));
  std::optional<Extent> rest = exactDiv(numerator, denominator);
  // 1 / count may have been rounded to float32.
  double tolerance = elementTypeOf(sum).isF64() ? 1e-15 : 1e-7;
  bool isMean =
      rest && rest->isConstant() &&
      std::abs(factor * static_cast<double>(rest->getOffset()) - 1) < tolerance;
  return isMean ? sum : ReduceOp();
}

static Value matchSquare(Value value) {
  auto op = skipWidening(value).getDefiningOp<MulOp>();
  return op && op.getLhs() == op.getRhs() ? op.getLhs() : Value();
}

/// Matches x - mean(x) over `axes`, and gives x.
static Value matchCentered(Value value, ArrayRef<int64_t> axes) {
  auto op = skipWidening(value).getDefiningOp<SubOp>();
  auto spread = op ? op.getRhs().getDefiningOp<BroadcastOp>() : BroadcastOp();
  ReduceOp sum = spread ? matchMean(spread.getInput()) : ReduceOp();
  if (sum && sum.getAxes() == axes && spreadsOverRows(spread, sum) &&
      skipWidening(sum.getInput()) == skipWidening(op.getLhs()))
    return op.getLhs();
  return {};
}

namespace {

/// The variance of `input`, or the mean of its squares.
struct Moment {
  ReduceOp sum;
  Value input;
  bool isCentered;
};

/// pow(moment + epsilon, exponent), spread over the rows.
struct Deviation {
  Moment moment;
  double epsilon;
  double exponent;
};

/// A factor of a product, or a divisor.
struct Term {
  Value value;
  bool divides;
};

struct Summand {
  Value value;
  bool isNegated;
};

} // namespace

static std::optional<Moment> matchMeanSquare(Value value) {
  ReduceOp sum = matchMean(value);
  Value input = sum ? matchSquare(sum.getInput()) : Value();
  if (!input)
    return std::nullopt;
  if (Value original = matchCentered(input, sum.getAxes()))
    return Moment{sum, skipWidening(original), true};
  return Moment{sum, skipWidening(input), false};
}

static std::optional<Moment> matchMoment(Value value) {
  // max(mean(x * x) - mean(x) * mean(x), 0), where the max mends rounding.
  value = skipReshapesAndCasts(value);
  if (auto max = value.getDefiningOp<MaxOp>();
      max && getSplat(max.getRhs()) == 0)
    value = skipReshapesAndCasts(max.getLhs());
  auto difference = value.getDefiningOp<SubOp>();
  if (!difference)
    return matchMeanSquare(value);
  std::optional<Moment> moment = matchMeanSquare(difference.getLhs());
  Value mean = matchSquare(skipReshapesAndCasts(difference.getRhs()));
  ReduceOp sum = mean ? matchMean(mean) : ReduceOp();
  if (!moment || !sum || sum.getAxes() != moment->sum.getAxes())
    return std::nullopt;
  // x may have been centered already.
  Value input = moment->isCentered
                    ? matchCentered(sum.getInput(), sum.getAxes())
                    : sum.getInput();
  if (!input || skipWidening(input) != moment->input)
    return std::nullopt;
  moment->isCentered = true;
  return moment;
}

static std::optional<Deviation> matchDeviation(Value spreadValue) {
  auto spread = spreadValue.getDefiningOp<BroadcastOp>();
  if (!spread)
    return std::nullopt;
  double exponent = 1;
  Value value = spread.getInput();
  for (;;) {
    value = skipReshapesAndCasts(value);
    if (auto root = value.getDefiningOp<SqrtOp>()) {
      exponent /= 2;
      value = root.getInput();
    } else if (auto div = value.getDefiningOp<DivOp>();
               div && getSplat(div.getLhs()) == 1) {
      exponent = -exponent;
      value = div.getRhs();
    } else if (auto pow = value.getDefiningOp<PowOp>();
               pow && getSplat(pow.getRhs())) {
      exponent *= *getSplat(pow.getRhs());
      value = pow.getLhs();
    } else {
      break;
    }
  }
  double epsilon = 0;
  if (auto add = value.getDefiningOp<AddOp>(); add && getSplat(add.getRhs())) {
    epsilon = *getSplat(add.getRhs());
    value = add.getLhs();
  }
  std::optional<Moment> moment = matchMoment(value);
  if (!moment || !spreadsOverRows(spread, moment->sum))
    return std::nullopt;
  return Deviation{*moment, epsilon, exponent};
}

/// The input of the norm, if `value` is what `moment` is the mean square of.
static Value matchNumerator(Value value, Moment moment) {
  if (moment.isCentered)
    value = matchCentered(value, moment.sum.getAxes());
  return value && skipWidening(value) == moment.input ? value : Value();
}

/// The terms of a product or quotient, and those of such an operand, since the
/// norm's scale may be applied first.
static SmallVector<Term> getTerms(Operation *op,
                                  std::optional<unsigned> opened) {
  SmallVector<Term> terms;
  for (unsigned side : {0, 1}) {
    Term term = {op->getOperand(side), isa<DivOp>(op) && side == 1};
    Operation *inner = term.value.getDefiningOp();
    if (side != opened || !isa_and_present<MulOp, DivOp>(inner)) {
      terms.push_back(term);
      continue;
    }
    for (Term part : getTerms(inner, std::nullopt))
      terms.push_back({part.value, part.divides != term.divides});
  }
  return terms;
}

/// The product of `terms` with a norm in it, or null.
static Value recognize(GraphBuilder &b, ArrayRef<Term> terms) {
  for (const Term &divisor : terms) {
    std::optional<Deviation> deviation = matchDeviation(divisor.value);
    if (!deviation || deviation->exponent != (divisor.divides ? 0.5 : -0.5))
      continue;
    Moment moment = deviation->moment;
    for (const Term &numerator : terms) {
      Value input = matchNumerator(numerator.value, moment);
      if (!input || numerator.divides)
        continue;
      input = b.cast(input, elementTypeOf(numerator.value));
      Array result = b(b.normalize(input, moment.sum.getAxes(),
                                   deviation->epsilon, moment.isCentered)
                           .getResult());
      for (const Term &term : terms)
        if (&term != &divisor && &term != &numerator)
          result =
              term.divides ? result / b(term.value) : result * b(term.value);
      return result;
    }
  }
  return {};
}

static Value recognizeProduct(GraphBuilder &b, Operation *op) {
  for (std::optional<unsigned> opened : {std::optional<unsigned>(), {0U}, {1U}})
    if (Value result = recognize(b, getTerms(op, opened)))
      return result;
  return {};
}

/// The terms of a sum, two levels deep.
static void addSummands(Value value, bool isNegated, unsigned depth,
                        SmallVectorImpl<Summand> &summands) {
  Operation *op = value.getDefiningOp();
  if (depth == 2 || !isa_and_present<AddOp, SubOp, NegOp>(op)) {
    summands.push_back({value, isNegated});
    return;
  }
  for (OpOperand &operand : op->getOpOperands())
    addSummands(operand.get(),
                isNegated != (!isa<AddOp>(op) &&
                              &operand == &op->getOpOperands().back()),
                depth + 1, summands);
}

/// The mean in `summand`, if that is -mean * scale.
static Value matchShift(GraphBuilder &b, Summand summand, Value scale) {
  auto product = summand.value.getDefiningOp<MulOp>();
  if (!product || !llvm::is_contained(product->getOperands(), scale))
    return {};
  auto spread = getOtherOperand(product, scale).getDefiningOp<BroadcastOp>();
  if (!spread)
    return {};
  if (summand.isNegated)
    return spread;
  auto negation =
      skipReshapesAndCasts(spread.getInput()).getDefiningOp<NegOp>();
  if (!negation || negation.getType() != spread.getInput().getType())
    return {};
  return b.broadcast(negation.getInput(), shapeOf(spread), spread.getAxes());
}

/// TensorFlow writes x * scale + (bias - mean * scale). The ops of a guess that
/// fails are dead.
static Value recognizeSum(GraphBuilder &b, Operation *op) {
  SmallVector<Summand> summands;
  addSummands(op->getResult(0), /*isNegated=*/false, 0, summands);
  for (const Summand &scaled : summands) {
    auto product = scaled.value.getDefiningOp<MulOp>();
    if (!product || scaled.isNegated)
      continue;
    for (Value scale : product->getOperands()) {
      for (const Summand &shift : summands) {
        Value mean = &shift == &scaled ? Value() : matchShift(b, shift, scale);
        if (!mean)
          continue;
        Array guess = (b(getOtherOperand(product, scale)) - b(mean)) * b(scale);
        Value sum = recognizeProduct(b, guess.getDefiningOp());
        if (!sum)
          continue;
        for (const Summand &rest : summands)
          if (&rest != &scaled && &rest != &shift)
            sum = rest.isNegated ? b(sum) - b(rest.value)
                                 : b(sum) + b(rest.value);
        return sum;
      }
    }
  }
  return {};
}

namespace {
struct RecognizeNorms
    : headwater::impl::RecognizeNormsPassBase<RecognizeNorms> {
  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      if (!isa<MulOp, DivOp, AddOp, SubOp>(op) ||
          !typeOf(op->getResult(0)).isFloat())
        return;
      GraphBuilder b(op);
      if (Value result = isa<AddOp, SubOp>(op) ? recognizeSum(b, op)
                                               : recognizeProduct(b, op))
        op->getResult(0).replaceAllUsesWith(result);
    });
    eraseDeadOps(getOperation());
  }
};
} // namespace
