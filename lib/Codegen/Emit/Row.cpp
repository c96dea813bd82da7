// The row and column schedules. A group of threads takes a row through stages:
// each sweeps the row for some reductions, and the last stores its elements and
// adds them to the sums of their columns. A short row stays in registers from
// stage to stage; a long one is read again.

#include "Sweep.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

/// Vectors in each iteration over a long row.
static constexpr unsigned kUnroll = 4;
/// Of a row that stays in registers, unless that would take too many threads.
static constexpr unsigned kHeldElements = 8, kMostHeldElements = 12;

namespace {
class RowEmitter {
public:
  RowEmitter(Elements &elements, Extent rows, Extent length);
  EmittedKernel emit() { return isGpu ? emitForGpu() : emitForCpu(); }

private:
  struct Stage {
    /// Row values that need no more than the stages before.
    SmallVector<Value> values;
    SmallVector<ReduceOp> reductions;
  };

  void findStages();
  void chooseLanes(bool holdsRow);
  unsigned chooseTeam(bool holdsRow);
  bool hasReductions() const { return stages.size() > 1; }
  Extent getBatchRows() const { return floorDiv(rows, batches); }
  Reg enterBatch(Reg block);

  EmittedKernel emitForCpu();
  EmittedKernel emitForGpu();
  Regs emitRow(const Slot &row, ArrayRef<Reg> columnState);
  void reduceRow(ArrayRef<ReduceOp> ops, const Slot &row);
  SmallVector<std::pair<BlockArgument, Index>> getPlainLoads(const Slot &row);
  Slot getGpuRow(Reg first);
  Regs sumColumnsOnGpu(Reg first, Reg step);
  void addToCpuPart(const Slot &column, const Slot &element);
  void storeGpuPart(Regs state, const Index &part);

  Regs sweep(Extent end, unsigned unroll, bool isReversed, Regs state,
             Sweep::Body body, function_ref<Regs(ArrayRef<Reg>)> beforeTail);
  void sweep(Extent end, unsigned unroll,
             function_ref<void(ArrayRef<Slot>)> body);
  SmallVector<Slot> inRow(const Slot &row, Extent stride,
                          ArrayRef<Slot> columns);

  Elements &elements;
  KernelBuilder &b;
  bool isGpu;
  Extent rows, length;
  /// Of the rows that are stored, which may be padded.
  Extent storedLength;
  /// The columns before any padding.
  Extent unpadded;

  SmallVector<Stage> stages;
  SmallVector<unsigned> rowResults, elementResults, partialResults;
  Reductions columnReductions;
  /// Each part has rows of one of the `batches`, and each of those has `parts`.
  Extent batches = 1, parts = 1;
  /// The first row of the block's batch.
  Index batchStart;

  unsigned lanes = 1;
  Team team;
  Reg thread, member;
  /// The columns that this thread holds in every row, if it does not sweep.
  SmallVector<Slot> held;
  /// On a CPU, the start of the block's part in each partial result.
  Index cpuPart;
};
} // namespace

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

//===----------------------------------------------------------------------===//
// Layout
//===----------------------------------------------------------------------===//

void RowEmitter::chooseLanes(bool holdsRow) {
  SmallVector<Value> roots(columnReductions.getInputs());
  for (unsigned result : elementResults)
    roots.push_back(elements.getResults()[result]);
  for (const Stage &stage : stages)
    for (ReduceOp op : stage.reductions)
      roots.push_back(op.getInput());
  lanes = team.isInterleaved ? 1 : LaneLimits(elements, roots).getLanes(length);
  if (!isGpu)
    return;

  // A GPU's vectors must be aligned, so every long array's rows must be.
  SmallVector<Extent> strides;
  if (holdsRow)
    strides.push_back(length);
  for (ValueRange arrays : {ValueRange(elements.fusion.getInputs()),
                            ValueRange(elements.fusion.getResults())})
    for (Value array : arrays)
      if (std::optional<Extent> stride = exactDiv(countOf(array), rows);
          stride && rows != 1 && isProvablyAtMost(length, *stride))
        strides.push_back(*stride);
  for (Extent stride : strides)
    while (!plan::divides(lanes, stride))
      lanes /= 2;
}

static unsigned roundUpToTeam(int64_t threads) {
  return threads <= kWarp ? llvm::PowerOf2Ceil(threads)
                          : llvm::alignTo(threads, kWarp);
}

/// The members for a row that is read again in each stage.
static unsigned countSweepers(Extent length, unsigned lanes, bool isOnlyRow) {
  double size = length.estimate();
  if (isOnlyRow || size <= 8192)
    return size > 16384 ? 1024 : size > 1024 || isOnlyRow ? 256 : kWarp;
  // Two blocks fit in a processor and hide each other's pauses, but the longest
  // rows need all of its cache.
  int64_t most = size > 65536 ? 1024 : 512;
  if (!length.isConstant())
    return most;
  // Few threads should be idle in the last iteration.
  int64_t slots = llvm::divideCeil(length.getOffset(), lanes * kUnroll);
  return roundUpToTeam(llvm::divideCeil(slots, llvm::divideCeil(slots, most)));
}

/// Returns how many vectors of a row each member holds.
unsigned RowEmitter::chooseTeam(bool holdsRow) {
  Extent vectors = floorDiv(length, lanes);
  if (team.isInterleaved) {
    // Very many short columns are read in whole cache lines.
    bool isWide = rows.estimate() >= 512 && length.estimate() <= 256;
    team.members = isWide ? 8 : kWarp;
    team.groups = 256 / team.members;
    return 0;
  }
  if (!holdsRow) {
    team.members = countSweepers(length, lanes, rows == 1);
    team.groups = team.members == kWarp ? 4 : 1;
    return 0;
  }
  if (!hasReductions()) {
    // Columns do not meet, so a block takes a tile of them.
    team.members = roundUpToTeam(
        std::min<int64_t>(vectors.getConstant().value_or(kWarp), kWarp));
    // Narrower tiles are as good, and may leave no thread idle.
    for (unsigned narrow : {kWarp / 4, kWarp / 2, kWarp})
      if (plan::divides(narrow, vectors))
        team.members = narrow;
    // Where there are few blocks, each needs more loads in flight.
    constexpr double fewBlocks = 300;
    bool isFew =
        batches == 1 && !partialResults.empty() &&
        (parts * ceilDiv(vectors, team.members)).estimate() < fewBlocks;
    team.groups = (isFew ? 512 : 256) / team.members;
    return 1;
  }
  constexpr int64_t mostMembers = 512;
  int64_t count = vectors.getOffset();
  int64_t slots = std::clamp<int64_t>(count / kWarp, 1, kHeldElements / lanes);
  slots = std::max<int64_t>(slots, llvm::divideCeil(count, mostMembers));
  team.members = roundUpToTeam(llvm::divideCeil(count, slots));
  // Rather than leave a quarter of the threads idle, each takes three or five
  // vectors, which may have to be narrower.
  int64_t odd = count == 0 ? 0 : count >> llvm::countr_zero<uint64_t>(count);
  if (4 * count <= 3 * slots * team.members && (odd == 3 || odd == 5)) {
    for (; odd * lanes > kMostHeldElements; lanes /= 2)
      count *= 2;
    slots = odd;
    team.members = count / odd;
  }
  // There are few blocks where each leaves a part, so they are larger.
  unsigned threads = partialResults.empty() ? 128 : 384;
  team.groups = std::max(threads / team.members, 1U);
  return slots;
}

//===----------------------------------------------------------------------===//
// One row
//===----------------------------------------------------------------------===//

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
  state = beforeTail(whole.run(elements, state, body));
  if (vectors * lanes == end)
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
                        ? kUnroll
                        : 1;
  Regs state = sweep(
      length, unroll, /*isReversed=*/false, reductions.start(isGpu ? 1 : lanes),
      visit, [&](ArrayRef<Reg> vectors) { return reductions.fold(vectors); });
  if (isGpu)
    state = reductions.share(state, team, thread);
  for (auto [op, total] : llvm::zip_equal(ops, reductions.finish(state)))
    elements.pin(op->getResult(0), total);
}

Regs RowEmitter::emitRow(const Slot &row, ArrayRef<Reg> columnState) {
  // A thread may take several rows at once.
  elements.unpinAll();
  // Loads for later stages are started before the first barrier.
  if (!held.empty())
    for (auto &[input, position] : getPlainLoads(row))
      elements.get(input, position);

  bool readsAhead = false;
  for (const Stage &stage : stages) {
    for (Value value : stage.values) {
      elements.pin(value, elements.get(value, row.position));
      readsAhead |= llvm::any_of(
          value.getDefiningOp()->getOperands(), [&](Value operand) {
            return countOf(operand) != rows && countOf(operand) != 1;
          });
    }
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
      ((readsAhead && !elementResults.empty()) ||
       (isShared && !partialResults.empty())))
    b.barrier();
  if (elementResults.empty() && partialResults.empty())
    return {};

  Regs next;
  sweep(storedLength, isGpu ? kUnroll : 1, [&](ArrayRef<Slot> columns) {
    SmallVector<Slot> slots = inRow(row, storedLength, columns);
    size_t size = partialResults.size();
    for (auto [i, slot] : llvm::enumerate(slots)) {
      if (isGpu && size > 0)
        next.append(
            columnReductions.add(columnState.slice(i * size, size), slot));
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

/// The groups' sums meet in shared memory, and the first group stores them.
void RowEmitter::storeGpuPart(Regs state, const Index &part) {
  size_t size = partialResults.size();
  DenseMap<Type, Value> buffers;
  for (auto [i, total] : llvm::enumerate(state)) {
    unsigned result = partialResults[i % size];
    Place place{{}, total.getType(), {}, lanes};
    if (team.groups > 1) {
      Value &buffer = buffers[place.elementType];
      if (buffer)
        b.barrier();
      else
        buffer = b.allocateShared(place.elementType, team.getThreads() * lanes);
      place.buffer = buffer;
      place.position = thread * lanes;
      b.store(place, total);
      b.barrier();
    }
    const Slot &column = held[i / size];
    b.when(both(column.isActive, thread < team.members), [&] {
      auto op =
          elements.getResults()[result].getDefiningOp<plan::PartialReduceOp>();
      Reducer reducer(b, op.getKind(), place.elementType);
      auto addGroup = [&](Reg group, ArrayRef<Reg> sum) {
        place.position = (group * team.members + thread) * lanes;
        return reducer.merge(sum, b.load(place, lanes));
      };
      Reg sum = team.groups == 1 ? total
                                 : b.loop(b.get(1), b.get(team.groups),
                                          b.get(1), total, addGroup)[0];
      b.store(elements.getOutput(result,
                                 elements.indices.add(part, column.position)),
              sum);
    });
  }
}

/// This thread's row, of those that its block has from `first` on.
Slot RowEmitter::getGpuRow(Reg first) {
  Slot row = getClampedSlot(elements, first + team.getGroup(thread),
                            getBatchRows(), 1);
  // A sum of columns starts where the last writer of its input has ended.
  if (!partialResults.empty() && !hasReductions())
    row.position = elements.indices.define(
        b.get(getBatchRows() - 1) - elements.indices.emit(row.position),
        getBatchRows());
  row.position = elements.indices.add(batchStart, row.position);
  return row;
}

/// Takes the block through its rows. The sums leave room for few threads, too
/// few to hide the memory's latency, so each row is loaded during the one
/// before.
Regs RowEmitter::sumColumnsOnGpu(Reg first, Reg step) {
  bool loadsAhead = held.size() * lanes <= kMostHeldElements;
  // A kernel that only sums takes several rows at once, for four loads in all.
  auto isWhole = [&](Value input) { return countOf(input) == rows * length; };
  int64_t arrays = llvm::count_if(elements.fusion.getInputs(), isWhole);
  int64_t depth = !hasReductions() && elementResults.empty() && arrays > 0
                      ? std::max<int64_t>(kUnroll / arrays, 1)
                      : 1;
  auto startLoads = [&](Reg start) {
    Regs loaded;
    for (int64_t i = 0; loadsAhead && i < depth; ++i)
      for (auto &[input, position] : getPlainLoads(getGpuRow(start + step * i)))
        loaded.push_back(
            b.startLoad(elements.getInput(input, position), position.lanes));
    return loaded;
  };
  Regs state = startLoads(first);
  size_t loads = state.size();
  for (size_t slot = 0; slot < held.size(); ++slot)
    state.append(columnReductions.start(lanes));

  auto iterate = [&](Reg start, ArrayRef<Reg> current) {
    SmallVector<Slot> taken;
    for (int64_t i : llvm::seq(depth)) {
      taken.push_back(getGpuRow(start + step * i));
      for (auto [load, stored] :
           llvm::zip(getPlainLoads(taken.back()),
                     current.slice(i * loads / depth, loads / depth)))
        elements.provide(load.first, load.second,
                         b.finishLoad(stored, elementTypeOf(load.first)));
    }
    Regs next = startLoads(start + step * depth);
    Regs sums(current.drop_front(loads));
    for (const Slot &row : taken)
      sums = emitRow(row, sums);
    next.append(sums);
    return next;
  };
  state = b.loop(first, b.get(getBatchRows()), step * depth, state, iterate);
  return Regs(llvm::drop_begin(state, loads));
}

EmittedKernel RowEmitter::emitForGpu() {
  bool holdsRow = !partialResults.empty() ||
                  (plan::fitsInRegisters(length) && storedLength == length &&
                   rows != 1 && !team.isInterleaved);
  chooseLanes(holdsRow);
  unsigned slots = chooseTeam(holdsRow);
  thread = b.getThread();
  member = team.getMember(thread);
  Reg block = b.getBlock(), first = member;

  Extent vectors = floorDiv(length, lanes), tiles = 1;
  if (holdsRow && !hasReductions())
    tiles = ceilDiv(vectors, team.members);
  if (tiles != 1) {
    first = remainder(block, b.get(tiles)) * team.members + member;
    block = quotient(block, b.get(tiles));
  }
  for (unsigned slot : llvm::seq(slots)) {
    held.push_back(
        getClampedSlot(elements, first + slot * team.members, vectors, lanes));
    if (isProvablyAtMost(tiles * (slot + 1) * team.members, vectors))
      held.back().isActive = {};
  }

  if (partialResults.empty()) {
    Slot row = getGpuRow(block * team.groups);
    emitRow(team.groups == 1 ? Slot{row.position} : row, {});
    return elements.finish(ceilDiv(rows, team.groups) * tiles,
                           team.getThreads());
  }

  Regs state = sumColumnsOnGpu(enterBatch(block) * team.groups,
                               b.get(parts * team.groups));
  storeGpuPart(state, elements.indices.define(block, batches * parts) * length);
  return elements.finish(batches * parts * tiles, team.getThreads());
}

EmittedKernel codegen::emitRows(Elements &elements, Extent rows,
                                Extent length) {
  return RowEmitter(elements, rows, length).emit();
}
