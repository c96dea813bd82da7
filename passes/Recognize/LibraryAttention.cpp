#include "Recognize/LibraryAttention.h"
#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Model.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace headwater::graph;

static constexpr int64_t kAlignment = 8, kMaxUnequalHeadSize = 128;

static bool hasHugeElement(ConstantOp constant, double least) {
  return llvm::any_of(constant.getValue().getValues<APFloat>(),
                      [&](const APFloat &element) {
                        return std::abs(element.convertToDouble()) > -least;
                      });
}

bool headwater::graph::mayHide(Value addend, double least) {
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
        constant && hasHugeElement(constant, least))
      return true;
    if (isa<LogOp, OpaqueOp>(op) || op->getNumRegions())
      return true;
    if (isa<MatMulOp, TanhOp, SigmoidOp>(op) || op->hasTrait<Composite>() ||
        (isa<MaxOp>(op) && getSplat(op->getOperand(1)) >= least))
      continue;
    for (Value operand : op->getOperands())
      if (typeOf(operand).isFloat())
        sources.insert(operand);
  }
  return false;
}

std::pair<ArrayType, ArrayType>
headwater::graph::getPaddedTypes(AttentionOp op) {
  auto pad = [](Value array) {
    Shape shape(shapeOf(array));
    shape.back() = ceilDiv(shape.back(), kAlignment) * kAlignment;
    return typeOf(array).withShape(shape);
  };
  for (Value operand : {op.getQuery(), op.getValue()})
    if (shapeOf(operand).back().getConstant().value_or(INT64_MAX) >
        kMaxUnequalHeadSize)
      return {typeOf(op.getQuery()), typeOf(op.getValue())};
  return {pad(op.getQuery()), pad(op.getValue())};
}

void headwater::graph::padHeads(AttentionOp op) {
  auto resize = [](Value array, ArrayType like) {
    Shape shape(shapeOf(array));
    shape.back() = like.getShape().back();
    return typeOf(array).withShape(shape);
  };
  GraphBuilder b(op);
  auto pad = [&](OpOperand &use, ArrayType like) {
    if (ArrayType type = resize(use.get(), like); type != use.get().getType())
      use.set(b.pad(use.get(), type.getShape(), Shape(type.getRank(), 0)));
  };
  auto [query, value] = getPaddedTypes(op);
  pad(op.getQueryMutable(), query);
  pad(op.getKeyMutable(), query);
  pad(op.getValueMutable(), value);

  Value result = op.getResult();
  Extent size = shapeOf(result).back();
  if (size == value.getShape().back())
    return;
  result.setType(resize(result, value));
  b.setInsertionPointAfter(op);
  Value cut = b.sliceAxis(result, rankOf(result) - 1, 0, size);
  result.replaceAllUsesExcept(cut, cut.getDefiningOp());
}

std::optional<StringRef>
headwater::graph::findLibraryObstacle(ArrayType query, ArrayType value,
                                      int64_t maxHeadSize) {
  if (query.getElementType().isF64())
    return "it is in float64";
  if (query.getExtent(3) != value.getExtent(3))
    maxHeadSize = std::min(maxHeadSize, kMaxUnequalHeadSize);
  for (ArrayType operand : {query, value}) {
    std::optional<int64_t> size = operand.getExtent(3).getConstant();
    if (!size || *size == 0 || *size % kAlignment != 0)
      return "its head size is not a fixed multiple of 8";
    if (*size > maxHeadSize)
      return "its heads are too large";
    if (!operand.getExtent(2).isConstant())
      return "its number of heads is not fixed";
  }
  return std::nullopt;
}
