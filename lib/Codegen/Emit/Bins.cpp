// The bins schedule, for a scatter along the last axis on a GPU. A block adds
// up its own rows in shared memory, in float32, and writes each of them once.

#include "Sweep.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

/// A block has a warp for each of its rows.
static constexpr unsigned kRows = 8;
static constexpr unsigned kMostLanes = 4;
/// Between two rows' bins, so that they start in different banks.
static constexpr int64_t kPadding = kMostLanes;

namespace {
class BinEmitter {
public:
  explicit BinEmitter(Elements &elements);
  EmittedKernel emit();

private:
  /// One of the 32 threads that share a row.
  struct Worker {
    Slot row;
    Reg member;
    /// Where the row's bins start in shared memory.
    Reg start;
  };

  Worker getWorker(unsigned neighbours);
  void sweepBins(function_ref<void(const Index &, const Place &)> body);
  void addUpdates();

  Elements &elements;
  KernelBuilder &b;
  ScatterOp op;
  Extent rows;
  int64_t bins;
  /// From one row's bins to the next.
  int64_t stride;
  Value shared;
};
} // namespace

BinEmitter::BinEmitter(Elements &elements)
    : elements(elements), b(elements.b),
      op(cast<ScatterOp>(elements.getResults().front().getDefiningOp())),
      rows(product(shapeOf(op).drop_back())),
      bins(shapeOf(op).back().getOffset()),
      stride(int64_t(llvm::alignTo(bins, kWarp)) + kPadding),
      shared(b.allocateShared(b.getF32Type(), kRows * stride)) {
  assert(plan::addsIntoBins(op) && "the rows must fit in shared memory");
}

/// Each run of so many `neighbours` among the threads has one row.
BinEmitter::Worker BinEmitter::getWorker(unsigned neighbours) {
  Reg thread = b.getThread(), run = quotient(thread, b.get(neighbours));
  Reg own = run & (kRows - 1);
  return {getClampedSlot(elements, b.getBlock() * kRows + own, rows, 1),
          quotient(run, b.get(kRows)) * neighbours +
              (thread & (neighbours - 1)),
          own * stride};
}

/// Gives the position in the result of each vector of bins, and its place.
void BinEmitter::sweepBins(
    function_ref<void(const Index &, const Place &)> body) {
  unsigned lanes =
      std::min(LaneLimits(elements, op.getInput()).getLanes(bins), kMostLanes);
  while (bins % lanes != 0)
    lanes /= 2;
  Worker worker = getWorker(kWarp);
  auto visit = [&](ArrayRef<Slot> slots, ArrayRef<Reg>) {
    const Index &bin = slots.front().position;
    body(elements.indices.add(worker.row.position * bins, bin),
         {shared, b.getF32Type(), worker.start + elements.indices.emit(bin),
          lanes});
    return Regs();
  };
  int64_t vectors = bins / lanes;
  b.when(worker.row.isActive, [&] {
    Sweep{vectors, lanes, worker.member, b.get(vectors), b.get(kWarp)}.run(
        elements, {}, visit);
  });
}

void BinEmitter::addUpdates() {
  Value updates = op.getUpdates();
  Extent length = product(shapeOf(updates).drop_front(rankOf(op) - 1));
  // A warp takes a patch of transposed updates, which has few cache lines.
  constexpr unsigned patchWidth = kWarp / kRows, unroll = 4;
  Worker worker = getWorker(
      readsColumns(elements.fusion, countOf(updates)) ? patchWidth : kWarp);
  Reg offset = worker.start - elements.indices.emit(worker.row.position * bins);

  auto add = [&](ArrayRef<Slot> slots, ArrayRef<Reg>) {
    auto positions = llvm::map_to_vector(slots, [&](const Slot &slot) {
      return elements.indices.add(worker.row.position * length, slot.position);
    });
    // All loads start before the first update.
    auto terms = llvm::map_to_vector(positions, [&](const Index &position) {
      return b.convert(elements.get(updates, position), b.getF32Type());
    });
    auto targets = llvm::map_to_vector(positions, [&](const Index &position) {
      return *elements.locate(op, updates, position);
    });
    for (auto [slot, term, target] : llvm::zip_equal(slots, terms, targets))
      b.when(both(slot.isActive, target.isInside), [&] {
        Reg bin = offset + elements.indices.emit(target.position);
        b.addAtomically({shared, b.getF32Type(), bin}, term);
      });
    return Regs();
  };
  b.when(worker.row.isActive, [&] {
    Sweep{length, 1, worker.member, b.get(length), b.get(kWarp), unroll}.run(
        elements, {}, add);
  });
}

EmittedKernel BinEmitter::emit() {
  sweepBins([&](const Index &position, const Place &place) {
    b.store(place, b.convert(elements.getSpread(op.getInput(), position),
                             b.getF32Type()));
  });
  b.barrier();
  addUpdates();
  b.barrier();
  sweepBins([&](const Index &position, const Place &place) {
    elements.store(0, position, b.load(place, position.lanes));
  });
  return elements.finish(ceilDiv(rows, kRows), kRows * kWarp);
}

EmittedKernel codegen::emitBins(Elements &elements) {
  return BinEmitter(elements).emit();
}
