#include "Evaluator.h"

#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;
using Fraction = Evaluator::Fraction;
using Element = Evaluator::Element;
using Elements = Evaluator::Elements;

static bool isSmall(Value value) {
  auto type = dyn_cast<ArrayType>(value.getType());
  return type && type.isStatic() &&
         type.getNumElements().getOffset() <= Evaluator::kMaxElements;
}

static int64_t getSize(Value value) {
  return typeOf(value).getNumElements().getOffset();
}

//===----------------------------------------------------------------------===//
// Arithmetic
//===----------------------------------------------------------------------===//

/// 1 if `lhs < rhs`, and otherwise 0.
static Extent isLess(Extent lhs, Extent rhs) {
  if (lhs.isConstant() && rhs.isConstant())
    return lhs.getOffset() < rhs.getOffset();
  if (isProvablyAtMost(rhs, lhs))
    return 0;
  return max(min(rhs - lhs, 1), 0);
}

/// Exporters write "no limit" as the largest integer of some type.
static bool isInfinite(Extent extent) {
  return extent.isConstant() &&
         (extent.getOffset() >= INT32_MAX || extent.getOffset() <= -INT32_MAX);
}

static Extent pick(bool larger, Extent lhs, Extent rhs) {
  if (isInfinite(lhs))
    std::swap(lhs, rhs);
  if (isInfinite(rhs) && !lhs.isConstant())
    return (rhs.getOffset() > 0) == larger ? rhs : lhs;
  return larger ? max(lhs, rhs) : min(lhs, rhs);
}

/// The quotient, rounded toward zero.
static Element divide(Extent lhs, Extent rhs) {
  if (std::optional<Extent> quotient = exactDiv(lhs, rhs))
    return Fraction{*quotient};
  if (isProvablyLess(rhs, 0))
    return divide(-lhs, -rhs);
  if (!isProvablyAtMost(0, rhs))
    return std::nullopt;
  return Fraction{floorDiv(max(lhs, 0), rhs) - floorDiv(max(-lhs, 0), rhs)};
}

static Element makeFraction(Extent numerator, Extent denominator) {
  if (std::optional<Extent> quotient = exactDiv(numerator, denominator))
    return Fraction{*quotient};
  if (!isProvablyLess(0, denominator))
    return std::nullopt;
  return Fraction{numerator, denominator};
}

static Element toFraction(double value) {
  constexpr int64_t maxDenominator = 1024;
  for (int64_t scale = 1; scale <= maxDenominator; scale *= 2) {
    double scaled = value * static_cast<double>(scale);
    if (scaled == std::floor(scaled) && std::abs(scaled) < INT32_MAX)
      return Fraction{static_cast<int64_t>(scaled), scale};
  }
  return std::nullopt;
}

static Element evaluateCast(CastOp op, Fraction x) {
  Type type = op.getType().getElementType();
  if (type.isInteger(1))
    return Fraction{isLess(x.numerator, 0) + isLess(0, x.numerator)};
  if (type.isSignlessInteger(32) || type.isSignlessInteger(64))
    return divide(x.numerator, x.denominator);
  return type.isF32() || type.isF64() ? Element(x) : std::nullopt;
}

static Element evaluateUnary(Operation *op, Fraction x) {
  auto [top, bottom] = x;
  if (auto cast = dyn_cast<CastOp>(op))
    return evaluateCast(cast, x);
  if (isa<NegOp>(op))
    return Fraction{-top, bottom};
  if (isa<AbsOp>(op))
    return Fraction{max(top, -top), bottom};
  if (isa<SignOp>(op))
    return Fraction{isLess(0, top) - isLess(top, 0)};
  if (isa<ReluOp>(op))
    return Fraction{max(top, 0), bottom};
  if (isa<FloorOp>(op))
    return Fraction{floorDiv(top, bottom)};
  if (isa<CeilOp>(op))
    return Fraction{ceilDiv(top, bottom)};
  if (isa<NotOp>(op) && typeOf(op->getResult(0)).isBool())
    return Fraction{1 - top};
  return std::nullopt;
}

static Element evaluateBinary(Operation *op, Fraction x, Fraction y) {
  ArrayType type = typeOf(op->getResult(0));
  Extent lhs = x.numerator * y.denominator, rhs = y.numerator * x.denominator;
  Extent common = x.denominator * y.denominator;
  if (isa<AddOp, SubOp>(op))
    return makeFraction(isa<AddOp>(op) ? lhs + rhs : lhs - rhs, common);
  if (isa<MulOp>(op))
    return makeFraction(x.numerator * y.numerator, common);
  if (isa<DivOp>(op))
    return type.isFloat() ? makeFraction(lhs, rhs) : divide(lhs, rhs);
  if (isa<RemOp>(op))
    if (Element quotient = divide(lhs, rhs))
      return makeFraction(lhs - quotient->numerator * rhs, common);
  if (isa<PowOp>(op) && y.numerator == 2 && y.denominator == 1)
    return Fraction{x.numerator * x.numerator, x.denominator * x.denominator};
  if (isa<MaxOp, MinOp>(op) || (isa<OrOp, AndOp>(op) && type.isBool()))
    return makeFraction(pick(isa<MaxOp, OrOp>(op), lhs, rhs), common);
  if (isa<LessOp>(op))
    return Fraction{isLess(lhs, rhs)};
  if (isa<LessOrEqualOp>(op))
    return Fraction{1 - isLess(rhs, lhs)};
  if (isa<EqualOp>(op))
    return Fraction{1 - isLess(lhs, rhs) - isLess(rhs, lhs)};
  if (isa<XorOp>(op) && type.isBool())
    return Fraction{isLess(lhs, rhs) + isLess(rhs, lhs)};
  return std::nullopt;
}

static Element evaluateWhere(Extent condition, Element onTrue,
                             Element onFalse) {
  if (condition.isConstant())
    return condition == 0 ? onFalse : onTrue;
  if (!onTrue || !onFalse || onTrue->denominator != onFalse->denominator ||
      isInfinite(onTrue->numerator) || isInfinite(onFalse->numerator))
    return std::nullopt;
  return Fraction{onFalse->numerator +
                      condition * (onTrue->numerator - onFalse->numerator),
                  onTrue->denominator};
}

static Element evaluatePointwise(Operation *op, ArrayRef<Element> operands) {
  if (!operands[0])
    return std::nullopt;
  if (isa<WhereOp>(op))
    return evaluateWhere(operands[0]->numerator, operands[1], operands[2]);
  if (operands.size() == 1)
    return evaluateUnary(op, *operands[0]);
  return operands[1] ? evaluateBinary(op, *operands[0], *operands[1])
                     : std::nullopt;
}

static Element combine(Reduction kind, Element x, Element y) {
  if (!x || !y || x->denominator != 1 || y->denominator != 1 ||
      kind == Reduction::LogSumExp)
    return std::nullopt;
  if (kind == Reduction::Sum)
    return Fraction{x->numerator + y->numerator};
  if (kind == Reduction::Product)
    return Fraction{x->numerator * y->numerator};
  return Fraction{pick(kind == Reduction::Max, x->numerator, y->numerator)};
}

//===----------------------------------------------------------------------===//
// Movement
//===----------------------------------------------------------------------===//

static Axes getIndex(Value value, int64_t position) {
  Axes index(rankOf(value));
  for (int64_t axis : llvm::reverse(llvm::seq(rankOf(value)))) {
    index[axis] = position % shapeOf(value)[axis].getOffset();
    position /= shapeOf(value)[axis].getOffset();
  }
  return index;
}

/// The position in `value` of the index that has `getCoordinate(axis)` on each
/// axis, or -1 if that is out of range.
static int64_t getPosition(Value value,
                           function_ref<int64_t(int64_t)> getCoordinate) {
  int64_t position = 0;
  for (int64_t axis : llvm::seq(rankOf(value))) {
    int64_t length = shapeOf(value)[axis].getOffset();
    int64_t coordinate = getCoordinate(axis);
    if (coordinate < 0 || coordinate >= length)
      return -1;
    position = position * length + coordinate;
  }
  return position;
}

static int64_t project(Value value, const Axes &index, ArrayRef<int64_t> axes) {
  return getPosition(value, [&](int64_t axis) { return index[axes[axis]]; });
}

/// The position in `whole` of element `index` of a slice of it.
template <typename Op>
static int64_t getWindowPosition(Op op, Value whole, const Axes &index) {
  return getPosition(whole, [&](int64_t axis) {
    Extent at = op.getStarts()[axis] + index[axis] * op.getSteps()[axis];
    return at.getConstant().value_or(-1);
  });
}

static int64_t getGatherPosition(GatherOp op, const Axes &index,
                                 ArrayRef<Elements> indices) {
  return getPosition(op.getInput(), [&](int64_t axis) -> int64_t {
    if (op.getInputAxes()[axis] != -1)
      return index[op.getInputAxes()[axis]];
    Element at = indices.consume_front()[project(op.getIndices()[0], index,
                                                 op.getIndexAxes())];
    if (!at || !at->numerator.isConstant())
      return -1;
    int64_t value = at->numerator.getOffset();
    bool wraps = value < 0 && op.getBounds() == Bounds::Check;
    return wraps ? value + shapeOf(op.getInput())[axis].getOffset() : value;
  });
}

Elements Evaluator::evaluateMovement(Operation *op) {
  Value result = op->getResult(0), input = op->getOperand(0);
  SmallVector<Elements, 2> operands;
  for (Value operand : op->getOperands())
    operands.push_back(getElements(operand));
  Elements elements(getSize(result));

  auto read = [&](function_ref<int64_t(const Axes &)> getSource) {
    for (int64_t i : llvm::seq(getSize(result)))
      if (int64_t source = getSource(getIndex(result, i)); source >= 0)
        elements[i] = operands[0][source];
  };
  auto write = [&](size_t operand, function_ref<int64_t(Axes)> getTarget) {
    Value source = op->getOperand(operand);
    for (int64_t i : llvm::seq(getSize(source)))
      if (int64_t target = getTarget(getIndex(source, i)); target >= 0)
        elements[target] = operands[operand][i];
  };

  if (isa<ReshapeOp>(op))
    return operands[0];
  if (auto broadcast = dyn_cast<BroadcastOp>(op)) {
    read([&](const Axes &i) { return project(input, i, broadcast.getAxes()); });
  } else if (auto slice = dyn_cast<SliceOp>(op)) {
    read([&](const Axes &i) { return getWindowPosition(slice, input, i); });
  } else if (auto gather = dyn_cast<GatherOp>(op)) {
    read([&](const Axes &i) {
      return getGatherPosition(gather, i, ArrayRef(operands).drop_front());
    });
  } else if (auto transpose = dyn_cast<TransposeOp>(op)) {
    write(0, [&](const Axes &i) {
      return project(result, i, transpose.getPermutation());
    });
  } else if (auto pad = dyn_cast<PadOp>(op);
             pad && getConstants(pad.getStarts())) {
    llvm::fill(elements, operands[1][0]);
    write(0, [&](const Axes &i) { return getWindowPosition(pad, result, i); });
  } else if (auto concat = dyn_cast<ConcatOp>(op)) {
    int64_t start = 0;
    for (auto [number, part] : llvm::enumerate(concat.getInputs())) {
      write(number, [&](Axes i) {
        i[concat.getAxis()] += start;
        return project(result, i, getAxes(rankOf(result)));
      });
      start += shapeOf(part)[concat.getAxis()].getOffset();
    }
  } else if (auto reduce = dyn_cast<ReduceOp>(op)) {
    Axes kept = getAxes(rankOf(input), reduce.getAxes());
    SmallVector<bool> started(elements.size());
    for (int64_t i : llvm::seq(getSize(input))) {
      int64_t target = project(result, getIndex(input, i), kept);
      elements[target] =
          std::exchange(started[target], true)
              ? combine(reduce.getKind(), elements[target], operands[0][i])
              : operands[0][i];
    }
  }
  return elements;
}

//===----------------------------------------------------------------------===//
// Evaluator
//===----------------------------------------------------------------------===//

Elements Evaluator::evaluate(Operation *op) {
  if (auto extents = dyn_cast<ExtentOp>(op))
    return llvm::map_to_vector<2>(extents.getValues(), [](Extent extent) {
      return Element(Fraction{extent});
    });
  if (!llvm::all_of(op->getOperands(), isSmall))
    return {};
  // A list that joins constants to run-time values is known in part.
  if (!isa<ConcatOp>(op) && llvm::none_of(op->getOperands(), [&](Value value) {
        return symbolic.contains(value);
      }))
    return {};
  if (!op->hasTrait<Pointwise>())
    return evaluateMovement(op);

  SmallVector<Elements, 3> operands;
  for (Value operand : op->getOperands())
    operands.push_back(getElements(operand));
  Elements elements;
  for (int64_t i : llvm::seq(getSize(op->getResult(0))))
    elements.push_back(evaluatePointwise(
        op, llvm::map_to_vector<3>(
                operands, [&](const Elements &all) { return all[i]; })));
  return elements;
}

void Evaluator::addArgument(Value argument, Needs needed,
                            const Tensor *example) {
  // An example that does not fit is reported by whatever runs the model.
  if (example && !interpreter.bind(argument, *example).ok())
    needed = Needs::Running;
  needs[argument] = needed;
}

void Evaluator::addOp(Operation *op) {
  Needs needed =
      isa<OpaqueOp, RandomMaskOp, RandomUniformOp, UnrealizedConversionCastOp>(
          op) ||
              op->getNumRegions()
          ? Needs::Running
          : Needs::Nothing;
  for (Value operand : op->getOperands())
    needed = std::max(needed, needs.lookup(operand));
  if (needed < Needs::Inputs)
    walkExtents(op, [&](Extent extent) {
      if (!extent.isConstant())
        needed = Needs::Inputs;
    });
  for (Value result : op->getResults())
    needs[result] = needed;

  if (needed == Needs::Nothing || op->getNumResults() != 1 ||
      isa<OpaqueOp>(op) || !isSmall(op->getResult(0)))
    return;
  // An extent that keeps growing would take ever longer to work with.
  constexpr size_t maxText = 400;
  Elements elements = evaluate(op);
  for (Element &element : elements)
    if (element && element->numerator.str().size() > maxText)
      element.reset();
  if (llvm::any_of(elements, [](Element known) { return known.has_value(); }))
    symbolic[op->getResult(0)] = std::move(elements);
}

void Evaluator::addAlias(Value value, Value same) {
  if (!isSmall(same) || needs.lookup(same) != Needs::Weights)
    return;
  absl::StatusOr<Tensor> tensor = interpreter.evaluate(same);
  if (tensor.ok() && interpreter.bind(value, *std::move(tensor)).ok())
    needs[value] = Needs::Weights;
}

DenseElementsAttr Evaluator::getConstant(Value value, Needs available) {
  if (auto constant = value.getDefiningOp<ConstantOp>())
    return constant.getValue();
  if (needs.lookup(value) > available)
    return {};
  absl::StatusOr<Tensor> tensor = interpreter.evaluate(value);
  return tensor.ok() ? toElements(*tensor, value.getContext()) : nullptr;
}

Elements Evaluator::getElements(Value value) {
  if (auto found = symbolic.find(value); found != symbolic.end()) {
    for (Element &element : found->second)
      if (element)
        element->numerator = facts.simplify(element->numerator);
    return found->second;
  }
  DenseElementsAttr constant = getConstant(value, Needs::Nothing);
  if (!constant)
    return Elements(getSize(value));

  Elements elements;
  if (typeOf(value).isFloat()) {
    for (const APFloat &element : constant.getValues<APFloat>())
      elements.push_back(toFraction(element.convertToDouble()));
    return elements;
  }
  bool isSigned =
      elementTypeOf(value).isSignlessInteger() && !typeOf(value).isBool();
  for (const APInt &element : constant.getValues<APInt>())
    elements.push_back(
        Fraction{isSigned ? element.getSExtValue()
                          : static_cast<int64_t>(element.getZExtValue())});
  return elements;
}

std::optional<Shape> Evaluator::getExtents(Value value) {
  if (!isSmall(value) || typeOf(value).isFloat())
    return std::nullopt;
  Shape extents;
  for (Element element : getElements(value)) {
    if (!element)
      return std::nullopt;
    extents.push_back(element->numerator);
  }
  return extents;
}
