// Finds the numbers in a loss that add up over the parts of a batch.

#ifndef HEADWATER_PASSES_LOSS_COUNTS_H
#define HEADWATER_PASSES_LOSS_COUNTS_H

#include "BatchFlow.h"

#include "headwater/Dialect/Graph/Builder.h"

namespace headwater::graph {

/// How many ops before a sum or a divisor are looked at.
inline constexpr unsigned kMaxLossDepth = 12;

/// What `value` is a copy of, perhaps in another shape or type.
mlir::Value skipCopies(mlir::Value value);

/// The one number that fills `value`, or null.
mlir::Value findScalar(mlir::Value value);

/// A count is a number of rows or a sum of weights. What is computed from
/// counts has its value for the whole batch once their totals take their place.
class Counts {
public:
  /// Gives the sum of a count over all parts of the batch.
  using GetTotal = llvm::function_ref<mlir::Value(mlir::Value)>;

  Counts(BatchFlow &flow, GraphBuilder &b) : flow(flow), b(b) {}

  /// Models clamp a count, add a little to it, weigh it, or divide it by
  /// another.
  bool isMadeOfCounts(mlir::Value value, unsigned depth = 0) const;
  /// Whether the elements of `value` come from means over the batch, rather
  /// than from its rows.
  bool isMadeOfMeans(mlir::Value value, unsigned depth = 0) const;
  /// Whether a factor that is made of counts falls as they grow.
  bool isReciprocal(mlir::Value factor, unsigned depth = 0) const;

  /// A scalar that divides `sum`, with each extent such as `rows - 1` computed
  /// from extents that add up. It is left alone if the number of terms is such
  /// an extent too.
  mlir::Value getDivisor(mlir::Value scalar, mlir::Value sum);
  /// The divisor that stands for a factor of `sum`, or for a condition. Null
  /// unless that is made of counts.
  mlir::Value invert(mlir::Value factor, mlir::Value sum, mlir::Type type,
                     bool negate = false);

  /// `divisor`, computed from totals instead of counts.
  mlir::Value getWhole(mlir::Value divisor, GetTotal getTotal);

private:
  bool isSumOverRows(mlir::Value value) const;
  bool isCount(mlir::Value value) const;
  bool isDifferenceOfCounts(mlir::Operation *op) const;
  std::optional<unsigned> getDegree(const ExtentTerm &term) const;
  bool addsUp(Extent extent) const;
  bool countsPairs(Extent extent) const;
  bool hasTermsThatAddUp(mlir::Value sum, unsigned depth = 0) const;
  Array spellOut(Extent extent);
  mlir::Value spellOutExtents(mlir::Value value);
  mlir::Value build(llvm::function_ref<mlir::Value()> create);

  BatchFlow &flow;
  GraphBuilder &b;
  /// A loss is taken apart many times, and must have the same divisors in each.
  llvm::DenseMap<mlir::Value, mlir::Value> spelled;
  llvm::DenseMap<std::tuple<mlir::Value, mlir::Type, unsigned>, mlir::Value>
      inverses;
};

} // namespace headwater::graph

#endif // HEADWATER_PASSES_LOSS_COUNTS_H
