// Runs attention over rows of several documents with a sequence for each.

#ifndef HEADWATER_PASSES_RECOGNIZE_DOCUMENTS_H
#define HEADWATER_PASSES_RECOGNIZE_DOCUMENTS_H

#include "Recognize/Masks.h"

namespace headwater::graph {

/// The sequences of a packed attention.
struct Sequences {
  /// i32[sequences + 1]. The last sequences may be empty.
  mlir::Value starts;
  Extent maxLength;
};

/// Has the host read a count of documents and a bound on their length, for the
/// `starts` of MaskSizes and rows of `rowLength`. A guard limits the room that
/// is wasted if each document is given that much.
Sequences measureDocuments(Array starts, Extent rowLength);

/// Lays the rows of `op` end to end, and makes it attend within `sequences`.
void splitIntoDocuments(AttentionOp op, const Sequences &sequences);

} // namespace headwater::graph

#endif // HEADWATER_PASSES_RECOGNIZE_DOCUMENTS_H
