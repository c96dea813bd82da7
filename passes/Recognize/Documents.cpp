#include "Recognize/Documents.h"
#include "Recognize/MaskGuards.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

/// The least of the bounds on a length, and on a count of documents.
static constexpr int64_t kLeastLength = 64, kLeastCount = 4;

/// How many times the queries the two bounds' product may be. A library keeps a
/// number for each head of each of those places.
static constexpr int64_t kMaxWaste = 64;

/// The least of `least` times a power of two that is at least `number`. Each
/// new bound costs the library a plan, so there should be few.
static Array roundUp(Array number, int64_t least) {
  GraphBuilder &b = number.getBuilder();
  SmallVector<int64_t> powers;
  for (int64_t power = least; power <= Extent::kMaxSymbol; power *= 2)
    powers.push_back(power);
  Array all = b.constant(cast<DenseElementsAttr>(b.getI64TensorAttr(powers)));
  return b.reduce(Reduction::Min,
                  where(lessOrEqual(number, all), all, Extent::kMaxSymbol), 0);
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
                        b.extent(max(total, kLeastLength) * kMaxWaste)),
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
