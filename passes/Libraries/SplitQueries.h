#ifndef HEADWATER_PASSES_LIBRARIES_SPLITQUERIES_H
#define HEADWATER_PASSES_LIBRARIES_SPLITQUERIES_H

#include "headwater/Dialect/Graph/Graph.h"

namespace headwater::graph {

/// A GPU's backward pass has a block for each head and tile of keys. Where many
/// queries attend to few keys, as an image's do to a prompt, that leaves most
/// processors idle. This makes a sequence of each run of queries, and adds up
/// the gradients of their copies of the keys and values.
void splitQueries(AttentionGradOp op);

} // namespace headwater::graph

#endif // HEADWATER_PASSES_LIBRARIES_SPLITQUERIES_H
