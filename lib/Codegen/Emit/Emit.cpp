// Turns a fusion into the function of a kernel, by its schedule.

#include "Schedules.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::codegen;
using namespace headwater::graph;

/// Whether every large result is rounded to half precision.
static bool storesHalves(plan::FusionOp fusion) {
  auto half = llvm::find_if(fusion.getResults(), isHalf);
  if (half == fusion.getResults().end())
    return false;
  return llvm::all_of(fusion.getResults(), [&](Value result) {
    return isHalf(result) ||
           countOf(result).estimate() < countOf(*half).estimate();
  });
}

FailureOr<EmittedKernel> codegen::emitKernel(plan::FusionOp fusion,
                                             const Machine &machine,
                                             ModuleOp module) {
  Elements elements(fusion, machine, module);
  if (machine.isGpu && storesHalves(fusion))
    elements.b.allowApproximation();

  StringRef schedule = fusion.getSchedule();
  if (llvm::all_of(fusion.getResults(),
                   [](Value result) { return countOf(result) == 0; }))
    return elements.finish(0, machine.isGpu ? kWarp : 1);
  if (schedule == plan::kLoop)
    return emitLoop(elements);
  if (std::optional<ArrayRef<Extent>> space = fusion.getSpace())
    return emitRows(elements, space->front(), space->back());
  if (schedule == plan::kScatter)
    return emitScatter(elements);
  if (schedule == plan::kScan)
    return emitScan(elements);
  if (schedule == plan::kSort)
    return emitSort(elements);
  return fusion.emitOpError("has an unknown schedule: ") << schedule;
}
