// Finds the extra score that some models give each row of attention.

#ifndef HEADWATER_PASSES_RECOGNIZE_MATCHSINKS_H
#define HEADWATER_PASSES_RECOGNIZE_MATCHSINKS_H

#include "headwater/Dialect/Graph/Graph.h"

namespace headwater::graph {

/// probabilities = softmax(concat(scores, sinks)), without the sinks' column.
struct SoftmaxOfKeys {
  mlir::Value scores, probabilities;
  /// Has an extent of 1 along the softmax's axis. Null for a plain softmax.
  mlir::Value sinks = {};
};

SoftmaxOfKeys matchSinks(SoftmaxOp softmax);

} // namespace headwater::graph

#endif // HEADWATER_PASSES_RECOGNIZE_MATCHSINKS_H
