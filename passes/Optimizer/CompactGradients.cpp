// Keeps the gradient of a large table as the few rows that a step has read.

#include "Recognize/Matching.h"

#include "mlir/Pass/Pass.h"

namespace headwater {
#define GEN_PASS_DECL_COMPACTGRADIENTSPASS
#define GEN_PASS_DEF_COMPACTGRADIENTSPASS
#include "Optimizer/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater::graph;

/// Whether `op` adds whole rows to a table that is worth the bookkeeping.
static bool addsRowsToLargeTable(ScatterOp op) {
  constexpr int64_t manyRows = 1 << 14, manyElements = 1 << 22;
  ArrayRef<Extent> table = shapeOf(op);
  ArrayRef<int64_t> indexAxes = op.getIndexAxes();
  return op.getCombiner() == Combiner::Add && op.getBounds() == Bounds::Check &&
         table.size() == 2 &&
         op.getInputAxes() == ArrayRef<int64_t>{-1, std::ssize(indexAxes)} &&
         llvm::equal(indexAxes, getAxes(std::ssize(indexAxes))) &&
         op.getType().isStatic() && isProvablyAtMost(manyRows, table[0]) &&
         isProvablyAtMost(manyElements, product(table));
}

static bool isScalarEverywhere(Value value) {
  auto broadcast = value.getDefiningOp<BroadcastOp>();
  return broadcast && broadcast.getAxes().empty();
}

/// Whether `op` only scales, squares or converts `value`, so that zeros stay.
static bool keepsZeros(Operation *op, Value value) {
  return isa<CastOp, MulOp>(op) &&
         llvm::all_of(op->getOperands(), [&](Value operand) {
           return operand == value || isScalarEverywhere(operand);
         });
}

/// The ops from `gradient` to the sum of its squares, that sum first. It is
/// empty if there is none.
static SmallVector<Operation *> findNorm(Value gradient) {
  for (Operation *user : gradient.getUsers()) {
    if (auto sum = dyn_cast<ReduceOp>(user);
        sum && sum.getKind() == Reduction::Sum && rankOf(sum) == 0)
      return {sum};
    if (!keepsZeros(user, gradient))
      continue;
    if (auto path = findNorm(user->getResult(0)); !path.empty()) {
      path.push_back(user);
      return path;
    }
  }
  return {};
}

/// Has a norm that `findNorm` gave read `rows` instead.
static void takeNormOf(Value rows, ArrayRef<Operation *> norm) {
  GraphBuilder b(norm.front());
  for (Operation *op : llvm::reverse(norm.drop_front())) {
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      return isScalarEverywhere(operand)
                 ? b.broadcast(operand.getDefiningOp()->getOperand(0),
                               shapeOf(rows), {})
                 : rows;
    });
    rows = cloneWith(b, op, operands,
                     typeOf(op->getResult(0)).withShape(shapeOf(rows)));
  }
  norm.front()->setOperand(0, rows);
}

/// For each row of the table, the place of its sum, or -1. That is the number
/// of one of the `lookups` that read it; or if they are so many that there is a
/// place for every row, its own number.
static Array assignPlaces(GraphBuilder &b, ArrayRef<ScatterOp> scatters,
                          Extent lookups) {
  ScatterOp last = scatters.front();
  Array numbers = b.iota(shapeOf(last)[0]);
  Array isFull = b.splatExtent(lookups, typeOf(numbers).withShape({}));
  isFull = lessOrEqual(shapeOf(last)[0].getOffset(), isFull);
  Array places = b.where(isFull, numbers, b.splatLike(-1, numbers));
  Extent before;
  for (ScatterOp op : scatters) {
    b.setLoc(op.getLoc());
    Value index = op.getIndices().front();
    Extent count = typeOf(index).getNumElements();
    Array own = b.reshape(b.iota(count), shapeOf(index));
    own = own + b.splatExtent(before, typeOf(own));
    places = b.scatter(places, b.where(isFull, b.splatLike(-1, own), own),
                       index, {-1}, op.getIndexAxes(), Combiner::Max);
    before += count;
  }
  return places;
}

/// `last` ends a chain of scatters, one for each lookup in the table.
static void compact(ScatterOp last) {
  SmallVector<Operation *> norm = findNorm(last);
  if (norm.empty() || !addsRowsToLargeTable(last) ||
      !llvm::all_of(last->getUsers(), [](Operation *user) {
        return user->hasTrait<Pointwise>();
      }))
    return;
  SmallVector<ScatterOp> scatters = {last};
  while (auto op = scatters.back().getInput().getDefiningOp<ScatterOp>()) {
    if (!op->hasOneUse() || !addsRowsToLargeTable(op))
      return;
    scatters.push_back(op);
  }
  // Beside a tied projection's gradient, the norm would lose to the gather what
  // the update gains.
  if (getSplat(scatters.back().getInput()) != 0)
    return;

  GraphBuilder b(last);
  Extent lookups;
  for (ScatterOp op : scatters)
    lookups += typeOf(op.getIndices().front()).getNumElements();
  Array places = assignPlaces(b, scatters, lookups);
  ArrayRef<Extent> table = shapeOf(last);
  Array rows = b.splat(
      0, last.getType().withShape({max(min(lookups, table[0]), 1), table[1]}));
  for (ScatterOp op : llvm::reverse(scatters)) {
    b.setLoc(op.getLoc());
    Value index = b.take(places, op.getIndices().front(), 0);
    rows = b.scatter(rows, op.getUpdates(), index, op.getInputAxes(),
                     op.getIndexAxes(), Combiner::Add, Bounds::Skip);
  }
  takeNormOf(rows, norm);
  last.replaceAllUsesWith(Value(b.take(rows, places, 0, Bounds::Skip)));
}

namespace {
struct CompactGradients
    : headwater::impl::CompactGradientsPassBase<CompactGradients> {
  void runOnOperation() override {
    llvm::for_each(collect<ScatterOp>(getOperation()), compact);
    eraseDeadOps(getOperation());
  }
};
} // namespace
