// Evaluates shape arithmetic while its ops are being built.

#ifndef HEADWATER_LIB_ONNX_IMPORT_EVALUATOR_H
#define HEADWATER_LIB_ONNX_IMPORT_EVALUATOR_H

#include "Facts.h"

#include "headwater/Interpreter/Interpreter.h"

namespace headwater::onnx_import {

/// What it takes to compute a value; each includes those before it.
enum class Needs : uint8_t { Nothing, Weights, Inputs, Running };

/// Follows the elements of small arrays through the dialect's primitives, so
/// that every ONNX op can take part in shape arithmetic. Constants are left to
/// the interpreter.
class Evaluator {
public:
  /// Arrays of at most this many elements are followed.
  static constexpr int64_t kMaxElements = 256;

  /// A float, as in `floor(height * 0.5)`, is a fraction.
  struct Fraction {
    graph::Extent numerator, denominator = 1;
  };
  /// Empty if it is not known.
  using Element = std::optional<Fraction>;
  using Elements = llvm::SmallVector<Element, 2>;

  explicit Evaluator(const Facts &facts) : facts(facts) {}

  /// Every argument and every op, once it is verified, is added in order.
  void addArgument(mlir::Value argument, Needs needs,
                   const Tensor *example = nullptr);
  void addOp(mlir::Operation *op);
  /// Takes `value` to equal `same`, if that is small and follows from weights.
  void addAlias(mlir::Value value, mlir::Value same);

  /// The row-major elements of a small array of integers, if all follow from
  /// the shapes of the inputs.
  std::optional<graph::Shape> getExtents(mlir::Value value);

  /// Whether `value` is a constant, or follows from the shapes of the inputs.
  bool isKnown(mlir::Value value) {
    return needs.lookup(value) == Needs::Nothing || getExtents(value);
  }

  /// The elements of `value`, if they take no more than `available`.
  mlir::DenseElementsAttr getConstant(mlir::Value value, Needs available);

private:
  Elements getElements(mlir::Value value);
  Elements evaluate(mlir::Operation *op);
  Elements evaluateMovement(mlir::Operation *op);

  const Facts &facts;
  Interpreter interpreter;
  llvm::DenseMap<mlir::Value, Needs> needs;
  /// The arrays of which at least one element follows from shapes.
  llvm::DenseMap<mlir::Value, Elements> symbolic;
};

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_EVALUATOR_H
