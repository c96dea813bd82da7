// How a GPU's blocks share out rows, and add up their columns.

#include "Row.h"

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
  constexpr unsigned mostBytes = 16384;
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
  // A sum of columns starts where the last writer of its input has ended.
  if (!partialResults.empty() && !hasReductions())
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

/// Enough for eight loads in flight, or four where there are stores too.
int64_t RowEmitter::countBundlesAtOnce() const {
  auto isWhole = [&](Value value) { return countOf(value) == rows * length; };
  plan::FusionOp fusion = elements.fusion;
  int64_t arrays = llvm::count_if(fusion.getInputs(), isWhole);
  // What a view reads is not loaded ahead.
  bool hasView = llvm::any_of(*fusion.getBody(), [&](Operation &op) {
    return isa<SliceOp, PadOp, ConcatOp, GatherOp>(op) &&
           isWhole(op.getResult(0));
  });
  if (hasReductions() || hasView || arrays == 0)
    return 1;
  return std::max<int64_t>((elementResults.empty() ? 8 : 4) / arrays, 1);
}

/// Takes the block through its rows. The sums leave room for few threads, too
/// few to hide the memory's latency, so each row is loaded during the one
/// before.
Regs RowEmitter::sumColumnsOnGpu(Reg first, Reg step) {
  bool loadsAhead = held.size() * lanes <= kMostHeldElements;
  int64_t depth = countBundlesAtOnce();
  auto startLoads = [&](Reg start) {
    Regs loaded;
    for (int64_t i = 0; loadsAhead && i < depth; ++i)
      for (const Slot &row : getRows(getBundle(start + step * i)))
        for (auto &[input, position] : getPlainLoads(row))
          loaded.push_back(
              b.startLoad(elements.getInput(input, position), position.lanes));
    return loaded;
  };
  Regs state = startLoads(first);
  size_t loads = state.size();
  for (size_t slot = 0; slot < held.size(); ++slot)
    state.append(columnReductions.start(lanes));

  auto iterate = [&](Reg start, ArrayRef<Reg> current) {
    Regs next = startLoads(start + step * depth);
    Regs sums(current.drop_front(loads));
    const Reg *loaded = current.begin();
    auto add = [&](const Slot &taken) {
      for (const Slot &row : getRows(taken)) {
        if (loadsAhead)
          for (auto &[input, position] : getPlainLoads(row))
            elements.provide(input, position,
                             b.finishLoad(*loaded++, elementTypeOf(input)));
        sums = emitRow(row, sums);
      }
      return sums;
    };
    for (int64_t i : llvm::seq(depth)) {
      Slot row = getBundle(start + step * i);
      // A branch costs less than a mask, but all threads must reach a barrier.
      sums = hasReductions()
                 ? add(row)
                 : b.updateIf(row.isActive, Regs(sums), [&] {
                     return add({elements.indices.confine(row.position)});
                   });
    }
    next.append(sums);
    return next;
  };
  state = b.loop(first, b.get(floorDiv(getBatchRows(), bundle)), step * depth,
                 state, iterate);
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
    Slot row = getRows(getBundle(block * team.groups)).front();
    emitRow(team.groups == 1 ? Slot{row.position} : row, {});
    return elements.finish(ceilDiv(rows, team.groups * rowLanes) * tiles,
                           team.getThreads());
  }

  Regs state = sumColumnsOnGpu(enterBatch(block) * team.groups,
                               b.get(parts * team.groups));
  storeGpuPart(state, elements.indices.define(block, batches * parts) * length,
               (first - member) * lanes);
  return elements.finish(batches * parts * tiles, team.getThreads());
}
