#include "Segments.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

Segments::Segments(Node &n, Array starts, Array ends, Extent length)
    : n(n), length(length) {
  GraphBuilder &b = n.b;
  auto settle = [&](Array bound) {
    Array all = spread(length, bound);
    return min(max(where(less(bound, 0), bound + all, bound), 0), all);
  };
  starts = settle(starts);
  sizes = max(settle(ends) - starts, 0);
  Extent total = n.toExtent(b.sumAll(sizes));

  // A row's segment is the count of those that end at or before it.
  Array limits = b.make<CumSumOp>(sizes, 0), rows = b.iota(total);
  Array endings = b.scatter(b.splatLike(0, rows), b.splatLike(1, limits),
                            {limits}, {-1}, {0}, Combiner::Add, Bounds::Skip);
  owners = b.make<CumSumOp>(endings, 0);
  positions = rows + b.take(starts + sizes - limits, owners, 0);
}

Array Segments::take(Array source) const {
  return n.b.take(source, positions, 0);
}

Array Segments::repeat(Array vector) const {
  return n.b.take(vector, n.refine(owners), 0);
}

Array Segments::combine(Array rows, Array first, Combiner combiner) const {
  GraphBuilder &b = n.b;
  // The count of rows may have turned out to be another's.
  rows = n.refine(rows);
  Shape shape(shapeOf(rows));
  shape[0] = shapeOf(sizes)[0];
  Axes inputAxes = getRange(0, rankOf(rows));
  inputAxes[0] = -1;
  return b.scatter(b.broadcastTo(first, shape), rows, {n.refine(owners)},
                   inputAxes, {0}, combiner);
}

static Array widenFloats(Array x) { return typeOf(x).isFloat() ? widen(x) : x; }

Array Segments::sum(Array rows) const {
  Array wide = widenFloats(rows);
  Array zero = n.b.scalar(0, elementTypeOf(wide));
  return castLike(combine(wide, zero, Combiner::Add), rows);
}

Array Segments::mean(Array rows) const {
  Array sums = sum(widenFloats(rows));
  Array counts = castLike(max(sizes, 1), sums);
  return castLike(sums / n.b.broadcast(counts, shapeOf(sums), {0}), rows);
}

Array Segments::findExtreme(Array rows, bool greatest) const {
  return combine(rows, getLimit(n.b, elementTypeOf(rows), !greatest),
                 greatest ? Combiner::Max : Combiner::Min);
}
