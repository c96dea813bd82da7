// Differentiation for those outside the gradients stage.

#ifndef HEADWATER_GRADIENTS_H
#define HEADWATER_GRADIENTS_H

#include "mlir/IR/Operation.h"

namespace headwater::graph {

/// The gradients of the sum of `output` by `sources`, built before `end`. The
/// sources are results of ops in its block, in order. Fails if an op on the way
/// has no gradient.
mlir::FailureOr<llvm::SmallVector<mlir::Value>>
buildGradients(mlir::Operation *end, mlir::Value output,
               mlir::ValueRange sources);

} // namespace headwater::graph

#endif // HEADWATER_GRADIENTS_H
