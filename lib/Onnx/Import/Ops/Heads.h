// The steps of attention and rotary embeddings, in the primitives that
// exporters spell them out in, so that one pass recognizes them all.

#ifndef HEADWATER_LIB_ONNX_IMPORT_OPS_HEADS_H
#define HEADWATER_LIB_ONNX_IMPORT_OPS_HEADS_H

#include "Common.h"

namespace headwater::onnx_import {

/// [batch, position, heads * size] to [batch, heads, position, size].
Array splitHeads(Node &n, Array x, int64_t heads);
Array mergeHeads(Array x);
/// Repeats each head for those among `heads` that it serves.
Array repeatHeads(Node &n, Array x, Extent heads);
Array appendToCache(Node &n, int64_t cacheIndex, Array x);
/// The scale is the attribute of that name, unless that is absent or 0.
Array getScores(Node &n, Array query, Array key);
Array capScores(Node &n, Array scores);
Array attend(Node &n, Array probabilities, Array value);
/// `x` is [batch, heads, position, size], and the others [batch, position,
/// pair].
Array rotate(Node &n, Array x, Array cosines, Array sines);
/// The inputs `cosIndex` and the next are tables by position, unless
/// `positions` is null.
Array embedPositions(Node &n, int64_t cosIndex, Array positions, int64_t heads);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_OPS_HEADS_H
