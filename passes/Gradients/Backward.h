// Reverse-mode differentiation, as a gradient rule sees it.

#ifndef HEADWATER_PASSES_GRADIENTS_BACKWARD_H
#define HEADWATER_PASSES_GRADIENTS_BACKWARD_H

#include "headwater/Dialect/Graph/Builder.h"

namespace headwater::graph {

/// Builds the backward ops of a block, and sums the gradient of each value. A
/// gradient that is zero is absent.
class Backward : public GraphBuilder {
public:
  /// Inserts before `end`. Only the values in `active` get a gradient.
  Backward(mlir::Operation *end, const llvm::DenseSet<Value> &active)
      : GraphBuilder(end), active(active) {}

  bool needs(Value value) const { return value && active.contains(value); }

  /// Adds a term to the gradient of `value`.
  void add(Value value, Value term);

  /// The sum of the terms so far.
  Array getGradient(Value value);
  bool hasGradient(Value value) const { return terms.contains(value); }

  /// From the last of `ops` to the first, passes the gradients of an op's
  /// results on to its operands.
  void propagate(llvm::ArrayRef<mlir::Operation *> ops);

  /// The first result of the op that is being passed through, and its gradient.
  Array result() { return (*this)(current->getResult(0)); }
  Array grad() { return getGradient(current->getResult(0)); }

private:
  const llvm::DenseSet<Value> &active;
  llvm::DenseMap<Value, llvm::SmallVector<Value, 2>> terms;
  mlir::Operation *current = nullptr;
};

/// Consecutive ops of a block.
using OpRange = llvm::iterator_range<mlir::Block::iterator>;

/// The values in `ops` that vary with `sources`, and with which one of
/// `outputs` varies.
llvm::DenseSet<mlir::Value> findActiveValues(mlir::ValueRange sources,
                                             mlir::ValueRange outputs,
                                             OpRange ops);

/// The ops that pass a gradient on: those with an active result and an active
/// operand.
llvm::SmallVector<mlir::Operation *>
findActiveOps(OpRange ops, const llvm::DenseSet<mlir::Value> &active);

bool isFloatArray(mlir::Value value);

/// Whether the op is the identity, except that it passes no gradient back.
bool isDetach(mlir::Operation *op);

using GradientRule = std::function<void(Backward &, mlir::Operation *)>;

/// The rule of `op`, or null if it has none.
const GradientRule *findGradientRule(mlir::Operation *op);

void differentiateLoop(Backward &b, mlir::Operation *op);

} // namespace headwater::graph

#endif // HEADWATER_PASSES_GRADIENTS_BACKWARD_H
