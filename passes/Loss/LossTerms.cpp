#include "LossTerms.h"
#include "Recognize/Matching.h"

using namespace mlir;
using namespace headwater::graph;

/// How many conditions may guard a term. Each can double the number of terms.
static constexpr unsigned kMaxGuards = 3;
/// How many ops may combine the terms. A loop may add one for each weight.
static constexpr unsigned kMaxOps = 2048;

/// Whether the rows of `value` read a result of them all, as in a variance.
bool LossTerms::readsOwnStatistic(Value value, unsigned depth) const {
  Operation *op = value.getDefiningOp();
  if (!op || depth == kMaxLossDepth || !flow.isTrained(value))
    return false;
  return llvm::any_of(op->getOperands(), [&](Value operand) {
    return (flow.isPooled(operand) && flow.isTrained(operand) &&
            !flow.isPooled(value)) ||
           readsOwnStatistic(operand, depth + 1);
  });
}

/// For a value that will be added up over the parts. A product or a slice may
/// well be a sum over the rows in another spelling, but the largest are not.
void LossTerms::noteUnlessAdditive(Value value) {
  Operation *op = skipCopies(value).getDefiningOp();
  auto reduction = dyn_cast_if_present<ReduceOp>(op);
  auto choice = dyn_cast_if_present<GatherOp>(op);
  auto isBatched = [&](Value index) { return flow.isBatched(index); };
  if (!op || getRows() == 1 || !flow.isBatched(value))
    return;
  if (op->hasTrait<Pointwise>() ||
      (reduction && reduction.getKind() != Reduction::Sum) ||
      (choice && llvm::any_of(choice.getIndices(), isBatched)))
    inexact = op;
}

Array LossTerms::divide(Value value, Value divisor, Path path) {
  path.divisors.push_back(divisor);
  return b(value) / b.reshape(path.replace(path.divisors), {});
}

/// Whether `op` may give each row something that all rows went into, such as a
/// mean reward. A count's reciprocal is no such thing.
bool LossTerms::repeatsStatistic(BroadcastOp op) const {
  if (counts.isReciprocal(op.getInput()))
    return false;
  ArrayRef<int64_t> kept = op.getAxes();
  return kept.empty() || kept.front() != 0 || !flow.countsRows(shapeOf(op)[0]);
}

/// `summand` with a total for each count that divides it, as one does where the
/// weights of the rows add up to 1.
Value LossTerms::divideByTotals(Value summand, Path path) {
  Operation *op = summand.getDefiningOp();
  if (!op || path.depth++ == kMaxLossDepth || !flow.isBatched(summand) ||
      !typeOf(summand).isFloat())
    return summand;
  auto isOfCounts = [&](Value scalar) {
    return scalar && counts.isMadeOfCounts(scalar) &&
           !counts.isMadeOfMeans(scalar);
  };
  Value divisor = isa<DivOp>(op) ? findScalar(op->getOperand(1)) : Value();
  if (isOfCounts(divisor)) {
    Path inner = path;
    inner.divisors.push_back(counts.getDivisor(divisor, path.sum));
    return divide(divideByTotals(op->getOperand(0), inner),
                  inner.divisors.back(), path);
  }
  if (isOfCounts(findScalar(summand)) && counts.isReciprocal(summand))
    if (Value count = counts.invert(summand, path.sum, elementTypeOf(summand)))
      return divide(b.splatLike(1, summand), count, path);
  if (auto choice = dyn_cast<WhereOp>(op))
    if (Value chosen = choose(choice, path, &LossTerms::divideByTotals))
      return chosen;

  auto sum = dyn_cast<ReduceOp>(op);
  auto copies = dyn_cast<BroadcastOp>(op);
  bool isProduct = isa<MulOp, MatMulOp>(op);
  bool isLinear =
      isa<AddOp, SubOp, NegOp, CastOp, ReshapeOp, TransposeOp, WhereOp>(op) ||
      isProduct || (divisor && !flow.isBatched(divisor)) ||
      (sum && sum.getKind() == Reduction::Sum) ||
      (copies && !repeatsStatistic(copies));
  if (!isLinear)
    return summand;

  // What divides one factor divides the next too. A scalar or a quotient comes
  // first, since the terms of a sum may each have their own divisors.
  Divisors deepest = path.divisors;
  auto record = [&, replace = path.replace](const Divisors &divisors) {
    if (isProduct && divisors.size() > deepest.size())
      deepest = divisors;
    return replace(divisors);
  };
  path.replace = record;
  SmallVector<Value> operands(op->getOperands());
  auto order = llvm::to_vector(llvm::make_pointer_range(operands));
  std::ranges::stable_partition(order, [](const Value *operand) {
    return findScalar(*operand) || operand->getDefiningOp<DivOp>();
  });
  for (Value *operand : order) {
    path.divisors = deepest;
    *operand = divideByTotals(*operand, path);
  }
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
  if (!counts.isMadeOfCounts(divisor)) {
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
  if (inexact && counts.isMadeOfMeans(sum))
    return weighByRows(mean, path);
  inexact = inexact ? inexact : earlier;
  return share;
}

/// As in `1 / count * sum` and `mean * rows`. Null for any other product.
Value LossTerms::getShareOfProduct(MulOp product, Path path) {
  Value term = product.getLhs(), factor = product.getRhs();
  if (!flow.isTrained(term) || counts.isMadeOfCounts(term))
    std::swap(term, factor);
  Value divisor = counts.invert(factor, term, elementTypeOf(product));
  if (!divisor || !flow.isTrained(term) || readsOwnStatistic(term, 0))
    return {};
  if (counts.isReciprocal(findScalar(factor)))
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
Value LossTerms::choose(WhereOp choice, const Path &path, Rewrite rewrite) {
  if (path.guards == kMaxGuards)
    return {};
  // `if count > 0: loss += term` has the loss so far on both sides.
  std::array<Value, 2> terms = {choice.getOnTrue(), choice.getOnFalse()};
  Value common;
  for (unsigned side : {0, 1}) {
    auto sum = common ? AddOp() : terms[side].getDefiningOp<AddOp>();
    if (sum && llvm::is_contained(sum->getOperands(), terms[1 - side])) {
      common = std::exchange(terms[1 - side], Value());
      terms[side] = getOtherOperand(sum, common);
    }
  }

  Array total = b.splatLike(0, choice);
  for (auto [negate, term] : llvm::enumerate(terms)) {
    if (!term || getSplat(term) == 0)
      continue;
    Value divisor =
        counts.invert(choice->getOperand(0), term, b.getF32Type(), negate);
    if (!divisor)
      return {};
    Path inner = path;
    inner.divisors.push_back(divisor);
    ++inner.guards;
    Array holds = equal(b.reshape(path.replace(inner.divisors), {}), 1);
    Operation *earlier = std::exchange(inexact, nullptr);
    Array share = b((this->*rewrite)(term, inner));
    // What each part computes for itself needs that part's own guard.
    if (inexact)
      return {};
    inexact = earlier;
    total = where(holds, share, total);
  }
  return common ? total + b((this->*rewrite)(common, path)) : total;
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
    return choose(choice, path, &LossTerms::getShare);
  auto mean = cast<DivOp>(op);
  Value sum = mean.getLhs(), divisor = findScalar(mean.getRhs());
  if (!divisor || (flow.isTrained(divisor) && !counts.isMadeOfCounts(divisor)))
    return {};
  return getShareOfMean(mean, sum, counts.getDivisor(divisor, sum), path);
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

  path.sum = value;
  // What a count divides is a sum, unless it is seen to be a mean.
  bool hasMeans = counts.isMadeOfMeans(value);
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
    Value sum = divideByTotals(value, path);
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
