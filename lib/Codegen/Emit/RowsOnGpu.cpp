// How a GPU's blocks share out rows, and add up their columns.

#include "Row.h"

#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

/// The groups' sums meet in shared memory, where a thread adds up each column.
/// `start` is the block's first column.
void RowEmitter::storeGpuPart(ArrayRef<Reg> state, const Index &part,
                              Reg start) {
  size_t size = partialResults.size();
  if (team.groups == 1) {
    for (auto [i, total] : llvm::enumerate(state))
      b.when(held[i / size].isActive, [&] {
        Index at = elements.indices.add(part, held[i / size].position);
        b.store(elements.getOutput(partialResults[i % size], at), total);
      });
    return;
  }

  auto getBytes = [](Reg sum) {
    return llvm::divideCeil(sum.getType().getIntOrFloatBitWidth(), 8U);
  };
  // The sums go through in rounds, each in a cell that the widest fills.
  constexpr unsigned mostBytes = 32768;
  unsigned threads = team.getThreads(), width = team.members * lanes;
  unsigned cell = threads * lanes *
                  *llvm::max_element(llvm::map_to_vector(state, getBytes));
  unsigned together = std::clamp<unsigned>(mostBytes / cell, 1, state.size());
  Value buffer = b.allocateShared(b.getIntegerType(8), together * cell);
  auto getPlace = [&](size_t i, Reg position) {
    return Place{buffer, state[i].getType(),
                 position + i % together * cell / getBytes(state[i])};
  };
  auto addUp = [&](size_t i, Reg offset) {
    unsigned result = partialResults[i % size];
    auto op =
        elements.getResults()[result].getDefiningOp<plan::PartialReduceOp>();
    Reducer reducer(b, op.getKind(), state[i].getType());
    auto addGroup = [&](Reg group, ArrayRef<Reg> sum) {
      return reducer.merge(sum, b.load(getPlace(i, group * width + offset)));
    };
    Reg column = start + i / size * width + offset;
    b.when(column < b.get(length), [&] {
      Reg sum = b.loop(b.get(1), b.get(team.groups), b.get(1),
                       b.load(getPlace(i, offset)), addGroup)[0];
      Index at =
          elements.indices.add(part, elements.indices.define(column, length));
      b.store(elements.getOutput(result, at), sum);
    });
  };

  for (size_t first = 0; first < state.size(); first += together) {
    auto round = llvm::seq(first, std::min(first + together, state.size()));
    if (first > 0)
      b.barrier();
    for (size_t i : round) {
      Place place = getPlace(i, thread * lanes);
      place.alignment = lanes;
      b.store(place, state[i]);
    }
    b.barrier();
    // Each sum starts at the thread where the one before has ended.
    for (size_t i : round) {
      unsigned shift = threads - (i - first) * width % threads;
      b.loop(remainder(thread + shift, b.get(threads)), b.get(width),
             b.get(threads), [&](Reg offset) { addUp(i, offset); });
    }
  }
}

/// This thread's bundle, of those that its block has from `first` on.
Slot RowEmitter::getBundle(Reg first) {
  Extent count = floorDiv(getBatchRows(), bundle * rowLanes);
  Slot row =
      getClampedSlot(elements, first + team.getGroup(thread), count, rowLanes);
  if (elements.caches.isBackwards)
    row.position = elements.indices.define(
        b.get(count - 1) - elements.indices.emit(row.position), count);
  return row;
}

/// The rows of the bundle `taken`, among those of all batches.
SmallVector<Slot> RowEmitter::getRows(const Slot &taken) {
  Index first = elements.indices.add(batchStart, taken.position * bundle);
  return llvm::map_to_vector(llvm::seq(bundle), [&](unsigned i) {
    return Slot{elements.indices.add(first, {i}), taken.isActive};
  });
}

/// The inputs with a row for each of several samples, which a kernel that only
/// sums over all samples has to load anew with each row.
SmallVector<BlockArgument> RowEmitter::findSampleTerms() const {
  if (batches != 1 || hasReductions() || !elementResults.empty())
    return {};
  return llvm::filter_to_vector(
      elements.fusion.getBody()->getArguments(), [&](BlockArgument input) {
        return !isLarge(input) && countOf(input) != length &&
               plan::divides(length, countOf(input));
      });
}

/// Whether the kernel only sums the columns of one array, whose rows are very
/// long.
bool RowEmitter::sumsLongRows() const {
  Block &body = *elements.fusion.getBody();
  return takesTiles && !plan::fitsInRegisters(length) &&
         elementResults.empty() &&
         llvm::count_if(body.getArguments(), isLarge) == 1 &&
         !readsThrough<ConcatOp>() && body.getOps<PadOp>().empty();
}

/// How many bundles a thread takes in one iteration, so that enough loads are
/// in flight. Each costs registers, and so leaves room for fewer blocks.
int64_t RowEmitter::countBundlesAtOnce() const {
  Block &body = *elements.fusion.getBody();
  int64_t arrays = llvm::count_if(body.getArguments(), isLarge);
  if (arrays == 0 || !body.getOps<PadOp>().empty())
    return 1;
  if (!takesTiles) {
    // Here a block has a processor to itself, and uses most of its registers.
    constexpr int64_t fewBytes = 24 << 10;
    int64_t bytes = countLargeBytes() * lanes * held.size() * team.getThreads();
    bool hasViews = readsThrough<GatherOp>() || readsThrough<SliceOp>() ||
                    readsThrough<ConcatOp>(std::not_fn(isRoll));
    bool hasRoom = body.getOps<RandomMaskOp>().empty() &&
                   partialResults.size() <= (hasViews ? 1 : 3);
    return bytes <= fewBytes && hasRoom ? 2 : 1;
  }
  // Very long rows have many short blocks.
  bool isLong = !plan::fitsInRegisters(length),
       onlySums = elementResults.empty();
  if (sumsLongRows())
    return 4;
  if (!body.getOps<GatherOp>().empty())
    return 1;
  // A thread reads only one piece, and any whole array beside it.
  if (readsThrough<ConcatOp>()) {
    bool readsWhole = llvm::any_of(body.getArguments(), [&](Value input) {
      return countOf(input) == rows * length;
    });
    return onlySums && !isLong && !readsWhole ? 4 : 2;
  }
  int64_t loads = !onlySums ? 4 : (isLong ? 2 : 6);
  int64_t most = readsThrough<SliceOp>() ? 2 : 4;
  return std::clamp<int64_t>(loads / (arrays + std::ssize(findSampleTerms())),
                             1, most);
}

/// Starts the loads for a bundle's sums, which a sum before them would hold up.
void RowEmitter::loadTerms(const Slot &taken) {
  for (const Slot &row : getRows(taken))
    for (const Slot &slot : inRow(row, length, held))
      for (Value term : columnReductions.getInputs())
        elements.get(term, slot.position);
}

/// Takes a group through its bundles, and returns the sums of their columns.
/// These leave room for few threads, too few to hide the memory's latency, so
/// each row is loaded during the one before.
Regs RowEmitter::sumColumnsOnGpu(Reg first, Reg step) {
  int64_t depth = countBundlesAtOnce();
  DenseSet<Value> gathered = findAbove(elements.fusion, [](OpOperand &use) {
    return isa<GatherOp>(use.getOwner());
  });
  SmallVector<unsigned> slow;
  for (BlockArgument input : elements.fusion.getBody()->getArguments())
    if (countOf(input) == rows || isLarge(input) || gathered.contains(input))
      slow.push_back(input.getArgNumber());
  for (BlockArgument input : findSampleTerms())
    slow.push_back(input.getArgNumber());
  // To only add up what they gather, or very long rows, threads are many and
  // take few rows each.
  bool takesFew = !hasReductions() && (!gathered.empty() || sumsLongRows());
  bool loadsAhead = std::ssize(held) * lanes <= countMostHeld() && !takesFew;
  Regs state;
  for (size_t slot = 0; slot < held.size(); ++slot)
    state.append(columnReductions.start(lanes));

  auto iterate = [&](Reg start, ArrayRef<Reg> current) {
    if (loadsAhead)
      b.loadAhead(elements.fusion.getNumOperands(), slow);
    Regs sums(current);
    auto add = [&](const Slot &taken) {
      for (const Slot &row : getRows(taken))
        sums = emitRow(row, sums);
      return sums;
    };
    if (takesFew && depth > 1) {
      auto taken = llvm::map_to_vector(llvm::seq(depth), [&](int64_t i) {
        return getBundle(start + step * i);
      });
      llvm::for_each(taken, [&](const Slot &row) { loadTerms(row); });
      llvm::for_each(taken, add);
      return sums;
    }
    for (int64_t i : llvm::seq(depth)) {
      Slot row = getBundle(start + step * i);
      // A branch costs less than a mask, but all threads must reach a barrier.
      sums = hasReductions()
                 ? add(row)
                 : b.updateIf(row.isActive, Regs(sums), [&] {
                     return add({elements.indices.confine(row.position)});
                   });
    }
    return sums;
  };
  Reg end = b.get(floorDiv(getBatchRows(), bundle)), stride = step * depth;
  auto run = [&] { return b.loop(first, end, stride, state, iterate); };
  std::optional<unsigned> kept = elements.caches.keptIfAllFit;
  if (!kept)
    return run();

  // What is cached comes last in the second version, so that no row before it
  // pushes it out.
  Reg fits = b.get(rows * length * countLargeBytes()) < kCacheBytes;
  state = b.updateIf(fits, Regs(state), run);
  llvm::SaveAndRestore hint(elements.caches.inputs[*kept], Caching::Stream);
  llvm::SaveAndRestore direction(elements.caches.isBackwards,
                                 !elements.caches.isBackwards);
  return b.updateIf(fits ^ 1, Regs(state), run);
}

/// A length that is not fixed, as a sequence's, is nearly always a round one.
/// So such a row has a second version, with whole vectors.
void RowEmitter::emitRowOfAnyLength(const Slot &row) {
  auto emit = [&] {
    emitRow({elements.indices.confine(row.position), row.isActive}, {});
  };
  if (alignedLanes <= lanes) {
    emitRow(row, {});
    return;
  }
  // A shorter row leaves most threads without a vector.
  Reg size = b.get(length);
  Reg isRound = equal(size & (alignedLanes - 1), 0) & (size.like(64) < size);
  b.when(isRound ^ 1, emit);
  // In a loop over the lanes of a shifted row, each load waits for the last.
  constexpr size_t fewOps = 32;
  if (elements.fusion.getBody()->getOperations().size() <= fewOps)
    elements.unrollLanes();
  llvm::SaveAndRestore width(lanes, alignedLanes);
  llvm::SaveAndRestore assumption(elements.indices.assumed, {length, lanes});
  b.when(isRound, emit);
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
  if (takesTiles)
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
    Slot row = getRows(getBundle(block * team.groups)).front();
    emitRowOfAnyLength(team.groups == 1 ? Slot{row.position} : row);
    return elements.finish(ceilDiv(rows, team.groups * rowLanes) * tiles,
                           team.getThreads());
  }

  Regs state = sumColumnsOnGpu(enterBatch(block) * team.groups,
                               b.get(parts * team.groups));
  storeGpuPart(state, elements.indices.define(block, batches * parts) * length,
               (first - member) * lanes);
  EmittedKernel kernel =
      elements.finish(batches * parts * tiles, team.getThreads());
  // There are as many parts as let all blocks run at once.
  if (takesTiles && plan::fitsInRegisters(length))
    kernel.body.residents = plan::kResidentThreads / team.getThreads();
  return kernel;
}
