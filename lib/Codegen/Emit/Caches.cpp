// Chooses what a GPU's caches keep from one command to the next, and at which
// end a kernel starts to find it. A read that stays makes room for itself, and
// so has to wait until the results of the kernels before it are written back.

#include "Schedules.h"

#include "headwater/Dialect/Plan/Steps.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;
using plan::FusionOp;

/// About how many positions the kernel's threads visit.
static double countVisited(FusionOp fusion) {
  if (std::optional<ArrayRef<Extent>> space = fusion.getSpace())
    return product(*space).estimate();
  Value first = fusion.getBody()->getTerminator()->getOperand(0);
  auto scatter = first.getDefiningOp<ScatterOp>();
  return countOf(scatter ? scatter.getUpdates() : getVisited(first)).estimate();
}

static bool hasLargeShare(FusionOp fusion, Value array) {
  return 4 * countOf(array).estimate() > countVisited(fusion);
}

bool codegen::isLarge(BlockArgument input) {
  return hasLargeShare(cast<FusionOp>(input.getOwner()->getParentOp()), input);
}

/// Whether several threads, or one thread in several sweeps, need a cache line.
static bool sharesLines(FusionOp fusion, OpOperand &use) {
  Operation *op = use.getOwner();
  if (auto slice = dyn_cast<SliceOp>(op)) {
    // One slice alone may leave out whole rows, as a strided product does.
    ArrayRef<int64_t> steps = slice.getSteps();
    if (llvm::hasSingleElement(fusion.getBody()->getOps<SliceOp>()))
      steps = steps.take_back();
    return llvm::any_of(steps, [](int64_t step) { return step != 1; });
  }
  if (isa<ReduceOp>(op) && fusion.getSchedule() == plan::kRow)
    return !plan::fitsInRegisters(fusion.getSpace()->back());
  return isa<BroadcastOp, TransposeOp, PadOp, MatMulOp>(op);
}

static Value getStorage(Value value) {
  while (isa_and_present<ReshapeOp, plan::ViewOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

static bool isCommand(Operation *op) {
  return !isa<ReshapeOp, plan::ViewOp, plan::JoinOp>(op) &&
         !op->hasTrait<OpTrait::IsTerminator>();
}

/// The arrays that the kernels among the next few commands read, or else those
/// that the libraries do.
static DenseSet<Value> findReadSoon(FusionOp fusion, unsigned commands,
                                    bool byKernels) {
  DenseSet<Value> read;
  for (Operation *op = fusion->getNextNode(); op && commands > 0;
       op = op->getNextNode()) {
    if (!isCommand(op))
      continue;
    --commands;
    if (isa<FusionOp>(op) == byKernels)
      read.insert_range(llvm::map_range(op->getOperands(), getStorage));
  }
  return read;
}

/// Whether the result overflows the cache, and a scatter then needs only a few
/// rows of it. The scatter's updates may stay cached instead.
static bool awaitsScatter(Value result) {
  return isProvablyLess(kCacheBytes, typeOf(result).getNumBytes()) &&
         llvm::all_of(result.getUsers(), [](Operation *user) {
           auto next = dyn_cast<FusionOp>(user);
           return next && next.getSchedule() == plan::kScatter;
         });
}

/// Whether the kernel only looks up whole rows of a weight, one for each that
/// it visits. Those are spread so far that they would displace all else.
static bool isEmbedding(Value array, BlockArgument input) {
  auto fusion = cast<FusionOp>(input.getOwner()->getParentOp());
  auto lookup =
      input.hasOneUse() ? dyn_cast<GatherOp>(*input.user_begin()) : GatherOp();
  std::optional<ArrayRef<Extent>> space = fusion.getSpace();
  return lookup && lookup.getInput() == input && space &&
         isa<BlockArgument>(getStorage(array)) &&
         plan::fitsInRegisters(space->back()) &&
         countOf(lookup) == product(*space) &&
         lookup.getInputAxes().back() == rankOf(lookup) - 1 &&
         shapeOf(lookup).back() == space->back();
}

template <typename Op>
static bool contains(FusionOp fusion) {
  return !fusion.getBody()->getOps<Op>().empty();
}

/// Whether the kernel sums columns, and does not reduce rows.
static bool sumsColumnsAlone(FusionOp fusion) {
  return fusion.getSchedule() == plan::kRow &&
         contains<plan::PartialReduceOp>(fusion) && !contains<ReduceOp>(fusion);
}

static bool onlySumsColumns(FusionOp fusion) {
  return fusion.getSchedule() == plan::kRow &&
         llvm::all_of(fusion.getBody()->getTerminator()->getOperands(),
                      [](Value result) {
                        return result.getDefiningOp<plan::PartialReduceOp>();
                      });
}

static bool isWrittenBefore(Value lhs, Value rhs) {
  Operation *first = getStorage(lhs).getDefiningOp();
  Operation *second = getStorage(rhs).getDefiningOp();
  return second && (!first || first->isBeforeInBlock(second));
}

/// The command that has last had one of the kernel's large inputs in the cache.
/// A kernel that only sums leaves the cache as it finds it, and does not count.
static Operation *findLastAccess(FusionOp fusion) {
  DenseSet<Value> large;
  for (BlockArgument input : fusion.getBody()->getArguments())
    if (isLarge(input))
      large.insert(getStorage(fusion.getOperand(input.getArgNumber())));
  auto isShared = [&](Value array) {
    return large.contains(getStorage(array));
  };

  unsigned commands = 4;
  for (Operation *op = fusion->getPrevNode(); op && commands > 0;
       op = op->getPrevNode()) {
    if (auto kernel = dyn_cast<FusionOp>(op);
        !isCommand(op) || (kernel && onlySumsColumns(kernel)))
      continue;
    if (llvm::any_of(op->getResults(), isShared) ||
        llvm::any_of(op->getOperands(), isShared))
      return op;
    --commands;
  }
  return nullptr;
}

/// A kernel starts where the last command on its inputs has ended. A library is
/// taken to go forwards. After `depth` kernels, the search gives up.
static bool goesBackwards(FusionOp fusion, unsigned depth = 6) {
  bool canTurn = fusion.getSchedule() == plan::kRow ||
                 (fusion.getSchedule() == plan::kLoop &&
                  !contains<plan::PartialReduceOp>(fusion));
  if (!canTurn || plan::isGrouped(fusion))
    return false;
  Operation *last = depth > 0 ? findLastAccess(fusion) : nullptr;
  if (!last)
    return sumsColumnsAlone(fusion);
  auto kernel = dyn_cast<FusionOp>(last);
  return !kernel || !goesBackwards(kernel, depth - 1);
}

static void planInputs(FusionOp fusion, CachePlan &caches) {
  DenseSet<Value> shared = findAbove(
      fusion, [&](OpOperand &use) { return sharesLines(fusion, use); });
  DenseSet<Value> readSoon = findReadSoon(fusion, 12, /*byKernels=*/true);
  SmallVector<unsigned> kept;
  for (auto [i, array, input] :
       llvm::enumerate(fusion.getInputs(), fusion.getBody()->getArguments())) {
    if (!isLarge(input))
      continue;
    if (isEmbedding(array, input)) {
      caches.inputs[i] = Caching::Stream;
    } else if (!shared.contains(input)) {
      caches.inputs[i] = Caching::Stream;
      if (readSoon.contains(getStorage(array)))
        kept.push_back(i);
    }
  }
  // Arrays that are summed together would push each other out, so only the one
  // that is likeliest to be cached already stays.
  if (!kept.empty() && onlySumsColumns(fusion)) {
    // The blocks of very long rows come in waves, each through all rows.
    if (!plan::fitsInRegisters(fusion.getSpace()->back()))
      return;
    kept = {*llvm::max_element(kept, [&](unsigned lhs, unsigned rhs) {
      return isWrittenBefore(fusion.getOperand(lhs), fusion.getOperand(rhs));
    })};
    caches.keptIfAllFit = kept.front();
  }
  for (unsigned i : kept)
    caches.inputs[i] = Caching::Usual;
}

/// A library reads its operand from memory unless the cache is told to keep it.
/// But what is kept leaves less room for the rest, and a sum of columns that
/// stores elements too lives on finding its inputs cached.
static void planResults(FusionOp fusion, CachePlan &caches) {
  DenseSet<Value> readSoon = findReadSoon(fusion, 2, /*byKernels=*/false);
  for (auto [caching, result] :
       llvm::zip_equal(caches.results, fusion.getResults())) {
    if (awaitsScatter(result))
      caching = Caching::Stream;
    else if (readSoon.contains(result) && hasLargeShare(fusion, result) &&
             !sumsColumnsAlone(fusion))
      caching = Caching::Keep;
  }
}

CachePlan codegen::planCaches(FusionOp fusion, const Machine &machine) {
  CachePlan caches;
  caches.inputs.assign(fusion.getNumOperands(), Caching::Usual);
  caches.results.assign(fusion.getNumResults(), Caching::Usual);
  if (!machine.isGpu)
    return caches;
  planInputs(fusion, caches);
  planResults(fusion, caches);
  caches.isBackwards = goesBackwards(fusion);
  return caches;
}
