// The scatter schedule. The result already holds the input, and threads visit
// the updates.

#include "Sweep.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

namespace {
struct Update {
  Slot target;
  Reg element;
};
} // namespace

static Update getUpdate(Elements &elements, ScatterOp op, const Slot &slot) {
  auto [position, isInside] =
      *elements.locate(op, op.getUpdates(), slot.position);
  return {{position, both(slot.isActive, isInside)},
          elements.getSpread(op.getUpdates(), slot.position)};
}

static void apply(Elements &elements, ScatterOp op, const Update &update) {
  KernelBuilder &b = elements.b;
  b.when(update.target.isActive, [&] {
    Place place = elements.getOutput(0, update.target.position);
    auto combine = [&](Reg old) {
      return emitCombiner(op.getCombiner(), old, update.element);
    };
    bool isWide = place.elementType.getIntOrFloatBitWidth() >= 32;
    if (op.getCombiner() == Combiner::Assign)
      b.store(place, update.element);
    else if (!elements.machine.isGpu)
      b.store(place, combine(b.load(place)));
    else if (op.getCombiner() == Combiner::Add && isWide)
      b.addAtomically(place, update.element);
    else if (op.getCombiner() == Combiner::Max && isWide &&
             place.elementType.isSignlessInteger())
      b.raiseAtomically(place, update.element);
    else
      b.updateAtomically(place, combine);
  });
}

/// How many adjacent updates go to adjacent, aligned places, and can be added
/// there at once.
static unsigned countGpuLanes(Elements &elements, ScatterOp op) {
  if (!elements.machine.addsVectorsAtomically ||
      op.getCombiner() != Combiner::Add || !elementTypeOf(op).isF32())
    return 1;
  // The trailing axes that the updates share with the input.
  ArrayRef<Extent> shape = shapeOf(op.getUpdates());
  Extent run = 1;
  int64_t axis = shape.size();
  for (auto [inputAxis, size] :
       llvm::reverse(llvm::zip_equal(op.getInputAxes(), shapeOf(op)))) {
    if (--axis < 0 || inputAxis != axis || size != shape[axis] ||
        llvm::is_contained(op.getIndexAxes(), axis))
      break;
    run *= size;
  }
  constexpr unsigned widest = 4;
  unsigned lanes = LaneLimits(elements, op.getUpdates()).getLanes(run);
  return lanes >= widest && plan::divides(widest, run) ? widest : 1;
}

/// Adjacent threads take adjacent updates, so that their atomics coalesce. Each
/// loads several before it applies any.
static EmittedKernel emitForGpu(Elements &elements, ScatterOp op) {
  constexpr unsigned threads = 256, perThread = 2;
  KernelBuilder &b = elements.b;
  unsigned lanes = countGpuLanes(elements, op);
  Extent count = floorDiv(countOf(op.getUpdates()), lanes);
  Reg first = b.getBlock() * (threads * perThread) + b.getThread();
  SmallVector<Update> updates;
  for (unsigned i : llvm::seq(perThread))
    updates.push_back(
        getUpdate(elements, op,
                  getClampedSlot(elements, first + i * threads, count, lanes)));
  for (const Update &update : updates)
    apply(elements, op, update);
  return elements.finish(ceilDiv(count, threads * perThread), threads);
}

/// Updates that differ along an axis of the input never meet, so blocks share
/// out the longest such axis and need no atomics.
static EmittedKernel emitForCpu(Elements &elements, ScatterOp op) {
  KernelBuilder &b = elements.b;
  ArrayRef<Extent> shape = shapeOf(op.getUpdates());
  Extent outer = 1, shared = 1, inner = product(shape);
  for (int64_t axis : op.getInputAxes()) {
    if (axis < 0 || shape[axis].estimate() <= shared.estimate())
      continue;
    outer = product(shape.take_front(axis));
    shared = shape[axis];
    inner = product(shape.drop_front(axis + 1));
  }
  // Blocks should not share a cache line.
  Extent chunk = ceilDiv(64, max(inner, 1));
  Reg begin = b.getBlock() * b.get(chunk);
  Reg end = smaller(begin + b.get(chunk), b.get(shared));
  auto extend = [&](const Index &position, Reg counter, Extent size) {
    return elements.indices.add(position * size,
                                elements.indices.define(counter, size));
  };
  b.loop(b.get(0), b.get(outer), b.get(1), [&](Reg i) {
    Index first = extend({}, i, outer);
    b.loop(begin, end, b.get(1), [&](Reg j) {
      Index second = extend(first, j, shared);
      b.loop(b.get(0), b.get(inner), b.get(1), [&](Reg k) {
        apply(elements, op,
              getUpdate(elements, op, {extend(second, k, inner)}));
      });
    });
  });
  return elements.finish(min(ceilDiv(shared, chunk), product(shape)), 1);
}

EmittedKernel codegen::emitScatter(Elements &elements) {
  auto op = elements.getResults().front().getDefiningOp<ScatterOp>();
  bool isGpu = elements.machine.isGpu;
  if (countOf(op.getUpdates()) == 0)
    return elements.finish(0, isGpu ? kWarp : 1);
  return isGpu ? emitForGpu(elements, op) : emitForCpu(elements, op);
}
