// What the Graph dialect's ops demand of their operands and attributes.

#include "headwater/Dialect/Graph/Loop.h"

using namespace mlir;
using namespace headwater::graph;

static LogicalResult expectType(Operation *op, StringRef what, Value value,
                                ArrayRef<Extent> shape, Type elementType) {
  auto expected = ArrayType::get(shape, elementType);
  if (value.getType() == expected)
    return success();
  return op->emitOpError() << "expects " << what << " to be " << expected
                           << ", not " << value.getType();
}

static LogicalResult expectShape(Operation *op, StringRef what, Value value,
                                 ArrayRef<Extent> shape) {
  return expectType(op, what, value, shape, elementTypeOf(value));
}

/// The first result has this shape, and the elements of the first operand.
static LogicalResult expectResult(Operation *op, ArrayRef<Extent> shape) {
  return expectType(op, "its result", op->getResult(0), shape,
                    elementTypeOf(op->getOperand(0)));
}

static LogicalResult expectAxes(Operation *op, ArrayRef<int64_t> axes,
                                int64_t rank) {
  bool increase =
      std::ranges::adjacent_find(axes, std::greater_equal()) == axes.end();
  if (increase && (axes.empty() || (axes.front() >= 0 && axes.back() < rank)))
    return success();
  return op->emitOpError() << "expects increasing axes below " << rank
                           << ", not [" << axes << "]";
}

static LogicalResult expectOnePerAxis(Operation *op, StringRef what,
                                      size_t count, int64_t rank) {
  if (std::cmp_equal(count, rank))
    return success();
  return op->emitOpError() << "expects " << rank << " " << what << ", not "
                           << count;
}

static Type getI64(Operation *op) {
  return IntegerType::get(op->getContext(), 64);
}

LogicalResult headwater::graph::verifyPointwise(Operation *op) {
  auto result = dyn_cast<ArrayType>(op->getResult(0).getType());
  for (Value operand : op->getOperands())
    if (result && isa<ArrayType>(operand.getType()) &&
        failed(expectShape(op, "an operand", operand, result.getShape())))
      return failure();
  return success();
}

//===----------------------------------------------------------------------===//
// Sources
//===----------------------------------------------------------------------===//

LogicalResult ConstantOp::verify() {
  ShapedType type = getValue().getType();
  return expectType(*this, "its result", getResult(), Shape(type.getShape()),
                    type.getElementType());
}

LogicalResult ExtentOp::verify() {
  if (!getType().isStatic() ||
      getType().getNumElements() != static_cast<int64_t>(getValues().size()))
    return emitOpError() << "cannot fill " << getType() << " with "
                         << getValues().size() << " values";
  return expectType(*this, "its result", getResult(), getType().getShape(),
                    getI64(*this));
}

LogicalResult IotaOp::verify() {
  return expectType(*this, "its result", getResult(),
                    getType().getNumElements(), getI64(*this));
}

LogicalResult RandomMaskOp::verify() {
  if (getRatio() >= 0 && getRatio() <= 1)
    return success();
  return emitOpError() << "expects a ratio from 0 to 1, not " << getRatio();
}

//===----------------------------------------------------------------------===//
// Movement
//===----------------------------------------------------------------------===//

LogicalResult BroadcastOp::verify() {
  if (failed(expectAxes(*this, getAxes(), getType().getRank())))
    return failure();
  return expectType(*this, "its input", getInput(),
                    select(getType().getShape(), getAxes()),
                    getType().getElementType());
}

LogicalResult ReshapeOp::verify() {
  if (isProvablyUnequal(typeOf(getInput()).getNumElements(),
                        getType().getNumElements()))
    return emitOpError() << "cannot make " << getType() << " of "
                         << getInput().getType();
  return expectResult(*this, getType().getShape());
}

LogicalResult TransposeOp::verify() {
  Axes sorted(getPermutation());
  llvm::sort(sorted);
  if (sorted != getAxes(rankOf(getInput())))
    return emitOpError() << "expects a permutation of " << rankOf(getInput())
                         << " axes, not [" << getPermutation() << "]";
  return expectResult(*this, select(shapeOf(getInput()), getPermutation()));
}

/// Checks that `part` lies in `whole`, as far as can be told.
static LogicalResult verifyWindow(Operation *op, ArrayType whole,
                                  ArrayType part, ArrayRef<Extent> starts,
                                  ArrayRef<int64_t> steps) {
  int64_t rank = whole.getRank();
  if (failed(expectOnePerAxis(op, "starts", starts.size(), rank)) ||
      failed(expectOnePerAxis(op, "steps", steps.size(), rank)) ||
      failed(expectOnePerAxis(op, "axes", part.getRank(), rank)))
    return failure();
  for (int64_t axis : llvm::seq(rank)) {
    if (steps[axis] == 0)
      return op->emitOpError() << "has a step of 0 on axis " << axis;
    if (!isProvablyLess(0, part.getExtent(axis)))
      continue;
    Extent last = starts[axis] + (part.getExtent(axis) - 1) * steps[axis];
    for (Extent position : {starts[axis], last})
      if (isProvablyLess(position, 0) ||
          isProvablyAtMost(whole.getExtent(axis), position))
        return op->emitOpError() << "reaches position " << position
                                 << " on axis " << axis << " of " << whole;
  }
  return expectResult(op, shapeOf(op->getResult(0)));
}

template <typename Op>
static bool windowKeepsAxis(Op op, int64_t axis) {
  return op.getStarts()[axis] == 0 && op.getSteps()[axis] == 1 &&
         op.getType().getExtent(axis) == shapeOf(op.getInput())[axis];
}

bool SliceOp::keepsAxis(int64_t axis) { return windowKeepsAxis(*this, axis); }

bool PadOp::keepsAxis(int64_t axis) { return windowKeepsAxis(*this, axis); }

LogicalResult SliceOp::verify() {
  return verifyWindow(*this, getInput().getType(), getType(), getStarts(),
                      getSteps());
}

LogicalResult PadOp::verify() {
  if (failed(expectType(*this, "its fill", getFill(), {},
                        getType().getElementType())))
    return failure();
  return verifyWindow(*this, getType(), getInput().getType(), getStarts(),
                      getSteps());
}

LogicalResult ConcatOp::verify() {
  if (getInputs().empty())
    return emitOpError("expects an input");
  if (failed(expectAxes(*this, getAxis(), getType().getRank())))
    return failure();
  Shape shape(getType().getShape());
  Extent total;
  for (Value input : getInputs()) {
    if (failed(expectOnePerAxis(*this, "axes", rankOf(input),
                                getType().getRank())))
      return failure();
    total += shape[getAxis()] = shapeOf(input)[getAxis()];
    if (failed(expectType(*this, "an input", input, shape,
                          getType().getElementType())))
      return failure();
  }
  shape[getAxis()] = total;
  return expectResult(*this, shape);
}

/// Checks a gather or scatter, whose gathered side is `gathered`.
template <typename Op>
static LogicalResult verifyIndexing(Op op, Value gathered) {
  ArrayRef<int64_t> inputAxes = op.getInputAxes();
  Axes keptAxes, inputKept;
  for (auto [axis, target] : llvm::enumerate(inputAxes)) {
    if (target != -1) {
      keptAxes.push_back(target);
      inputKept.push_back(static_cast<int64_t>(axis));
    }
  }
  if (op.getIndices().empty())
    return op.emitOpError("expects an index");
  if (failed(expectOnePerAxis(op, "input axes", inputAxes.size(),
                              rankOf(op.getInput()))) ||
      failed(expectOnePerAxis(op, "indices", op.getIndices().size(),
                              llvm::count(inputAxes, -1))) ||
      failed(expectAxes(op, keptAxes, rankOf(gathered))) ||
      failed(expectAxes(op, op.getIndexAxes(), rankOf(gathered))))
    return failure();

  Shape indexShape = select(shapeOf(gathered), op.getIndexAxes());
  // Of the ops that hold others, only a kernel is of a later dialect.
  Operation *parent = op->getParentOp();
  bool isInKernel = parent && !isa<func::FuncOp>(parent) &&
                    parent->getDialect() != op->getDialect();
  for (Value index : op.getIndices()) {
    Type type = elementTypeOf(index);
    bool isNarrow = isInKernel && type.isSignlessInteger(16);
    if (failed(expectType(op, "an index", index, indexShape,
                          isNarrow ? type : getI64(op))))
      return failure();
  }
  if (select(shapeOf(op.getInput()), inputKept) !=
      select(shapeOf(gathered), keptAxes))
    return op.emitOpError() << "cannot run " << op.getInput().getType()
                            << " along " << gathered.getType();
  return expectType(op, "the gathered side", gathered,
                    getGatheredShape(shapeOf(op.getInput()), indexShape,
                                     inputAxes, op.getIndexAxes()),
                    elementTypeOf(op.getInput()));
}

LogicalResult GatherOp::verify() { return verifyIndexing(*this, getResult()); }

LogicalResult ScatterOp::verify() {
  return verifyIndexing(*this, getUpdates());
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

static Shape getReducedShape(Value input, ArrayRef<int64_t> axes) {
  return select(shapeOf(input), getAxes(rankOf(input), axes));
}

LogicalResult ReduceOp::verify() {
  if (failed(expectAxes(*this, getAxes(), rankOf(getInput()))))
    return failure();
  return expectResult(*this, getReducedShape(getInput(), getAxes()));
}

LogicalResult CumSumOp::verify() {
  return expectAxes(*this, getAxis(), rankOf(getInput()));
}

LogicalResult ArgSortOp::verify() {
  if (failed(expectAxes(*this, getAxis(), rankOf(getInput()))))
    return failure();
  return expectType(*this, "its result", getResult(), shapeOf(getInput()),
                    getI64(*this));
}

Shape MatMulOp::getLabelExtents() {
  return getGatheredShape(shapeOf(getLhs()), shapeOf(getRhs()), getLhsAxes(),
                          getRhsAxes());
}

LogicalResult MatMulOp::verify() {
  ArrayRef<int64_t> lhsAxes = getLhsAxes(), rhsAxes = getRhsAxes();
  if (failed(expectOnePerAxis(*this, "labels on the left", lhsAxes.size(),
                              rankOf(getLhs()))) ||
      failed(expectOnePerAxis(*this, "labels on the right", rhsAxes.size(),
                              rankOf(getRhs()))))
    return failure();
  int64_t rank = getType().getRank(), numLabels = rank;
  for (int64_t label : llvm::concat<const int64_t>(lhsAxes, rhsAxes)) {
    if (label < 0)
      return emitOpError() << "has the label " << label;
    numLabels = std::max(numLabels, label + 1);
  }
  for (int64_t label : llvm::seq(numLabels)) {
    int64_t left = llvm::count(lhsAxes, label);
    int64_t right = llvm::count(rhsAxes, label);
    if (left > 1 || right > 1 || left + right < (label < rank ? 1 : 2))
      return emitOpError() << "has label " << label << " " << left
                           << " times on the left and " << right
                           << " times on the right";
  }
  Shape extents = getLabelExtents();
  if (failed(expectType(*this, "its left operand", getLhs(),
                        select(extents, lhsAxes), elementTypeOf(getRhs()))))
    return failure();
  return expectResult(*this, ArrayRef(extents).take_front(rank));
}

//===----------------------------------------------------------------------===//
// Composites
//===----------------------------------------------------------------------===//

LogicalResult SoftmaxOp::verify() {
  return expectAxes(*this, getAxis(), rankOf(getInput()));
}

LogicalResult NormalizeOp::verify() {
  if (failed(expectAxes(*this, getAxes(), rankOf(getInput()))))
    return failure();
  return expectType(*this, "the inverse", getInverse(),
                    getReducedShape(getInput(), getAxes()),
                    elementTypeOf(getInput()));
}

LogicalResult CrossEntropyOp::verify() {
  if (rankOf(getLogits()) == 0)
    return emitOpError("expects an axis of classes");
  ArrayRef<Extent> rows = shapeOf(getLogits()).drop_back();
  if (failed(expectType(*this, "its labels", getLabels(), rows, getI64(*this))))
    return failure();
  return expectResult(*this, rows);
}

LogicalResult AttentionOp::verify() {
  for (Value operand : {getQuery(), getKey(), getValue()})
    if (failed(expectOnePerAxis(*this, "axes", rankOf(operand), 4)))
      return failure();
  bool isPacked = static_cast<bool>(getQueryStarts());
  if (isPacked != static_cast<bool>(getKeyStarts()) ||
      isPacked != (getMaxLengths() && getMaxLengths()->size() == 2))
    return emitOpError("expects both starts and two maxLengths, or none");
  if (getWindow() && getWindow()->size() != 2)
    return emitOpError("expects a window of two extents");
  if (getMask() && !getMaskValue())
    return emitOpError("has a mask but no maskValue");
  if (getFirstKeys() &&
      (!getCausal() || !getKeyLengths() || getBias() || isPacked))
    return emitOpError("expects firstKeys with causal and keyLengths, and with "
                       "no bias or starts");

  ArrayRef<Extent> query = shapeOf(getQuery()), value = shapeOf(getValue());
  Type type = elementTypeOf(getQuery());
  Shape scores = {query[0], query[2], query[1], value[1]};
  if (isPacked)
    scores = {typeOf(getQueryStarts()).getNumElements() - 1, query[2],
              (*getMaxLengths())[0], (*getMaxLengths())[1]};
  for (Value mask : {getMask(), getKeep()})
    if (mask && failed(expectShape(*this, "a mask", mask, scores)))
      return failure();
  if (Value bias = getBias()) {
    Shape shape = scores;
    for (int64_t axis : {0, 1})
      if (axis < rankOf(bias) && shapeOf(bias)[axis] == 1)
        shape[axis] = 1;
    if (failed(expectShape(*this, "its bias", bias, shape)))
      return failure();
  }
  if (getSinks() &&
      failed(expectShape(*this, "its sinks", getSinks(), query[2])))
    return failure();
  if (failed(expectType(*this, "its key", getKey(),
                        {query[0], value[1], value[2], query[3]}, type)) ||
      failed(expectType(*this, "its value", getValue(),
                        {query[0], value[1], value[2], value[3]}, type)) ||
      failed(expectType(*this, "logSumExp", getLogSumExp(),
                        ArrayRef(scores).drop_back(),
                        Float32Type::get(getContext()))))
    return failure();
  return expectResult(*this, {query[0], query[1], query[2], value[3]});
}

template <typename Op>
static LogicalResult verifyConvolution(Op op, Value input, Value kernel,
                                       Value output) {
  auto spatial = static_cast<int64_t>(op.getStrides().size());
  for (Value value : {input, kernel, output})
    if (failed(expectOnePerAxis(op, "axes", rankOf(value), spatial + 2)) ||
        failed(expectType(op, "an operand", value, shapeOf(value),
                          elementTypeOf(input))))
      return failure();
  if (failed(expectOnePerAxis(op, "dilations", op.getDilations().size(),
                              spatial)) ||
      failed(expectOnePerAxis(op, "pads", op.getPads().size(), spatial)))
    return failure();
  if (op.getGroups() < 1 || shapeOf(input)[0] != shapeOf(output)[0] ||
      shapeOf(input)[1] != shapeOf(kernel)[1] * op.getGroups() ||
      shapeOf(output)[1] != shapeOf(kernel)[0])
    return op.emitOpError() << "cannot convolve " << input.getType() << " with "
                            << kernel.getType() << " in " << op.getGroups()
                            << " groups into " << output.getType();
  return success();
}

LogicalResult ConvOp::verify() {
  return verifyConvolution(*this, getInput(), getKernel(), getResult());
}

LogicalResult ConvTransposeOp::verify() {
  return verifyConvolution(*this, getResult(), getKernel(), getOutput());
}

LogicalResult ConvKernelOp::verify() {
  return verifyConvolution(*this, getInput(), getResult(), getOutput());
}

//===----------------------------------------------------------------------===//
// Structure
//===----------------------------------------------------------------------===//

LogicalResult ReadExtentOp::verify() {
  const ExtentAtom *atom = getCount().getAtom();
  if (!atom || atom->kind != ExtentAtom::Kind::Count)
    return emitOpError() << "expects a count such as ?rows, not " << getCount();
  return expectType(*this, "its value", getValue(), {}, getI64(*this));
}

LogicalResult YieldOp::verify() {
  TypeRange expected = (*this)->getParentOp()->getResultTypes();
  if (isa<LoopOp>((*this)->getParentOp()) ||
      llvm::equal(getOperandTypes(), expected))
    return success();
  return emitOpError() << "expects to yield " << expected << ", not "
                       << getOperandTypes();
}
