// The stages of one row, and how a CPU takes all rows through them.

#include "Row.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

RowEmitter::RowEmitter(Elements &elements, Extent rows, Extent length)
    : elements(elements), b(elements.b), isGpu(elements.machine.isGpu),
      rows(rows), length(length), storedLength(length), unpadded(length),
      columnReductions(elements) {
  for (auto [i, result] : llvm::enumerate(elements.getResults())) {
    if (auto op = result.getDefiningOp<plan::PartialReduceOp>()) {
      partialResults.push_back(i);
      batches = product(shapeOf(op).take_front(op.getAxis()));
      parts = shapeOf(op)[op.getAxis()];
      columnReductions.append(op.getKind(), op.getInput());
    } else if (countOf(result) == rows) {
      rowResults.push_back(i);
    } else {
      elementResults.push_back(i);
      if (countOf(result) != rows * length)
        storedLength = floorDiv(countOf(result), rows);
    }
  }
  constexpr int64_t mostPadding = 128;
  for (Operation &op : *elements.fusion.getBody())
    if (std::optional<int64_t> bound = getIotaBound(&op);
        bound && isProvablyAtMost(length - mostPadding, *bound) &&
        *bound > 8 * mostPadding)
      unpadded = min(unpadded, *bound);
  team.isInterleaved = elements.fusion.getSchedule() == plan::kColumn;
  findStages();
  if (isGpu && !plan::fitsInRegisters(length))
    postponeValues();
}

void RowEmitter::findStages() {
  SetVector<Value> rowValues = findRowValues(elements.fusion, rows);
  DenseMap<Value, unsigned> stageOf;
  stages.emplace_back();
  for (Operation &op : elements.fusion.getBody()->without_terminator()) {
    unsigned stage = 0;
    for (Value operand : op.getOperands())
      stage = std::max(stage, stageOf.lookup(operand));
    Value result = op.getResult(0);
    if (rowValues.contains(result)) {
      if (isRowReduction(result, length))
        stages[stage++].reductions.push_back(cast<ReduceOp>(op));
      else
        stages[stage].values.push_back(result);
    }
    stages.resize(std::max<size_t>(stages.size(), stage + 1));
    stageOf[result] = stage;
  }
}

/// Lets the first sweep start without waiting for values that it does not need,
/// such as a label's logit, which takes one load after another.
void RowEmitter::postponeValues() {
  if (!hasReductions())
    return;
  SetVector<Value> needed;
  for (ReduceOp op : stages[0].reductions)
    needed.insert(op.getInput());
  for (size_t next = 0; next < needed.size(); ++next)
    if (Operation *op = needed[next].getDefiningOp())
      needed.insert_range(op->getOperands());
  SmallVector<Value> &first = stages[0].values, &second = stages[1].values;
  Value *later =
      std::stable_partition(first.begin(), first.end(), [&](Value value) {
        return needed.contains(value);
      });
  second.insert(second.begin(), later, first.end());
  first.erase(later, first.end());
}

//===----------------------------------------------------------------------===//
// One row
//===----------------------------------------------------------------------===//

/// Of one element of each large input.
int64_t RowEmitter::countLargeBytes() const {
  int64_t bytes = 0;
  for (BlockArgument input : elements.fusion.getBody()->getArguments())
    if (isLarge(input))
      bytes += getElementBytes(input);
  return bytes;
}

/// The rows that all of a GPU's processors sweep at once may not fit in their
/// common cache. Then each keeps this many vectors of its row in its own.
int64_t RowEmitter::countNearVectors(unsigned unroll) const {
  constexpr int64_t nearBytes = 192 << 10;
  if (!isGpu || team.isInterleaved || elementResults.empty())
    return 0;
  int64_t elementBytes = countLargeBytes();
  if (!isProvablyAtMost(nearBytes + nearBytes / 2, unpadded * elementBytes))
    return 0;
  return llvm::alignDown(nearBytes / (elementBytes * lanes),
                         team.members * unroll);
}

/// Visits the columns up to `end`. Vectors stop short of the padding, and so
/// need no mask for it.
Regs RowEmitter::sweep(Extent end, unsigned unroll, bool isReversed, Regs state,
                       Sweep::Body body,
                       function_ref<Regs(ArrayRef<Reg>)> beforeTail) {
  if (!held.empty())
    return beforeTail(body(held, state));
  // Whole arrays of any size share a kernel.
  auto get = [&](Extent extent) {
    return rows == 1 ? b.getArgument(extent) : b.get(extent);
  };
  Extent vectors = floorDiv(lanes == 1 ? end : min(unpadded, end), lanes);
  Reg step = b.get(team.members);
  Sweep whole{vectors, lanes, member, get(vectors), step, unroll, isReversed};
  if (int64_t head = isReversed ? 0 : countNearVectors(unroll)) {
    llvm::SaveAndRestore caching(b.caching, Caching::Keep);
    Sweep first = whole;
    first.end = b.get(head);
    state = first.run(elements, state, body);
    whole.begin = member + head;
  }
  state = beforeTail(whole.run(elements, state, body));
  if (vectors * lanes == end || assumesAlignment())
    return state;
  Sweep tail{end, 1, whole.end * lanes + member, get(end), step};
  return tail.run(elements, state, body);
}

void RowEmitter::sweep(Extent end, unsigned unroll,
                       function_ref<void(ArrayRef<Slot>)> body) {
  // The end of a long row was read last, and is the likeliest to be cached.
  sweep(
      end, unroll, /*isReversed=*/isGpu && unroll > 1, {},
      [&](ArrayRef<Slot> columns, ArrayRef<Reg>) {
        body(columns);
        return Regs();
      },
      [](ArrayRef<Reg>) { return Regs(); });
}

SmallVector<Slot> RowEmitter::inRow(const Slot &row, Extent stride,
                                    ArrayRef<Slot> columns) {
  SmallVector<Slot> slots;
  for (const Slot &column : columns)
    slots.push_back(
        {elements.indices.add(row.position * stride, column.position),
         both(row.isActive, column.isActive)});
  return slots;
}

/// What a thread loads from the inputs that have an element for each row, or
/// for each of its columns. A load that is not used costs nothing.
SmallVector<std::pair<BlockArgument, Index>>
RowEmitter::getPlainLoads(const Slot &row) {
  SmallVector<std::pair<BlockArgument, Index>> loads;
  for (BlockArgument input : elements.fusion.getBody()->getArguments()) {
    if (countOf(input) == rows)
      loads.emplace_back(input, row.position);
    else if (countOf(input) == rows * length)
      for (const Slot &slot : inRow(row, length, held))
        loads.emplace_back(input, slot.position);
  }
  return loads;
}

void RowEmitter::reduceRow(ArrayRef<ReduceOp> ops, const Slot &row) {
  Reductions reductions(elements);
  bool isLogSumExp = false;
  for (ReduceOp op : ops) {
    reductions.append(op.getKind(), op.getInput(), !isGpu && isLongSum(length));
    isLogSumExp |= op.getKind() == Reduction::LogSumExp;
  }
  auto visit = [&](ArrayRef<Slot> columns, ArrayRef<Reg> state) {
    SmallVector<Slot> slots(columns);
    for (Slot &slot : slots)
      slot.position =
          *elements.locate(ops.front(), row.position, slot.position);
    return reductions.add(state, slots);
  };
  // Rescaling costs an exponential, which several vectors can share.
  bool isLong = length.estimate() > 1024;
  unsigned unroll = (isGpu && (lanes == 1 || isLong)) || (isLogSumExp && isLong)
                        ? (team.isInterleaved ? kColumnUnroll : kUnroll)
                        : 1;
  Regs state = sweep(length, unroll, /*isReversed=*/false,
                     reductions.start(isGpu ? rowLanes : lanes), visit,
                     [&](ArrayRef<Reg> vectors) {
                       return isGpu ? Regs(vectors) : reductions.fold(vectors);
                     });
  if (isGpu)
    state = reductions.share(state, team, thread);
  for (auto [op, total] : llvm::zip_equal(ops, reductions.finish(state)))
    elements.pin(op->getResult(0), total);
}

/// Whether a row value, such as a label's logit, comes from an element whose
/// place a result may take.
bool RowEmitter::readsWhatItOverwrites() const {
  DenseSet<Value> read = findAbove(elements.fusion, [&](OpOperand &use) {
    return countOf(use.get()) != rows && countOf(use.get()) != 1 &&
           llvm::any_of(stages, [&](const Stage &stage) {
             return llvm::is_contained(stage.values,
                                       use.getOwner()->getResult(0));
           });
  });
  return llvm::any_of(
      elements.fusion.getBody()->getArguments(), [&](BlockArgument input) {
        return read.contains(input) &&
               llvm::any_of(elementResults, [&](unsigned result) {
                 return mayOverwrite(elements.fusion, result,
                                     input.getArgNumber());
               });
      });
}

Regs RowEmitter::emitRow(const Slot &row, ArrayRef<Reg> columnState) {
  // A thread may take several rows at once.
  elements.unpinAll();
  // Loads for later stages are started before the first barrier.
  if (isGpu && hasReductions() && !team.isInterleaved)
    for (auto &[input, position] : getPlainLoads(row))
      elements.get(input, position);

  for (const Stage &stage : stages) {
    for (Value value : stage.values)
      elements.pin(value, elements.get(value, row.position));
    // Reductions of adjacent elements have one layout, and share a sweep.
    if (team.isInterleaved)
      for (ReduceOp op : stage.reductions)
        reduceRow(op, row);
    else if (!stage.reductions.empty())
      reduceRow(stage.reductions, row);
  }
  storeResults(
      elements, rowResults,
      Slot{row.position, isGpu ? both(row.isActive, equal(member, 0)) : Reg()});

  // No thread may overwrite an element, or start on the next row, while another
  // has yet to read. In between two stages, the second one's barrier will do.
  bool isShared = team.members > kWarp && stages.size() == 2;
  if (isGpu && hasReductions() &&
      (readsWhatItOverwrites() || (isShared && !partialResults.empty())))
    team.meet(thread);
  if (elementResults.empty() && partialResults.empty())
    return {};

  // What is done with must not push the rest of a long row out of the cache.
  llvm::SaveAndRestore caching(b.caching);
  if (isGpu && hasReductions() && length.estimate() > kLongRow)
    b.caching = Caching::Stream;
  Regs next;
  unsigned unroll = isGpu && !assumesAlignment() ? kUnroll : 1;
  sweep(storedLength, unroll, [&](ArrayRef<Slot> columns) {
    SmallVector<Slot> slots = inRow(row, storedLength, columns);
    size_t size = partialResults.size();
    for (auto [i, slot] : llvm::enumerate(slots)) {
      if (isGpu && size > 0)
        next.append(columnReductions.add(columnState.slice(i * size, size),
                                         Slot{slot.position, row.isActive}));
      else if (size > 0)
        addToCpuPart(columns[i], slot);
    }
    storeResults(elements, elementResults, slots);
  });
  return next;
}

//===----------------------------------------------------------------------===//
// All rows
//===----------------------------------------------------------------------===//

/// Sets `batchStart`, and returns the number of the block within its batch.
Reg RowEmitter::enterBatch(Reg block) {
  if (batches == 1)
    return block;
  batchStart = elements.indices.define(quotient(block, b.get(parts)), batches) *
               getBatchRows();
  return remainder(block, b.get(parts));
}

void RowEmitter::addToCpuPart(const Slot &column, const Slot &element) {
  Index position = elements.indices.add(cpuPart, column.position);
  Regs state;
  for (unsigned result : partialResults)
    state.push_back(
        b.load(elements.getOutput(result, position), position.lanes));
  state = columnReductions.add(state, element);
  for (auto [result, total] : llvm::zip_equal(partialResults, state))
    b.store(elements.getOutput(result, position), total);
}

EmittedKernel RowEmitter::emitForCpu() {
  chooseLanes(/*holdsRow=*/false);
  member = b.get(0);
  double work =
      LaneLimits(elements, llvm::to_vector(elements.getResults())).getWork();
  auto perBlock =
      static_cast<int64_t>(kCpuBlock / (hasReductions() ? 1 : work));
  Extent blocks = ceilDiv(rows, max(floorDiv(perBlock, max(length, 1)), 1));
  if (!partialResults.empty()) {
    blocks = batches * parts;
    cpuPart = elements.indices.define(b.getBlock(), blocks) * length;
    sweep(length, 1, [&](ArrayRef<Slot> columns) {
      Index position = elements.indices.add(cpuPart, columns[0].position);
      for (auto [result, neutral] : llvm::zip_equal(
               partialResults, columnReductions.start(position.lanes)))
        b.store(elements.getOutput(result, position), neutral);
    });
  }
  if (rows == 1) {
    emitRow({}, {});
    return elements.finish(blocks, 1);
  }
  Reg all = b.getArgument(getBatchRows());
  Reg shares = b.getArgument(batches == 1 ? blocks : parts);
  Reg share = quotient(all + shares - 1, shares);
  Reg begin = enterBatch(b.getBlock()) * share;
  b.loop(begin, smaller(begin + share, all), b.get(1), [&](Reg row) {
    emitRow({elements.indices.add(
                batchStart, elements.indices.define(row, getBatchRows()))},
            {});
  });
  return elements.finish(blocks, 1);
}

EmittedKernel codegen::emitRows(Elements &elements, Extent rows,
                                Extent length) {
  return RowEmitter(elements, rows, length).emit();
}
