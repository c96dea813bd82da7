// What a kernel reads and walks over, and which kernels can be one.

#include "Fuse.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::fuse;
using namespace headwater::graph;

/// Limits on a merged kernel, which keep it in registers and quick to compile.
static constexpr size_t kMostOps = 320, kMostArrays = 24, kMostPartials = 4;

SmallVector<Operation *> fuse::inProgramOrder(ArrayRef<Operation *> ops) {
  SmallVector<Operation *> sorted(ops);
  llvm::sort(sorted, [](Operation *lhs, Operation *rhs) {
    return lhs->isBeforeInBlock(rhs);
  });
  return sorted;
}

static Space getSpace(Operation *root, const Options &options) {
  Extent count = countOf(root->getResult(0));
  if (isa<ScatterOp>(root))
    return {scattersInPlace(root, options) ? plan::kScatter : plan::kBins,
            count};
  if (isa<CumSumOp>(root))
    return {plan::kScan, count};
  if (isa<ArgSortOp>(root))
    return {plan::kSort, count};

  if (auto partial = dyn_cast<plan::PartialReduceOp>(root)) {
    Extent all = countOf(partial.getInput());
    ArrayRef<Extent> shape = shapeOf(partial);
    Extent width = product(shape.drop_front(partial.getAxis() + 1));
    return {.schedule = width == 1 ? plan::kLoop : plan::kRow,
            .rows = floorDiv(all, width),
            .length = width,
            .partials = 1,
            .batches = product(shape.take_front(partial.getAxis()))};
  }
  auto reduce = dyn_cast<ReduceOp>(root);
  ReductionForm form =
      reduce ? getForm(reduce, options) : ReductionForm::Serial;
  if (form == ReductionForm::Serial)
    return {.schedule = plan::kLoop,
            .rows = count,
            .isSerial = isa<ReduceOp, MatMulOp>(root)};
  return {.schedule = form == ReductionForm::Row ? plan::kRow : plan::kColumn,
          .rows = count,
          .length =
              product(select(shapeOf(reduce.getInput()), reduce.getAxes())),
          .reducesRows = true};
}

static bool isState(OpOperand &use) {
  if (isa<ReshapeOp, plan::JoinOp>(use.getOwner()))
    return llvm::any_of(use.getOwner()->getUses(), isState);
  auto function = dyn_cast<func::FuncOp>(use.getOwner()->getParentOp());
  return isa<func::ReturnOp>(use.getOwner()) &&
         function.getResultAttr(use.getOperandNumber(), "graph.updates");
}

Kernel::Kernel(Operation *root, const Storage &storage, const Options &options)
    : space(getSpace(root, options)),
      updatesState(llvm::any_of(root->getUses(), isState)) {
  roots.insert(root);
  ops.insert(root);
  for (size_t next = 0; next < ops.size(); ++next)
    for (Value operand : ops[next]->getOperands())
      if (!storage.isStored(operand))
        ops.insert(operand.getDefiningOp());

  // A row kernel visits the elements that its root reduces.
  bool visitsInput = space.schedule == plan::kRow || space.partials > 0;
  Extent visited = space.rows * space.length;
  llvm::MapVector<Value, Extent> rows;
  SmallVector<Operation *> ordered = inProgramOrder(ops.getArrayRef());
  for (Operation *op : llvm::reverse(ordered)) {
    for (OpOperand &use : op->getOpOperands()) {
      Extent own =
          op == root && visitsInput ? visited : plan::getIndependentRows(use);
      if (op != root)
        own = plan::getCommonDivisor(own, rows.lookup(op->getResult(0)));
      auto [entry, isNew] = rows.insert({use.get(), own});
      if (!isNew)
        entry->second = plan::getCommonDivisor(entry->second, own);
    }
  }
  for (auto [value, independent] : rows) {
    Read read{value, independent, visited};
    if (storage.isStored(value))
      reads.push_back(read);
    if (storage.isStored(value) ||
        isa<SliceOp, PadOp, ConcatOp, GatherOp, TransposeOp>(
            value.getDefiningOp()))
      loads.push_back(read);
  }
}

SetVector<Value> Kernel::getInputs() const {
  SetVector<Value> inputs;
  for (const Read &read : reads)
    if (!roots.contains(read.value.getDefiningOp()))
      inputs.insert(read.value);
  return inputs;
}

/// Adds a loop to a kernel with rows, as an element or a row of each.
static std::optional<Space> joinLoop(Space space, const Space &loop) {
  if (loop.partials > 0)
    return std::nullopt;
  if (loop.rows == space.rows)
    return space.reducesRows && !loop.isSerial ? std::optional(space)
                                               : std::nullopt;

  // Rows may be stored with some padding.
  constexpr int64_t mostPadding = 256;
  std::optional<Extent> length = exactDiv(loop.rows, space.rows);
  std::optional<int64_t> padding =
      length ? (*length - space.length).getConstant() : std::nullopt;
  if (space.schedule != plan::kRow || !padding || *padding < 0 ||
      *padding > std::min<double>(mostPadding, space.length.estimate()) ||
      space.stored.value_or(loop.rows) != loop.rows)
    return std::nullopt;
  space.stored = loop.rows;
  return space;
}

static std::optional<Space> join(Space lhs, const Space &rhs) {
  if (lhs.hasRows() && rhs.schedule == plan::kLoop)
    return joinLoop(lhs, rhs);
  if (rhs.hasRows() && lhs.schedule == plan::kLoop)
    return joinLoop(rhs, lhs);
  if (lhs.schedule != rhs.schedule || lhs.rows != rhs.rows ||
      lhs.length != rhs.length ||
      (lhs.schedule != plan::kLoop && !lhs.hasRows()) ||
      (lhs.partials > 0 && rhs.partials > 0 && lhs.batches != rhs.batches) ||
      (lhs.stored && rhs.stored && lhs.stored != rhs.stored))
    return std::nullopt;
  lhs.stored = lhs.stored ? lhs.stored : rhs.stored;
  lhs.reducesRows |= rhs.reducesRows;
  lhs.batches = lhs.partials > 0 ? lhs.batches : rhs.batches;
  lhs.partials += rhs.partials;
  lhs.isSerial |= rhs.isSerial;
  return lhs;
}

/// Whether `reader` needs of `writer`'s roots only what a thread of the merged
/// kernel has at hand.
static bool readsOwnElements(const Kernel &reader, const Kernel &writer,
                             const Space &space) {
  return llvm::all_of(reader.reads, [&](const Read &read) {
    Operation *root = read.value.getDefiningOp();
    if (!writer.roots.contains(root))
      return true;
    if (isa<plan::PartialReduceOp>(root))
      return false;
    return read.isElementwise() ||
           (space.reducesRows && space.schedule == plan::kRow &&
            plan::divides(space.rows, read.rows) &&
            (countOf(read.value) == space.rows || read.visited == space.rows));
  });
}

/// Why `loop` cannot be done once for each row of `rows`.
static StringRef findRowObstacle(const Kernel &loop, const Kernel &rows) {
  constexpr size_t fewInputs = 4;
  if (loop.space.schedule != plan::kLoop || !rows.space.hasRows() ||
      loop.space.rows != rows.space.rows)
    return {};
  if (loop.updatesState)
    return "state would not be updated in place";
  if (loop.space.rows == 1 && loop.getInputs().size() > fewInputs)
    return "reductions that can run side by side would wait for each other";
  return {};
}

/// Whether neighbours along the last axis are read from different cache lines.
static bool readsApart(Operation *op) {
  auto transpose = dyn_cast<TransposeOp>(op);
  return transpose &&
         transpose.getPermutation().back() != rankOf(transpose) - 1;
}

/// Whether `rows` would repeat the slow reads of `loop` in each of its sweeps.
static bool repeatsSlowReads(const Kernel &loop, const Kernel &rows) {
  return loop.space.schedule == plan::kLoop && rows.space.reducesRows &&
         !plan::fitsInRegisters(rows.space.length) &&
         llvm::any_of(loop.ops, [&](Operation *op) {
           return readsApart(op) && !rows.ops.contains(op) &&
                  countOf(op->getResult(0)) ==
                      rows.space.rows * rows.space.length;
         });
}

StringRef Kernel::findObstacle(const Kernel &other,
                               const Options &options) const {
  std::optional<Space> joined = join(space, other.space);
  if (!joined)
    return "they walk over different spaces";
  if (!readsOwnElements(*this, other, *joined) ||
      !readsOwnElements(other, *this, *joined))
    return "a thread would need the results of others";
  for (StringRef obstacle :
       {findRowObstacle(*this, other), findRowObstacle(other, *this)})
    if (!obstacle.empty())
      return obstacle;

  if (options.gpu &&
      (repeatsSlowReads(*this, other) || repeatsSlowReads(other, *this)))
    return "each sweep of a row would transpose again";

  if (joined->hasRows() && joined->partials > 0) {
    Extent all = joined->rows * joined->length;
    if (joined->stored.value_or(all) != all)
      return "they walk over different spaces";
    if (options.gpu && joined->reducesRows &&
        !plan::fitsInRegisters(joined->length))
      return "the columns' sums would not fit in registers";
  }

  SetVector<Value> arrays = getInputs();
  arrays.insert_range(other.getInputs());
  for (const Kernel *kernel : {this, &other})
    for (Operation *root : kernel->roots)
      arrays.insert(root->getResult(0));
  size_t opCount = ops.size() + llvm::count_if(other.ops, [&](Operation *op) {
                     return !ops.contains(op);
                   });
  size_t scale = joined->rows * joined->length == 1 ? 8 : 1;
  if (opCount > kMostOps || arrays.size() > kMostArrays * scale ||
      joined->partials > kMostPartials)
    return "the kernel would be too large";
  return {};
}

void Kernel::absorb(Kernel &&other) {
  space = *join(space, other.space);
  roots.insert_range(other.roots);
  ops.insert_range(other.ops);
  reads.append(other.reads);
  loads.append(other.loads);
  updatesState |= other.updatesState;
}
