// The Graph dialect. GraphOps.td and the files that it includes define the ops.

#ifndef HEADWATER_DIALECT_GRAPH_GRAPH_H
#define HEADWATER_DIALECT_GRAPH_GRAPH_H

#include "headwater/Dialect/Graph/Extent.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "headwater/Dialect/Graph/GraphDialect.h.inc"
#include "headwater/Dialect/Graph/GraphEnums.h.inc"

#define GET_TYPEDEF_CLASSES
#include "headwater/Dialect/Graph/GraphTypes.h.inc"

#define GET_ATTRDEF_CLASSES
#include "headwater/Dialect/Graph/GraphAttrs.h.inc"

namespace headwater::graph {

/// A list of axes, or of anything else that has an integer per axis.
using Axes = llvm::SmallVector<int64_t, 4>;

inline ArrayType typeOf(mlir::Value value) {
  return llvm::cast<ArrayType>(value.getType());
}
inline llvm::ArrayRef<Extent> shapeOf(mlir::Value value) {
  return typeOf(value).getShape();
}
inline int64_t rankOf(mlir::Value value) { return typeOf(value).getRank(); }
inline mlir::Type elementTypeOf(mlir::Value value) {
  return typeOf(value).getElementType();
}
inline bool isHalf(mlir::Value value) {
  return elementTypeOf(value).isBF16() || elementTypeOf(value).isF16();
}

/// The array of i1 that has the shape of `type`.
mlir::Type getBoolsLike(mlir::Type type);

/// 0, 1, ..., rank - 1, without the axes in `excluded`.
Axes getAxes(int64_t rank, llvm::ArrayRef<int64_t> excluded = {});

/// shape[axes[0]], shape[axes[1]], ...
Shape select(llvm::ArrayRef<Extent> shape, llvm::ArrayRef<int64_t> axes);

/// The shape that a gather with these operands and axes gives.
Shape getGatheredShape(llvm::ArrayRef<Extent> input,
                       llvm::ArrayRef<Extent> index,
                       llvm::ArrayRef<int64_t> inputAxes,
                       llvm::ArrayRef<int64_t> indexAxes);

/// The value of every element, if `value` is one constant, perhaps broadcast.
std::optional<double> getSplat(mlir::Value value);

/// Follows first operands back for as long as one of `Ops` gives the value.
template <typename... Ops>
mlir::Value lookThrough(mlir::Value value) {
  while (llvm::isa_and_present<Ops...>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

/// Calls `visit` on the extents in the types and attributes of `op` itself.
void walkExtents(mlir::Operation *op, llvm::function_ref<void(Extent)> visit);

/// The names of the user's nodes that a location stands for. Each is a NameLoc,
/// and a merged op has a FusedLoc.
llvm::SmallVector<llvm::StringRef> getNodeNames(mlir::Location location);

inline mlir::Diagnostic &operator<<(mlir::Diagnostic &os, Extent extent) {
  return os << extent.str();
}

mlir::LogicalResult verifyPointwise(mlir::Operation *op);

/// All operands and results have one shape, and each element stands alone.
template <typename Op>
struct Pointwise : mlir::OpTrait::TraitBase<Op, Pointwise> {
  static mlir::LogicalResult verifyTrait(mlir::Operation *op) {
    return verifyPointwise(op);
  }
};

/// The op means what `decompose` makes of it.
template <typename Op>
struct Composite : mlir::OpTrait::TraitBase<Op, Composite> {};

} // namespace headwater::graph

#define GET_OP_CLASSES
#include "headwater/Dialect/Graph/GraphOps.h.inc"

#endif // HEADWATER_DIALECT_GRAPH_GRAPH_H
