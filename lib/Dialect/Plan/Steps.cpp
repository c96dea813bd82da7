// The attributes that scheduling and memory planning leave on ops.

#include "headwater/Dialect/Plan/Steps.h"
#include "headwater/Dialect/Plan/Ranks.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::plan;

static constexpr StringLiteral kGroup = "plan.group";
static constexpr StringLiteral kInto = "plan.into";

Value plan::getRoot(Value value) {
  while (isAlias(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

OpOperand *plan::getUseAsPart(Value value) {
  return value.hasOneUse() && isa<JoinOp>(*value.user_begin())
             ? &*value.use_begin()
             : nullptr;
}

SmallVector<Value, 1> plan::getWritten(Value value) {
  Value root = getRoot(value);
  if (auto join = root.getDefiningOp<JoinOp>())
    return join.getParts();
  return {root};
}

SmallVector<Step> plan::getSteps(func::FuncOp function) {
  SmallVector<Step> steps;
  Attribute previous;
  for (Operation &op : function.front()) {
    if (isFree(&op))
      continue;
    Attribute group = op.getDiscardableAttr(kGroup);
    if (!group || group != previous)
      steps.emplace_back();
    steps.back().push_back(&op);
    previous = group;
  }
  return steps;
}

void plan::setGroup(Operation *op, unsigned group) {
  op->setDiscardableAttr(kGroup, Builder(op).getI64IntegerAttr(group));
}

bool plan::isGrouped(Operation *op) {
  return op->getDiscardableAttr(kGroup) != nullptr;
}

Attribute plan::getHome(OpResult result) {
  auto homes =
      cast_if_present<ArrayAttr>(result.getOwner()->getDiscardableAttr(kInto));
  return homes ? homes[result.getResultNumber()] : Attribute();
}

void plan::setHomes(Operation *op, ArrayRef<Attribute> homes) {
  op->setDiscardableAttr(kInto, ArrayAttr::get(op->getContext(), homes));
}

static LogicalResult verifyHomes(Operation *op, Attribute attribute) {
  auto homes = dyn_cast<ArrayAttr>(attribute);
  if (!homes || homes.size() != op->getNumResults() ||
      !llvm::all_of(homes, llvm::IsaPred<BufferAttr, StateAttr>))
    return op->emitOpError() << "needs one buffer or state for each result";
  for (auto [home, result] : llvm::zip_equal(homes, op->getResults())) {
    auto buffer = dyn_cast<BufferAttr>(home);
    auto type = dyn_cast<graph::ArrayType>(result.getType());
    if (buffer && !getUseAsPart(result) &&
        (!type ||
         buffer.getArrayType().getElementType() != type.getElementType() ||
         buffer.getArrayType().getNumElements() != type.getNumElements()))
      return op->emitOpError()
             << "cannot put " << result.getType() << " into " << buffer;
  }
  return success();
}

LogicalResult PlanDialect::verifyOperationAttribute(Operation *op,
                                                    NamedAttribute attribute) {
  if (isa<ModuleOp>(op) && isa<IntegerAttr>(attribute.getValue()) &&
      (attribute.getName() == kZeroStage ||
       attribute.getName() == kAssumedRanks))
    return success();
  if (attribute.getName() == kInto)
    return verifyHomes(op, attribute.getValue());
  if (attribute.getName() != kGroup || !isa<FusionOp>(op))
    return op->emitOpError() << "cannot have " << attribute.getName();
  for (Value operand : op->getOperands())
    if (Operation *producer = getRoot(operand).getDefiningOp();
        producer &&
        producer->getDiscardableAttr(kGroup) == attribute.getValue())
      return op->emitOpError() << "reads a result of its own group";
  return success();
}
