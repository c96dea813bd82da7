// Splits and rewrites ops so that each is a good job for one kernel.

#include "Fuse.h"
#include "Recognize/Matching.h"
#include "headwater/Dialect/Graph/Builder.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::fuse;
using namespace headwater::graph;

/// One thread does best for a reduction of this many elements that lie apart.
static constexpr int64_t kSerialLength = 32;

static void replace(Operation *op, Value value) {
  op->getResult(0).replaceAllUsesWith(value);
  op->erase();
}

static Value widen(GraphBuilder &b, Value value) {
  return isHalf(value) ? b.cast(value, b.getF32Type()) : value;
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

static Extent getLength(ReduceOp op) {
  return product(select(shapeOf(op.getInput()), op.getAxes()));
}

/// Whether each result's elements are adjacent.
static bool isTrailing(ReduceOp op) {
  return plan::getIndependentRows(op.getInputMutable()) == countOf(op);
}

ReductionForm fuse::getForm(ReduceOp op, const Options &options) {
  constexpr int64_t shortRow = 4, manyResults = 1 << 16;
  Extent length = getLength(op);
  if (countOf(op) == 0 || isProvablyAtMost(length, shortRow))
    return ReductionForm::Serial;
  if (isTrailing(op))
    return ReductionForm::Row;
  return options.gpu && !isProvablyAtMost(length, kSerialLength) &&
                 countOf(op).estimate() < manyResults
             ? ReductionForm::Column
             : ReductionForm::Serial;
}

/// How many blocks share a reduction of `length` rows of `width` elements.
static Extent countParts(Extent length, Extent width, const Options &options) {
  if (width == 1)
    return max(ceilDiv(length, 16384),
               options.gpu ? min(ceilDiv(length, 2048), 8) : 0);
  // Each part is written and read again, so there are only enough to fill the
  // machine: one for each of an H100's processors, or two if rows are narrow.
  constexpr int64_t processors = 132, narrow = 256;
  if (options.gpu && plan::fitsInRegisters(width))
    return min(ceilDiv(length, 16),
               processors * (width.getOffset() <= narrow ? 2 : 1));
  return min(ceilDiv(length, 64), 32);
}

/// The same for each of several batches, which fill the machine between them.
/// One thread can add a batch's parts, so that takes no kernel of its own.
static Extent countParts(Extent batches, Extent length, Extent width,
                         const Options &options) {
  if (batches == 1)
    return countParts(length, width, options);
  return min(min(ceilDiv(length, 64), kSerialLength),
             ceilDiv(options.gpu ? 128 : 32, max(batches, 1)));
}

/// reduce(x) -> reduce(partial_reduce(x)), where all threads would otherwise
/// work on the same few results.
static void splitIntoParts(ReduceOp op, const Options &options) {
  Extent length = getLength(op);
  ArrayRef<Extent> shape = shapeOf(op.getInput());
  ArrayRef<int64_t> axes = op.getAxes();
  // The axes before the first that is reduced are kept apart, as batches.
  int64_t first = axes.empty() ? 0 : axes.front();
  int64_t end = axes.empty() ? 0 : axes.back() + 1;
  Extent batches = product(shape.take_front(first));
  Extent width = product(shape.drop_front(end));
  constexpr double manyElements = 1 << 14;
  bool isLeading =
      product(shape.take_front(end)) == batches * length &&
      (batches == 1 || (width != 1 && length.estimate() > 2 * kSerialLength &&
                        (length * width).estimate() >= manyElements));
  bool isShort = width == 1 ? plan::fitsInRegisters(length)
                            : length.estimate() <= kSerialLength;
  if (!isLeading || isShort || countOf(op) == 0 ||
      op.getKind() == Reduction::LogSumExp)
    return;

  GraphBuilder b(op);
  Value input = widen(b, op.getInput());
  Shape parts(shapeOf(op));
  int64_t axis = batches == 1 ? 0 : first;
  parts.insert(parts.begin() + axis,
               countParts(batches, length, width, options));
  Value partial = b.make<plan::PartialReduceOp>(typeOf(input).withShape(parts),
                                                input, op.getKind(), axis);
  replace(op, b.cast(b.reduce(op.getKind(), partial, axis), elementTypeOf(op)));
}

/// reduce(x, [0, 2]) -> reduce(reduce(x, [2]), [0]), or the other way round if
/// the rows are short and many, as those of a group of channels are.
static void splitReduction(ReduceOp op, const Options &options) {
  ArrayRef<int64_t> axes = op.getAxes(), outer = axes;
  for (int64_t axis = rankOf(op.getInput()) - 1;
       !outer.empty() && outer.back() == axis; --axis)
    outer = outer.drop_back();
  if (isTrailing(op) || outer.size() == axes.size() ||
      getLength(op).estimate() <= kSerialLength)
    return splitIntoParts(op, options);

  GraphBuilder b(op);
  double rowLength =
      product(select(shapeOf(op.getInput()), axes.drop_front(outer.size())))
          .estimate();
  constexpr double shortRow = 128;
  if (rowLength < shortRow &&
      getLength(op).estimate() > rowLength * rowLength) {
    Value columns = b.reduce(op.getKind(), widen(b, op.getInput()), outer);
    Axes rest = llvm::map_to_vector<4>(
        axes.drop_front(outer.size()),
        [&](int64_t axis) { return axis - std::ssize(outer); });
    replace(op,
            b.cast(b.reduce(op.getKind(), columns, rest), elementTypeOf(op)));
    return splitIntoParts(columns.getDefiningOp<ReduceOp>(), options);
  }
  Value rows = b.reduce(op.getKind(), widen(b, op.getInput()),
                        axes.drop_front(outer.size()));
  Value total = b.reduce(op.getKind(), rows, outer);
  replace(op, b.cast(total, elementTypeOf(op)));
  splitIntoParts(total.getDefiningOp<ReduceOp>(), options);
}

/// sum(x, [0, 1]) -> sum(sum(x, [1]), [0]), if the inner sum is needed anyway,
/// as it is where a bias and a sample's embedding are added to one image.
static void sumOverSamplesLast(ReduceOp all) {
  if (all.getKind() != Reduction::Sum || all.getAxes().size() < 2 ||
      all.getAxes().front() != 0 || isTrailing(all))
    return;
  for (Operation *user : all.getInput().getUsers()) {
    auto each = dyn_cast<ReduceOp>(user);
    if (!each || each.getKind() != Reduction::Sum ||
        each.getAxes() != all.getAxes().drop_front())
      continue;
    GraphBuilder b(each->isBeforeInBlock(all) ? each : all);
    Value sums = b.sum(widen(b, all.getInput()), each.getAxes());
    each.replaceAllUsesWith(Value(b.cast(sums, elementTypeOf(each))));
    return all.replaceAllUsesWith(
        Value(b.cast(b.sum(sums, 0), elementTypeOf(all))));
  }
}

/// The elements of `value` in the order that they have before a transpose, if a
/// few pointwise ops make them of that and of scalars alone. Otherwise null.
static Value undoTranspose(GraphBuilder &b, Value value, unsigned depth = 0) {
  constexpr unsigned mostOps = 6;
  Operation *op = value.getDefiningOp();
  if (auto transpose = dyn_cast_if_present<TransposeOp>(op))
    return transpose.getInput();
  if (!op || !op->hasTrait<Pointwise>() || depth == mostOps)
    return {};
  Value varying = op->getOperand(0);
  Value source = undoTranspose(b, varying, depth + 1);
  SmallVector<Value> operands;
  for (Value operand : op->getOperands()) {
    auto scalar = operand.getDefiningOp<BroadcastOp>();
    if (!source ||
        (operand != varying && (!scalar || !scalar.getAxes().empty())))
      return {};
    operands.push_back(operand == varying ? source
                                          : b.broadcast(scalar.getInput(),
                                                        shapeOf(source), {}));
  }
  return cloneWith(b, op, operands, typeOf(value).withShape(shapeOf(source)));
}

/// sum(f(transpose(x))) -> sum(f(x)), as for the norm of a kernel's gradient.
static void reduceAsStored(ReduceOp op) {
  GraphBuilder b(op);
  if (rankOf(op) == 0)
    if (Value source = undoTranspose(b, op.getInput()))
      op.getInputMutable().set(source);
}

//===----------------------------------------------------------------------===//
// Scatters
//===----------------------------------------------------------------------===//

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
  if (!source.hasOneUse() || isa<BlockArgument>(source) ||
      source.getDefiningOp<ConstantOp>())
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

/// x / broadcast(y) -> x * broadcast(1 / y), which may change the last bit.
/// That is not done where a later op could make a whole step of it.
static void multiplyByReciprocals(Block &body) {
  DenseSet<Value> mustBeExact;
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body))) {
    if (!isFusible(&op))
      continue;
    Value result = op.getResult(0);
    if (mustBeExact.contains(result) || !typeOf(result).isFloat() ||
        isa<FloorOp, CeilOp, RoundOp, RemOp>(op)) {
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

template <typename Op>
static void forEach(Block &body, function_ref<void(Op)> rewrite) {
  llvm::for_each(llvm::to_vector(body.getOps<Op>()), rewrite);
}

void fuse::prepare(Block &body, const Options &options) {
  eraseDeadOps(body);
  multiplyByReciprocals(body);
  forEach<AddOp>(body, addIntoScatter);
  if (options.gpu) {
    forEach<ScatterOp>(body, spreadOverCopies);
    writePiecesInPlace(body);
  }
  forEach<ReduceOp>(body, reduceAsStored);
  forEach<ReduceOp>(body, sumOverSamplesLast);
  forEach<ReduceOp>(body, [&](ReduceOp op) { splitReduction(op, options); });
  forEach<ConcatOp>(body, splitConcat);
  eraseDeadOps(body);
  forEach<ScatterOp>(body, giveOwnInput);
}
