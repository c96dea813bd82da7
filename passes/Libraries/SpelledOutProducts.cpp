#include "SpelledOutProducts.h"

using namespace mlir;
using namespace headwater::graph;

void headwater::graph::matchSpelledOutProduct(ReduceOp op) {
  auto terms = op.getInput().getDefiningOp<MulOp>();
  if (op.getKind() != Reduction::Sum || !terms || !elementTypeOf(op).isF32())
    return;
  auto lhs = terms->getOperand(0).getDefiningOp<BroadcastOp>();
  auto rhs = terms->getOperand(1).getDefiningOp<BroadcastOp>();
  if (!lhs || !rhs)
    return;
  constexpr double leastSide = 16;
  ArrayRef<Extent> shape = shapeOf(terms);
  Axes columns = getAxes(std::ssize(shape), lhs.getAxes());
  Axes rows = getAxes(std::ssize(shape), rhs.getAxes());
  Axes sides(op.getAxes());
  sides.append(rows);
  sides.append(columns);
  llvm::sort(sides);
  if (std::ranges::adjacent_find(sides) != sides.end())
    return;
  for (ArrayRef<int64_t> side :
       {ArrayRef(rows), ArrayRef(columns), op.getAxes()})
    if (product(select(shape, side)).estimate() < leastSide)
      return;
  op.replaceAllUsesWith(GraphBuilder(op).matmul(
      lhs.getInput(), lhs.getAxes(), rhs.getInput(), rhs.getAxes(),
      getAxes(std::ssize(shape), op.getAxes())));
}

bool headwater::graph::isOfTinyMatrices(MatMulOp op) {
  constexpr int64_t mostTerms = 1024;
  constexpr double manyMatrices = 1024;
  Shape extents = op.getLabelExtents();
  Extent matrices = 1, terms = 1;
  for (int64_t label : getAxes(std::ssize(extents))) {
    bool isBatch = label < rankOf(op) &&
                   llvm::is_contained(op.getLhsAxes(), label) &&
                   llvm::is_contained(op.getRhsAxes(), label);
    (isBatch ? matrices : terms) *= extents[label];
  }
  return isProvablyAtMost(terms, mostTerms) &&
         matrices.estimate() >= manyMatrices;
}

void headwater::graph::spellOut(MatMulOp op) {
  GraphBuilder b(op);
  Shape extents = op.getLabelExtents();
  auto spread = [&](Value factor, ArrayRef<int64_t> labels) {
    Axes order = getAxes(std::ssize(labels)), places(labels);
    llvm::sort(order, [&](int64_t lhs, int64_t rhs) {
      return labels[lhs] < labels[rhs];
    });
    llvm::sort(places);
    return b.broadcast(b.cast(b.transpose(factor, order), b.getF32Type()),
                       extents, places);
  };
  Array lhs = spread(op.getLhs(), op.getLhsAxes());
  Array terms = lhs * spread(op.getRhs(), op.getRhsAxes());
  Array sum = b.sum(terms, getAxes(std::ssize(extents), getAxes(rankOf(op))));
  op.replaceAllUsesWith(Value(b.cast(sum, elementTypeOf(op))));
}
