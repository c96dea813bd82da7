// Chooses the inputs that pass through a GPU's caches without staying. Any
// other read makes room for itself, and so has to wait until the results of the
// kernels before it are written back.

#include "Schedules.h"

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

bool codegen::isLarge(BlockArgument input) {
  auto fusion = cast<FusionOp>(input.getOwner()->getParentOp());
  return 4 * countOf(input).estimate() > countVisited(fusion);
}

/// Whether several threads, or one thread in several sweeps, need a cache line.
static bool sharesLines(FusionOp fusion, OpOperand &use) {
  Operation *op = use.getOwner();
  if (auto slice = dyn_cast<SliceOp>(op))
    return llvm::any_of(slice.getSteps(),
                        [](int64_t step) { return step != 1; });
  if (isa<ReduceOp>(op) && fusion.getSchedule() == plan::kRow)
    return !plan::fitsInRegisters(fusion.getSpace()->back());
  return isa<BroadcastOp, TransposeOp, PadOp, MatMulOp>(op);
}

static Value getStorage(Value value) {
  while (isa_and_present<ReshapeOp, plan::ViewOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

/// The arrays that the next few kernels read, and may find cached. A library is
/// no slower without that.
static DenseSet<Value> findReadSoon(FusionOp fusion) {
  constexpr unsigned mostCommands = 12;
  DenseSet<Value> read;
  unsigned commands = 0;
  for (Operation *op = fusion->getNextNode(); op && commands < mostCommands;
       op = op->getNextNode()) {
    commands += !isa<ReshapeOp, plan::ViewOp, plan::JoinOp>(op);
    if (isa<FusionOp>(op))
      read.insert_range(llvm::map_range(op->getOperands(), getStorage));
  }
  return read;
}

llvm::SmallBitVector codegen::findStreamedInputs(FusionOp fusion) {
  DenseSet<Value> shared = findAbove(
      fusion, [&](OpOperand &use) { return sharesLines(fusion, use); });
  DenseSet<Value> readSoon = findReadSoon(fusion);
  llvm::SmallBitVector streamed(fusion.getNumOperands());
  for (auto [i, array, input] :
       llvm::enumerate(fusion.getInputs(), fusion.getBody()->getArguments()))
    streamed[i] = isLarge(input) && !shared.contains(input) &&
                  !readSoon.contains(getStorage(array));
  return streamed;
}
