// Which attention cuDNN takes.

#ifndef HEADWATER_PASSES_RECOGNIZE_LIBRARYATTENTION_H
#define HEADWATER_PASSES_RECOGNIZE_LIBRARYATTENTION_H

#include "headwater/Dialect/Graph/Graph.h"

namespace headwater::graph {

/// A term this low hides its key: the probability is 0 in float32 unless scores
/// differ by thousands. It is above -1e4, however that was rounded.
inline constexpr double kHidden = -9000;

/// The least bias that a library is given. It fits every half-precision type,
/// and beside it a row's float32 log_sum_exp still counts the row's keys.
inline constexpr double kLeastBias = -3e4;

/// Whether an addend of the scores may be below `least`, as masks are.
/// Trained weights and what products make of them are taken to be moderate.
bool mayHide(mlir::Value addend, double least = kLeastBias);

/// Why no library takes attention of these operands whatever its masks are, or
/// nothing if one does. `maxHeadSize` depends on the card.
std::optional<llvm::StringRef> findLibraryObstacle(ArrayType query,
                                                   ArrayType value,
                                                   int64_t maxHeadSize = 256);

/// The types of the queries and the values with the next head sizes that a
/// library may take.
std::pair<ArrayType, ArrayType> getPaddedTypes(AttentionOp op);

/// Pads the heads to those sizes with zeros, and slices the result.
void padHeads(AttentionOp op);

} // namespace headwater::graph

#endif // HEADWATER_PASSES_RECOGNIZE_LIBRARYATTENTION_H
