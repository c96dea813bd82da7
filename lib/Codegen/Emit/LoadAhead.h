// Software pipelining of a kernel's loads.

#ifndef HEADWATER_CODEGEN_EMIT_LOADAHEAD_H
#define HEADWATER_CODEGEN_EMIT_LOADAHEAD_H

#include "mlir/IR/Operation.h"

namespace headwater::codegen {

struct Pipeline {
  /// Has taken the place of the loop that was given.
  mlir::Operation *loop;
  /// The loads before it that it uses, which must end before it starts. A GPU
  /// only counts the loads in flight, so to wait for one of these in the loop
  /// would be to wait for the next iteration's too.
  llvm::SmallVector<mlir::Value> earlierLoads;
};

/// Makes each iteration of `loop`, an `scf.for`, start the next one's loads
/// from the buffers in `slow`. What gives the address of such a load is loaded
/// one more iteration ahead.
///
/// Only the buffers in `inputs` are read early. No iteration may store what a
/// later one uses of them.
Pipeline startLoadsEarly(mlir::Operation *loop, mlir::ValueRange inputs,
                         mlir::ValueRange slow);

} // namespace headwater::codegen

#endif // HEADWATER_CODEGEN_EMIT_LOADAHEAD_H
