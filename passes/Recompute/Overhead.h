// The memory that a step takes outside of its plan.

#ifndef HEADWATER_PASSES_RECOMPUTE_OVERHEAD_H
#define HEADWATER_PASSES_RECOMPUTE_OVERHEAD_H

#include "Budget.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace headwater::recompute {

inline constexpr int64_t kMiB = int64_t{1} << 20;

/// What the runtime needs beside the state and the arena: the libraries'
/// workspace, constants, tables, and the rounding of each allocation.
int64_t estimateOverhead(mlir::func::FuncOp function, const Example &example,
                         bool isGpu);

} // namespace headwater::recompute

#endif // HEADWATER_PASSES_RECOMPUTE_OVERHEAD_H
