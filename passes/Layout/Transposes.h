#ifndef HEADWATER_PASSES_LAYOUT_TRANSPOSES_H
#define HEADWATER_PASSES_LAYOUT_TRANSPOSES_H

#include "mlir/IR/Operation.h"

namespace headwater::graph {

/// Makes one transpose of each chain that brings the last axis back.
void composeTransposes(mlir::Operation *root);

} // namespace headwater::graph

#endif // HEADWATER_PASSES_LAYOUT_TRANSPOSES_H
