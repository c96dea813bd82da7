// The border between the emitters, which turn a fusion into a function, and the
// back ends, which turn functions into PTX or host code.

#ifndef HEADWATER_CODEGEN_KERNEL_H
#define HEADWATER_CODEGEN_KERNEL_H

#include "headwater/Codegen/Hooks.h"
#include "headwater/Dialect/Plan/Plan.h"

namespace headwater::codegen {

/// What the emitters know about the machine.
struct Machine {
  /// A GPU runs a block with many threads. So does its emulation.
  bool isGpu;
  /// The width of a CPU's vector registers.
  unsigned vectorBytes;
  /// Whether a GPU has an atomic addition of several float32.
  bool addsVectorsAtomically = false;
};

/// The work of one block, as a function in the func, arith, math and scf
/// dialects, with LLVM's pointers, loads, stores, atomics and vector ops:
///
///   (control: ptr, shared: ptr, block: i64,
///    inputs: ptr..., outputs: ptr..., extents: i64..., firstFault: i64) -> ()
///
/// Pointers are in the default address space. Buffers are aligned to 256 bytes,
/// and an i1 is stored as a byte. To report its fault i, a kernel stores
/// firstFault + i + 1 in Control::fault. The back end adds the early return of
/// kernels that write state.
///
/// On a GPU, the `afn` flag makes a float32 exp, tanh, erf, sqrt or division
/// several times cheaper, and leaves it good enough for a half-precision
/// result. A nontemporal access is the first to leave the caches. If it is
/// volatile too, a load is the last to leave the nearest one, and a store the
/// last to leave the common one.
struct KernelBody {
  mlir::func::FuncOp function;
  /// Threads in a block: a multiple of 32 on a GPU, and 1 on a CPU.
  unsigned threads = 1;
  /// The size of the memory at `shared`, which a block's threads share.
  unsigned sharedBytes = 0;
  /// If not zero, a GPU's processor must have registers for this many blocks.
  unsigned residents = 0;
};

/// What one launch of a kernel is given.
struct KernelLaunch {
  graph::Extent blocks;
  llvm::SmallVector<graph::Extent> extents;
  /// The op behind each fault.
  llvm::SmallVector<mlir::Location> faults;
};

struct EmittedKernel {
  KernelBody body;
  KernelLaunch launch;
};

/// About what the cache holds that all processors of an H100 share.
inline constexpr int64_t kCacheBytes = 48 << 20;

/// What a GPU's caches should do with what is accessed.
enum class Caching : uint8_t {
  Usual,
  /// Give it up first.
  Stream,
  /// Give it up last. What is loaded stays in the processor's own cache, and
  /// only there; what is stored, in the common one.
  Keep,
};

/// How a kernel makes use of what the commands before it have left in a GPU's
/// cache, and what it leaves to those after it.
struct CachePlan {
  llvm::SmallVector<Caching> inputs, results;
  /// An input that stays only in calls whose arrays all fit the cache.
  std::optional<unsigned> keptIfAllFit;
  /// Whether the kernel starts at the end of its arrays.
  bool isBackwards = false;

  bool operator==(const CachePlan &) const = default;
};

CachePlan planCaches(plan::FusionOp fusion, const Machine &machine);

/// Adds the function for `fusion` to `module`. Fusions that have the same plan
/// for the caches, are all grouped or all not, and differ only in what is
/// passed as extents, give equivalent functions.
mlir::FailureOr<EmittedKernel> emitKernel(plan::FusionOp fusion,
                                          const Machine &machine,
                                          mlir::ModuleOp module);

/// Whether the kernel is right if this output has the memory of this input.
bool mayOverwrite(plan::FusionOp fusion, unsigned output, unsigned input);

} // namespace headwater::codegen

#endif // HEADWATER_CODEGEN_KERNEL_H
