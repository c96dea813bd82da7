// Splits and rewrites ops so that each is a good job for one kernel.

#include "Fuse.h"
#include "Recognize/Matching.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::fuse;
using namespace headwater::graph;

void fuse::replace(Operation *op, Value value) {
  op->getResult(0).replaceAllUsesWith(value);
  op->erase();
}

Value fuse::widen(GraphBuilder &b, Value value) {
  return isHalf(value) ? b.cast(value, b.getF32Type()) : value;
}

//===----------------------------------------------------------------------===//
// Scatters
//===----------------------------------------------------------------------===//

bool fuse::scattersInPlace(Operation *op, const Options &options) {
  auto scatter = dyn_cast<ScatterOp>(op);
  return scatter && !(options.gpu && plan::addsIntoBins(scatter));
}

/// scatter(broadcast, one update a row) -> where(iota == index, update,
/// broadcast), which is never stored. That is the gradient of a label's score.
static void selectInRows(ScatterOp op) {
  ArrayRef<Extent> shape = shapeOf(op);
  bool adds = op.getCombiner() == Combiner::Add;
  if (op.getIndices().size() != 1 || op.getInputAxes().back() != -1 ||
      !op.getInput().getDefiningOp<BroadcastOp>() ||
      (!adds && op.getCombiner() != Combiner::Assign) ||
      !llvm::all_of(op->getUsers(), isFusible) ||
      llvm::any_of(op->getUsers(), llvm::IsaPred<ScatterOp>))
    return;
  ArrayRef<Extent> rows = shape.drop_back(), visited = shapeOf(op.getUpdates());
  if (!llvm::equal(select(visited, op.getInputAxes().drop_back()), rows) ||
      product(visited) != product(rows))
    return;

  GraphBuilder b(op);
  auto spread = [&](Value column) {
    return b.unreduce(b.reshape(column, rows), shape, rankOf(op) - 1);
  };
  // A gather checks the index, and counts a negative one from the end.
  Value index = b.broadcast(op.getIndices()[0], visited, op.getIndexAxes());
  if (op.getBounds() == Bounds::Check)
    index = b.take(b.iota(shape.back()), index, 0);
  Array isChosen = equal(b.iota(shape, rankOf(op) - 1), spread(index));
  Array input = b(op.getInput()), update = spread(op.getUpdates());
  replace(op, where(isChosen, adds ? input + update : update, input));
}

/// x + scatter_add(0, updates) -> scatter_add(x, updates)
static void addIntoScatter(AddOp op) {
  for (unsigned side : {0, 1}) {
    auto scatter = op->getOperand(side).getDefiningOp<ScatterOp>();
    if (!scatter || !scatter->hasOneUse() ||
        scatter.getCombiner() != Combiner::Add ||
        getSplat(scatter.getInput()) != 0)
      continue;
    scatter->moveBefore(op);
    scatter.getInputMutable().set(op->getOperand(1 - side));
    return replace(op, scatter);
  }
}

/// scatter_add(x, updates) -> x + sum(scatter_add(zeros[copies, ...],
/// updates)), where so many updates meet that a GPU's atomics would queue up.
static void spreadOverCopies(ScatterOp op) {
  constexpr int64_t copies = 64;
  Extent table = countOf(op);
  if (op.getCombiner() != Combiner::Add || !table.isConstant() ||
      countOf(op.getUpdates()).estimate() < 8 * copies * table.estimate())
    return;
  GraphBuilder b(op);
  SmallVector<Value> indices(op.getIndices());
  Value first = indices.front();
  Array place = b.reshape(b.iota(countOf(first)), shapeOf(first));
  indices.insert(indices.begin(), place & (copies - 1));
  Shape shape(shapeOf(op));
  shape.insert(shape.begin(), copies);
  Axes inputAxes(op.getInputAxes());
  inputAxes.insert(inputAxes.begin(), -1);

  Value updates = widen(b, op.getUpdates());
  Value parts =
      b.scatter(b.splat(0, typeOf(updates).withShape(shape)), updates, indices,
                inputAxes, op.getIndexAxes(), Combiner::Add, op.getBounds());
  replace(op, b.cast(b.sum(parts, 0) + b(widen(b, op.getInput())),
                     elementTypeOf(op)));
}

/// Gives a scatter an input that it may overwrite, and in which sums are not
/// rounded to half precision at every update.
static void giveOwnInput(ScatterOp op) {
  GraphBuilder b(op);
  if (isHalf(op) && op.getCombiner() == Combiner::Add) {
    Value wide = b.scatter(widen(b, op.getInput()), widen(b, op.getUpdates()),
                           op.getIndices(), op.getInputAxes(),
                           op.getIndexAxes(), op.getCombiner(), op.getBounds());
    return replace(op, b.cast(wide, elementTypeOf(op)));
  }
  Value source = op.getInput();
  while (source.hasOneUse() && source.getDefiningOp<ReshapeOp>())
    source = source.getDefiningOp()->getOperand(0);
  // A reshape may join two spellings of a size, but a buffer has one.
  if (!source.hasOneUse() || isa<BlockArgument>(source) ||
      source.getDefiningOp<ConstantOp>() || countOf(source) != countOf(op))
    op.getInputMutable().set(b.make<CastOp>(op.getType(), op.getInput()));
}

//===----------------------------------------------------------------------===//
// The rest
//===----------------------------------------------------------------------===//

/// concat(a, b, c, d) -> concat(concat(a, b), concat(c, d)), since a kernel has
/// only so many arguments.
static void splitConcat(ConcatOp op) {
  constexpr size_t mostInputs = 32;
  GraphBuilder b(op);
  while (op.getInputs().size() > mostInputs) {
    SmallVector<Value> pieces;
    for (ValueRange rest = op.getInputs(); !rest.empty();) {
      size_t count = std::min(rest.size(), mostInputs);
      pieces.push_back(b.concat(rest.take_front(count), op.getAxis()));
      rest = rest.drop_front(count);
    }
    op.getInputsMutable().assign(pieces);
  }
}

/// Whether a change in an operand's last bit can change the result by much.
/// Whether a number is finite hardly depends on that.
static bool jumps(Operation *op) {
  if (isa<IsNaNOp>(op) ||
      (isa<LessOp>(op) && getSplat(op->getOperand(1)) == INFINITY))
    return false;
  return !typeOf(op->getResult(0)).isFloat() ||
         isa<FloorOp, CeilOp, RoundOp, RemOp>(op);
}

/// x / broadcast(y) -> x * broadcast(1 / y), which may change the last bit.
/// That is not done where a later op could make a whole step of it.
static void multiplyByReciprocals(Block &body) {
  DenseSet<Value> mustBeExact;
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body))) {
    if (!isFusible(&op))
      continue;
    Value result = op.getResult(0);
    if (jumps(&op) ||
        (mustBeExact.contains(result) && typeOf(result).isFloat())) {
      mustBeExact.insert_range(op.getOperands());
      continue;
    }
    auto divisor = isa<DivOp>(op)
                       ? op.getOperand(1).getDefiningOp<BroadcastOp>()
                       : nullptr;
    if (!divisor || !elementTypeOf(result).isF32())
      continue;
    // The reciprocal of a denormal number is infinite.
    Value small = divisor.getInput();
    std::optional<double> constant = getSplat(small);
    auto sum = skipReshapes(small).getDefiningOp<ReduceOp>();
    bool isOfPowers = sum && sum.getInput().getDefiningOp<ExpOp>();
    if (constant ? !std::isnormal(static_cast<float>(*constant)) : !isOfPowers)
      continue;
    GraphBuilder b(&op);
    Array inverse =
        constant ? b.splat(1 / *constant, typeOf(small)) : 1 / b(small);
    replace(&op, b(op.getOperand(0)) *
                     b.broadcast(inverse, shapeOf(result), divisor.getAxes()));
  }
}

void fuse::eraseDeadOps(Block &body) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
    if (isOpTriviallyDead(&op))
      op.erase();
}

void fuse::prepare(Block &body, const Options &options) {
  eraseDeadOps(body);
  computePeriodsOnce(body);
  multiplyByReciprocals(body);
  forEach<ScatterOp>(body, selectInRows);
  if (options.gpu) {
    forEach<ArgSortOp>(body, mergeLongLines);
    prepareTables(body);
  }
  forEach<AddOp>(body, addIntoScatter);
  if (options.gpu) {
    forEach<ScatterOp>(body, spreadOverCopies);
    writePiecesInPlace(body);
  }
  splitReductions(body, options);
  forEach<ConcatOp>(body, splitConcat);
  eraseDeadOps(body);
  forEach<ScatterOp>(body, [&](ScatterOp op) {
    if (scattersInPlace(op, options))
      giveOwnInput(op);
  });
}
