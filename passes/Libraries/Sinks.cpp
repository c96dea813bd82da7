// A sink takes the same share from each of a row's keys. So it only scales the
// result, and adds to the sum of exponentials. A backward pass that is given
// those two finds the right probabilities, and need not know of it.

#include "Libraries/Sinks.h"

using namespace mlir;
using namespace headwater::graph;

/// Puts an array that is laid out as `logSumExp` into the order of the result,
/// as [batch, query, head]. A position outside of all sequences gets zero.
static Array getByQuery(GraphBuilder &b, AttentionOp op, Value rows) {
  if (!op.getQueryStarts())
    return b.transpose(rows, {0, 2, 1});
  ArrayRef<Extent> shape = shapeOf(op.getResult()).drop_back();
  Extent count = shapeOf(rows)[0];
  Array starts = b.cast(op.getQueryStarts(), b.getI64Type());
  Shape pairs = {shape[1], count};
  Array hasEnded =
      lessOrEqual(b.broadcast(b.sliceAxis(starts, 0, 1, count), pairs, 1),
                  b.iota(pairs, 0));
  Array sequence = b.sum(b.cast(hasEnded, b.getI64Type()), 1);
  Array position = b.iota(shape[1]) - b.take(starts, sequence, 0, Bounds::Skip);
  Array index =
      sequence * b.splatExtent(shapeOf(rows)[2], typeOf(sequence)) + position;
  Array all = b.reshape(b.transpose(rows, {0, 2, 1}),
                        {count * shapeOf(rows)[2], shape[2]});
  return b.reshape(b.take(all, index, 0, Bounds::Skip), shape);
}

static Array spreadSinks(GraphBuilder &b, AttentionOp op, Value like,
                         int64_t headAxis) {
  return b.broadcast(b.cast(op.getSinks(), elementTypeOf(like)), shapeOf(like),
                     headAxis);
}

Array headwater::graph::getSinkGradient(GraphBuilder &b, AttentionOp op,
                                        Array resultGrad) {
  Type type =
      elementTypeOf(resultGrad).isF64() ? b.getF64Type() : Type(b.getF32Type());
  Array logSumExp = b.cast(getByQuery(b, op, op.getLogSumExp()), type);
  Array share = exp(min(spreadSinks(b, op, logSumExp, 2) - logSumExp, 0));
  Array gain =
      b.sum(b.cast(resultGrad, type) * b.cast(op.getResult(), type), 3);
  return b.cast(-b.sum(share * gain, {0, 1}), elementTypeOf(op.getSinks()));
}

static void separate(AttentionOp op) {
  GraphBuilder b(op);
  auto plain = cast<AttentionOp>(b.clone(*op));
  plain.getSinksMutable().clear();

  Array keys = b(plain.getLogSumExp()), sinks = spreadSinks(b, op, keys, 1);
  Array logSumExp = max(keys, sinks) + log(exp(-abs(keys - sinks)) + 1);
  Array byQuery = getByQuery(b, op, keys);
  Array share = sigmoid(byQuery - spreadSinks(b, op, byQuery, 2));
  Array result = b.cast(plain.getResult(), b.getF32Type()) *
                 b.unreduce(share, shapeOf(op.getResult()), 3);
  op->replaceAllUsesWith(
      ValueRange{b.cast(result, elementTypeOf(op.getResult())), logSumExp});
  op.erase();
}

void headwater::graph::separateSinks(Block &body) {
  for (AttentionOp op : llvm::make_early_inc_range(body.getOps<AttentionOp>()))
    if (op.getSinks())
      separate(op);
  for (AttentionGradOp op : body.getOps<AttentionGradOp>())
    op.getSinksMutable().clear();
}
