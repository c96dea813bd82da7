// Matrix products and einsums.

#include "Common.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

namespace {
/// An operand of an einsum, with a label for each axis.
struct Factor {
  Array array;
  Axes labels;

  bool has(int64_t label) const { return llvm::is_contained(labels, label); }
  int64_t getAxis(int64_t label) const {
    return llvm::find(labels, label) - labels.begin();
  }
  Extent getExtent(int64_t label) const {
    return shapeOf(array)[getAxis(label)];
  }

  /// Sums over the axes whose labels are not needed.
  void keepOnly(function_ref<bool(int64_t)> isNeeded) {
    Axes summed;
    for (int64_t label : labels)
      if (!isNeeded(label))
        summed.push_back(getAxis(label));
    array = array.getBuilder().sum(array, summed);
    llvm::erase_if(labels, std::not_fn(isNeeded));
  }

  /// Brings an axis to an extent that `Node::join` gave for it. One that is
  /// known to be stretched is dropped instead, so that nothing is copied.
  void fit(Node &n, int64_t label, Extent extent) {
    Shape shape(shapeOf(array));
    int64_t axis = getAxis(label);
    if (shape[axis] == 1 && extent != 1) {
      array = pick(array, axis, 0);
      labels.erase(labels.begin() + axis);
      return;
    }
    shape[axis] = extent;
    array = n.stretch(array, shape);
  }
};
} // namespace

/// The product of two factors, which has the axes `labels`.
static Array contract(Node &n, Factor lhs, Factor rhs, AxesRef labels) {
  if (elementTypeOf(lhs.array) != elementTypeOf(rhs.array))
    reject("its operands hold {0} and {1}, but must have one type",
           elementTypeOf(lhs.array), elementTypeOf(rhs.array));
  for (int64_t label : Axes(lhs.labels)) {
    if (!rhs.has(label) || lhs.getExtent(label) == rhs.getExtent(label))
      continue;
    Extent extent = n.join(ShapeRef(lhs.getExtent(label)),
                           ShapeRef(rhs.getExtent(label)))[0];
    lhs.fit(n, label, extent);
    rhs.fit(n, label, extent);
  }
  auto isKept = [&](int64_t label) {
    return llvm::is_contained(labels, label);
  };
  lhs.keepOnly([&](int64_t label) { return isKept(label) || rhs.has(label); });
  rhs.keepOnly([&](int64_t label) { return isKept(label) || lhs.has(label); });
  return n.b.matmul(lhs.array, lhs.labels, rhs.array, rhs.labels, labels);
}

/// Requires that the axes which a matrix product sums over agree.
static Array multiply(Node &n, Factor lhs, Factor rhs, int64_t inner,
                      AxesRef labels) {
  Shape shape(shapeOf(lhs.array));
  shape[lhs.getAxis(inner)] = rhs.getExtent(inner);
  n.equate(lhs.getExtent(inner), rhs.getExtent(inner),
           llvm::formatv("in the product of {0} and {1}, the left inner axis",
                         toString(shapeOf(lhs.array)),
                         toString(shapeOf(rhs.array)))
               .str());
  lhs.array = n.b.reshape(lhs.array, shape);
  return contract(n, std::move(lhs), std::move(rhs), labels);
}

Array onnx_import::multiplyMatrices(Node &n, Array lhs, Array rhs) {
  if (rankOf(lhs) == 0 || rankOf(rhs) == 0)
    reject("a scalar cannot take part in a matrix product");
  // Batch axes have negative labels, so that they align at the end.
  enum : uint8_t { Row, Column, Inner };
  Axes left = getRange(2 - rankOf(lhs), 0),
       right = getRange(2 - rankOf(rhs), 0);
  Axes labels = left.size() > right.size() ? left : right;
  right.push_back(Inner);
  if (rankOf(lhs) > 1) {
    left.push_back(Row);
    labels.push_back(Row);
  }
  if (rankOf(rhs) > 1) {
    right.push_back(Column);
    labels.push_back(Column);
  }
  left.push_back(Inner);
  return multiply(n, {lhs, left}, {rhs, right}, Inner, labels);
}

static Array importGemm(Node &n) {
  Array rows = n.opset < 29 ? n.input(0, 2) : n.inputOfRankAtLeast(0, 1);
  int64_t column = rankOf(rows) - 1, inner = -1;
  Factor lhs = {rows, getAxes(column)};
  bool isTransposed = n.getFlag("transA") && column > 0;
  lhs.labels.insert(lhs.labels.end() - isTransposed, inner);
  Factor rhs = {n.input(1, 2), n.getFlag("transB") ? Axes{column, inner}
                                                   : Axes{inner, column}};
  auto scale = [&](Array x, StringRef name) {
    return n.getFloat(name, 1) == 1 ? x : x * n.getFloat(name);
  };
  Array y = scale(multiply(n, lhs, rhs, inner, getAxes(column + 1)), "alpha");
  if (!n.has(2) || n.getFloat("beta", 1) == 0)
    return y;
  return y + n.broadcastTo(scale(n.input(2), "beta"), shapeOf(y));
}

/// Each row meets every group, which takes less memory than a copy of the
/// weights for each row would.
static Array importGroupedMatMul(Node &n) {
  enum : uint8_t { Row, Group, Column, Inner };
  n.keepWhole();
  Factor weights = {n.input(1, 3), n.getFlag("transB")
                                       ? Axes{Group, Column, Inner}
                                       : Axes{Group, Inner, Column}};
  Array all = multiply(n, {n.input(0, 2), {Row, Inner}}, weights, Inner,
                       {Row, Group, Column});
  if (n.has(3)) {
    Array bias = n.conform(n.input(3), shapeOf(all).drop_front(), "the bias");
    all = all + n.b.broadcast(bias, shapeOf(all), {Group, Column});
  }
  Shape choices = {shapeOf(all)[Row], shapeOf(n.input(2, 2))[1]};
  Value groups = n.conform(n.indices(2), choices, "the groups");
  return n.b.gather(all, groups, {Row, -1, Column}, {Row, Group});
}

//===----------------------------------------------------------------------===//
// Einsum
//===----------------------------------------------------------------------===//

/// A letter's label is its code. The axes of an ellipsis count up to -1.
static Axes parseLabels(StringRef term, int64_t ellipsisRank) {
  Axes labels;
  for (StringRef rest = term; !rest.empty();) {
    if (ellipsisRank >= 0 && rest.consume_front("...")) {
      labels.append(getRange(-std::exchange(ellipsisRank, -1), 0));
    } else if (llvm::isAlpha(rest.front())) {
      labels.push_back(rest.front());
      rest = rest.drop_front();
    } else {
      reject(
          "the equation's term '{0}' is malformed, or too long for its input",
          term);
    }
  }
  return labels;
}

/// Reads along the diagonal of the axes that have the same label.
static void takeDiagonals(Node &n, Factor &factor) {
  for (int64_t label : Axes(factor.labels)) {
    if (llvm::count(factor.labels, label) < 2)
      continue;
    Extent length = factor.getExtent(label);
    Axes inputAxes, labels = {label};
    SmallVector<Value> indices;
    for (auto [other, extent] :
         llvm::zip(factor.labels, shapeOf(factor.array))) {
      inputAxes.push_back(other == label ? -1 : std::ssize(labels));
      if (other != label) {
        labels.push_back(other);
        continue;
      }
      n.equate(extent, length, "an axis with a repeated label");
      indices.push_back(n.b.iota(length));
    }
    factor = {n.b.gather(factor.array, indices, inputAxes, {0}), labels};
  }
}

static Array importEinsum(Node &n) {
  std::string equation = n.getString("equation").str();
  llvm::erase_if(equation, llvm::isSpace);
  auto [inputs, output] = StringRef(equation).split("->");
  SmallVector<StringRef> terms(llvm::split(inputs, ','));
  if (std::ssize(terms) != n.getNumInputs())
    reject("the equation '{0}' is not for {1} inputs", equation,
           n.getNumInputs());

  SmallVector<Factor> factors;
  std::map<int64_t, int64_t> uses;
  for (auto [term, array] : llvm::zip(terms, n.inputs())) {
    Factor factor = {array,
                     parseLabels(term, rankOf(array) + 3 - std::ssize(term))};
    if (std::ssize(factor.labels) != rankOf(array))
      reject("the term '{0}' does not fit the shape {1}", term,
             toString(shapeOf(array)));
    for (int64_t label : factor.labels)
      ++uses[label];
    takeDiagonals(n, factor);
    factors.push_back(factor);
  }

  Axes labels;
  if (StringRef(equation).contains("->"))
    labels = parseLabels(
        output, uses.empty() ? 0 : std::max<int64_t>(-uses.begin()->first, 0));
  else
    for (auto [label, count] : uses)
      if (label < 0 || count == 1)
        labels.push_back(label);
  for (int64_t label : labels)
    if (!uses.contains(label) || llvm::count(labels, label) > 1)
      reject("the output of '{0}' has a label twice, or one that no input has",
             equation);

  // From left to right, each product keeps what the rest still needs.
  Factor total = factors.front();
  for (size_t i = 1; i < factors.size(); ++i) {
    Axes kept;
    for (int64_t label : labels)
      if (total.has(label) || factors[i].has(label))
        kept.push_back(label);
    for (const Factor &later : ArrayRef(factors).drop_front(i + 1))
      for (int64_t label : later.labels)
        if ((total.has(label) || factors[i].has(label)) &&
            !llvm::is_contained(kept, label))
          kept.push_back(label);
    total = {contract(n, total, factors[i], kept), kept};
  }
  total.keepOnly(
      [&](int64_t label) { return llvm::is_contained(labels, label); });
  return n.b.transpose(total.array,
                       llvm::map_to_vector(labels, [&](int64_t label) {
                         return total.getAxis(label);
                       }));
}

/// Gaussian elimination, with the largest element of each column as its pivot.
static Array importDet(Node &n) {
  GraphBuilder &b = n.b;
  n.keepWhole();
  Array x = widen(n.inputOfRankAtLeast(0, 2));
  int64_t rows = rankOf(x) - 2, columns = rows + 1;
  constexpr int64_t maxOrder = 1024;
  int64_t order = n.fix(
      n.equate(shapeOf(x)[rows], shapeOf(x)[columns], "the count of rows"),
      "the order of the matrices");
  if (order > maxOrder)
    unsupported("its matrices have more than {0} rows", maxOrder);
  Shape shape(shapeOf(x).drop_back(2));
  Array determinant = b.splat(1, typeOf(x).withShape(shape));
  shape.append(2, order);
  x = b.reshape(x, shape);
  for (int64_t rest : llvm::reverse(llvm::seq(order))) {
    Array column = pick(x, columns, 0);
    Array best = findExtreme(abs(column), rows, Reduction::Max, /*last=*/false);
    Array at = b.unreduce(best, shapeOf(column), rows);
    Array row = b.iota(shapeOf(column), rows);
    Array swapped = where(equal(row, 0), at, where(equal(row, at), 0, row));
    x = b.takeAlong(x, b.unreduce(swapped, shapeOf(x), columns), rows);

    Array top = pick(x, rows, 0), pivot = pick(top, rows, 0);
    determinant = determinant * where(equal(best, 0), pivot, -pivot);
    if (rest == 0)
      break;
    Array below = b.sliceAxis(x, rows, 1, rest), left = pick(below, columns, 0);
    Array ratio = left / b.unreduce(where(equal(pivot, 0), 1, pivot),
                                    shapeOf(left), rows);
    x = b.sliceAxis(below - b.unreduce(ratio, shapeOf(below), columns) *
                                b.unreduce(top, shapeOf(below), rows),
                    columns, 1, rest);
  }
  return castLike(determinant, n.input(0));
}

void onnx_import::addProductRules(RuleTable &table) {
  table.add("MatMul", [](Node &n) {
    return multiplyMatrices(n, n.input(0), n.input(1));
  });
  table.add("Gemm", importGemm);
  table.add("GroupedMatMul", importGroupedMatMul)
      .note("Multiplies each row by every group");
  table.add("Einsum", importEinsum);
  table.add("Det", importDet).note("Needs a known order");
}
