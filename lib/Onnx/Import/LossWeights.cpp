// Knows the weights of classes in a loss that is spelled out. Training them
// would lower the loss without bound.

#include "Finish.h"

#include "headwater/Interpreter/Elements.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// Whether `op` only moves, weighs or adds up its operands.
static bool combinesTerms(Operation *op) {
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return reduce.getKind() == Reduction::Sum;
  return isa<AddOp, SubOp, MulOp, DivOp, NegOp, WhereOp, CastOp, BroadcastOp,
             ReshapeOp, TransposeOp, SliceOp, GatherOp>(op);
}

/// Whether `op` divides by a sum of exponentials, as a softmax does.
static bool dividesByPartition(Operation &op) {
  if (!isa<DivOp>(op))
    return false;
  auto sum = lookThrough<ReshapeOp, BroadcastOp>(op.getOperand(1))
                 .getDefiningOp<ReduceOp>();
  return sum && sum.getInput().getDefiningOp<ExpOp>();
}

/// The logarithms of probabilities, and what is combined from them.
static DenseSet<Value> findLogarithms(Model model) {
  DenseSet<Value> probabilities, logarithms;
  for (Operation &op : model.getBody()) {
    auto reads = [&](const DenseSet<Value> &values) {
      return llvm::any_of(op.getOperands(),
                          [&](Value value) { return values.contains(value); });
    };
    auto softmax = dyn_cast<SoftmaxOp>(op);
    if (isa<CrossEntropyOp>(op) || (softmax && softmax.getLog()) ||
        (isa<LogOp>(op) && reads(probabilities)) ||
        (combinesTerms(&op) && reads(logarithms)))
      logarithms.insert_range(op.getResults());
    else if (softmax || isa<SigmoidOp>(op) || dividesByPartition(op) ||
             ((combinesTerms(&op) || isa<MaxOp, MinOp>(op)) &&
              reads(probabilities)))
      probabilities.insert_range(op.getResults());
  }
  return logarithms;
}

static bool isPositiveVector(BlockArgument weight,
                             onnx_import::ViewElements view) {
  if (!onnx_import::isVector(weight))
    return false;
  std::optional<Tensor> stored = view(weight);
  if (!stored)
    return false;
  Tensor aligned(stored->getDType(), {stored->getNumElements()});
  llvm::copy(stored->getBytes(), aligned.getBytes().data());
  return llvm::all_of(readDoubles(aligned),
                      [](double element) { return element >= 0; });
}

DenseSet<Value> onnx_import::findLossWeights(Model model, ViewElements view) {
  DenseSet<Value> logarithms = findLogarithms(model);

  // A term is only combined into losses, and a factor weighs a logarithm on
  // each of its ways there.
  DenseSet<Value> terms, factors;
  auto visit = [&](Value value) {
    bool isFactor = true, isRead = false;
    for (OpOperand &use : value.getUses()) {
      Operation *user = use.getOwner();
      if (user == model.getReturn()) {
        auto type = dyn_cast<ArrayType>(value.getType());
        if (!type || type.getNumElements() != 1)
          return;
        isFactor = false;
        continue;
      }
      if (user->use_empty())
        continue;
      if (!combinesTerms(user) || !terms.contains(user->getResult(0)))
        return;
      isRead = true;
      isFactor &=
          factors.contains(user->getResult(0)) ||
          (isa<MulOp, DivOp>(user) &&
           logarithms.contains(user->getOperand(1 - use.getOperandNumber())));
    }
    terms.insert(value);
    if (isRead && isFactor && !logarithms.contains(value))
      factors.insert(value);
  };
  for (Operation &op : llvm::reverse(model.getBody()))
    llvm::for_each(op.getResults(), visit);
  DenseSet<Value> weights;
  for (BlockArgument argument : model.getArguments()) {
    visit(argument);
    if (factors.contains(argument) && isPositiveVector(argument, view))
      weights.insert(argument);
  }
  return weights;
}
