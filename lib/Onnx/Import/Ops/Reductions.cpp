// Ops that combine, rank or accumulate the elements along axes.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static Array dropOrKeepAxes(Node &n, Array reduced, Array x, AxesRef axes) {
  if (!n.getFlag("keepdims", true))
    return reduced;
  return n.b.reshape(reduced, getKeptShape(shapeOf(x), axes));
}

static Array reduceWith(Node &n, Array (*formula)(Array, AxesRef)) {
  Array x = n.input(0);
  Axes axes = normalizeAxes(n.getConstants(1, "axes"), rankOf(x));
  if (axes.empty() && !n.getFlag("noop_with_empty_axes"))
    axes = getAxes(rankOf(x));
  return dropOrKeepAxes(n, castLike(formula(x, axes), x), x, axes);
}

template <Array (*Formula)(Array, AxesRef)>
static Array reduction(Node &n) {
  return reduceWith(n, Formula);
}

template <Reduction Kind>
static Array combine(Array x, AxesRef axes) {
  return x.getBuilder().reduce(Kind, x, axes);
}

static constexpr auto sum = combine<Reduction::Sum>;

static Array mean(Array x, AxesRef axes) {
  // The sum of many half-precision floats overflows where their mean does not.
  return x.getBuilder().mean(typeOf(x).isFloat() ? widen(x) : x, axes);
}

static Array sumAbsolute(Array x, AxesRef axes) { return sum(abs(x), axes); }

static Array sumSquares(Array x, AxesRef axes) { return sum(square(x), axes); }

static Array logSum(Array x, AxesRef axes) { return log(sum(widen(x), axes)); }

static Array logSumExp(Array x, AxesRef axes) {
  return combine<Reduction::LogSumExp>(widen(x), axes);
}

/// As in PyTorch, the gradient at a vector of zeros is zero.
static Array euclideanNorm(Array x, AxesRef axes) {
  Array squares = sumSquares(widen(x), axes), isZero = equal(squares, 0);
  return where(isZero, 0, sqrt(where(isZero, 1, squares)));
}

template <Reduction Kind>
static Array argument(Node &n) {
  n.keepWhole();
  Array x = n.input(0);
  int64_t axis = n.getAxis(rankOf(x), 0);
  return dropOrKeepAxes(
      n, findExtreme(x, axis, Kind, n.getFlag("select_last_index")), x, axis);
}

static Results importTopK(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = n.input(0);
  int64_t axis = n.getAxis(rankOf(x), -1);
  Extent k = n.toExtent(n.has("k") ? b.extent(n.getInt("k"))
                                   : b.cast(n.scalar(1), b.getI64Type()));
  n.requireAtMost(k, shapeOf(x)[axis], "k");
  Array order = b.make<ArgSortOp>(typeOf(x).withElementType(b.getI64Type()), x,
                                  axis, n.getFlag("largest", true));
  Array best = b.sliceAxis(order, axis, 0, k);
  return {b.takeAlong(x, best, axis), best};
}

/// Moves the elements along an axis by `distance`, and fills the gap.
static Array shift(Array x, int64_t axis, Extent distance, bool backward,
                   double fill) {
  GraphBuilder &b = x.getBuilder();
  distance = min(distance, shapeOf(x)[axis]);
  Shape starts(rankOf(x), 0);
  starts[axis] = backward ? 0 : distance;
  Array kept = b.sliceAxis(x, axis, backward ? distance : 0,
                           shapeOf(x)[axis] - distance);
  return b.pad(kept, shapeOf(x), starts, {}, b.scalar(fill, elementTypeOf(x)));
}

static Array importCumSum(Node &n) {
  Array x = n.input(0);
  int64_t axis = normalizeAxis(n.getConstant(1), rankOf(x));
  bool reverse = n.getFlag("reverse");
  if (n.getFlag("exclusive"))
    x = shift(x, axis, 1, reverse, 0);
  return n.b.make<CumSumOp>(x, axis, reverse);
}

/// Each round doubles the run of elements that a product covers.
static Array importCumProd(Node &n) {
  n.keepWhole();
  Array x = n.input(0);
  int64_t axis = normalizeAxis(n.getConstant(1), rankOf(x));
  int64_t length = n.fix(shapeOf(x)[axis], "the length of the axis");
  bool reverse = n.getFlag("reverse");
  if (n.getFlag("exclusive"))
    x = shift(x, axis, 1, reverse, 1);
  for (int64_t distance = 1; distance < length; distance *= 2)
    x = x * shift(x, axis, distance, reverse, 1);
  return x;
}

/// The same for sums of exponentials, each of which so has its own scale.
static Array importLogCumSumExp(Node &n) {
  n.keepWhole();
  Array x = widen(n.floats(0));
  int64_t axis = n.getAxis(rankOf(x), 0);
  int64_t length = n.fix(shapeOf(x)[axis], "the length of the axis");
  for (int64_t distance = 1; distance < length; distance *= 2) {
    Array before = shift(x, axis, distance, /*backward=*/false, -INFINITY);
    // A sum of nothing would have no finite gradient.
    Array isMasked = equal(max(x, before), -INFINITY);
    Array terms =
        stack(n, {where(isMasked, 0, x), where(isMasked, 0, before)}, 0);
    x = where(isMasked, -INFINITY, logSumExp(terms, 0));
  }
  return castLike(x, n.input(0));
}

void onnx_import::addReductionRules(RuleTable &table) {
  table.add("ReduceSum", reduction<sum>);
  table.add("ReduceProd", reduction<combine<Reduction::Product>>);
  table.add("ReduceMax", reduction<combine<Reduction::Max>>);
  table.add("ReduceMin", reduction<combine<Reduction::Min>>);
  table.add("ReduceMean", reduction<mean>);
  table.add("ReduceL1", reduction<sumAbsolute>);
  table.add("ReduceL2", reduction<euclideanNorm>);
  table.add("ReduceSumSquare", reduction<sumSquares>);
  table.add("ReduceLogSum", reduction<logSum>);
  table.add("ReduceLogSumExp", reduction<logSumExp>);
  table.add("ArgMax", argument<Reduction::Max>).flat();
  table.add("ArgMin", argument<Reduction::Min>).flat();
  table.add("TopK", importTopK);
  table.add("CumSum", importCumSum);
  table.add("CumProd", importCumProd).note("Needs a known length");
  table.add("LogCumSumExp", importLogCumSumExp).note("Needs a known length");
}
