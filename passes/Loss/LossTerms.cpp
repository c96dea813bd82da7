#include "LossTerms.h"
#include "Recognize/Matching.h"

using namespace mlir;
using namespace headwater::graph;

/// How many ops before a sum or a divisor are looked at.
static constexpr unsigned kMaxDepth = 12;
/// How many ops may combine the terms. A loop may add one for each weight.
static constexpr unsigned kMaxOps = 2048;

/// What `value` is a copy of, perhaps in another shape or type.
static Value skipCopies(Value value) {
  while (isa_and_present<CastOp, ReshapeOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

/// The one number that fills `value`, or null.
static Value findScalar(Value value) {
  while (typeOf(value).getNumElements() != 1) {
    if (!isa_and_present<BroadcastOp, ReshapeOp>(value.getDefiningOp()))
      return {};
    value = value.getDefiningOp()->getOperand(0);
  }
  return value;
}

/// It may be taken an axis at a time.
bool LossTerms::isSumOverRows(Value value) const {
  value = skipCopies(value);
  auto sum = value.getDefiningOp<ReduceOp>();
  return flow.isSumOverRows(value) || (sum && sum.getKind() == Reduction::Sum &&
                                       isSumOverRows(sum.getInput()));
}

/// Whether the elements of `value` come from means over the batch, rather than
/// from its rows.
bool LossTerms::isMadeOfMeans(Value value, unsigned depth) const {
  Operation *op = value.getDefiningOp();
  if (!op || depth == kMaxDepth || !flow.isPooled(value))
    return false;
  if (auto mean = dyn_cast<DivOp>(op);
      mean && isSumOverRows(mean.getLhs()) &&
      (getRows().isConstant() || flow.isBatched(mean.getRhs())))
    return true;
  return llvm::any_of(op->getOperands(), [&](Value operand) {
    return isMadeOfMeans(operand, depth + 1);
  });
}

/// Whether the rows of `value` read a result of them all, as in a variance.
bool LossTerms::readsOwnStatistic(Value value, unsigned depth) const {
  Operation *op = value.getDefiningOp();
  if (!op || depth == kMaxDepth || !flow.isTrained(value))
    return false;
  return llvm::any_of(op->getOperands(), [&](Value operand) {
    return (flow.isPooled(operand) && flow.isTrained(operand) &&
            !flow.isPooled(value)) ||
           readsOwnStatistic(operand, depth + 1);
  });
}

/// Whether `value` is a number of rows or a sum of weights.
bool LossTerms::isCount(Value value) const {
  if (flow.isTrained(value))
    return false;
  Operation *op = skipCopies(value).getDefiningOp();
  if (isa_and_present<ExtentOp>(op))
    return flow.isBatched(value);
  return isSumOverRows(value) || (op && isDifferenceOfCounts(op));
}

/// With a fixed batch size, a constant stands for a count in
/// `elements - padding` and in `tokens - rows`.
bool LossTerms::isDifferenceOfCounts(Operation *op) const {
  std::optional<int64_t> rows = getRows().getConstant();
  if (!rows || !isa<SubOp>(op))
    return false;
  Value lhs = op->getOperand(0), rhs = op->getOperand(1);
  if (flow.isFixed(lhs))
    return isMadeOfCounts(rhs);
  std::optional<double> less = getSplat(rhs);
  return less && std::fmod(*less, *rows) == 0 && isSumOverRows(lhs);
}

/// Models clamp a count, add a little to it, or divide it by another.
bool LossTerms::isMadeOfCounts(Value divisor, unsigned depth) const {
  Operation *op = divisor.getDefiningOp();
  if (!op || depth == kMaxDepth || flow.isFixed(divisor))
    return false;
  if (isCount(divisor))
    return true;
  return (op->hasTrait<Pointwise>() || isa<ReshapeOp>(op)) &&
         llvm::all_of(op->getOperands(), [&](Value operand) {
           return flow.isFixed(operand) || isMadeOfCounts(operand, depth + 1);
         });
}

Value LossTerms::getWhole(Value divisor, GetTotal getTotal) {
  if (isCount(divisor) || !isMadeOfCounts(divisor))
    return b.reshape(b.cast(getTotal(divisor), elementTypeOf(divisor)),
                     shapeOf(divisor));
  Operation *op = divisor.getDefiningOp();
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return flow.isFixed(operand) ? operand : getWhole(operand, getTotal);
  });
  return cloneWith(b, op, operands, typeOf(divisor));
}

/// Whether a factor that is made of counts falls as they grow.
bool LossTerms::isReciprocal(Value factor) const {
  Operation *op = skipCopies(factor).getDefiningOp();
  if (!isa_and_present<MulOp, DivOp, PowOp, NegOp>(op))
    return false;
  if (isa<PowOp>(op))
    return getSplat(op->getOperand(1)).value_or(0) < 0;
  Value first = op->getOperand(0), last = op->getOperands().back();
  if (flow.isFixed(first))
    return isa<DivOp>(op) || isReciprocal(last);
  return (first == last || flow.isFixed(last)) && isReciprocal(first);
}

/// Takes in the ops that have been added.
void LossTerms::visitBetween(Operation *previous, Operation *next) {
  for (Operation *op = previous->getNextNode(); op != next;
       op = op->getNextNode())
    flow.visit(op);
}

/// The divisor that stands for a factor or a condition, or null unless it is
/// made of counts.
Value LossTerms::invert(Value factor, Type type, bool negate) {
  Value scalar = findScalar(factor);
  if (!scalar || !isMadeOfCounts(scalar))
    return {};
  // The mean of a fixed batch would grow with the number of parts.
  if (getRows().isConstant() && isMadeOfMeans(scalar, 0))
    return {};
  Value &inverse = inverses[{scalar, type, negate}];
  if (!inverse) {
    Operation *next = &*b.getInsertionPoint(), *previous = next->getPrevNode();
    inverse = 1 / b.cast(negate ? ~b(scalar) : scalar, type);
    visitBetween(previous, next);
  }
  return isMadeOfCounts(inverse) ? inverse : Value();
}

/// In `sum / (rows - 1)` the count is `rows`, unless the sum has that many
/// terms too.
void LossTerms::separateOffset(DivOp mean) {
  auto sum = skipCopies(mean.getLhs()).getDefiningOp<ReduceOp>();
  auto divisor =
      skipCopies(findScalar(mean.getRhs())).getDefiningOp<ExtentOp>();
  if (!sum || !divisor || typeOf(sum.getInput()).getNumElements().getOffset())
    return;
  int64_t offset = divisor.getValues()[0].getOffset();
  if (offset == 0)
    return;
  GraphBuilder before(mean);
  Operation *previous = mean->getPrevNode();
  Array count = before.splatExtent(divisor.getValues()[0] - offset,
                                   ArrayType::get({}, elementTypeOf(mean)));
  mean.getRhsMutable().assign(
      before.broadcastTo(count + static_cast<double>(offset), shapeOf(mean)));
  visitBetween(previous, mean);
}

/// For a value that will be added up over the parts. A product or a slice may
/// well be a sum over the rows, in another spelling.
void LossTerms::noteUnlessAdditive(Value value) {
  Operation *op = skipCopies(value).getDefiningOp();
  auto reduction = dyn_cast_if_present<ReduceOp>(op);
  if (op && getRows() != 1 && flow.isBatched(value) &&
      (reduction ? reduction.getKind() != Reduction::Sum
                 : op->hasTrait<Pointwise>()))
    inexact = op;
}

Array LossTerms::divide(Value value, Value divisor, Path path) {
  path.divisors.push_back(divisor);
  return b(value) / b.reshape(path.replace(path.divisors), {});
}

/// Whether `op` may give each row something that all rows went into, such as a
/// mean reward. A count's reciprocal is no such thing.
bool LossTerms::repeatsStatistic(BroadcastOp op) const {
  if (auto inverse = skipCopies(op.getInput()).getDefiningOp<DivOp>();
      inverse && flow.isFixed(inverse.getLhs()))
    return false;
  ArrayRef<int64_t> kept = op.getAxes();
  return kept.empty() || kept.front() != 0 || !flow.countsRows(shapeOf(op)[0]);
}

/// `summand` with a total for each count that divides it, as one does where the
/// weights of the rows add up to 1.
Value LossTerms::divideByTotals(Value summand, Path path) {
  Operation *op = summand.getDefiningOp();
  if (!op || path.depth++ == kMaxDepth || !flow.isBatched(summand))
    return summand;
  if (auto mean = dyn_cast<DivOp>(op); mean && mean.getType().isFloat()) {
    Value divisor = findScalar(mean.getRhs());
    if (divisor && isMadeOfCounts(divisor) && !isMadeOfMeans(divisor, 0))
      return divide(mean.getLhs(), divisor, path);
  }

  auto isTrained = [&](Value operand) { return flow.isTrained(operand); };
  auto sum = dyn_cast<ReduceOp>(op);
  auto copies = dyn_cast<BroadcastOp>(op);
  bool isLinear =
      isa<AddOp, SubOp, NegOp, CastOp, ReshapeOp, TransposeOp>(op) ||
      (sum && sum.getKind() == Reduction::Sum) ||
      (isa<MulOp, MatMulOp>(op) &&
       !llvm::all_of(op->getOperands(), isTrained)) ||
      (copies && !repeatsStatistic(copies));
  if (!isLinear)
    return summand;
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return divideByTotals(operand, path);
  });
  return llvm::equal(operands, op->getOperands())
             ? summand
             : cloneWith(b, op, operands, typeOf(summand));
}

Value LossTerms::weighByRows(Value value, const Path &path) {
  if (!rowCount)
    rowCount = b.splatExtent(getRows(), ArrayType::get({}, b.getF64Type()));
  Array share = divide(rowCount, rowCount, path);
  return b(value) * b.cast(share, elementTypeOf(value));
}

/// `mean` is `sum / divisor`.
Value LossTerms::getShareOfMean(Value mean, Value sum, Value divisor,
                                Path path) {
  if (!isMadeOfCounts(divisor)) {
    noteUnlessAdditive(sum);
    noteUnlessAdditive(divisor);
    return divide(sum, divisor, path);
  }
  Path inner = path;
  inner.divisors.push_back(divisor);
  inner.isAveraged = false;
  inner.isCounted = true;
  Operation *earlier = std::exchange(inexact, nullptr);
  Value share = divide(getShare(sum, inner), divisor, path);
  // What has been averaged, as in a variance, must not shrink once more.
  if (inexact && isMadeOfMeans(sum, 0))
    return weighByRows(mean, path);
  inexact = inexact ? inexact : earlier;
  return share;
}

/// As in `1 / count * sum` and `mean * rows`. Null for any other product.
Value LossTerms::getShareOfProduct(MulOp product, Path path) {
  Value term = product.getLhs(), factor = product.getRhs();
  if (!flow.isTrained(term))
    std::swap(term, factor);
  Value divisor = invert(factor, elementTypeOf(product));
  if (!divisor || !flow.isTrained(term) || readsOwnStatistic(term, 0))
    return {};
  if (isReciprocal(findScalar(factor)))
    return getShareOfMean(product, term, divisor, path);
  // In a fixed batch, a count that multiplies may undo a constant that divides.
  if (getRows().isConstant() &&
      !elementTypeOf(skipCopies(findScalar(factor))).isInteger(1))
    return {};
  Path inner = path;
  inner.divisors.push_back(divisor);
  return divide(getShare(term, inner), divisor, path);
}

/// As in `where(count > 0, sum / count, 0)`. Null unless counts decide.
Value LossTerms::getShareOfChoice(WhereOp choice, const Path &path) {
  Array total = b.splatLike(0, choice);
  for (bool negate : {false, true}) {
    Value term = choice->getOperand(negate ? 2 : 1);
    if (getSplat(term) == 0)
      continue;
    Value divisor = invert(choice->getOperand(0), b.getF32Type(), negate);
    if (!divisor)
      return {};
    Path inner = path;
    inner.divisors.push_back(divisor);
    Array holds = equal(b.reshape(path.replace(inner.divisors), {}), 1);
    Operation *earlier = std::exchange(inexact, nullptr);
    Array share = b(getShare(term, inner));
    // What each part computes for itself needs that part's own guard.
    if (inexact)
      return {};
    inexact = earlier;
    total = where(holds, share, total);
  }
  return total;
}

/// The operands that `op` is linear in, if it combines pooled values so.
SmallVector<unsigned> LossTerms::getLinearOperands(Operation *op) const {
  SmallVector<unsigned> batched;
  for (auto [i, operand] : llvm::enumerate(op->getOperands())) {
    if (!flow.isBatched(operand))
      continue;
    if (!flow.isPooled(operand) || !typeOf(operand).isFloat())
      return {};
    batched.push_back(i);
  }
  if (batched.empty())
    return {};
  if (isa<AddOp, SubOp, ConcatOp, PadOp>(op))
    return llvm::to_vector(llvm::seq(op->getNumOperands()));
  if (isa<WhereOp>(op))
    return {1, 2};
  if (isa<MulOp, MatMulOp>(op) && batched.size() == 1)
    return batched;
  auto sum = dyn_cast<ReduceOp>(op);
  if (batched.back() == 0 &&
      (sum ? sum.getKind() == Reduction::Sum
           : isa<NegOp, DivOp, CastOp, ReshapeOp, BroadcastOp, TransposeOp,
                 SliceOp, GatherOp>(op)))
    return batched;
  return {};
}

/// Null unless `op` divides, multiplies or chooses by a number of the batch.
Value LossTerms::getShareByCounts(Operation *op, const Path &path) {
  if (!isa<DivOp, MulOp, WhereOp>(op) || !typeOf(op->getResult(0)).isFloat())
    return {};
  if (auto product = dyn_cast<MulOp>(op))
    return getShareOfProduct(product, path);
  if (auto choice = dyn_cast<WhereOp>(op))
    return getShareOfChoice(choice, path);
  auto mean = cast<DivOp>(op);
  if (flow.isTrained(mean.getRhs()) || !findScalar(mean.getRhs()))
    return {};
  separateOffset(mean);
  return getShareOfMean(mean, mean.getLhs(), findScalar(mean.getRhs()), path);
}

Value LossTerms::getShare(Value value, Path path) {
  Operation *op = value.getDefiningOp();
  if (!flow.isBatched(value))
    return weighByRows(value, path);

  if (op && flow.isPooled(value) && visited++ < kMaxOps) {
    auto quotient = dyn_cast<DivOp>(op);
    if (SmallVector<unsigned> linear = getLinearOperands(op); !linear.empty()) {
      path.isAveraged |=
          quotient && flow.isFixed(quotient.getRhs()) && !path.isCounted;
      SmallVector<Value> shares(op->getOperands());
      for (unsigned i : linear)
        shares[i] = getShare(shares[i], path);
      return cloneWith(b, op, shares, typeOf(value));
    }
    if (Value share = getShareByCounts(op, path))
      return share;
  }

  // What a count divides is a sum, unless it is seen to be a mean.
  bool hasMeans = isMadeOfMeans(value, 0);
  if (path.isCounted && !hasMeans) {
    noteUnlessAdditive(value);
    return divideByTotals(value, path);
  }
  // Where the rows' axis is not known, any sum is taken to be over it.
  auto reduction = dyn_cast_if_present<ReduceOp>(op);
  bool isSum = flow.isSumOverRows(value) ||
               (reduction && reduction.getKind() == Reduction::Sum &&
                !flow.isPooled(reduction.getInput()));
  // With a fixed batch size, the count of a mean is just a constant.
  if (isSum && !(path.isAveraged && getRows().isConstant())) {
    Value sum = divideByTotals(value, {path.replace, path.divisors});
    if (getRows() != 1 || sum != value)
      return sum;
    ambiguous = op;
  }
  if (op && getRows() != 1 && !isSum)
    inexact = op;
  return weighByRows(value, path);
}

Value LossTerms::getShare(Value loss, ReplaceDivisor replace) {
  visited = 0;
  return getShare(loss, Path{replace});
}
