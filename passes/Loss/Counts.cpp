#include "Counts.h"
#include "Recognize/Matching.h"

using namespace mlir;
using namespace headwater::graph;

static bool isReshape(Operation *op) {
  return isa_and_present<ReshapeOp>(op) ||
         (isa_and_present<BroadcastOp>(op) &&
          typeOf(op->getResult(0)).getNumElements() == 1);
}

Value headwater::graph::skipCopies(Value value) {
  while (isReshape(value.getDefiningOp()) ||
         (value.getDefiningOp<CastOp>() && !elementTypeOf(value).isInteger(1)))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

Value headwater::graph::findScalar(Value value) {
  while (typeOf(value).getNumElements() != 1) {
    if (!isa_and_present<BroadcastOp, ReshapeOp>(value.getDefiningOp()))
      return {};
    value = value.getDefiningOp()->getOperand(0);
  }
  return value;
}

/// It may be taken an axis at a time.
bool Counts::isSumOverRows(Value value) const {
  value = skipCopies(value);
  auto sum = value.getDefiningOp<ReduceOp>();
  return flow.isSumOverRows(value) || (sum && sum.getKind() == Reduction::Sum &&
                                       isSumOverRows(sum.getInput()));
}

bool Counts::isMadeOfMeans(Value value, unsigned depth) const {
  Operation *op = value.getDefiningOp();
  if (!op || depth == kMaxLossDepth || !flow.isPooled(value))
    return false;
  if (auto mean = dyn_cast<DivOp>(op);
      mean && isSumOverRows(mean.getLhs()) &&
      (flow.getRows().isConstant() || flow.isBatched(mean.getRhs())))
    return true;
  return llvm::any_of(op->getOperands(), [&](Value operand) {
    return isMadeOfMeans(operand, depth + 1);
  });
}

bool Counts::isCount(Value value) const {
  if (flow.isTrained(value))
    return false;
  Operation *op = skipCopies(value).getDefiningOp();
  if (isa_and_present<ExtentOp>(op))
    return flow.isBatched(value);
  return isSumOverRows(value) || (op && isDifferenceOfCounts(op));
}

/// With a fixed batch size, a constant stands for a count in
/// `elements - padding` and in `tokens - rows`.
bool Counts::isDifferenceOfCounts(Operation *op) const {
  std::optional<int64_t> rows = flow.getRows().getConstant();
  if (!rows || !isa<SubOp>(op))
    return false;
  Value lhs = op->getOperand(0), rhs = op->getOperand(1);
  if (flow.isFixed(lhs))
    return isMadeOfCounts(rhs);
  std::optional<double> less = getSplat(rhs);
  return less && std::fmod(*less, *rows) == 0 && isSumOverRows(lhs);
}

bool Counts::isMadeOfCounts(Value value, unsigned depth) const {
  Operation *op = value.getDefiningOp();
  if (!op || depth == kMaxLossDepth || !flow.isBatched(value))
    return false;
  if (isCount(value))
    return true;
  return (op->hasTrait<Pointwise>() || isReshape(op)) &&
         llvm::all_of(op->getOperands(), [&](Value operand) {
           return !flow.isBatched(operand) ||
                  isMadeOfCounts(operand, depth + 1);
         });
}

Value Counts::getWhole(Value divisor, GetTotal getTotal) {
  if (isCount(divisor) || !isMadeOfCounts(divisor))
    return b.reshape(b.cast(getTotal(divisor), elementTypeOf(divisor)),
                     shapeOf(divisor));
  Operation *op = divisor.getDefiningOp();
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return flow.isBatched(operand) ? getWhole(operand, getTotal) : operand;
  });
  return cloneWith(b, op, operands, typeOf(divisor));
}

bool Counts::isReciprocal(Value factor, unsigned depth) const {
  Operation *op = skipCopies(factor).getDefiningOp();
  if (depth == kMaxLossDepth ||
      !isa_and_present<MulOp, DivOp, PowOp, NegOp, WhereOp>(op))
    return false;
  auto falls = [&](Value operand) { return isReciprocal(operand, depth + 1); };
  if (isa<WhereOp>(op))
    return llvm::any_of(op->getOperands().drop_front(), falls);
  if (isa<PowOp>(op))
    return getSplat(op->getOperand(1)).value_or(0) < 0;
  Value first = op->getOperand(0), last = op->getOperands().back();
  if (!flow.isBatched(first))
    return isa<DivOp>(op) || falls(last);
  return (first == last || !flow.isBatched(last)) && falls(first);
}

/// How many factors of `term` grow with the batch, if all those are symbols.
std::optional<unsigned> Counts::getDegree(const ExtentTerm &term) const {
  unsigned degree = 0;
  for (const ExtentAtom *atom : term.factors) {
    Extent factor = Extent::get(atom);
    if (!flow.dependsOnBatch(factor))
      continue;
    if (!factor.isSymbol())
      return std::nullopt;
    ++degree;
  }
  return degree;
}

/// Whether the extent of the whole batch is the sum of those of its parts.
bool Counts::addsUp(Extent extent) const {
  return extent.getOffset() == 0 &&
         llvm::all_of(extent.getTerms(), [&](const ExtentTerm &term) {
           return getDegree(term) == 1;
         });
}

/// Only the pairs within each part are seen, so only those may be counted.
bool Counts::countsPairs(Extent extent) const {
  return llvm::any_of(extent.getTerms(), [&](const ExtentTerm &term) {
    const auto *twice = std::ranges::adjacent_find(term.factors);
    return twice != term.factors.end() &&
           flow.dependsOnBatch(Extent::get(*twice));
  });
}

bool Counts::hasTermsThatAddUp(Value sum, unsigned depth) const {
  Operation *op = sum.getDefiningOp();
  if (!op || depth == kMaxLossDepth || !flow.isBatched(sum))
    return true;
  if (!flow.isPooled(sum))
    return addsUp(typeOf(sum).getNumElements());
  return llvm::all_of(op->getOperands(), [&](Value operand) {
    return !flow.isTrained(operand) || hasTermsThatAddUp(operand, depth + 1);
  });
}

/// A float64 scalar, in which each extent of the batch is a count.
Array Counts::spellOut(Extent extent) {
  if (!flow.dependsOnBatch(extent) || addsUp(extent) || countsPairs(extent))
    return b.splatExtent(extent, ArrayType::get({}, b.getF64Type()));
  if (const ExtentAtom *atom = extent.getAtom()) {
    Array lhs = spellOut(atom->lhs), rhs = spellOut(atom->rhs);
    if (atom->kind == ExtentAtom::Kind::FloorDiv)
      return floor(lhs / rhs);
    return atom->kind == ExtentAtom::Kind::Min ? min(lhs, rhs) : max(lhs, rhs);
  }
  Array total = spellOut(extent.getOffset());
  for (const ExtentTerm &term : extent.getTerms()) {
    if (getDegree(term).value_or(2) < 2) {
      total = total + spellOut(Extent::sum({term}));
      continue;
    }
    Array part = spellOut(term.coefficient);
    for (const ExtentAtom *atom : term.factors)
      part = part * spellOut(Extent::get(atom));
    total = total + part;
  }
  return total;
}

/// For a scalar that is made of counts.
Value Counts::spellOutExtents(Value value) {
  if (Value known = spelled.lookup(value))
    return known;
  Operation *op = value.getDefiningOp();
  if (!flow.isBatched(value))
    return value;
  if (auto extents = dyn_cast<ExtentOp>(op)) {
    Extent extent = extents.getValues()[0];
    if (addsUp(extent) || countsPairs(extent))
      return value;
    return spelled[value] = build([&] {
             return b.reshape(b.cast(spellOut(extent), b.getI64Type()),
                              shapeOf(value));
           });
  }
  if (!op->hasTrait<Pointwise>() && !isReshape(op))
    return value;
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return spellOutExtents(operand);
  });
  if (llvm::equal(operands, op->getOperands()))
    return value;
  return spelled[value] =
             build([&] { return cloneWith(b, op, operands, typeOf(value)); });
}

/// Has the flow take in the ops that `create` adds.
Value Counts::build(function_ref<Value()> create) {
  Operation *next = &*b.getInsertionPoint(), *previous = next->getPrevNode();
  Value result = create();
  flow.visitBetween(previous, next);
  return result;
}

Value Counts::getDivisor(Value scalar, Value sum) {
  return isMadeOfCounts(scalar) && hasTermsThatAddUp(sum)
             ? spellOutExtents(scalar)
             : scalar;
}

Value Counts::invert(Value factor, Value sum, Type type, bool negate) {
  Value scalar = findScalar(factor);
  if (!scalar || !isMadeOfCounts(scalar))
    return {};
  // The mean of a fixed batch would grow with the number of parts.
  if (flow.getRows().isConstant() && isMadeOfMeans(scalar))
    return {};
  scalar = elementTypeOf(skipCopies(scalar)).isInteger(1)
               ? spellOutExtents(scalar)
               : getDivisor(scalar, sum);
  Value &inverse = inverses[{scalar, type, negate}];
  if (!inverse)
    inverse =
        build([&] { return 1 / b.cast(negate ? ~b(scalar) : scalar, type); });
  return isMadeOfCounts(inverse) ? inverse : Value();
}
