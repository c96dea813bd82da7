// The loop schedule: every result has the same count of elements, and threads
// take them as one flat range. The count is always an argument, so that arrays
// of any shape share a kernel.

#include "Sweep.h"

#include "headwater/Dialect/Plan/Steps.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

/// Of a GPU's thread.
static constexpr unsigned kMostVectors = 4;

/// Each thread takes several vectors once there are blocks enough to fill a
/// GPU. The members of a group fill it together, and do best with two: one does
/// not pay for finding the member, and more spread the accesses too far.
static Extent countVectorsPerThread(Extent vectors, bool isGrouped) {
  int64_t enough = isGrouped ? plan::kProcessors / 4 : 8 * plan::kProcessors;
  int64_t most = isGrouped ? 2 : kMostVectors;
  return max(min(ceilDiv(vectors, kLoopThreads * enough), most), 1);
}

namespace {
/// An order in which to visit positions, as the arguments of a `remap`.
struct Tiling {
  Shape shape, strides;
};
} // namespace

/// Where a transpose gives [..., y, x] from [..., x, y], the order
/// [..., x / tile, y, tile] lets a warp read and write whole sectors.
static std::optional<Tiling> findTiling(plan::FusionOp fusion, Extent count) {
  constexpr int64_t tile = 32;
  for (TransposeOp op : fusion.getBody()->getOps<TransposeOp>()) {
    ArrayRef<int64_t> order = op.getPermutation();
    size_t first =
        llvm::find_if(order,
                      [&](int64_t axis) { return axis > order.back(); }) -
        order.begin();
    ArrayRef<Extent> shape = shapeOf(op);
    if (first == order.size() || countOf(op) != count ||
        !plan::divides(tile, shape.back()))
      continue;
    Extent x = shape.back(), y = product(shape.drop_front(first).drop_back());
    return Tiling{
        {product(shape.take_front(first)), floorDiv(x, tile), y, tile},
        {y * x, tile, x, 1}};
  }
  return std::nullopt;
}

/// A CPU does best with an inner loop in which no access divides.
static std::optional<Extent> findInnerLoop(const LaneLimits &limits,
                                           Extent count) {
  constexpr double shortest = 8, longest = 4 * kCpuBlock;
  std::optional<Extent> inner;
  for (Extent run : limits.getRuns())
    if (run != count && run.estimate() >= shortest &&
        plan::divides(run, count) &&
        (!inner || run.estimate() < inner->estimate()))
      inner = run;
  if (inner && inner->estimate() > longest && limits.getLanes(count) > 1)
    return std::nullopt;
  return inner;
}

/// A GPU does so where that loop's length is not fixed, as in a bias for each
/// query and key. Dividing by it is slow, and it allows no vectors. But a row
/// takes only one warp, so there must be very many.
static std::optional<Extent> findRowsOfAnyLength(plan::FusionOp fusion,
                                                 const LaneLimits &limits,
                                                 Extent count) {
  constexpr double manyRows = 1 << 15;
  std::optional<Extent> inner = findInnerLoop(limits, count);
  if (!inner || inner->isConstant() || limits.getLanes(count) > 1 ||
      count.estimate() < manyRows * inner->estimate() ||
      plan::isGrouped(fusion) ||
      !fusion.getBody()->getOps<plan::PlaceOp>().empty())
    return std::nullopt;
  return inner;
}

/// The length of the last axis, if a few ops pad that to a short power of two,
/// as they do an image's channels.
static std::optional<unsigned> getShortPaddedRow(plan::FusionOp fusion) {
  constexpr size_t fewOps = 16;
  constexpr int64_t shortRow = 16;
  Block &body = *fusion.getBody();
  auto pad = body.getTerminator()->getOperand(0).getDefiningOp<PadOp>();
  if (!pad || fusion.getNumResults() > 1 || rankOf(pad) == 0 ||
      pad.keepsAxis(rankOf(pad) - 1) || body.getOperations().size() > fewOps)
    return std::nullopt;
  int64_t length = shapeOf(pad).back().getConstant().value_or(0);
  if (length > shortRow || !llvm::isPowerOf2_64(length))
    return std::nullopt;
  return length;
}

/// Whether the float32 inputs that are read in order outweigh one that is
/// transposed, as in the update of a convolution's kernel.
static bool isMostlyInOrder(plan::FusionOp fusion, Extent count) {
  Block &body = *fusion.getBody();
  auto isInOrder = [&](Value input) {
    return countOf(input) == count && elementTypeOf(input).isF32() &&
           llvm::all_of(input.getUsers(), [](Operation *user) {
             return user->hasTrait<Pointwise>();
           });
  };
  return llvm::count_if(body.getArguments(), isInOrder) >= 2 &&
         llvm::range_size(body.getOps<TransposeOp>()) == 1 &&
         llvm::none_of(body, [](Operation &op) {
           return isa<PadOp, ConcatOp, GatherOp, ReduceOp, MatMulOp>(op);
         });
}

/// Whether each vector of a long range takes one load from one large array.
/// That is too little for a thread to have in flight.
static bool loadsLittle(plan::FusionOp fusion, Extent count) {
  constexpr double manyElements = 1 << 22;
  Block &body = *fusion.getBody();
  return count.estimate() >= manyElements && !plan::isGrouped(fusion) &&
         llvm::count_if(body.getArguments(), isLarge) == 1 &&
         llvm::none_of(body,
                       llvm::IsaPred<TransposeOp, PadOp, SliceOp, ConcatOp,
                                     GatherOp, ReduceOp, MatMulOp>);
}

static unsigned chooseGpuLanes(Elements &elements, const LaneLimits &limits,
                               ArrayRef<Value> roots, Extent count) {
  // A few elements with much work each are better spread over more threads.
  constexpr double manyElements = 1 << 18;
  if (limits.getWork() > 1 && count.estimate() < manyElements)
    return 1;

  // A vector may be worth it even if one access goes lane by lane.
  unsigned lanes = limits.getLanes(count);
  unsigned wider = getShortPaddedRow(elements.fusion).value_or(1);
  if (lanes == 1 && count.estimate() >= manyElements / 4 &&
      isMostlyInOrder(elements.fusion, count))
    wider = 4;
  if (lanes == 1 && wider == 1 && count.estimate() >= manyElements)
    wider =
        LaneLimits(elements, roots, /*takesPairsApart=*/true).getLanes(count);
  if (wider <= lanes || !limits.allowsVectors())
    return lanes;
  elements.unrollLanes();
  return wider;
}

EmittedKernel codegen::emitLoop(Elements &elements) {
  KernelBuilder &b = elements.b;
  bool isGpu = elements.machine.isGpu;
  SmallVector<unsigned> stored, partial;
  Reductions reductions(elements);
  for (auto [i, result] : llvm::enumerate(elements.getResults())) {
    auto op = result.getDefiningOp<plan::PartialReduceOp>();
    (op ? partial : stored).push_back(i);
    if (op)
      reductions.append(op.getKind(), op.getInput());
  }
  // A part's place limits the lanes too.
  auto roots = llvm::map_to_vector(elements.getResults(), [](Value result) {
    return result.getDefiningOp<plan::PlaceOp>() ? result : getVisited(result);
  });
  Extent count = countOf(roots.front());
  if (count == 0)
    return elements.finish(0, isGpu ? kWarp : 1);

  LaneLimits limits(elements, roots);
  if (partial.empty())
    if (std::optional<Extent> inner =
            isGpu ? findRowsOfAnyLength(elements.fusion, limits, count)
                  : findInnerLoop(limits, count))
      return emitRows(elements, floorDiv(count, *inner), *inner);

  unsigned lanes = isGpu ? chooseGpuLanes(elements, limits, roots, count)
                         : limits.getLanes(count);
  if (isGpu && lanes == Turn::kLanes && partial.empty() &&
      isMostlyInOrder(elements.fusion, count))
    if (std::optional<Turn> turn = findTurn(elements))
      return emitTurningLoop(elements, *turn);
  Period period = limits.getPeriod();
  if (!isGpu || !plan::divides(lanes, period.run))
    period = {};
  count = floorDiv(count, period.steps);
  Extent vectors = floorDiv(count, lanes);
  auto perCpuBlock = std::max<int64_t>(kCpuBlock / limits.getWork(), lanes);
  bool unrolls =
      isGpu && (stored.empty() ||
                (partial.empty() && loadsLittle(elements.fusion, count)));
  Extent perGpuBlock =
      kLoopThreads *
      (unrolls
           ? kMostVectors
           : countVectorsPerThread(vectors, plan::isGrouped(elements.fusion)));
  Extent blocks = isGpu ? ceilDiv(ceilDiv(count, lanes), perGpuBlock)
                        : ceilDiv(count, perCpuBlock);
  if (!partial.empty())
    blocks = countOf(elements.getResults()[partial.front()]);

  Team team{isGpu ? kLoopThreads : 1};
  Reg thread = isGpu ? b.getThread() : b.get(0);
  Reg first = b.getBlock() * team.members + thread;
  Reg all = b.getArgument(blocks * team.members);
  Sweep sweep{vectors, lanes,
              first,   b.getArgument(vectors),
              all,     unrolls ? kMostVectors : 1};
  Sweep tail{count, 1, sweep.end * lanes + first, b.getArgument(count), all};
  if (!isGpu) {
    Reg share = quotient(sweep.end + all - 1, all);
    sweep.begin = first * share;
    sweep.end = smaller(sweep.begin + share, sweep.end);
    sweep.step = b.get(1);
  } else if (partial.empty()) {
    Reg block = elements.caches.isBackwards
                    ? b.getArgument(blocks - 1) - b.getBlock()
                    : b.getBlock();
    Reg share = b.getArgument(perGpuBlock), start = block * share;
    sweep.begin = start + thread;
    sweep.end = smaller(start + share, sweep.end);
    sweep.step = b.get(team.members);
  }

  std::optional<Tiling> tiling = isGpu && period.steps == 1
                                     ? findTiling(elements.fusion, count)
                                     : std::nullopt;
  auto visit = [&](ArrayRef<Slot> given, ArrayRef<Reg> state) {
    SmallVector<Slot> slots(given);
    if (tiling)
      for (Slot &slot : slots)
        slot.position = *elements.indices.remap(slot.position, tiling->shape,
                                                tiling->strides);
    if (period.steps > 1)
      slots = spreadOverPeriod(elements, given, period, count);
    Regs next = reductions.add(state, slots);
    storeResults(elements, stored, slots);
    return next;
  };
  Regs state = reductions.fold(
      sweep.run(elements, reductions.start(isGpu ? 1 : lanes), visit));
  if (!plan::divides(lanes, count))
    state = tail.run(elements, state, visit);

  if (!partial.empty()) {
    Regs totals = reductions.finish(reductions.share(state, team, thread));
    Index part = elements.indices.define(b.getBlock(), Extent::kMaxSymbol);
    b.when(equal(thread, 0), [&] {
      for (auto [result, total] : llvm::zip_equal(partial, totals))
        b.store(elements.getOutput(result, part), total);
    });
  }
  return elements.finish(blocks, team.members);
}
