// Follows the rows of a batch from a model's inputs to where they are combined.

#ifndef HEADWATER_PASSES_LOSS_BATCHFLOW_H
#define HEADWATER_PASSES_LOSS_BATCHFLOW_H

#include "headwater/Dialect/Graph/Model.h"

namespace headwater::graph {

class BatchFlow {
public:
  explicit BatchFlow(Model model);

  /// Takes in the ops that have been added between two others.
  void visitBetween(mlir::Operation *previous, mlir::Operation *next);

  /// The number of rows in the batch.
  Extent getRows() const { return rows; }
  /// Whether `extent` is that number, under any of its names.
  bool countsRows(Extent extent) const { return rowCounts.contains(extent); }
  /// Any count is taken to, such as that of the rows that a mask picks.
  bool dependsOnBatch(Extent extent) const;
  /// Whether `value` depends on a parameter.
  bool isTrained(mlir::Value value) const { return trained.contains(value); }
  /// Whether it depends on the batch.
  bool isBatched(mlir::Value value) const { return batched.contains(value); }
  /// Whether it depends on neither.
  bool isFixed(mlir::Value value) const {
    return !isTrained(value) && !isBatched(value);
  }
  /// Whether it speaks of the batch as a whole, such as a mean for each class.
  bool isPooled(mlir::Value value) const { return pooled.contains(value); }
  /// Whether its op adds up the rows.
  bool isSumOverRows(mlir::Value value) const { return sums.contains(value); }

private:
  void visit(mlir::Operation *op);
  bool followRows(mlir::Operation *op);
  void locateRows(mlir::Value value, bool isCombined);

  Extent rows = 1;
  llvm::DenseSet<Extent> rowCounts;
  llvm::DenseSet<mlir::Value> trained, batched, pooled, sums;
  /// The axis along which the rows lie, where that is known.
  llvm::DenseMap<mlir::Value, int64_t> rowAxes;
};

} // namespace headwater::graph

#endif // HEADWATER_PASSES_LOSS_BATCHFLOW_H
