// Takes a loss apart into what can be added up over the parts of a batch.

#ifndef HEADWATER_PASSES_LOSS_LOSSTERMS_H
#define HEADWATER_PASSES_LOSS_LOSSTERMS_H

#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Model.h"

#include "llvm/ADT/MapVector.h"

namespace headwater::graph {

/// Rewrites the linear arithmetic at the end of a loss.
class LossTerms {
public:
  /// `makeTotal` gives the sum of a count over all micro-batches.
  LossTerms(Model model, std::function<mlir::Value(mlir::Value)> makeTotal);

  /// The scalar `value`, as one micro-batch's part of its value for the whole
  /// batch.
  mlir::Value getShare(mlir::Value value, unsigned depth = 0,
                       bool isAveraged = false);

  /// Each count, and its total. Where that is set to null, its terms drop out.
  llvm::MapVector<mlir::Value, mlir::Value> totals;
  Extent rows = 1;
  /// The last op of a term that no sum of shares gives exactly, if there is
  /// one.
  mlir::Operation *inexact = nullptr;

private:
  bool isFixed(mlir::Value value) const {
    return !trained.contains(value) && !batched.contains(value);
  }
  bool dependsOnBatch(Extent extent) const;
  bool isSumOverRows(mlir::Value value) const;
  bool isMadeOfMeans(mlir::Value value, unsigned depth) const;
  bool repeatsStatistic(BroadcastOp op) const;
  mlir::Value findCount(mlir::Value divisor, unsigned depth = 0) const;
  mlir::Value substitute(mlir::Value value, mlir::Value count,
                         mlir::Value total);
  Array getTotal(mlir::Value divisor);
  mlir::Value divideByTotals(mlir::Value summand, unsigned depth);
  mlir::Value weighByRows(mlir::Value value);

  std::function<mlir::Value(mlir::Value)> makeTotal;
  GraphBuilder b;
  /// The values that depend on a parameter, and on the batch.
  llvm::DenseSet<mlir::Value> trained, batched;
  /// `rows`, once a term has needed it.
  Array rowCount;
};

} // namespace headwater::graph

#endif // HEADWATER_PASSES_LOSS_LOSSTERMS_H
