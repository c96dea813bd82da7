// Rewrites of gathers and scatters whose indices are partly known.

#include "Patterns.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace headwater::graph;

/// The axis of `index` along which it counts 0, 1, 2, ..., if that is all it
/// is.
static std::optional<int64_t> getCountedAxis(Value index) {
  if (index.getDefiningOp<IotaOp>())
    return 0;
  auto broadcast = index.getDefiningOp<BroadcastOp>();
  if (broadcast && broadcast.getInput().getDefiningOp<IotaOp>())
    return broadcast.getAxes()[0];
  return std::nullopt;
}

/// A gather whose indices only count along the result's axes moves nothing.
static Value gatherToBroadcast(GraphBuilder &b, GatherOp op) {
  ArrayRef<Extent> shape = op.getType().getShape();
  Axes axes(op.getInputAxes());
  ValueRange indices = op.getIndices();
  for (auto [target, extent] : llvm::zip(axes, shapeOf(op.getInput()))) {
    if (target != -1)
      continue;
    std::optional<int64_t> counted = getCountedAxis(indices.front());
    indices = indices.drop_front();
    if (!counted)
      return {};
    target = op.getIndexAxes()[*counted];
    if (!isProvablyAtMost(shape[target], extent))
      return {};
  }
  if (std::ranges::adjacent_find(axes, std::greater_equal()) != axes.end())
    return {};
  Value kept =
      b.slice(op.getInput(), Shape(axes.size(), 0), select(shape, axes));
  return b.broadcast(kept, shape, axes);
}

/// gather(x, broadcast(i)) -> broadcast(gather(x, i))
static Value sinkIndexBroadcast(GraphBuilder &b, GatherOp op) {
  if (op.getIndices().size() != 1)
    return {};
  auto broadcast = op.getIndices()[0].getDefiningOp<BroadcastOp>();
  if (!broadcast)
    return {};
  Axes indexAxes =
      llvm::map_to_vector<4>(broadcast.getAxes(), [&](int64_t axis) {
        return op.getIndexAxes()[axis];
      });
  Axes inputAxes(op.getInputAxes());
  Axes varying = getAxes(op.getType().getRank());
  llvm::erase_if(varying, [&](int64_t axis) {
    return !llvm::is_contained(indexAxes, axis) &&
           !llvm::is_contained(inputAxes, axis);
  });
  if (std::cmp_equal(varying.size(), op.getType().getRank()))
    return {};
  for (int64_t &axis : llvm::concat<int64_t>(indexAxes, inputAxes))
    if (axis != -1)
      axis = indexOf(varying, axis);
  Value gathered = b.gather(op.getInput(), broadcast.getInput(), inputAxes,
                            indexAxes, op.getBounds());
  return b.broadcast(gathered, op.getType().getShape(), varying);
}

/// The axis that `op` indexes, if it has one vector of indices, which takes
/// that axis' place.
template <typename Op>
static std::optional<int64_t> getTakenAxis(Op op) {
  int64_t axis = indexOf(op.getInputAxes(), -1);
  if (op.getIndices().size() != 1 || op.getIndexAxes() != ArrayRef(axis) ||
      llvm::is_contained(op.getInputAxes(), axis))
    return std::nullopt;
  return axis;
}

/// take(transpose(x)) -> transpose(take(x)), where a product can absorb that.
static Value sinkTransposeBelowGather(GraphBuilder &b, GatherOp op) {
  auto transpose = op.getInput().getDefiningOp<TransposeOp>();
  std::optional<int64_t> axis = transpose ? getTakenAxis(op) : std::nullopt;
  if (!axis || !llvm::all_of(op->getUsers(), llvm::IsaPred<MatMulOp>))
    return {};
  ArrayRef<int64_t> order = transpose.getPermutation();
  return b.transpose(b.take(transpose.getInput(), op.getIndices()[0],
                            order[*axis], op.getBounds()),
                     order);
}

/// scatter(transpose(x), u) -> transpose(scatter(x, transpose(u))). ScatterND
/// indexes only leading axes, so exporters transpose around it.
static Value sinkTransposeBelowScatter(GraphBuilder &b, ScatterOp op) {
  auto fill = op.getInput().getDefiningOp<BroadcastOp>();
  bool isFilled = fill && fill.getAxes().empty();
  Value lead = isFilled ? op.getUpdates() : op.getInput();
  auto transpose = lead.getDefiningOp<TransposeOp>();
  std::optional<int64_t> axis = transpose ? getTakenAxis(op) : std::nullopt;
  if (!axis || op.getCombiner() != Combiner::Assign)
    return {};
  ArrayRef<int64_t> order = transpose.getPermutation();
  SmallVector<int64_t> back = invertPermutationVector(order);
  Axes inputAxes = getAxes(rankOf(op));
  inputAxes[order[*axis]] = -1;
  // No new transpose may stand where this rule looks for one.
  Value input = transpose.getInput(), updates = input;
  if (isFilled)
    input = b.broadcast(fill.getInput(), select(shapeOf(op), back), {});
  else
    updates = b.transpose(op.getUpdates(), back);
  return b.transpose(b.scatter(input, updates, op.getIndices(), inputAxes,
                               order[*axis], op.getCombiner(), op.getBounds()),
                     order);
}

void headwater::graph::addIndexingRules(Rules &rules) {
  rules.add(sinkTransposeBelowGather);
  rules.add(sinkTransposeBelowScatter);
  rules.add(gatherToBroadcast);
  rules.add(sinkIndexBroadcast);
}
