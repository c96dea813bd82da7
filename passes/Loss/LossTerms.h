// Takes a loss apart into what can be added up over the parts of a batch.

#ifndef HEADWATER_PASSES_LOSS_LOSSTERMS_H
#define HEADWATER_PASSES_LOSS_LOSSTERMS_H

#include "Counts.h"

namespace headwater::graph {

/// Rewrites the linear arithmetic at the end of a loss. That is a sum of terms,
/// each a sum over the rows with some divisors that are made of counts. A
/// factor is its inverse among them, so a condition is 1 or infinity.
class LossTerms {
public:
  /// The divisors of a term, the outermost first.
  using Divisors = llvm::SmallVector<mlir::Value, 2>;
  /// Gives what stands in for the last of them.
  using ReplaceDivisor = llvm::function_ref<mlir::Value(const Divisors &)>;

  explicit LossTerms(Model model)
      : flow(model), b(model.getReturn()), counts(flow, b) {}

  /// The scalar `loss` with other divisors. With those of the whole batch, it
  /// is one part's share of the whole batch's loss.
  mlir::Value getShare(mlir::Value loss, ReplaceDivisor replace);

  /// `divisor`, computed from totals instead of counts.
  mlir::Value getWhole(mlir::Value divisor, Counts::GetTotal getTotal) {
    return counts.getWhole(divisor, getTotal);
  }

  Extent getRows() const { return flow.getRows(); }

  /// The last op of a term that no sum of shares gives exactly, if there is
  /// one.
  mlir::Operation *inexact = nullptr;
  /// A sum over a batch of one row, which is taken for a mean, if there is one.
  mlir::Operation *ambiguous = nullptr;

private:
  /// What lies between a value and the loss.
  struct Path {
    ReplaceDivisor replace;
    Divisors divisors = {};
    /// The term, once it has been reached, and how many ops of it have been.
    mlir::Value sum = {};
    unsigned depth = 0;
    unsigned guards = 0;
    /// Whether a constant divides the value, and whether a count does.
    bool isAveraged = false, isCounted = false;
  };
  using Rewrite = mlir::Value (LossTerms::*)(mlir::Value, Path);

  bool readsOwnStatistic(mlir::Value value, unsigned depth) const;
  bool repeatsStatistic(BroadcastOp op) const;
  llvm::SmallVector<unsigned> getLinearOperands(mlir::Operation *op) const;
  void noteUnlessAdditive(mlir::Value value);

  Array divide(mlir::Value value, mlir::Value divisor, Path path);
  mlir::Value getShare(mlir::Value value, Path path);
  mlir::Value getShareByCounts(mlir::Operation *op, const Path &path);
  mlir::Value getShareOfMean(mlir::Value mean, mlir::Value sum,
                             mlir::Value divisor, Path path);
  mlir::Value getShareOfProduct(MulOp product, Path path);
  mlir::Value choose(WhereOp choice, const Path &path, Rewrite rewrite);
  mlir::Value divideByTotals(mlir::Value summand, Path path);
  mlir::Value weighByRows(mlir::Value value, const Path &path);

  BatchFlow flow;
  GraphBuilder b;
  Counts counts;
  /// The number of rows, once a term has needed it.
  Array rowCount;
  /// The ops that have been met on the way to the terms.
  unsigned visited = 0;
};

} // namespace headwater::graph

#endif // HEADWATER_PASSES_LOSS_LOSSTERMS_H
