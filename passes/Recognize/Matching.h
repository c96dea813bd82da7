// Small questions and edits that the passes which match subgraphs share.

#ifndef HEADWATER_PASSES_RECOGNIZE_MATCHING_H
#define HEADWATER_PASSES_RECOGNIZE_MATCHING_H

#include "headwater/Dialect/Graph/Builder.h"

#include "llvm/ADT/SetVector.h"

namespace headwater::graph {

/// The axes whose extent is not 1.
Axes getLongAxes(llvm::ArrayRef<Extent> shape);

/// The input of the op that gives `value`, if that casts a float to a float, or
/// else null. With `getWidened`, the cast must also lose nothing.
mlir::Value getConverted(mlir::Value value);
mlir::Value getWidened(mlir::Value value);

/// The input of the op that gives `value`, if that leaves every element in its
/// place: a reshape, or a broadcast that only adds axes of extent 1.
mlir::Value getReshaped(mlir::Value value);

/// The operand of the binary `op` that is not `operand`.
inline mlir::Value getOtherOperand(mlir::Operation *op, mlir::Value operand) {
  return op->getOperand(op->getOperand(0) == operand ? 1 : 0);
}

/// The op that uses `value`, if there is just one use, or else null.
mlir::Operation *getOnlyUser(mlir::Value value);

/// value = input * factor
struct Scaled {
  mlir::Value input;
  double factor;
};
/// Matches a product with, or a quotient by, a finite constant other than 0.
std::optional<Scaled> matchScaled(mlir::Value value);

/// A copy of `op` on other operands, with one result of the type `type`.
Array cloneWith(GraphBuilder &b, mlir::Operation *op, mlir::ValueRange operands,
                ArrayType type);

/// The ops of one kind in `root`, in order. New ops do not join the list.
template <typename Op>
llvm::SmallVector<Op> collect(mlir::Operation *root) {
  llvm::SmallVector<Op> ops;
  root->walk([&](Op op) { ops.push_back(op); });
  return ops;
}

/// `values`, and all that they are computed from.
llvm::SetVector<mlir::Value> findSources(llvm::ArrayRef<mlir::Value> values);

/// Passes only redirect uses while they match, and call this at the end.
void eraseDeadOps(mlir::Operation *root);

/// What values are computed from. No op may be erased while this lives.
class Origins {
public:
  enum Kind : uint8_t {
    /// An input of the model, or anything else that a call may change.
    Input = 1,
    Parameter = 2,
    /// State that is not trained, such as a frozen weight.
    Buffer = 4,
    Weight = Parameter | Buffer,
  };

  bool has(mlir::Value value, Kind kinds);

private:
  llvm::DenseMap<mlir::Value, uint8_t> known;
};

} // namespace headwater::graph

#endif // HEADWATER_PASSES_RECOGNIZE_MATCHING_H
