#include "LossTerms.h"
#include "Recognize/Matching.h"

using namespace mlir;
using namespace headwater::graph;

/// How many ops before a loss or its sum are looked at.
static constexpr unsigned kMaxDepth = 12;

LossTerms::LossTerms(Model model, std::function<Value(Value)> makeTotal)
    : makeTotal(std::move(makeTotal)), b(model.getReturn()) {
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

/// The one count of rows or sum of weights that the scalar `divisor` is made
/// of, if there is one. Models clamp a count, or add a little to it.
Value LossTerms::findCount(Value divisor, unsigned depth) const {
  Operation *op = divisor.getDefiningOp();
  if (!op || depth == kMaxDepth || trained.contains(divisor))
    return {};
  if (skipCopies(divisor).getDefiningOp<ExtentOp>() ? batched.contains(divisor)
                                                    : isSumOverRows(divisor))
    return divisor;
  if (!op->hasTrait<Pointwise>() && !isa<ReshapeOp>(op))
    return {};
  Value count;
  for (Value operand : op->getOperands()) {
    if (isFixed(operand))
      continue;
    Value own = findCount(operand, depth + 1);
    if (!own || (count && own != count))
      return {};
    count = own;
  }
  return count;
}

/// `value`, computed from `total` instead of `count`.
Value LossTerms::substitute(Value value, Value count, Value total) {
  if (value == count)
    return total;
  if (isFixed(value))
    return value;
  Operation *op = value.getDefiningOp();
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return substitute(operand, count, total);
  });
  return cloneWith(b, op, operands, typeOf(value));
}

Array LossTerms::getTotal(Value divisor) {
  Value count = findCount(divisor);
  if (!count)
    count = divisor;
  if (!totals.contains(count))
    totals[count] = makeTotal(count);
  if (!totals[count])
    return b.splatLike(INFINITY, divisor);
  return b(substitute(
      divisor, count,
      b.reshape(b.cast(totals[count], elementTypeOf(count)), shapeOf(count))));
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
Value LossTerms::divideByTotals(Value summand, unsigned depth) {
  Operation *op = summand.getDefiningOp();
  if (!op || depth == kMaxDepth || !batched.contains(summand))
    return summand;
  if (auto mean = dyn_cast<DivOp>(op); mean && mean.getType().isFloat()) {
    auto copies = mean.getRhs().getDefiningOp<BroadcastOp>();
    Value divisor = copies ? copies.getInput() : mean.getRhs();
    if (typeOf(divisor).getNumElements() == 1 && findCount(divisor) &&
        !isMadeOfMeans(divisor, 0))
      return b(mean.getLhs()) / b.reshape(getTotal(divisor), {});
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
    return divideByTotals(operand, depth + 1);
  });
  return llvm::equal(operands, op->getOperands())
             ? summand
             : cloneWith(b, op, operands, typeOf(summand));
}

Value LossTerms::weighByRows(Value value) {
  if (!rowCount)
    rowCount = b.splatExtent(rows, ArrayType::get({}, b.getF64Type()));
  Array share = rowCount / getTotal(rowCount);
  return b(value) *
         b.reshape(b.cast(share, elementTypeOf(value)), shapeOf(value));
}

Value LossTerms::getShare(Value value, unsigned depth, bool isAveraged) {
  Operation *op = value.getDefiningOp();
  // A copy of `op`, which is linear in these operands, on their shares.
  auto through = [&](ArrayRef<unsigned> operands, bool averages = false) {
    SmallVector<Value> shares(op->getOperands());
    for (unsigned i : operands)
      shares[i] = getShare(shares[i], depth + 1, isAveraged || averages);
    return cloneWith(b, op, shares, typeOf(value));
  };

  if (op && depth < kMaxDepth && batched.contains(value) &&
      llvm::all_of(
          op->getOperands(),
          [](Value operand) {
            auto type = dyn_cast<ArrayType>(operand.getType());
            return type && type.isFloat() && type.getNumElements() == 1;
          })) {
    if (isa<AddOp, SubOp>(op))
      return through({0, 1});
    if (isa<NegOp, CastOp, ReshapeOp, BroadcastOp>(op))
      return through(0U);
    if (isa<MulOp, DivOp>(op) && isFixed(op->getOperand(1)))
      return through(0U, isa<DivOp>(op));
    if (isa<MulOp>(op) && isFixed(op->getOperand(0)))
      return through(1U);
    if (auto mean = dyn_cast<DivOp>(op); mean && !trained.count(mean.getRhs()))
      return b(mean.getLhs()) / getTotal(mean.getRhs());
  }

  // With a fixed batch size, the count of a mean is just a constant.
  auto sum = dyn_cast_if_present<ReduceOp>(op);
  if (sum && sum.getKind() == Reduction::Sum && batched.contains(value) &&
      !(isAveraged && rows.isConstant()) && !isMadeOfMeans(value, 0))
    return divideByTotals(value, 0);
  if (op && batched.contains(value) && rows != 1 &&
      !(sum && sum.getKind() == Reduction::Sum))
    inexact = op;
  return weighByRows(value);
}
