// Moves products between the libraries and the generated kernels, which have
// them as sum(broadcast(x) * broadcast(y)).

#ifndef HEADWATER_PASSES_LIBRARIES_SPELLEDOUTPRODUCTS_H
#define HEADWATER_PASSES_LIBRARIES_SPELLEDOUTPRODUCTS_H

#include "headwater/Dialect/Graph/Builder.h"

namespace headwater::graph {

/// Makes a matmul of such a sum, if each element of both factors serves many
/// results. This comes late, so that the product keeps its type.
void matchSpelledOutProduct(ReduceOp op);

/// Whether the matrices are very many, and so small that a library would leave
/// its tiles nearly empty.
bool isOfTinyMatrices(MatMulOp op);

/// Replaces the uses of `op` with such a sum, in float32.
void spellOut(MatMulOp op);

} // namespace headwater::graph

#endif // HEADWATER_PASSES_LIBRARIES_SPELLEDOUTPRODUCTS_H
