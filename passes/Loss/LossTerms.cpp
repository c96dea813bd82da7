#include "LossTerms.h"
#include "Recognize/Matching.h"

using namespace mlir;
using namespace headwater::graph;

/// How many ops before a loss or its sum are looked at.
static constexpr unsigned kMaxDepth = 12;

LossTerms::LossTerms(Model model) : b(model.getReturn()) {
  for (BlockArgument argument : llvm::reverse(model.getArguments())) {
    if (getRole(argument) == Role::Parameter)
      trained.insert(argument);
    if (getRole(argument) != Role::Input ||
        !isa<ArrayType>(argument.getType()) || rankOf(argument) == 0)
      continue;
    batched.insert(argument);
    // Beside a batch of any size, an input of fixed size is a table.
    if (Extent length = shapeOf(argument)[0];
        rows.isConstant() || !length.isConstant())
      rows = length;
  }
  for (Operation &op : model.getBody()) {
    bool mentionsRows = false;
    walkExtents(&op,
                [&](Extent extent) { mentionsRows |= dependsOnBatch(extent); });
    for (DenseSet<Value> *set : {&trained, &batched})
      if ((set == &batched && mentionsRows) ||
          llvm::any_of(op.getOperands(),
                       [&](Value v) { return set->count(v); }))
        set->insert_range(op.getResults());
  }
}

/// Any count is taken to, such as that of the rows that a mask picks.
bool LossTerms::dependsOnBatch(Extent extent) const {
  bool depends = hasCount(extent);
  extent.walkSymbols([&](Extent symbol) { depends |= symbol == rows; });
  return depends;
}

/// What `value` is a copy of, perhaps in another shape or type.
static Value skipCopies(Value value) {
  while (isa_and_present<CastOp, ReshapeOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

bool LossTerms::isSumOverRows(Value value) const {
  auto sum = skipCopies(value).getDefiningOp<ReduceOp>();
  if (!sum || sum.getKind() != Reduction::Sum || !batched.contains(sum))
    return false;
  return llvm::any_of(sum.getAxes(), [&](int64_t axis) {
    Extent length = shapeOf(sum.getInput())[axis];
    return dependsOnBatch(length) ||
           (rows.isConstant() && axis == 0 && exactDiv(length, rows));
  });
}

/// Whether the elements of `value` come from means over the batch, rather than
/// from its rows.
bool LossTerms::isMadeOfMeans(Value value, unsigned depth) const {
  Operation *op = value.getDefiningOp();
  if (!op || depth == kMaxDepth || !batched.contains(value) ||
      !(op->hasTrait<Pointwise>() || isa<ReshapeOp, TransposeOp, ReduceOp>(op)))
    return false;
  if (auto mean = dyn_cast<DivOp>(op);
      mean && isSumOverRows(mean.getLhs()) &&
      (rows.isConstant() || batched.contains(mean.getRhs())))
    return true;
  return llvm::any_of(op->getOperands(), [&](Value operand) {
    return isMadeOfMeans(operand, depth + 1);
  });
}

/// Whether `value` is a number of rows or a sum of weights.
bool LossTerms::isCount(Value value) const {
  return !trained.contains(value) &&
         (skipCopies(value).getDefiningOp<ExtentOp>() ? batched.contains(value)
                                                      : isSumOverRows(value));
}

/// Models clamp a count, add a little to it, or divide it by another.
bool LossTerms::isMadeOfCounts(Value divisor, unsigned depth) const {
  Operation *op = divisor.getDefiningOp();
  if (!op || depth == kMaxDepth || isFixed(divisor))
    return false;
  if (isCount(divisor))
    return true;
  return (op->hasTrait<Pointwise>() || isa<ReshapeOp>(op)) &&
         llvm::all_of(op->getOperands(), [&](Value operand) {
           return isFixed(operand) || isMadeOfCounts(operand, depth + 1);
         });
}

Value LossTerms::getWhole(Value divisor, GetTotal getTotal) {
  if (isCount(divisor) || !isMadeOfCounts(divisor))
    return b.reshape(b.cast(getTotal(divisor), elementTypeOf(divisor)),
                     shapeOf(divisor));
  Operation *op = divisor.getDefiningOp();
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return isFixed(operand) ? operand : getWhole(operand, getTotal);
  });
  return cloneWith(b, op, operands, typeOf(divisor));
}

/// In `sum / (rows - 1)` the count is `rows`, unless the sum has that many
/// terms too.
void LossTerms::separateOffset(DivOp mean) {
  auto sum = skipCopies(mean.getLhs()).getDefiningOp<ReduceOp>();
  auto divisor = skipCopies(mean.getRhs()).getDefiningOp<ExtentOp>();
  if (!sum || !divisor || typeOf(sum.getInput()).getNumElements().getOffset())
    return;
  int64_t offset = divisor.getValues()[0].getOffset();
  if (offset == 0)
    return;
  GraphBuilder before(mean);
  Array count =
      before.splatExtent(divisor.getValues()[0] - offset, mean.getType());
  Array same = count + static_cast<double>(offset);
  batched.insert(count);
  batched.insert(same);
  mean.getRhsMutable().assign(same);
}

/// For a value that will be added up over the parts. A product or a slice may
/// well be a sum over the rows, in another spelling.
void LossTerms::noteUnlessAdditive(Value value) {
  Operation *op = skipCopies(value).getDefiningOp();
  auto reduction = dyn_cast_if_present<ReduceOp>(op);
  if (op && rows != 1 && batched.contains(value) &&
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
      inverse && isFixed(inverse.getLhs()))
    return false;
  ArrayRef<int64_t> kept = op.getAxes();
  return kept.empty() || kept.front() != 0 || shapeOf(op)[0] != rows;
}

/// `summand` with a total for each count that divides it, as one does where the
/// weights of the rows add up to 1.
Value LossTerms::divideByTotals(Value summand, Path path) {
  Operation *op = summand.getDefiningOp();
  if (!op || path.depth++ == kMaxDepth || !batched.contains(summand))
    return summand;
  if (auto mean = dyn_cast<DivOp>(op); mean && mean.getType().isFloat()) {
    auto copies = mean.getRhs().getDefiningOp<BroadcastOp>();
    Value divisor = copies ? copies.getInput() : mean.getRhs();
    if (typeOf(divisor).getNumElements() == 1 && isMadeOfCounts(divisor) &&
        !isMadeOfMeans(divisor, 0))
      return divide(mean.getLhs(), divisor, path);
  }

  auto isTrained = [&](Value operand) { return trained.contains(operand); };
  auto sum = dyn_cast<ReduceOp>(op);
  auto copies = dyn_cast<BroadcastOp>(op);
  bool isLinear =
      isa<AddOp, SubOp, NegOp, CastOp, ReshapeOp, TransposeOp>(op) ||
      (sum && sum.getKind() == Reduction::Sum) ||
      (isa<MulOp>(op) && !llvm::all_of(op->getOperands(), isTrained)) ||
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
    rowCount = b.splatExtent(rows, ArrayType::get({}, b.getF64Type()));
  Array share = divide(rowCount, rowCount, path);
  return b(value) *
         b.reshape(b.cast(share, elementTypeOf(value)), shapeOf(value));
}

Value LossTerms::getShareOfMean(DivOp mean, Path path) {
  separateOffset(mean);
  Value divisor = mean.getRhs();
  if (!isMadeOfCounts(divisor)) {
    noteUnlessAdditive(mean.getLhs());
    noteUnlessAdditive(divisor);
    return divide(mean.getLhs(), divisor, path);
  }
  Path inner = path;
  inner.divisors.push_back(divisor);
  inner.isAveraged = false;
  return divide(getShare(mean.getLhs(), inner), divisor, path);
}

Value LossTerms::getShare(Value value, Path path) {
  Operation *op = value.getDefiningOp();
  // A copy of `op`, which is linear in these operands, on their shares.
  auto through = [&](ArrayRef<unsigned> operands) {
    SmallVector<Value> shares(op->getOperands());
    for (unsigned i : operands)
      shares[i] = getShare(shares[i], path);
    return cloneWith(b, op, shares, typeOf(value));
  };
  auto isScalar = [](Value operand) {
    auto type = dyn_cast<ArrayType>(operand.getType());
    return type && type.isFloat() && type.getNumElements() == 1;
  };

  if (op && path.depth++ < kMaxDepth && batched.contains(value) &&
      llvm::all_of(op->getOperands(), isScalar)) {
    if (isa<AddOp, SubOp>(op))
      return through({0, 1});
    if (isa<NegOp, CastOp, ReshapeOp, BroadcastOp>(op))
      return through(0U);
    if (isa<MulOp, DivOp>(op) && !batched.contains(op->getOperand(1))) {
      path.isAveraged |=
          isa<DivOp>(op) && isFixed(op->getOperand(1)) && path.divisors.empty();
      return through(0U);
    }
    if (isa<MulOp>(op) && !batched.contains(op->getOperand(0)))
      return through(1U);
    if (auto mean = dyn_cast<DivOp>(op); mean && !trained.count(mean.getRhs()))
      return getShareOfMean(mean, path);
  }

  // What a count divides is a sum, unless it is seen to be a mean.
  bool hasMeans = isMadeOfMeans(value, 0);
  if (!path.divisors.empty() && batched.contains(value) && !hasMeans) {
    noteUnlessAdditive(value);
    return value;
  }
  // With a fixed batch size, the count of a mean is just a constant.
  auto sum = dyn_cast_if_present<ReduceOp>(op);
  bool isSum = sum && sum.getKind() == Reduction::Sum;
  if (isSum && batched.contains(value) && !hasMeans &&
      !(path.isAveraged && rows.isConstant()))
    return divideByTotals(value, {path.replace});
  if (op && batched.contains(value) && rows != 1 && !isSum)
    inexact = op;
  return weighByRows(value, path);
}

Value LossTerms::getShare(Value loss, ReplaceDivisor replace) {
  return getShare(loss, Path{replace});
}
