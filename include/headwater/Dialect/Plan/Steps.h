// A function after `--fuse`, seen as a list of steps over memory.

#ifndef HEADWATER_DIALECT_PLAN_STEPS_H
#define HEADWATER_DIALECT_PLAN_STEPS_H

#include "headwater/Dialect/Plan/Plan.h"

namespace headwater::plan {

/// Whether the op only gives another name to its operand's memory.
inline bool isAlias(mlir::Operation *op) {
  return llvm::isa_and_present<graph::ReshapeOp, ViewOp>(op);
}

/// Whether the op takes no time at run time.
inline bool isFree(mlir::Operation *op) {
  return isAlias(op) || llvm::isa<graph::ConstantOp, graph::RequireOp>(op);
}

/// Whether the host waits for the device in order to run the op.
inline bool isSync(mlir::Operation *op) {
  return llvm::isa<graph::AssumeOp, graph::ReadExtentOp>(op);
}

/// The argument, constant or result whose memory `value` stands for.
mlir::Value getRoot(mlir::Value value);

/// The use of `value` as a part of a `plan.join`, if it is one.
mlir::OpOperand *getUseAsPart(mlir::Value value);

/// The results that fill the memory of `value`: a join's parts, or its root.
llvm::SmallVector<mlir::Value, 1> getWritten(mlir::Value value);

/// Whether `value` lies in the arena because an op has put it there.
inline bool isComputed(mlir::Value value) {
  mlir::Operation *op = getRoot(value).getDefiningOp();
  return op && !isFree(op);
}

/// One op that is not free, or the fusions of a group. No member of a group
/// reads what another writes.
using Step = llvm::SmallVector<mlir::Operation *, 1>;

/// The last step is the return.
llvm::SmallVector<Step> getSteps(mlir::func::FuncOp function);

void setGroup(mlir::Operation *op, unsigned group);
bool isGrouped(mlir::Operation *op);

/// A BufferAttr or a StateAttr; null before `--plan-memory`.
mlir::Attribute getHome(mlir::OpResult result);
void setHomes(mlir::Operation *op, llvm::ArrayRef<mlir::Attribute> homes);

} // namespace headwater::plan

#endif // HEADWATER_DIALECT_PLAN_STEPS_H
