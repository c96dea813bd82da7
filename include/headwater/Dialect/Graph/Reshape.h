// Which axes of a reshape's input become which of its result.

#ifndef HEADWATER_DIALECT_GRAPH_RESHAPE_H
#define HEADWATER_DIALECT_GRAPH_RESHAPE_H

#include "headwater/Dialect/Graph/Graph.h"

namespace headwater::graph {

/// The axes whose extent is not the constant 1.
Axes getWideAxes(llvm::ArrayRef<Extent> shape);

/// Consecutive axes of a reshape's input and result that hold the same
/// elements.
struct ReshapeGroup {
  Axes from, to;
};

/// The finest such groups, without the axes of extent 1.
llvm::SmallVector<ReshapeGroup> getReshapeGroups(llvm::ArrayRef<Extent> from,
                                                 llvm::ArrayRef<Extent> to);

/// The value that `value` is a reshape of, or else itself.
mlir::Value skipReshapes(mlir::Value value);

} // namespace headwater::graph

#endif // HEADWATER_DIALECT_GRAPH_RESHAPE_H
