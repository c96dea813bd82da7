// Writes an einsum as the MatMul or Gemm that moves the fewest elements.

#include "Exporter.h"

#include "headwater/Interpreter/Elements.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;
using namespace headwater::graph;

namespace {
/// One way to see an einsum as [batch, rows, depth] x [batch, depth, columns].
/// Each group lists labels. An operand broadcasts along batch labels it lacks.
struct Layout {
  Axes batch, rows, depth, columns;
  /// Whether the einsum's right operand is the product's left one.
  bool isSwapped = false;
  /// Gemm reads a matrix transposed at no cost.
  bool transposesLeft = false, transposesRight = false;
};

class Product {
public:
  Product(Exporter &e, MatMulOp op)
      : e(e), op(op), extents(op.getLabelExtents()), own(getAxes(rankOf(op))) {
    chooseLayout();
  }

  /// With a bias, null unless the product is a Gemm that can add it.
  Wire emit(Value bias);

private:
  AxesRef getLabels(bool isRhs) {
    return isRhs ? op.getRhsAxes() : op.getLhsAxes();
  }
  void chooseLayout();
  void consider(Layout layout);
  double getCost(AxesRef from, AxesRef to) const;
  Extent getSize(AxesRef labels) const {
    return product(select(extents, labels));
  }
  Wire arrange(bool isRhs, AxesRef outer, AxesRef inner);

  Exporter &e;
  MatMulOp op;
  Shape extents;
  Axes own;
  Layout best;
  double bestCost = INFINITY;
};
} // namespace

static Axes join(AxesRef first, AxesRef second, AxesRef third = {}) {
  return llvm::to_vector<4>(llvm::concat<const int64_t>(first, second, third));
}

/// The labels of `ordered` that are in `wanted`.
static Axes keepOnly(AxesRef ordered, AxesRef wanted) {
  return llvm::filter_to_vector<4>(ordered, [&](int64_t label) {
    return llvm::is_contained(wanted, label);
  });
}

static Axes without(AxesRef ordered, AxesRef unwanted) {
  return llvm::filter_to_vector<4>(ordered, [&](int64_t label) {
    return !llvm::is_contained(unwanted, label);
  });
}

/// The elements that it moves to bring the labels `from` into the order `to`.
double Product::getCost(AxesRef from, AxesRef to) const {
  Axes permutation = getPermutation(from, keepOnly(to, from));
  return movesElements(select(extents, from), permutation)
             ? 1 + std::abs(getSize(from).estimate())
             : 0;
}

void Product::consider(Layout layout) {
  auto &[batch, rows, depth, columns, isSwapped, transposesLeft,
         transposesRight] = layout;
  bool canGemm = batch.empty() && isFloat(dtypeOf(op));
  auto getOperandCost = [&](AxesRef labels, AxesRef outer, AxesRef inner,
                            bool &isTransposed) {
    double cost = getCost(labels, join(batch, outer, inner));
    isTransposed =
        cost > 0 && canGemm && getCost(labels, join(inner, outer)) == 0;
    // Of two layouts that move nothing, the plainer wins.
    return isTransposed ? 0.25 : cost;
  };
  double cost =
      getOperandCost(getLabels(isSwapped), rows, depth, transposesLeft) +
      getOperandCost(getLabels(!isSwapped), depth, columns, transposesRight) +
      getCost(own, join(batch, rows, columns));
  if (cost < bestCost) {
    bestCost = cost;
    best = layout;
  }
}

void Product::chooseLayout() {
  for (bool isSwapped : {false, true}) {
    AxesRef left = getLabels(isSwapped), right = getLabels(!isSwapped);
    Axes batch = keepOnly(keepOnly(own, left), right);
    Axes rows = without(left, right), columns = without(right, left);
    Axes depth = without(left, own);
    for (AxesRef depthOrder : {left, right}) {
      // Each group takes its order from one of the tensors that hold it.
      for (AxesRef batchOrder : {AxesRef(own), left, right})
        for (AxesRef rowOrder : {AxesRef(own), left})
          for (AxesRef columnOrder : {AxesRef(own), right})
            consider({keepOnly(batchOrder, batch), keepOnly(rowOrder, rows),
                      keepOnly(depthOrder, depth),
                      keepOnly(columnOrder, columns), isSwapped});

      // Or all but the result's last rows and columns broadcast.
      AxesRef rest = own;
      auto takeLast = [&](AxesRef group) {
        Axes run;
        while (!rest.empty() && llvm::is_contained(group, rest.back()))
          run.insert(run.begin(), rest.consume_back());
        return run;
      };
      Axes lastColumns = takeLast(columns), lastRows = takeLast(rows);
      if (!lastColumns.empty() && !lastRows.empty())
        consider({Axes(rest), lastRows, keepOnly(depthOrder, depth),
                  lastColumns, isSwapped});
    }
  }
}

/// An operand as [batch..., outer, inner].
Wire Product::arrange(bool isRhs, AxesRef outer, AxesRef inner) {
  AxesRef labels = getLabels(isRhs);
  Axes order = keepOnly(join(best.batch, outer, inner), labels);
  Shape shape;
  for (int64_t label : best.batch) {
    if (llvm::is_contained(labels, label))
      shape.push_back(extents[label]);
    else if (!shape.empty())
      shape.push_back(1);
  }
  shape.append({getSize(outer), getSize(inner)});
  return e
      .transpose(e.get(op->getOperand(isRhs)), getPermutation(labels, order))
      .reshape(shape);
}

Wire Product::emit(Value bias) {
  auto &[batch, rows, depth, columns, isSwapped, transposesLeft,
         transposesRight] = best;
  Wire left = transposesLeft ? arrange(isSwapped, depth, rows)
                             : arrange(isSwapped, rows, depth);
  Wire right = transposesRight ? arrange(!isSwapped, columns, depth)
                               : arrange(!isSwapped, depth, columns);
  Shape shape = select(extents, batch);
  shape.append({getSize(rows), getSize(columns)});

  // By one matrix, MatMul takes the rows in any shape, which saves a Reshape.
  bool isGemm = transposesLeft || transposesRight;
  if (ShapeRef stored = e.getNetwork().getStoredShape(left);
      !isGemm && batch.empty() && stored.size() > 2 &&
      stored.back() == left.shape.back() &&
      product(stored.drop_back()) == left.shape.front()) {
    left = left.reshape(stored);
    shape = left.shape;
    shape.back() = getSize(columns);
  }

  Wire addend;
  if (bias) {
    if (shape.size() != 2 || !isFloat(left.dtype) || !llvm::is_sorted(columns))
      return {};
    addend = e.getAlong(bias, columns).reshape(shape.back());
    if (!addend)
      return {};
  } else if (isGemm && e.getOpset() < 11) {
    addend = e.scalar(0, left.dtype);
  }

  SmallVector<Setting, 2> settings;
  if (transposesLeft)
    settings.emplace_back("transA", 1);
  if (transposesRight)
    settings.emplace_back("transB", 1);
  Wire result = e.add(isGemm || bias ? "Gemm" : "MatMul", {left, right, addend},
                      shape, settings);
  Axes order = join(batch, rows, columns);
  return e.transpose(result.reshape(select(extents, order)),
                     getPermutation(order, own));
}

Wire exporter::emitMatMul(Exporter &e, MatMulOp op) {
  return Product(e, op).emit(nullptr);
}

Wire exporter::fuseGemmBias(Exporter &e, MatMulOp op, Value bias) {
  return Product(e, op).emit(bias);
}

/// Long rows are multiplied as vectors, so that no node writes their terms.
Wire exporter::emitSumOfProducts(Emitter &e, const Wire &lhs, const Wire &rhs,
                                 AxesRef axes, bool keepAxes) {
  constexpr int64_t longRow = 512;
  ShapeRef outer = lhs.shape;
  AxesRef rest = axes;
  for (; !rest.empty() && rest.back() == std::ssize(outer) - 1;
       rest = rest.drop_back())
    outer = outer.drop_back();
  Extent rows = product(outer);
  Extent length = product(ShapeRef(lhs.shape).drop_front(outer.size()));
  if (lhs.dtype != DType::F32 || lhs.shape != rhs.shape ||
      !isProvablyAtMost(longRow, length))
    return e.reduce("ReduceSum", e.map("Mul", {lhs, rhs}), axes, keepAxes);

  // onnxruntime has a quick product for a row and a transposed row, but not for
  // a row and a column.
  Wire column = e.add("Transpose", rhs.reshape({rows, 1, length}),
                      {rows, length, 1}, {{"perm", AxesRef{0, 2, 1}}});
  Wire sums =
      e.add("MatMul", {lhs.reshape({rows, 1, length}), column}, {rows, 1, 1});
  Shape shape(outer);
  if (keepAxes)
    shape.resize(lhs.getRank(), 1);
  // A factor must not follow the node, or it is fused in and makes it slow.
  sums = e.store(sums.reshape(shape));
  return rest.empty() ? sums : e.reduce("ReduceSum", sums, rest, keepAxes);
}
