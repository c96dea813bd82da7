// Finds arrays that repeat one period for each sample, such as the sum of a
// bias and the masks of an image's windows, and computes the period once.

#include "Fuse.h"
#include "Recognize/Matching.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::fuse;
using namespace headwater::graph;

/// What `value` repeats `times` times along its first axis, or null.
static Value buildPeriod(GraphBuilder &b, Value value, Extent times,
                         unsigned depth = 0) {
  constexpr unsigned mostOps = 8;
  Operation *op = value.getDefiningOp();
  if (!op || depth == mostOps || rankOf(value) == 0 ||
      !(op->hasTrait<Pointwise>() || isa<BroadcastOp, ReshapeOp>(op)) ||
      !plan::divides(times, shapeOf(value)[0]))
    return {};
  Shape shape(shapeOf(value));
  shape[0] = floorDiv(shape[0], times);
  auto broadcast = dyn_cast<BroadcastOp>(op);
  if (broadcast && !llvm::is_contained(broadcast.getAxes(), 0))
    return b.broadcast(broadcast.getInput(), shape, broadcast.getAxes());

  SmallVector<Value> operands;
  for (Value operand : op->getOperands())
    if (!operands.emplace_back(buildPeriod(b, operand, times, depth + 1)))
      return {};
  return cloneWith(b, op, operands, typeOf(value).withShape(shape));
}

void fuse::computePeriodsOnce(Block &body) {
  for (Operation &op : llvm::make_early_inc_range(body)) {
    if (!op.hasTrait<Pointwise>() || llvm::all_of(op.getUsers(), isFusible))
      continue;
    Value value = op.getResult(0);
    if (rankOf(value) == 0 || shapeOf(value)[0].getTerms().size() != 1)
      continue;
    Extent rows = shapeOf(value)[0];
    std::optional<Extent> times =
        exactDiv(rows, std::abs(rows.getTerms().front().coefficient));
    GraphBuilder b(&op);
    Value period = times ? buildPeriod(b, value, *times) : Value();
    if (!period)
      continue;
    Extent count = countOf(period);
    Value repeated =
        b.broadcast(b.reshape(period, {count}), {*times, count}, 1);
    replace(&op, b.reshape(repeated, shapeOf(value)));
  }
}
