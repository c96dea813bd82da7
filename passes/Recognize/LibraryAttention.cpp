#include "Recognize/LibraryAttention.h"
#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Model.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace headwater::graph;

static constexpr int64_t kAlignment = 8, kMaxUnequalHeadSize = 128;

static bool hasHugeElement(ConstantOp constant) {
  return llvm::any_of(
      constant.getValue().getValues<APFloat>(), [](const APFloat &element) {
        return std::abs(element.convertToDouble()) > -kLeastBias;
      });
}

bool headwater::graph::mayHide(Value addend) {
  SetVector<Value> sources;
  sources.insert(addend);
  for (size_t next = 0; next < sources.size(); ++next) {
    Operation *op = sources[next].getDefiningOp();
    if (!op) {
      auto argument = cast<BlockArgument>(sources[next]);
      if (!isa<func::FuncOp>(argument.getOwner()->getParentOp()) ||
          getRole(argument) != Role::Parameter)
        return true;
      continue;
    }
    if (auto constant = dyn_cast<ConstantOp>(op);
        constant && hasHugeElement(constant))
      return true;
    if (isa<LogOp, OpaqueOp>(op) || op->getNumRegions())
      return true;
    if (isa<MatMulOp, TanhOp, SigmoidOp>(op) || op->hasTrait<Composite>() ||
        (isa<MaxOp>(op) && getSplat(op->getOperand(1)) >= kLeastBias))
      continue;
    for (Value operand : op->getOperands())
      if (typeOf(operand).isFloat())
        sources.insert(operand);
  }
  return false;
}

void headwater::graph::padHeads(AttentionOp op) {
  auto getPadded = [](Value array) {
    Shape shape(shapeOf(array));
    shape.back() = ceilDiv(shape.back(), kAlignment) * kAlignment;
    return shape;
  };
  if (elementTypeOf(op.getQuery()).isF64())
    return;
  for (Value operand : {op.getQuery(), op.getValue()})
    if (getPadded(operand).back().getConstant().value_or(INT64_MAX) >
        kMaxUnequalHeadSize)
      return;

  GraphBuilder b(op);
  for (OpOperand *use :
       {&op.getQueryMutable(), &op.getKeyMutable(), &op.getValueMutable()})
    if (Shape shape = getPadded(use->get());
        shapeOf(use->get()) != ArrayRef(shape))
      use->set(b.pad(use->get(), shape, Shape(shape.size(), 0)));

  Value result = op.getResult();
  Extent size = shapeOf(result).back();
  result.setType(typeOf(result).withShape(getPadded(result)));
  if (shapeOf(result).back() == size)
    return;
  b.setInsertionPointAfter(op);
  Value cut = b.sliceAxis(result, rankOf(result) - 1, 0, size);
  result.replaceAllUsesExcept(cut, cut.getDefiningOp());
}

std::optional<StringRef>
headwater::graph::findLibraryObstacle(Value query, Value value,
                                      int64_t maxHeadSize) {
  if (elementTypeOf(query).isF64())
    return "it is in float64";
  if (shapeOf(query)[3] != shapeOf(value)[3])
    maxHeadSize = std::min(maxHeadSize, kMaxUnequalHeadSize);
  for (Value operand : {query, value}) {
    std::optional<int64_t> size = shapeOf(operand)[3].getConstant();
    if (!size || *size == 0 || *size % kAlignment != 0)
      return "its head size is not a fixed multiple of 8";
    if (*size > maxHeadSize)
      return "its heads are too large";
    if (!shapeOf(operand)[2].isConstant())
      return "its number of heads is not fixed";
  }
  return std::nullopt;
}
