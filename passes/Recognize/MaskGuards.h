// Checks, for each batch, that attention's masks are what they were taken for.

#ifndef HEADWATER_PASSES_RECOGNIZE_MASKGUARDS_H
#define HEADWATER_PASSES_RECOGNIZE_MASKGUARDS_H

#include "Recognize/Masks.h"

namespace headwater::graph {

/// The sum of `terms`, with all of `scores` along the axes in `full`.
Array addTerms(GraphBuilder &b, llvm::ArrayRef<mlir::Value> terms,
               llvm::ArrayRef<Extent> scores, llvm::ArrayRef<int64_t> full);

/// A guard that every element of `condition` is true.
void assumeAll(Array condition, llvm::StringRef description);

/// A new count, which the host reads from the integer scalar `value`.
Extent readCount(Array value, llvm::StringRef stem);

/// What a mask hides: the future, what is far away, and either padding or the
/// other documents of a row. Documents may always have a window.
struct MaskForm {
  bool causal, hasWindow, isPadded, hasDocuments;
  /// If the mask is causal and padded on the left too: what findFirstKeys gave.
  /// The rows of the queries before those keys are not looked at.
  Array firstKeys = {};
};

/// What a batch's mask shows. Each is null if its form leaves no choice.
struct MaskSizes {
  /// The keys before the padding, as i32[batch or 1].
  Array lengths;
  /// The extents of attention's `window`, as i32 scalars.
  Array before, after;
  /// Where each document starts among the queries of all rows, as
  /// i32[queries + 1]. The rest holds the number of queries.
  Array starts;
};

/// Where the padding on the left of a causal mask ends, as i32[batch or 1].
Array findFirstKeys(Array mask);

/// Checks that the queries before `firstKeys` have nothing above `most` in
/// `mask`.
void guardEmptyRows(Array mask, Array firstKeys, double most);

/// The description of a guard that no query lies before its first key.
inline constexpr llvm::StringLiteral kNoQueryInPadding =
    "no query in the padding on the left is needed";

/// Checks that `mask` has the form, and otherwise shows every key.
MaskSizes guardMask(Array mask, MaskForm form);

/// Checks that `term` rises with the key at ALiBi's slopes. On hidden keys it
/// may be lower. `lengths` and `firstKeys` may be null.
void guardAlibi(GraphBuilder &b, mlir::Value term,
                llvm::ArrayRef<Extent> scores, llvm::ArrayRef<float> slopes,
                Array lengths, Array firstKeys);

/// Checks that no query that is computed lies so far into the padding that its
/// window is empty. This replaces the checks from before a change of the ops.
void guardWindows(mlir::Block &body);

} // namespace headwater::graph

#endif // HEADWATER_PASSES_RECOGNIZE_MASKGUARDS_H
