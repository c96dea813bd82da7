// Drives the search until the memory planner agrees that the step fits.

#include "Search.h"

#include "Schedule/PlanMemory.h"
#include "headwater/Codegen/Memory.h"
#include "headwater/Dialect/Graph/Model.h"
#include "headwater/Dialect/Plan/Locality.h"

#include "llvm/Support/FormatVariadic.h"

namespace headwater {
#define GEN_PASS_DECL_RECOMPUTEPASS
#define GEN_PASS_DEF_RECOMPUTEPASS
#include "Recompute/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::recompute;

static constexpr int64_t kMiB = int64_t{1} << 20;

/// A size that is at least `bytes`, in a form that --memory-budget takes.
static std::string formatBudget(int64_t bytes) {
  bool isLarge = bytes >= 1024 * kMiB;
  double units = double(bytes) / double(isLarge ? 1024 * kMiB : kMiB);
  return llvm::formatv("{0:f2}{1}", std::ceil(units * 100) / 100,
                       isLarge ? "GiB" : "MiB");
}

/// A GPU sums the gradient of the queries in float32. Hopper's tiled kernels do
/// that in whole tiles, and hold a shared bias and its gradient so too.
static int64_t estimateWorkspace(AttentionGradOp op, const Example &example) {
  constexpr int64_t tile = 64;
  ArrayRef<Extent> rows = shapeOf(op.getLogSumExp());
  Extent size = shapeOf(op.getQuery()).back();
  if (!isProvablyAtMost(size, tile) ||
      (!op.getDropoutStream() && !op.getQueryStarts()))
    return example.evaluate(product(rows) * 4 * (size + 2));

  Extent tiles = op.getQueryStarts()
                     ? ceilDiv(shapeOf(op.getQuery())[1], tile) + rows[0]
                     : rows[0] * ceilDiv(rows[2], tile);
  Extent bytes = max(product(rows), rows[1] * tiles * tile) * 4 * (tile + 2);
  if (Value bias = op.getBias()) {
    ArrayRef<Extent> shape = shapeOf(bias);
    bytes += min(shape[1] * ceilDiv(shape[2], tile) * ceilDiv(shape[3], tile) *
                     tile * tile * 8,
                 64 * kMiB);
  }
  return example.evaluate(bytes);
}

/// What the runtime needs beside the state and the arena: the libraries'
/// workspace, constants, tables, and the rounding of each allocation.
static int64_t estimateOverhead(func::FuncOp function, const Example &example,
                                bool isGpu) {
  constexpr int64_t bytesPerArgument = 512;
  int64_t bytes = kMiB / 4 + bytesPerArgument * function.getNumArguments();
  for (ConstantOp constant : function.getOps<ConstantOp>())
    bytes += example.getBytes(constant);
  if (!isGpu)
    return bytes;
  // The batch of this step and that of the next wait outside the arena.
  for (BlockArgument argument : function.getArguments())
    if (getRole(argument) == Role::Input)
      bytes += 2 * example.getBytes(argument);
  int64_t workspace =
      (function.getOps<plan::ConvolutionOp>().empty() ? 32 : 128) * kMiB;
  for (AttentionGradOp op : function.getOps<AttentionGradOp>())
    workspace = std::max(workspace, estimateWorkspace(op, example));
  return bytes + workspace + 8 * kMiB;
}

static double getCost(const Tasks &tasks) {
  double cost = 0;
  for (const Task *task : tasks)
    cost += task->cost;
  return cost;
}

namespace {
struct Recompute : headwater::impl::RecomputePassBase<Recompute> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(fit(Model::get(getOperation()).getFunction())))
      signalPassFailure();
  }

  LogicalResult fit(func::FuncOp function);
};
} // namespace

LogicalResult Recompute::fit(func::FuncOp function) {
  Example example(getOperation());
  int64_t state = codegen::measureState(getOperation());
  int64_t fixed = state + estimateOverhead(function, example, gpu);
  auto measure = [&](OwningOpRef<func::FuncOp> copy) -> FailureOr<int64_t> {
    if (failed(planMemory(*copy)))
      return failure();
    // The runtime places an entry stage by stage, which may cost a little.
    int64_t arena = codegen::measureMemory(*copy, example).arenaBytes;
    return fixed + arena + arena / 100;
  };
  FailureOr<int64_t> before = measure(function.clone());
  if (failed(before) || *before <= budget)
    return before;

  Timeline timeline(function, example, gpu);
  Search search(timeline);
  Tasks tasks = timeline.getOriginalTasks();
  double costBefore = getCost(tasks);
  int64_t target = timeline.measure(tasks).peakBytes, needed = *before;
  // The timeline knows nothing of the gaps between buffers, so it may take a
  // few rounds. Each aims further below the last one's miss.
  for (int64_t round = 0; needed > budget; ++round) {
    target -= needed - budget + round * round * (needed - fixed) / 512;
    bool hasMore = search.lowerTo(target);
    tasks = search.getTasks(target);
    FailureOr<int64_t> measured = measure(timeline.build(tasks));
    if (failed(measured))
      return failure();
    needed = *measured;
    if (needed <= budget || hasMore)
      continue;
    if (!mustFit) {
      emitWarning(function.getLoc())
          << "a batch that fails the step's guards, as one with an unusual "
             "mask may, will need "
          << formatBudget(needed) << ", which is over --memory-budget";
      break;
    }
    InFlightDiagnostic error = emitError(function.getLoc());
    error << "the step does not fit in " << formatBudget(budget)
          << "; the least possible is " << formatBudget(needed);
    error.attachNote() << formatBudget(state)
                       << " of that is weights and optimizer state; to go "
                          "lower, use a smaller --batch-size with "
                          "--accumulate, or --lora-rank or --freeze";
    return error;
  }

  if (mustFit)
    emitRemark(function.getLoc()) << llvm::formatv(
        "recomputing brings the memory from {0} to {1}, for {2} more launches "
        "and about {3:f0}% more work",
        formatBudget(*before), formatBudget(needed),
        llvm::count_if(tasks, [](const Task *task) { return task->isCopy; }),
        100 * (getCost(tasks) / costBefore - 1));
  function.getBody().takeBody(timeline.build(tasks)->getBody());
  return success();
}
