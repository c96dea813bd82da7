#include "Libraries/SplitQueries.h"

#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Plan/Locality.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// Each run has many more queries than keys, so that the copies cost little.
static int64_t countRuns(Extent queries, Extent keys) {
  constexpr int64_t mostRuns = 8, shortestRun = 256, queriesPerKey = 6;
  for (int64_t runs = mostRuns; runs > 1; --runs)
    if (std::optional<Extent> length = exactDiv(queries, runs);
        length && isProvablyAtMost(shortestRun, *length) &&
        isProvablyAtMost(queriesPerKey * keys, *length))
      return runs;
  return 1;
}

/// Whether all queries and all sequences are treated alike.
static bool isPlain(AttentionGradOp op) {
  return !op.getBias() && !op.getMask() && !op.getKeep() &&
         !op.getKeyLengths() && !op.getQueryStarts() && !op.getCausal() &&
         !op.getWindow() && !op.getAlibiSlopes() && !op.getDropoutStream();
}

void headwater::graph::splitQueries(AttentionGradOp op) {
  constexpr int64_t keysOfBlock = 128;
  ArrayRef<Extent> shape = shapeOf(op.getQuery());
  Extent batch = shape[0], heads = shape[2];
  Extent keys = shapeOf(op.getKey())[1];
  int64_t runs = countRuns(shape[1], keys);
  if (runs == 1 || !isPlain(op) ||
      isProvablyAtMost(plan::kProcessors,
                       batch * heads * ceilDiv(keys, keysOfBlock)))
    return;
  Extent length = floorDiv(shape[1], runs);

  GraphBuilder b(op);
  for (OpOperand *use : {&op.getQueryMutable(), &op.getOutputMutable(),
                         &op.getOutputGradMutable()})
    use->set(b.reshape(
        use->get(), {batch * runs, length, heads, shapeOf(use->get()).back()}));
  Value sums = b.reshape(op.getLogSumExp(), {batch, heads, runs, length});
  op.getLogSumExpMutable().set(b.reshape(b.transpose(sums, {0, 2, 1, 3}),
                                         {batch * runs, heads, length}));
  for (OpOperand *use : {&op.getKeyMutable(), &op.getValueMutable()}) {
    Shape copies(shapeOf(use->get())), merged = copies;
    copies.insert(copies.begin() + 1, runs);
    merged[0] *= runs;
    use->set(b.reshape(b.broadcast(use->get(), copies, {0, 2, 3, 4}), merged));
  }

  b.setInsertionPointAfter(op);
  for (auto [gradient, operand] :
       llvm::zip(op->getResults(), op->getOperands())) {
    Shape whole(shapeOf(gradient)), parts = whole;
    bool isCopied = gradient != op.getQueryGrad();
    if (isCopied)
      parts.insert(parts.begin() + 1, runs);
    gradient.setType(operand.getType());
    Value view = b.reshape(gradient, parts);
    gradient.replaceAllUsesExcept(isCopied ? Value(b.sum(view, 1)) : view,
                                  view.getDefiningOp());
  }
}
