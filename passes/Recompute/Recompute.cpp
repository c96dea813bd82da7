// Drives the search until the memory planner agrees that the step fits.

#include "Overhead.h"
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

/// A size that is at least `bytes`, in a form that --memory-budget takes.
static std::string formatBudget(int64_t bytes) {
  bool isLarge = bytes >= 1024 * kMiB;
  double units = double(bytes) / double(isLarge ? 1024 * kMiB : kMiB);
  return llvm::formatv("{0:f2}{1}", std::ceil(units * 100) / 100,
                       isLarge ? "GiB" : "MiB");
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
