// In the gradient of attention's softmax, sum(dp * p) over the keys equals
// sum(do * o) over a head, where o = p . v and dp = do . v. That is far less to
// read.

#include "Exporter.h"

#include "headwater/Dialect/Graph/Builder.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;
using namespace headwater::graph;

/// Whether `backward` is the gradient of `forward`, whose input is `input`, and
/// both keep each row to itself.
static bool isRowwisePair(Value input, Operation *forward,
                          Operation *backward) {
  if (forward->getName() != backward->getName())
    return false;
  if (auto reshape = dyn_cast<ReshapeOp>(backward))
    return forward->getResult(0).getType() == reshape.getInput().getType() &&
           rankOf(reshape.getInput()) != 0 &&
           shapeOf(reshape.getInput()).back() == shapeOf(reshape).back();
  if (auto dropout = dyn_cast<DropoutOp>(backward))
    return cast<DropoutOp>(forward).getKeep() == dropout.getKeep() &&
           cast<DropoutOp>(forward).getRatio() == dropout.getRatio();
  auto guard = dyn_cast<WhereOp>(backward);
  return guard && getSplat(guard.getOnFalse()) == 0 &&
         llvm::equal(
             forward->getOperands(),
             ArrayRef<Value>{guard.getCondition(), input, guard.getOnFalse()});
}

/// Whether `backward` gives the gradient of the left operand of `forward`, of
/// which that sums the last axis alone.
static bool isProductPair(MatMulOp forward, MatMulOp backward) {
  if (forward.getRhs() != backward.getRhs() ||
      forward.getType() != backward.getLhs().getType())
    return false;
  int64_t keys = rankOf(backward) - 1;
  auto translate = [&](AxesRef labels) {
    return llvm::map_to_vector<4>(labels, [&](int64_t label) {
      return label < rankOf(forward) ? backward.getLhsAxes()[label] : keys;
    });
  };
  return forward.getLhsAxes().back() >= rankOf(forward) &&
         translate(forward.getLhsAxes()) == getAxes(keys + 1) &&
         AxesRef(translate(forward.getRhsAxes())) == backward.getRhsAxes();
}

Value exporter::sumOverHeads(GraphBuilder &b, ReduceOp op) {
  auto terms = op.getInput().getDefiningOp<MulOp>();
  if (op.getKind() != Reduction::Sum || !terms || !terms->hasOneUse() ||
      op.getAxes() != AxesRef{rankOf(terms) - 1} ||
      !terms.getRhs().getDefiningOp<SoftmaxOp>())
    return {};
  Value weights = terms.getRhs();
  Operation *backward = terms.getLhs().getDefiningOp();
  while (backward && !isa<MatMulOp>(backward)) {
    auto forward = llvm::find_if(weights.getUsers(), [&](Operation *user) {
      return isRowwisePair(weights, user, backward);
    });
    if (forward == weights.user_end())
      return {};
    weights = forward->getResult(0);
    backward = backward->getOperand(isa<WhereOp>(backward)).getDefiningOp();
  }

  auto gradient = dyn_cast_if_present<MatMulOp>(backward);
  for (Operation *user : weights.getUsers()) {
    auto output = dyn_cast<MatMulOp>(user);
    if (!gradient || !output || output.getLhs() != weights ||
        !output->isBeforeInBlock(op) || !isProductPair(output, gradient) ||
        output.getType().getNumElements().estimate() >
            terms.getType().getNumElements().estimate())
      continue;
    Axes head, rows;
    for (auto [axis, label] : llvm::enumerate(gradient.getLhsAxes())) {
      if (label < rankOf(gradient))
        rows.push_back(label);
      else
        head.push_back(static_cast<int64_t>(axis));
    }
    Array sum = b.sum(b(gradient.getLhs()) * b(output), head);
    return b.reshape(
        b.transpose(sum, getPermutation(rows, getAxes(std::ssize(rows)))),
        shapeOf(op));
  }
  return {};
}
