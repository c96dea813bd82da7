// What the files that decompose composites share.

#ifndef HEADWATER_LIB_DIALECT_GRAPH_DECOMPOSITIONS_H
#define HEADWATER_LIB_DIALECT_GRAPH_DECOMPOSITIONS_H

#include "headwater/Dialect/Graph/Builder.h"

namespace headwater::graph::detail {

using Results = llvm::SmallVector<mlir::Value>;

/// `value` in float32 if it is of half precision, and otherwise as it is.
Array widen(GraphBuilder &b, mlir::Value value);

Results expand(GraphBuilder &b, GeluOp op);
Results expand(GraphBuilder &b, GeluSlopeOp op);
Results expand(GraphBuilder &b, DropoutOp op);
Results expand(GraphBuilder &b, SoftmaxOp op);
Results expand(GraphBuilder &b, NormalizeOp op);
Results expand(GraphBuilder &b, CrossEntropyOp op);
Results expand(GraphBuilder &b, LiveIndexOp op);
Results expand(GraphBuilder &b, AttentionOp op);
Results expand(GraphBuilder &b, AttentionGradOp op);
Results expand(GraphBuilder &b, ConvOp op);
Results expand(GraphBuilder &b, ConvTransposeOp op);
Results expand(GraphBuilder &b, ConvKernelOp op);

} // namespace headwater::graph::detail

#endif // HEADWATER_LIB_DIALECT_GRAPH_DECOMPOSITIONS_H
