// A product may give several arrays side by side, as for a gated activation or
// for Q, K and V. To cut them out, and to join their gradients, takes a pass
// over each. Cutting the weight takes less, and a runtime does that only once.

#include "Exporter.h"

#include "headwater/Dialect/Graph/Builder.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;
using namespace headwater::graph;

/// Narrower products are slow.
static constexpr int64_t kLeastWidth = 128;

/// Whether `value` is a matrix that the gradient reads too. A forward graph
/// keeps its products, which runtimes and quantizers look for.
static bool isWeight(Value value) {
  return isa<BlockArgument>(value) && rankOf(value) == 2 && !value.hasOneUse();
}

static std::optional<int64_t> findLabel(AxesRef labels, int64_t label) {
  const int64_t *found = llvm::find(labels, label);
  return found == labels.end() ? std::nullopt
                               : std::optional(found - labels.begin());
}

/// Whether `whole` is only ever cut into wide pieces of its last axis.
static bool isCutIntoPieces(Value whole) {
  int64_t last = rankOf(whole) - 1;
  Extent taken;
  for (Operation *user : whole.getUsers()) {
    auto slice = dyn_cast<SliceOp>(user);
    if (!slice || last < 0 || slice.getSteps().back() != 1 ||
        !isProvablyAtMost(kLeastWidth, shapeOf(slice).back()) ||
        !llvm::all_of(
            llvm::seq(last),
            [&](int64_t axis) { return slice.keepsAxis(axis); }))
      return false;
    taken += shapeOf(slice).back();
  }
  return taken == shapeOf(whole).back();
}

/// The part of `value` in a range of its last axis, made from parts of weights.
/// Null unless it is a product with a weight, and perhaps a bias.
static Array takeColumns(GraphBuilder &b, Value value, Extent start,
                         Extent size) {
  int64_t last = rankOf(value) - 1;
  Shape shape(shapeOf(value));
  shape.back() = size;
  if (auto bias = value.getDefiningOp<BroadcastOp>();
      bias && bias.getAxes() == AxesRef{last})
    return b.broadcast(b.sliceAxis(bias.getInput(), 0, start, size), shape,
                       last);
  if (auto product = value.getDefiningOp<MatMulOp>()) {
    std::optional<int64_t> axis = findLabel(product.getRhsAxes(), last);
    if (!axis || !isWeight(product.getRhs()) ||
        findLabel(product.getLhsAxes(), last))
      return {};
    return b.matmul(product.getLhs(), product.getLhsAxes(),
                    b.sliceAxis(product.getRhs(), *axis, start, size),
                    product.getRhsAxes(), getAxes(last + 1));
  }
  Operation *op = value.getDefiningOp();
  if (!isa_and_present<AddOp, ReshapeOp>(op))
    return {};
  SmallVector<Array, 2> parts;
  for (Value operand : op->getOperands()) {
    // A sum of sums could be a long chain.
    bool isOwn = operand.getDefiningOp<BroadcastOp>() ||
                 (operand.hasOneUse() &&
                  (isa<ReshapeOp>(op) || operand.getDefiningOp<MatMulOp>()));
    if (!isOwn || rankOf(operand) == 0 ||
        shapeOf(operand).back() != shapeOf(value).back() ||
        !parts.emplace_back(takeColumns(b, operand, start, size)))
      return {};
  }
  return isa<AddOp>(op) ? parts[0] + parts[1] : b.reshape(parts[0], shape);
}

Value exporter::cutWeight(GraphBuilder &b, SliceOp op) {
  if (!isCutIntoPieces(op.getInput()))
    return {};
  return takeColumns(b, op.getInput(), op.getStarts().back(),
                     shapeOf(op).back());
}

//===----------------------------------------------------------------------===//
// Gradients
//===----------------------------------------------------------------------===//

/// Whether each reader of `joined` can take the pieces of its last axis apart.
static bool isReadByPieces(Value joined, bool mayReshape) {
  int64_t last = rankOf(joined) - 1;
  return llvm::all_of(joined.getUses(), [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (auto sum = dyn_cast<ReduceOp>(user))
      return AxesRef(getAxes(last)) == sum.getAxes();
    if (auto view = dyn_cast<ReshapeOp>(user))
      return mayReshape && rankOf(view) > 0 &&
             shapeOf(view).back() == shapeOf(joined).back() &&
             isReadByPieces(view, /*mayReshape=*/false);
    auto product = dyn_cast<MatMulOp>(user);
    return product && product.getLhs() != product.getRhs() &&
           (rankOf(product) == 2 ||
            isWeight(user->getOperand(1 - use.getOperandNumber())));
  });
}

/// The arrays that lie side by side in `value`, if nothing needs them joined.
static SmallVector<Value> getPieces(GraphBuilder &b, Value value) {
  auto view = value.getDefiningOp<ReshapeOp>();
  auto concat = (view ? view.getInput() : value).getDefiningOp<ConcatOp>();
  auto isWide = [](Value piece) {
    return isProvablyAtMost(kLeastWidth, shapeOf(piece).back());
  };
  if (!concat || int64_t(concat.getAxis()) != rankOf(concat) - 1 ||
      !llvm::all_of(concat.getInputs(), isWide) ||
      !isReadByPieces(concat, /*mayReshape=*/true))
    return {};
  return llvm::map_to_vector(concat.getInputs(), [&](Value piece) -> Value {
    Shape shape(shapeOf(value));
    shape.back() = shapeOf(piece).back();
    return b.reshape(piece, shape);
  });
}

Value exporter::reducePieces(GraphBuilder &b, ReduceOp op) {
  SmallVector<Value> pieces = getPieces(b, op.getInput());
  for (Value &piece : pieces)
    piece = b.reduce(op.getKind(), piece, op.getAxes());
  return pieces.empty() ? Value() : b.concat(pieces, 0);
}

Value exporter::multiplyPieces(GraphBuilder &b, MatMulOp op) {
  AxesRef labels[] = {op.getLhsAxes(), op.getRhsAxes()};
  for (unsigned side : {0, 1}) {
    SmallVector<Value> pieces = getPieces(b, op->getOperand(side));
    if (pieces.empty())
      continue;
    int64_t label = labels[side].back();
    std::optional<int64_t> axis = findLabel(labels[1 - side], label);
    Extent start;
    for (Value &piece : pieces) {
      Extent size = shapeOf(piece).back();
      SmallVector<Value, 2> factors(op->getOperands());
      factors[side] = piece;
      if (axis)
        factors[1 - side] = b.sliceAxis(factors[1 - side], *axis, start, size);
      piece = b.matmul(factors[0], labels[0], factors[1], labels[1],
                       getAxes(rankOf(op)));
      start += size;
    }
    if (label < rankOf(op))
      return b.concat(pieces, label);
    Array sum = b(pieces.front());
    for (Value term : llvm::drop_begin(pieces))
      sum = sum + b(term);
    return sum;
  }
  return {};
}
