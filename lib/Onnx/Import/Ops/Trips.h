// Repeating a body: unrolled if the count of trips is known, else as a loop.

#ifndef HEADWATER_LIB_ONNX_IMPORT_OPS_TRIPS_H
#define HEADWATER_LIB_ONNX_IMPORT_OPS_TRIPS_H

#include "Common.h"

namespace headwater::onnx_import {

/// The trips that a device makes at least, of a loop whose data counts them.
constexpr int64_t kOpenTrips = 128;

/// Builds the trip whose number is the i64 scalar `trip`. Gives the values to
/// carry on, and then those to stack.
using Body = llvm::function_ref<Results(Array trip,
                                        llvm::ArrayRef<mlir::Value> carried)>;

/// Gives the last carried values, and then the stacks, along a new first axis.
Results repeat(Node &n, Extent trips, llvm::ArrayRef<mlir::Value> carried,
               Body body);

/// The values that unrolled trips have given so far.
struct Unrolled {
  void add(Node &n, llvm::ArrayRef<mlir::Value> results);

  Results carried;
  llvm::SmallVector<llvm::SmallVector<Array>> stacked;
};

/// One trip, built on stand-ins for its number and for the carried values.
Trace traceTrip(Node &n, llvm::ArrayRef<mlir::Value> carried, Body body);

/// A `graph.loop` of the traced trip, which yields `yielded`. Gives what
/// `repeat` does.
Results roll(Node &n, const Trace &trace, Extent trips,
             llvm::ArrayRef<mlir::Value> carried,
             llvm::ArrayRef<mlir::Value> yielded, bool stops = false);

/// A value of a subgraph, which must be a tensor.
Array getArray(Node &n, mlir::Value value);
/// x[..., position, ...], without that axis.
Array pickAt(Node &n, Array x, int64_t axis, Array position);
/// `x`, from the end of its first axis to the start.
Array flip(Array x);

} // namespace headwater::onnx_import

#endif // HEADWATER_LIB_ONNX_IMPORT_OPS_TRIPS_H
