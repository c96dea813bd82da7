// The Plan dialect and the generated code of its ops.

#include "headwater/Dialect/Plan/Plan.h"

#include "headwater/Runtime/KernelAbi.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace headwater::graph;
using namespace headwater::plan;

#include "headwater/Dialect/Plan/PlanDialect.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "headwater/Dialect/Plan/PlanAttrs.cpp.inc"

#define GET_OP_CLASSES
#include "headwater/Dialect/Plan/PlanOps.cpp.inc"

void PlanDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "headwater/Dialect/Plan/PlanAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "headwater/Dialect/Plan/PlanOps.cpp.inc"
      >();
}

LogicalResult ViewOp::verify() {
  if (getStrides().size() != shapeOf(getResult()).size())
    return emitOpError() << "has " << getStrides().size()
                         << " strides for a result of rank "
                         << rankOf(getResult());
  if (elementTypeOf(getSource()) != elementTypeOf(getResult()))
    return emitOpError() << "changes the element type";
  if (getSource().getDefiningOp<ViewOp>())
    return emitOpError() << "needs a dense source, not another view";
  return success();
}

/// Whether the op that gives `part` can write it with any strides.
static bool isPlaced(Value part) {
  if (auto fusion = part.getDefiningOp<FusionOp>())
    part = fusion.getBody()->getTerminator()->getOperand(
        cast<OpResult>(part).getResultNumber());
  return isa_and_present<AttentionGradOp, PlaceOp>(part.getDefiningOp());
}

LogicalResult JoinOp::verify() {
  if (getOffsets().size() != getParts().size() ||
      getStrides().size() != getParts().size())
    return emitOpError() << "needs an offset and strides for each part";
  for (auto [part, strides] : llvm::zip(getParts(), getStrides())) {
    auto extents = dyn_cast<ExtentsAttr>(strides);
    if (!extents || extents.getValue().size() != shapeOf(part).size())
      return emitOpError() << "has the strides " << strides << " for "
                           << part.getType();
    if (!part.hasOneUse() || !isPlaced(part))
      return emitOpError() << "has a part that cannot be written in place";
  }
  return success();
}

LogicalResult MatmulOp::verify() {
  if (rankOf(getLhs()) != 3 || rankOf(getRhs()) != 3 ||
      rankOf(getResult()) != 3)
    return emitOpError() << "needs factors and a result of rank 3";
  Type factor = elementTypeOf(getLhs()), result = elementTypeOf(getResult());
  if (elementTypeOf(getRhs()) != factor ||
      (result != factor && !result.isF32()))
    return emitOpError() << "cannot multiply " << factor << " by "
                         << elementTypeOf(getRhs()) << " to give " << result;
  for (Value term : {Value(getBias()), Value(getAddend())})
    if (term && (elementTypeOf(term) != result || term.getDefiningOp<ViewOp>()))
      return emitOpError() << "needs a dense bias and addend of type "
                           << result;
  for (Value gelu : {getGelu(), Value(getSlopeAt())})
    if (gelu && (getAddend() || gelu.getType() != getResult().getType() ||
                 gelu.getDefiningOp<ViewOp>()))
      return emitOpError()
             << "needs a gelu like its result, and then no addend";
  if (Value sums = getColumnSums()) {
    ArrayRef<Extent> shape = shapeOf(getResult());
    Shape parts = {ceilDiv(shape[0] * shape[1], kSummedRows), shape[2]};
    if (!elementTypeOf(sums).isF32() || !llvm::equal(shapeOf(sums), parts))
      return emitOpError() << "needs f32 sums of each " << kSummedRows
                           << " rows, not " << sums.getType();
  }
  return success();
}

std::array<Value, 3> ConvolutionOp::getArrays() {
  if (getPart() == kInput)
    return {getResult(), getRhs(), getLhs()};
  if (getPart() == kKernel)
    return {getLhs(), getResult(), getRhs()};
  return {getLhs(), getRhs(), getResult()};
}

LogicalResult ConvolutionOp::verify() {
  if (!llvm::is_contained({kInput, kKernel, kOutput}, getPart()))
    return emitOpError() << "has no part '" << getPart() << "'";
  size_t axes = getStrides().size();
  if (getDilations().size() != axes || getPads().size() != axes)
    return emitOpError() << "needs as many dilations and pads as strides";
  for (Value array : getArrays())
    if (shapeOf(array).size() != axes + 2 ||
        elementTypeOf(array) != elementTypeOf(getResult()))
      return emitOpError() << "needs arrays of one type and of rank "
                           << axes + 2 << ", not " << array.getType();
  return success();
}
