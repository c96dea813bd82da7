// Attention with sinks, in terms of a library's attention without them.

#ifndef HEADWATER_PASSES_LIBRARIES_SINKS_H
#define HEADWATER_PASSES_LIBRARIES_SINKS_H

#include "headwater/Dialect/Graph/Builder.h"

namespace headwater::graph {

/// The gradient of the sinks of `op`, given that of its result.
Array getSinkGradient(GraphBuilder &b, AttentionOp op, Array resultGrad);

/// Takes the sinks out of each attention in `body`, and out of its gradient.
void separateSinks(mlir::Block &body);

} // namespace headwater::graph

#endif // HEADWATER_PASSES_LIBRARIES_SINKS_H
