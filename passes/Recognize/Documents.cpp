#include "Recognize/Documents.h"
#include "Recognize/MaskGuards.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// The least of the bounds on a length, and on a count of documents.
static constexpr int64_t kLeastLength = 64, kLeastCount = 4;

/// The two bounds' product may be this many times the queries, or else small.
/// cuDNN's backward pass has scratch for that many. It can be told the number
/// of queries instead, but cuDNN 9.19 has then given wrong gradients.
static constexpr int64_t kMaxWaste = 16, kFreePlaces = 8192;

/// The first of 1, 2, 3, 4, 6, 8, 12, ... times `unit` that is at least
/// `number`. Each new bound costs the library a plan, so there should be few.
static Array roundUp(Array number, int64_t unit) {
  GraphBuilder &b = number.getBuilder();
  SmallVector<int64_t> bounds = {unit};
  for (int64_t power = unit; power <= INT32_MAX; power *= 2)
    bounds.append({2 * power, 3 * power});
  Array all = b.constant(cast<DenseElementsAttr>(b.getI64TensorAttr(bounds)));
  return b.reduce(Reduction::Min,
                  where(lessOrEqual(number, all), all, INT32_MAX), 0);
}

Sequences graph::measureDocuments(Array starts, Extent rowLength) {
  GraphBuilder &b = starts.getBuilder();
  Extent total = shapeOf(starts)[0] - 1;
  Array lengths = b.cast(b.sliceAxis(starts, 0, 1, total) -
                             b.sliceAxis(starts, 0, 0, total),
                         b.getI64Type());
  Array count = roundUp(b.sumAll(min(lengths, 1)), kLeastCount);
  Array longest = roundUp(b.reduce(Reduction::Max, lengths, 0), kLeastLength);
  assumeAll(lessOrEqual(count * longest,
                        b.extent(max(total * kMaxWaste, kFreePlaces))),
            "a row's documents are not mostly tiny");

  Extent sequences = min(readCount(count, "documents"), total);
  Extent limit = ceilDiv(rowLength, kLeastLength) * kLeastLength;
  return {b.sliceAxis(starts, 0, 0, sequences + 1),
          min(readCount(longest, "longest"), limit)};
}

void graph::splitIntoDocuments(AttentionOp op, const Sequences &sequences) {
  GraphBuilder b(op);
  Extent length = shapeOf(op.getQuery())[1];
  auto join = [&](ArrayRef<Extent> shape) -> Shape {
    return {1, shape[0] * length, shape[2], shape[3]};
  };
  // Any further keys lie in the future of every query.
  for (OpOperand *use :
       {&op.getQueryMutable(), &op.getKeyMutable(), &op.getValueMutable()})
    use->set(b.reshape(b.sliceAxis(use->get(), 1, 0, length),
                       join(shapeOf(use->get()))));
  op.getQueryStartsMutable().assign(sequences.starts);
  op.getKeyStartsMutable().assign(sequences.starts);
  op.setMaxLengthsAttr(ExtentsAttr::get(
      b.getContext(), {sequences.maxLength, sequences.maxLength}));

  Value result = op.getResult(), logSumExp = op.getLogSumExp();
  ArrayType type = typeOf(result);
  logSumExp.setType(
      typeOf(logSumExp).withShape({shapeOf(sequences.starts)[0] - 1,
                                   type.getExtent(2), sequences.maxLength}));
  result.setType(type.withShape(join(type.getShape())));
  b.setInsertionPointAfter(op);
  if (Value rows = b.reshape(result, type.getShape()); rows != result)
    result.replaceAllUsesExcept(rows, rows.getDefiningOp());
}
