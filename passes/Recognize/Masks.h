// Working out what attention's masks and biases are.

#ifndef HEADWATER_PASSES_RECOGNIZE_MASKS_H
#define HEADWATER_PASSES_RECOGNIZE_MASKS_H

#include "Recognize/LibraryAttention.h"
#include "Recognize/Matching.h"

namespace headwater::graph {

/// The axes of the scores. A term of the scores has them all, with an extent of
/// 1 where it is the same throughout.
enum ScoreAxis : uint8_t { kBatch, kHead, kQuery, kKey };

/// The float32 terms whose sum the bias and the mask of `op` add to its scores,
/// provided that every row has a key which is not hidden. The mask's is the
/// last.
llvm::SmallVector<mlir::Value> getScoreTerms(GraphBuilder &b, AttentionOp op);

/// The slopes of ALiBi for a number of heads, which are also cuDNN's.
llvm::SmallVector<float> getAlibiSlopes(int64_t heads);

/// Whether a library takes a window over scores of this shape.
inline bool mayHaveWindow(llvm::ArrayRef<Extent> scores) {
  return scores[kQuery] != 1 && isProvablyAtMost(scores[kQuery], scores[kKey]);
}

/// What the terms seem to be. Only a guard can tell that they are.
struct Hypothesis {
  /// Together, these are 0 for a visible key and hide the others: those past a
  /// length for each row of the batch, and, if `causal`, those past the query.
  llvm::SmallVector<mlir::Value> masks;
  bool causal = false;
  /// Whether they were seen to hide keys only with -inf.
  bool hidesWholly = false;
  /// Whether they were also seen to hide keys that are far from the query.
  bool hasWindow = false;
  /// Whether, in place of padding, they hide the other documents of a row.
  /// There are then no other terms.
  bool hasDocuments = false;
  /// Null, or slopes[head] * key plus a constant for each row.
  mlir::Value alibi;
  llvm::SmallVector<mlir::Value> others;
};

/// Evaluates the terms on small made-up inputs, which meet the model's
/// `requirements` if possible. `scores` is the full shape of the terms.
Hypothesis probeTerms(llvm::ArrayRef<mlir::Value> terms,
                      llvm::ArrayRef<Extent> scores,
                      llvm::ArrayRef<RequireOp> requirements, Origins &origins);

/// Whether the values of `term` at a few positions settle those at all others,
/// for any extents: it follows from whether key - query passes one threshold.
bool dependsOnlyOnOrder(mlir::Value term);
/// Whether the query enters `term` only in that way.
bool dependsOnQueryOnlyByOrder(mlir::Value term);

} // namespace headwater::graph

#endif // HEADWATER_PASSES_RECOGNIZE_MASKS_H
